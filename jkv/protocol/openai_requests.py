"""Reads OpenAI's request bodies, for the HTTP server and for batch files.

The models here describe OpenAI's own fields. Every other field goes to `SamplingParams`, which checks it.
"""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    ValidationError,
    WrapValidator,
    model_validator,
)

from jkv.errors import Error, InvalidRequest
from jkv.params import SamplingParams
from jkv.protocol.limits import check_count
from jkv.settings import Settings

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MAX_PROMPTS = 256

Json = dict[str, Any]

# OpenAI's fields for features that jkv lacks. Each is accepted only with a value that turns the feature off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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
_IGNORED = ("user", "metadata")  # These only label a request.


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
    final_usage: bool  # whether a stream ends with an event that holds the usage
    running_usage: bool  # whether each event of a stream holds the usage so far
    id: str
    created: int = field(default_factory=lambda: int(time.time()))


def _refuse_with(message: str) -> WrapValidator:
    """Replaces pydantic's errors for a field, which name Python's types, with one that says what to send."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate)


class _JsonObject(Settings):
    """Raises `InvalidRequest` for a bad field, and keeps undeclared fields in `model_extra`."""

    model_config = ConfigDict(extra="allow")
    _error: ClassVar[type[Error]] = InvalidRequest


class _StreamOptions(_JsonObject):
    include_usage: StrictBool | None = None
    continuous_usage_stats: StrictBool | None = None

    @model_validator(mode="after")
    def _others_are_off(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise ValueError(f"stream_options.{name[:60]} is not supported")
        return self


class _Body(_JsonObject):
    """The fields that both routes take."""

    model: StrictStr | None = None
    priority: StrictInt = 0
    stream: StrictBool = False
    stream_options: Json = Field(default_factory=dict)
    response_format: Json = Field(default_factory=lambda: {"type": "text"})

    def sampling_fields(self) -> Json:
        """The arguments for `SamplingParams`."""
        fields = dict(self.model_extra or {})
        if (schema := _json_schema(self.response_format)) is not None:
            if "json_schema" in fields:
                raise InvalidRequest("response_format and json_schema cannot be combined")
            fields["json_schema"] = schema
        if type(fields.get("seed")) is int:
            fields["seed"] %= 2**64  # OpenAI's seeds may be negative.
        return fields


class _CompletionBody(_Body):
    prompt: Annotated[StrictStr | list[Any], _refuse_with("must be text, token ids, or a list of either")]
    echo: StrictBool = False

    def prompts(self) -> list[Any]:
        """A list of texts or of lists holds several prompts. A list of token ids is one prompt."""
        match self.prompt:
            case [str() | list(), *_]:
                prompts = list(self.prompt)
            case _:
                prompts = [self.prompt]
        if len(prompts) > MAX_PROMPTS:
            raise InvalidRequest(f"a request takes at most {MAX_PROMPTS} prompts, not {len(prompts)}")
        if any(isinstance(one, list) and one and isinstance(one[0], dict) for one in prompts):
            raise InvalidRequest(f"messages go to {CHAT}")
        return prompts

    def sampling_fields(self) -> Json:
        fields = {"max_tokens": 16} | super().sampling_fields()
        if self.echo:
            fields["prompt_logprobs"] = fields.get("logprobs")
        return fields


class _ChatBody(_Body):
    messages: Annotated[list[Json], _refuse_with("must be a list of objects with a role and content")]
    max_completion_tokens: Any = None  # `SamplingParams` checks it, as max_tokens.
    logprobs: StrictBool = False
    top_logprobs: StrictInt = 0

    def prompts(self) -> list[Any]:
        if not self.messages:
            raise InvalidRequest("messages must hold at least one message")
        return [[_message(message) for message in self.messages]]

    def sampling_fields(self) -> Json:
        fields = super().sampling_fields()
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            fields["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise InvalidRequest("top_logprobs needs logprobs set to true")
        return fields


def _message(message: Json) -> Json:
    # Clients send an earlier answer back with its empty fields.
    message = {name: value for name, value in message.items() if value not in (None, [])}
    if message.get("role") == "developer":
        message["role"] = "system"
    return message


def _json_schema(response_format: Json) -> Json | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    raise InvalidRequest("response_format needs the type text, json_object, or json_schema with a schema")


def _fields_in_use(body: Any) -> Json:
    """Drops the fields that ask for nothing, and refuses those that are unsupported or huge."""
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    fields = {k: v for k, v in check_count(body, "the body").items() if v is not None and k not in _IGNORED}
    for name in fields.keys() & {"messages", "logit_bias", "choices"}:
        if isinstance(fields[name], list | dict):
            check_count(fields[name], name)
    for name, off in _UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in off:
            raise InvalidRequest(f"{name} is not supported")
    if "prompt_logprobs" in fields:
        raise InvalidRequest(f"for prompt_logprobs, send echo and logprobs to {COMPLETIONS}")
    return fields


def parse(url: str, body: Any) -> Call:
    """Reads a body. Any field of `SamplingParams` may stand beside OpenAI's own."""
    if url not in (COMPLETIONS, CHAT):
        raise InvalidRequest(f"the url must be {COMPLETIONS} or {CHAT}")
    chat, fields = url == CHAT, _fields_in_use(body)
    parsed = _ChatBody(**fields) if chat else _CompletionBody(**fields)
    stream_options = _StreamOptions(**parsed.stream_options)
    return Call(
        chat=chat,
        prompts=parsed.prompts(),
        params=SamplingParams(**parsed.sampling_fields()),
        echo=isinstance(parsed, _CompletionBody) and parsed.echo,
        model=parsed.model,
        priority=parsed.priority,
        stream=parsed.stream,
        final_usage=bool(stream_options.include_usage),
        running_usage=bool(stream_options.continuous_usage_stats),
        id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
    )
