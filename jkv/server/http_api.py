"""The OpenAI-compatible API, health checks and metrics, as an ASGI application."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from jkv.errors import Error, InvalidRequest
from jkv.protocol import openai_requests as openai
from jkv.protocol.limits import MAX_MESSAGE_BYTES
from jkv.protocol.openai_replies import Writer
from jkv.protocol.protobuf import Aborted
from jkv.results import Result
from jkv.server import gateway as gateways
from jkv.server.gateway import Gateway, ServedLLM, as_error, convert

BODY_SECONDS = 60

_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def _encode(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()


def _json(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, _ERROR_HEADERS.get(status), "application/json")


async def _error(request: Request, exception: Exception) -> Response:
    if isinstance(exception, HTTPException):
        return _json(openai.error_body(InvalidRequest(exception.detail)), exception.status_code)
    error = as_error(exception)
    return _json(openai.error_body(error), openai.http_status(error))


async def _read_json(request: Request) -> Any:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if max(declared, len(body)) > MAX_MESSAGE_BYTES:
                    raise openai.TooLarge(f"the body is larger than {MAX_MESSAGE_BYTES} bytes")
        return json.loads(body)
    except (TimeoutError, ClientDisconnect):
        raise InvalidRequest(f"the body did not arrive whole within {BODY_SECONDS} s") from None
    except RecursionError:
        raise InvalidRequest("the body is nested too deeply") from None
    except openai.TooLarge:
        raise
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {str(error)[:200]}") from None


def _check_model(gateway: Gateway, name: str | None) -> None:
    if name and name != gateway.name:
        raise openai.UnknownModel(f"this server runs {gateway.name!r}, not {name[:200]!r}")


class _Events:
    """Server-sent events. The response starts with the first, so that a refusal gets its own status."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = False

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    @staticmethod
    def encode(bodies: list[openai.Json]) -> bytes:
        return b"".join(b"data: %b\n\n" % _encode(body) for body in bodies)


class _Completions:
    """Raw ASGI, so that one task owns a request from admission to its last byte."""

    def __init__(self, gateway: Gateway, url: str) -> None:
        self._gateway, self._url = gateway, url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, events = Request(scope, receive), _Events(send)
        try:
            response = await self._answer(request, events)
        except Exception as error:
            if events.started:
                return await events.write(events.encode([openai.error_body(as_error(error))]), last=True)
            response = await _error(request, error)
        if response:
            await response(scope, receive, send)
        else:
            await events.write(b"data: [DONE]\n\n", last=True)

    async def _answer(self, request: Request, events: _Events) -> Response | None:
        async def end_on_disconnect() -> None:
            await request.receive()  # nothing else follows the body
            connected.end(Aborted("the caller has gone"))

        gateway = self._gateway
        owner = gateway.owner(request.headers.get("authorization"))
        call = openai.parse(self._url, await _read_json(request))
        _check_model(gateway, call.model)
        async with gateway.admit(owner, call.id, len(call.prompts)) as llm, gateways.Scope() as connected:
            watcher = asyncio.create_task(end_on_disconnect())
            writer = Writer(call, model=gateway.name, speller=llm.token_bytes)
            try:
                if call.stream:
                    await self._stream(llm, call, writer, events)
                    return None
                results = await llm.generate(call.prompts, call.params, priority=call.priority)
                return await convert(results, lambda: _json(writer.whole(results)))
            finally:
                watcher.cancel()

    async def _stream(self, llm: ServedLLM, call: openai.Call, writer: Writer, events: _Events) -> None:
        async def relay(i: int) -> None:
            async with aclosing(llm.stream(prompts[i], call.params, priority=call.priority)) as chunks:
                async for chunk in chunks:
                    async with writing:
                        data = await convert([chunk], lambda: events.encode(writer.events(i, chunk, prompts)))  # noqa: B023
                        await events.write(data)
                    if chunk.result:
                        results.append(chunk.result)

        prompts, writing = call.prompts, asyncio.Lock()
        results: list[Result] = []
        if call.echo or call.running_usage or len(prompts) > 1:
            prompts = await llm.prompt_ids(prompts)
        async with asyncio.TaskGroup() as group:
            for i in range(len(prompts)):
                group.create_task(relay(i))
        if call.final_usage:
            await events.write(events.encode([writer.usage_event(results)]))


async def _models(gateway: Gateway, created: int, request: Request) -> Response:
    gateway.llm(gateway.owner(request.headers.get("authorization")))
    model = {"id": gateway.name, "object": "model", "created": created, "owned_by": "jkv"}
    model["max_model_len"] = gateway.backend.info.max_model_len
    _check_model(gateway, name := request.path_params.get("name"))
    return _json(model if name else {"object": "list", "data": [model]})


async def _ready(gateway: Gateway, request: Request) -> Response:
    return PlainTextResponse(f"{gateway.refusal or 'ready'}\n", 503 if gateway.refusal else 200)


async def _live(gateway: Gateway, request: Request) -> Response:
    live = gateway.backend.is_live(gateway.options.stall_seconds)
    return PlainTextResponse("live\n" if live else "not live\n", 200 if live else 503)


async def _metrics(gateway: Gateway, request: Request) -> Response:
    return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def application(gateway: Gateway) -> Starlette:
    models = partial(_models, gateway, int(time.time()))
    pages: dict[str, Callable[[Request], Awaitable[Response]]] = {
        "/v1/models": models,
        "/v1/models/{name:path}": models,
        "/health": partial(_ready, gateway),
        "/health/live": partial(_live, gateway),
        "/metrics": partial(_metrics, gateway),
    }
    routes = [
        Route(url, _Completions(gateway, url), methods=["POST"]) for url in (openai.COMPLETIONS, openai.CHAT)
    ]
    routes += [Route(url, page) for url, page in pages.items()]
    return Starlette(routes=routes, exception_handlers={Error: _error, HTTPException: _error})
