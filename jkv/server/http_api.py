"""The OpenAI-compatible API, health checks and metrics, as an ASGI application."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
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
from jkv.params import output_count
from jkv.protocol import openai_requests as openai
from jkv.protocol.limits import MAX_MESSAGE_BYTES
from jkv.protocol.openai_replies import ReplyWriter
from jkv.protocol.statuses import (
    Aborted,
    TooLarge,
    UnknownModel,
    error_for_caller,
    error_to_openai,
    status_of,
)
from jkv.results import Result
from jkv.server import http_encoding as encoding
from jkv.server.bodies import read_call
from jkv.server.gateway import Gateway, ServedLLM
from jkv.server.interruptible import Interruptible
from jkv.server.pacing import REQUEST_SIZE
from jkv.server.visits import ID_HEADER, Visit

BODY_SECONDS = 60

_EVENT_HEADERS = [("content-type", "text/event-stream"), ("cache-control", "no-cache")]
_JSON_HEADERS = [("content-type", "application/json")]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def _json(body: Any, status: int = 200) -> Response:
    return Response(encoding.encode(body), status, _ERROR_HEADERS.get(status), "application/json")


async def _error_response(request: Request, exception: Exception) -> Response:
    if isinstance(exception, HTTPException):
        return _json(error_to_openai(InvalidRequest(exception.detail)), exception.status_code)
    error = error_for_caller(exception)
    return _json(error_to_openai(error), status_of(error).http)


async def _read_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if max(declared, len(body)) > MAX_MESSAGE_BYTES:
                    raise TooLarge(f"the body is larger than {MAX_MESSAGE_BYTES} bytes")
    except (TimeoutError, ClientDisconnect):
        raise InvalidRequest(f"the body did not arrive whole within {BODY_SECONDS} s") from None
    return bytes(body)


@asynccontextmanager
async def _while_connected(request: Request) -> AsyncIterator[None]:
    """A block that raises `Aborted` if the caller goes away. The body must have been read."""

    async def end_on_disconnect() -> None:
        await request.receive()  # After the body, the only message is the disconnect.
        connected.interrupt(Aborted("the caller has gone"))

    async with Interruptible() as connected:
        watcher = asyncio.create_task(end_on_disconnect())
        try:
            yield
        finally:
            watcher.cancel()


def _check_model(gateway: Gateway, name: str | None) -> None:
    if name and name != gateway.name:
        raise UnknownModel(f"this server runs {gateway.name!r}, not {name[:200]!r}")


class _Reply:
    """A successful reply. Its headers wait for its first bytes, so that a refusal can set the status."""

    def __init__(self, send: Send, visit: Visit) -> None:
        self._send, self._visit = send, visit
        self.started = self.is_stream = False

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if not self.started:
            self.started = True
            headers = [*(_EVENT_HEADERS if self.is_stream else _JSON_HEADERS), *self._visit.id_header()]
            headers += [("content-length", str(len(data)))] if last else []
            raw = [(name.encode(), value.encode()) for name, value in headers]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


class _Completions:
    """A completion route, in plain ASGI so that one task handles a request from first byte to last."""

    def __init__(self, gateway: Gateway, url: str) -> None:
        self._gateway, self._url = gateway, url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, visit = Request(scope, receive), Visit(self._url)
        reply, headers = _Reply(send, visit), request.headers
        try:
            with self._gateway.visiting(visit, headers.get("authorization"), headers.get(ID_HEADER)):
                body = await _read_body(request)
                async with _while_connected(request):
                    await self._gateway.pacer.take_turn(visit.key.owner, REQUEST_SIZE + len(body) // 16)
                    call = await read_call(self._gateway.workers, visit.key.owner, self._url, body)
                    visit.take_id(headers.get(ID_HEADER) or call.request_id)
                    end = await self._answer(visit, call, reply)
        except Exception as error:
            if not reply.started:
                response = await _error_response(request, error)
                response.headers.update(dict(visit.id_header()))
                return await response(scope, receive, send)
            end = encoding.event(error_to_openai(error_for_caller(error)))
            if not reply.is_stream:  # Only a broken connection can say that half a body is no answer.
                return
        await reply.write(end, last=True)

    async def _answer(self, visit: Visit, call: openai.Call, reply: _Reply) -> bytes:
        """Writes the reply, except for the last bytes, which it returns."""
        gateway, key = self._gateway, visit.key
        _check_model(gateway, call.model)
        visit.reply_id, reply.is_stream = f"{call.id.partition('-')[0]}-{visit.id}", call.stream
        call = dataclasses.replace(call, id=visit.reply_id)
        async with gateway.admit(visit, len(call.prompts), output_count(call.params)) as llm:
            writer = ReplyWriter(call, model=gateway.name, token_bytes=llm.token_bytes)
            if call.stream:
                await self._stream(llm, visit, call, writer, reply)
                return b"data: [DONE]\n\n"
            visit.results = results = await llm.generate(call.prompts, call.params, priority=call.priority)
            if await gateway.pacer.may_convert_inline(key.owner, results):
                return encoding.encode(writer.whole(results))
            pieces = encoding.whole_in_pieces(writer.envelope(results), writer.choices(results))
            async for piece in gateway.pacer.convert_each(key.owner, pieces):
                await reply.write(piece)
            return b""

    async def _stream(
        self, llm: ServedLLM, visit: Visit, call: openai.Call, writer: ReplyWriter, reply: _Reply
    ) -> None:
        async def relay(i: int) -> None:
            async with aclosing(llm.stream(call.prompts[i], call.params, priority=call.priority)) as chunks:
                async for chunk in chunks:
                    async with writing:
                        events = writer.events(i, chunk, prompts)
                        if await pacer.may_convert_inline(owner, [chunk]):
                            await reply.write(b"".join(map(encoding.event, events)))
                        else:
                            async for piece in pacer.convert_each(owner, encoding.events_in_pieces(events)):
                                await reply.write(piece)
                    if chunk.result:
                        results.append(chunk.result)

        prompts, writing, pacer, owner = call.prompts, asyncio.Lock(), self._gateway.pacer, visit.key.owner
        visit.results = results = list[Result]()
        if call.echo or call.running_usage or len(prompts) > 1:
            prompts = await llm.prompt_ids(prompts, call.params)
        async with asyncio.TaskGroup() as group:
            for i in range(len(prompts)):
                group.create_task(relay(i))
                await asyncio.sleep(0)  # or all the prompts would be prepared in one turn of the loop
        if call.final_usage:
            await reply.write(encoding.event(writer.usage_event(results)))


async def _models(gateway: Gateway, created: int, request: Request) -> Response:
    visit, headers = Visit("/v1/models"), request.headers
    with gateway.visiting(visit, headers.get("authorization"), headers.get(ID_HEADER)):
        gateway.llm(visit.key)  # Raises if there is no engine yet.
        _check_model(gateway, name := request.path_params.get("name"))
    model = {"id": gateway.name, "object": "model", "created": created, "owned_by": "jkv"}
    model["max_model_len"] = gateway.backend.info.max_model_len
    response = _json(model if name else {"object": "list", "data": [model]})
    response.headers.update(dict(visit.id_header()))
    return response


async def _ready(gateway: Gateway, request: Request) -> Response:
    return PlainTextResponse(f"{gateway.refusal or 'ready'}\n", 503 if gateway.refusal else 200)


async def _live(gateway: Gateway, request: Request) -> Response:
    live = gateway.backend.is_live()
    return PlainTextResponse("live\n" if live else "not live\n", 200 if live else 503)


async def _metrics(gateway: Gateway, request: Request) -> Response:
    # This scrape gets the previous stats. Kubernetes' inference router scrapes again within milliseconds.
    gateway.backend.refresh_stats()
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
    urls = openai.COMPLETIONS, openai.CHAT
    routes = [Route(url, _Completions(gateway, url), methods=["POST"]) for url in urls]
    routes += [Route(url, page) for url, page in pages.items()]
    return Starlette(
        routes=routes, exception_handlers={Error: _error_response, HTTPException: _error_response}
    )
