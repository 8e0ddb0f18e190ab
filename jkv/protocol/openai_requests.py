"""OpenAI's requests and errors, for the HTTP server and for batch files.

This only renames: `SamplingParams` and the front end judge the values.
"""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from jkv.errors import Error, InvalidRequest, Overloaded, Unavailable
from jkv.params import SamplingParams
from jkv.protocol.protobuf import Aborted, Unauthenticated, few

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MAX_PROMPTS = 256

Json = dict[str, Any]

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
