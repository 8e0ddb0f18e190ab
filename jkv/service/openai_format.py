"""OpenAI's request and response bodies, for the HTTP server and for batch files.

This only renames: `SamplingParams` and the front end judge the values.
"""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from jkv.errors import Error, InvalidRequest, Overloaded, Unavailable
from jkv.params import SamplingParams
from jkv.results import Chunk, Output, Result, TopLogprobs
from jkv.service.wire import Aborted, Unauthenticated, few

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MAX_PROMPTS = 256

Json = dict[str, Any]
Speller = Callable[[int], bytes]
"""Gives a token's bytes."""

# Fields for features that jkv lacks, with the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none",),
    "store": (False,),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "reasoning_effort": (),
}
_LABELS = ("user", "metadata")  # they describe the caller and ask for nothing
_LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class UnknownModel(InvalidRequest):
    """The request names a model that is not served."""


class TooLarge(InvalidRequest):
    """The request's body is over the limit."""


_STATUSES: dict[type[Error], tuple[int, str]] = {
    UnknownModel: (404, "model_not_found"),
    TooLarge: (413, "request_too_large"),
    InvalidRequest: (400, "invalid_request"),
    Unauthenticated: (401, "invalid_api_key"),
    Aborted: (499, "aborted"),
    Overloaded: (429, "overloaded"),
    Unavailable: (503, "unavailable"),
    Error: (500, "internal_error"),
}


def _status(error: Error) -> tuple[int, str]:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def http_status(error: Error) -> int:
    return _status(error)[0]


def error_body(error: Error) -> Json:
    status, code = _status(error)
    kind = (
        "rate_limit_error" if status == 429 else "server_error" if status >= 500 else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A parsed body. For a chat, `prompts` holds one list of messages."""

    chat: bool
    prompts: list[Any]
    params: SamplingParams
    model: str | None
    echo: bool
    priority: int
    stream: bool
    final_usage: bool
    running_usage: bool
    id: str
    created: int = field(default_factory=lambda: int(time.time()))


def _take(body: Json, name: str, kind: type, default: Any = None) -> Any:
    value = body.pop(name, None)
    if value is not None and type(value) is not kind:
        wanted = {
            bool: "true or false",
            int: "an integer",
            str: "a string",
            list: "a list",
            dict: "an object",
        }
        raise InvalidRequest(f"{name} must be {wanted[kind]}")
    return default if value is None else value


def _prompts(prompt: Any) -> list[Any]:
    if not isinstance(prompt, str | list):
        raise InvalidRequest("prompt must be text, token ids, or a list of either")
    prompts = (
        prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    )
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequest(f"a request takes at most {MAX_PROMPTS} prompts, not {len(prompts)}")
    if any(isinstance(one, list) and one and isinstance(one[0], dict) for one in prompts):
        raise InvalidRequest(f"messages go to {CHAT}")
    return prompts


def _message(message: Any) -> Json:
    if not isinstance(message, dict):
        raise InvalidRequest("each message must be an object with a role and content")
    # Clients send an earlier answer back with its empty fields.
    message = {name: value for name, value in message.items() if value not in (None, [])}
    if message.get("role") == "developer":
        message["role"] = "system"
    return message


def _schema(response_format: Json) -> Json:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return {"json_schema": schema}
    raise InvalidRequest("response_format needs the type text, json_object, or json_schema with a schema")


def parse(url: str, body: Any) -> Call:
    """Reads a body. Any field of `SamplingParams` may stand beside OpenAI's own."""
    if url not in (COMPLETIONS, CHAT):
        raise InvalidRequest(f"the url must be {COMPLETIONS} or {CHAT}")
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    body = {k: v for k, v in few(body, "the body").items() if v is not None and k not in _LABELS}
    for name in body.keys() & {"messages", "logit_bias", "choices"}:
        few(body[name] if isinstance(body[name], list | dict) else (), name)
    for name, neutral in _LACKING.items():
        if name in body and body.pop(name) not in neutral:
            raise InvalidRequest(f"{name} is not supported")
    if "prompt_logprobs" in body:
        raise InvalidRequest(f"for prompt_logprobs, send echo and logprobs to {COMPLETIONS}")

    chat, echo = url == CHAT, False
    if chat:
        prompts: list[Any] = [[_message(message) for message in _take(body, "messages", list, [])]]
        if not prompts[0]:
            raise InvalidRequest("messages must hold at least one message")
        if "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
        alternatives = _take(body, "top_logprobs", int, 0)
        if _take(body, "logprobs", bool):
            body["logprobs"] = alternatives
        elif alternatives:
            raise InvalidRequest("top_logprobs needs logprobs set to true")
    else:
        prompts = _prompts(body.pop("prompt", None))
        body.setdefault("max_tokens", 16)
        if echo := _take(body, "echo", bool, False):
            body["prompt_logprobs"] = body.get("logprobs")
    if schema := _schema(_take(body, "response_format", dict, {"type": "text"})):
        if "json_schema" in body:
            raise InvalidRequest("response_format and json_schema cannot be combined")
        body |= schema
    if type(body.get("seed")) is int:
        body["seed"] %= 2**64  # OpenAI's are signed

    options = dict(_take(body, "stream_options", dict, {}))
    for name in options.keys() - {"include_usage", "continuous_usage_stats"}:
        if options[name]:
            raise InvalidRequest(f"stream_options.{name[:60]} is not supported")
    return Call(
        chat=chat,
        prompts=prompts,
        echo=echo,
        model=_take(body, "model", str),
        priority=_take(body, "priority", int, 0),
        stream=_take(body, "stream", bool, False),
        final_usage=_take(options, "include_usage", bool, False),
        running_usage=_take(options, "continuous_usage_stats", bool, False),
        id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        params=SamplingParams(**body),
    )


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _offsets(pieces: list[bytes], start: int) -> list[int]:
    """Where each piece starts, in characters, and then where the last ends."""
    return list(accumulate((sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces), initial=start))


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _total_usage(results: Sequence[Result]) -> Json:
    usages = [result.usage for result in results]
    counts = _usage(sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages))
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)}}


