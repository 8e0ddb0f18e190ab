"""What `jkv bench` can drive: jkv, in this process or over gRPC, and any OpenAI-compatible server."""

import asyncio
import http.client
import json
import ssl
import threading
import urllib.parse
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple, Protocol

from jkv.errors import Error, InvalidConfig, Unavailable
from jkv.frontend.arguments import is_chat
from jkv.params import SamplingParams
from jkv.results import Usage

_SILENCE_SECONDS = 600


class Piece(NamedTuple):
    """What arrived at one moment. A stream's last piece has `usage`."""

    text: str
    tokens: int
    usage: Usage | None = None


class Target(Protocol):
    def stream(self, prompt: Any, params: SamplingParams) -> AsyncIterator[Piece]: ...

    async def stats(self) -> dict[str, Any]: ...


class JkvTarget:
    """An `AsyncLLM` or an `AsyncClient`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    async def stream(self, prompt: Any, params: SamplingParams) -> AsyncIterator[Piece]:
        async for chunk in self._engine.stream(prompt, params):
            yield Piece(chunk.text, len(chunk.token_ids), chunk.result and chunk.result.usage)

    async def stats(self) -> dict[str, Any]:
        return await self._engine.stats()


class HttpTarget:
    """Each request has its own connection and thread."""

    def __init__(
        self, url: str, model: str | None, headers: dict[str, str], tls: ssl.SSLContext | None
    ) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            self._address = parts.hostname or "", parts.port
        except ValueError as error:
            raise InvalidConfig(f"url: {error}") from None
        self._secure = parts.scheme == "https"
        if not parts.hostname or not (self._secure or (parts.scheme == "http" and not tls)):
            raise InvalidConfig("url must be like http://127.0.0.1:8000, or https:// with the tls options")
        self._url, self._root = url, parts.path.rstrip("/").removesuffix("/v1")
        self._model, self._headers = model, headers | {"content-type": "application/json"}
        self._tls = tls or (ssl.create_default_context() if self._secure else None)

    async def stream(self, prompt: Any, params: SamplingParams) -> AsyncIterator[Piece]:
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece | Error]()

        def read() -> None:
            for piece in self._read(prompt, params):
                if loop.is_closed():
                    return
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        threading.Thread(target=read, daemon=True).start()
        while isinstance(piece := await pieces.get(), Piece):
            yield piece
            if piece.usage:
                return
        raise piece

    async def stats(self) -> dict[str, Any]:
        return {}

    def _read(self, prompt: Any, params: SamplingParams) -> Iterator[Piece | Error]:
        """Ends with an error or with a piece that has `usage`."""
        route, field = ("chat/completions", "messages") if is_chat(prompt) else ("completions", "prompt")
        body = {field: prompt, "stream": True, "stream_options": {"include_usage": True}}
        body |= params.model_dump(exclude_unset=True) | ({"model": self._model} if self._model else {})
        connection = (
            http.client.HTTPSConnection(*self._address, timeout=_SILENCE_SECONDS, context=self._tls)
            if self._secure
            else http.client.HTTPConnection(*self._address, timeout=_SILENCE_SECONDS)
        )
        try:
            connection.request("POST", f"{self._root}/v1/{route}", json.dumps(body), self._headers)
            with connection.getresponse() as reply:
                if reply.status != 200:
                    raise Error(f"status {reply.status}, {reply.read(300).decode(errors='replace')}")
                yield from _pieces(json.loads(line[5:]) for line in reply if _is_event(line))
        except (OSError, http.client.HTTPException) as error:
            yield Unavailable(f"{self._url}: {error}")
        except Exception as error:  # the server is not ours, and may send anything
            yield Error(f"{self._url}: {error}")
        finally:
            connection.close()


def _is_event(line: bytes) -> bool:
    return line.startswith(b"data:") and line[5:].strip() != b"[DONE]"


def _pieces(events: Iterator[dict[str, Any]]) -> Iterator[Piece]:
    """An event does not say how many tokens it holds, so it counts as one."""
    usage = None
    for event in events:
        if event.get("error"):
            raise Error(str(event["error"])[:300])
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            if text := choice.get("text") or delta.get("content") or reasoning:
                yield Piece(text, 1)
    if not usage:
        raise Error("the stream ended with no usage, so its tokens cannot be counted")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    counts = {name: int(usage[name]) for name in ("prompt_tokens", "completion_tokens")}
    yield Piece("", 0, Usage(**counts, cached_tokens=cached))
