"""What passes between a front end, which deals in text, and the engine, which deals in tokens.

All of it pickles, so the two can be in different processes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jkv.errors import Error
from jkv.options import EngineOptions
from jkv.params import SamplingParams
from jkv.results import TopLogprobs

if TYPE_CHECKING:
    from jkv.text.replies.plan import ReplyPlan


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What a front end must know to build valid requests."""

    model: str
    folder: str  # local; holds the tokenizer and generation config
    vocab_size: int  # ids below this are valid: the tokenizer and the embedding table both have them
    eos_token_ids: tuple[int, ...]
    max_model_len: int  # prompt plus output; already capped at what the pool can hold
    device: str
    kernels: dict[str, str]
    options: EngineOptions  # with every default filled in
    fingerprint: str  # changes with the weights, the tokenizer and options that change the output


@dataclass(frozen=True, slots=True)
class Request:
    """A validated request. The engine trusts it."""

    id: int  # never reused, so a late event or abort cannot reach another request
    prompt: list[int]
    params: SamplingParams
    max_tokens: int  # fits max_model_len
    stop_token_ids: frozenset[int]  # the caller's, and the model's unless it ignores them
    salt: bytes = b""  # the caller's salt and identity
    priority: int = 0  # lower runs first
    grammar: str | None = None  # for llguidance
    score_from: int = 1  # prompt tokens before this position need no logprob, so they may come from the cache
    owner: str = ""  # keys share the engine equally
    # Only the front end reads these two.
    reply: "ReplyPlan | None" = None  # for a chat
    truncated_tokens: int = 0


class PromptReport(NamedTuple):
    cached_tokens: int
    logprobs: list[float | None] | None = None
    top_logprobs: list[TopLogprobs | None] | None = None
    queue_seconds: float = 0.0


class Event(NamedTuple):
    """New tokens of one sample. Each of a request's samples or beams ends with a `finish_reason`.

    The request's first event carries `prompt`. An `error` ends the whole request. Beams arrive whole
    when the search ends, with `sample` as their rank. After an abort, nothing more is sent.
    """

    request_id: int
    sample: int
    token_ids: list[int]
    finish_reason: str | None = None  # "stop" (the last token is the stop token) or "length"
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    prompt: PromptReport | None = None
    error: Error | None = None


class Core(Protocol):
    """The engine as its loop sees it. Only one thread may call it."""

    info: EngineInfo

    def add(self, request: Request) -> None: ...

    def abort(self, request_id: int, sample: int | None = None) -> None:
        """Ends one sample or the whole request. An unknown id is ignored."""

    def has_work(self) -> bool: ...

    def step(self) -> list[Event]:
        """Starts a device step and returns the last one's events. If it raises, the engine is dead."""

    def pin(self, request: Request, seconds: float) -> None:
        """Adds a request for no tokens, whose whole pages then stay cached until `unpin(request.id)`.

        It ends with an event like any other; the error is `Overloaded` if pins would take too many pages.
        """

    def unpin(self, request_id: int) -> bool: ...

    def warm_up(self) -> None:
        """Compiles everything that any request could need."""

    def stats(self) -> dict[str, Any]: ...

    def close(self) -> None: ...