class Writer:
    """Writes the bodies that answer one call."""

    def __init__(self, call: Call, *, model: str, speller: Speller | None = None) -> None:
        self._call, self._model, self._speller = call, model, speller
        self._lengths: Counter[int] = Counter()  # of each choice that has begun, in characters
        self._generated = 0

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [
            self._choice(i, output, result.prompt_token_ids, result, "message")
            for i, result in enumerate(results)
            for output in result.outputs
        ]
        return self._body("chat.completion", choices) | {"usage": _total_usage(results)}

    def events(self, i: int, chunk: Chunk, prompts: Sequence[list[int]]) -> list[Json]:
        """The stream's events for a chunk of the call's prompt `i`."""
        outputs: Sequence[Output | Chunk] = [chunk]
        if self._call.params.prompt_logprobs is not None:  # they come first, but are known last
            outputs = chunk.result.outputs if chunk.result else []
        events = []
        for output in outputs:
            self._generated += len(output.token_ids)
            event = self._body("chat.completion.chunk", [self._choice(i, output, prompts[i], chunk.result)])
            if self._call.running_usage:
                event["usage"] = _usage(sum(map(len, prompts)), self._generated)
            events.append(event)
        return events

    def usage_event(self, results: Sequence[Result]) -> Json:
        return self._body("chat.completion.chunk", []) | {"usage": _total_usage(results)}

    def _body(self, chat_object: str, choices: list[Json]) -> Json:
        call = self._call
        kind = chat_object if call.chat else "text_completion"
        return {
            "id": call.id,
            "object": kind,
            "created": call.created,
            "model": self._model,
            "choices": choices,
        }

    def _spell(self, token: int) -> bytes:
        if self._speller is None:
            raise InvalidRequest("logprobs, and echo of token ids, need the model's tokenizer")
        return self._speller(token)

    def _choice(
        self, i: int, output: Output | Chunk, prompt: list[int], result: Result | None, key: str = "delta"
    ) -> Json:
        call = self._call
        index = i * max(call.params.n, call.params.beam_width) + output.index
        first = index not in self._lengths
        choice: Json = {"index": index, "finish_reason": output.finish_reason, "logprobs": None}
        if call.chat:
            self._lengths[index] = 0
            choice[key] = ({"role": "assistant"} if first else {}) | {"content": output.text}
            if output.logprobs is not None:
                choice["logprobs"] = {"content": self._chat_logprobs(output)}
            return choice

        echo = ""
        if call.echo and first:
            given = call.prompts[i]
            echo = (
                given
                if isinstance(given, str)
                else b"".join(map(self._spell, prompt)).decode(errors="replace")
            )
        choice["text"] = echo + output.text
        self._lengths[index] += len(echo)
        if output.logprobs is not None:
            own = self._logprobs(output.token_ids, output.logprobs, output.top_logprobs)
            *own["text_offset"], self._lengths[index] = (self._lengths[index] + n for n in own["text_offset"])
            if result and result.prompt_logprobs is not None:
                head = self._logprobs(prompt, result.prompt_logprobs, result.prompt_top_logprobs)
                # Counted from the end, since the tokenizer may have put BOS or a space in front.
                *starts, end = head["text_offset"]
                head["text_offset"] = [max(0, start - end + len(echo)) for start in starts]
                own = {name: head[name] + own[name] for name in own}
            choice["logprobs"] = own
        return choice

    def _logprobs(
        self, tokens: list[int], logprobs: Sequence[float | None], tops: Sequence[TopLogprobs | None] | None
    ) -> Json:
        def named(token: int, logprob: float, top: TopLogprobs | None) -> dict[str, float]:
            names: dict[str, float] = {}
            for other, value in ((top or {}) | {token: logprob}).items():
                names.setdefault(_name(self._spell(other)), _finite(value))
            return names

        pieces = [self._spell(token) for token in tokens]
        rows = zip(tokens, logprobs, tops or [None] * len(tokens), strict=True)
        return {
            "tokens": [_name(piece) for piece in pieces],
            "token_logprobs": [None if value is None else _finite(value) for value in logprobs],
            "top_logprobs": [
                None if value is None else named(token, value, top) for token, value, top in rows
            ],
            "text_offset": _offsets(pieces, 0),
        }

    def _chat_logprobs(self, output: Output | Chunk) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            piece = self._spell(token)
            return {"token": _name(piece), "logprob": _finite(logprob), "bytes": list(piece)}

        tops = output.top_logprobs or [{}] * len(output.token_ids)
        return [
            entry(token, logprob) | {"top_logprobs": [entry(*item) for item in top.items()]}
            for token, logprob, top in zip(output.token_ids, output.logprobs or [], tops, strict=True)
        ]


def response(call: Call, results: Sequence[Result], *, model: str, speller: Speller | None = None) -> Json:
    """The unstreamed answer, from one result per prompt."""
    return Writer(call, model=model, speller=speller).whole(results)
