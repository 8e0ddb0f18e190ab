"""What a caller can ask of one request."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, Field, PydanticUserError, field_validator, model_validator

from jkv.errors import Error, InvalidRequest
from jkv.settings import Settings

MAX_SAMPLES = 128
MAX_BEAM_WIDTH = 16
MAX_BEAM_CANDIDATES = 32  # the likeliest tokens that the device returns for each beam
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIAS = 512
MAX_STOPS = 64

_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class SamplingParams(Settings):
    """How to generate. A bad value raises `InvalidRequest`."""

    _error: ClassVar[type[Error]] = InvalidRequest

    max_tokens: int | None = Field(None, ge=0)
    """Most tokens to generate; 0 only scores the prompt. Unset: until the context is full."""
    min_tokens: int = Field(0, ge=0)
    """No stop condition applies before this many tokens."""
    temperature: float = Field(1.0, ge=0)
    """0 picks the likeliest token."""
    top_k: int = Field(0, ge=0)
    """Keep the k likeliest tokens; 0 keeps all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Keep the fewest likeliest tokens that hold this much probability."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Drop tokens less than this share as likely as the likeliest."""
    seed: int | None = Field(None, ge=0)
    """Makes the draws repeatable, whatever else the engine is doing."""
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    """Samples to draw. They share the prompt's pages."""
    beam_width: int = Field(1, ge=1, le=MAX_BEAM_WIDTH)
    """Above 1, search with this many beams and return them all, best first."""
    length_penalty: float = Field(1.0, ge=-10, le=10)
    """Beams are ranked by logprob / length ** length_penalty."""
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    """Above 1, discourages tokens seen in the prompt or the output."""
    presence_penalty: float = Field(0.0, ge=-100, le=100)
    """Subtracted from the logit of each token seen in the output."""
    frequency_penalty: float = Field(0.0, ge=-100, le=100)
    """Subtracted once for each time a token was seen in the output."""
    logit_bias: dict[int, _Bias] = Field(default_factory=dict, max_length=MAX_LOGIT_BIAS)
    """Added to the logits of these token ids."""
    stop: tuple[_StopString, ...] = Field((), max_length=MAX_STOPS)
    """Stop before the first of these strings."""
    stop_token_ids: tuple[int, ...] = Field((), max_length=MAX_STOPS)
    """Stop at these tokens too."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""
    logprobs: _Alternatives | None = None
    """Return each output token's logprob, with this many alternatives."""
    prompt_logprobs: _Alternatives | None = None
    """Return each prompt token's logprob, with this many alternatives."""
    json_schema: dict[str, Any] | str | None = None
    """The output is JSON that matches this schema."""
    regex: str | None = None
    """The output matches this regular expression."""
    choices: tuple[str, ...] | None = Field(None, min_length=1)
    """The output is one of these strings."""
    cache_salt: str = Field("", max_length=1024)
    """Requests share cached prefixes only when their salts are equal."""
    add_special_tokens: bool = True
    """Add tokens such as BOS to a text prompt. Turn it off for a chat that is already rendered."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the output's text."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Shorten a longer prompt to this many tokens, or with -1 to what fits."""

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _not_zero(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("it must be 1 or more, or -1")
        return value

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_of_a_class(cls, value: Any) -> Any:
        if not (isinstance(value, type) and issubclass(value, BaseModel)):
            return value
        try:
            return value.model_json_schema()
        except PydanticUserError as error:
            raise ValueError(f"{value.__name__} has no JSON schema: {error.message}") from None

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _any_number(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _none_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        constraints = self._changed("json_schema", "regex", "choices")
        if len(constraints) > 1:
            raise ValueError(f"{' and '.join(constraints)} cannot be combined")
        if constraints and (clash := self._changed("min_tokens", "ignore_eos")):
            raise ValueError(f"{constraints[0]} decides where the output ends, so it cannot take {clash[0]}")
        if self.beam_width == 1:
            if self._changed("length_penalty"):
                raise ValueError("length_penalty needs beam_width above 1")
            return self
        clash = constraints + self._changed(
            *("n", "top_k", "top_p", "min_p", "seed", "stop", "logit_bias"),
            *("repetition_penalty", "presence_penalty", "frequency_penalty"),
        )
        if self.temperature not in (0, 1):
            clash.append("temperature")
        if clash:
            raise ValueError(f"beam_width cannot be combined with {', '.join(clash)}")
        return self

    def _changed(self, *names: str) -> list[str]:
        fields = type(self).model_fields
        return [n for n in names if getattr(self, n) != fields[n].get_default(call_default_factory=True)]


def output_count(params: SamplingParams) -> int:
    """The samples or beams that answer one prompt."""
    return max(params.n, params.beam_width)
