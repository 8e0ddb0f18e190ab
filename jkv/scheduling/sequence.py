"""Requests as the scheduler sees them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jkv.cache.lease import Lease
from jkv.messages import Request
from jkv.results import TopLogprobs


@dataclass(slots=True, eq=False)
class Group:
    """A request with its unfinished samples or beams."""

    request: Request
    arrival: int
    live: list["Sequence"] = field(default_factory=list)
    cached_tokens: int | None = None  # set on first admission
    scored: int = 0  # prompt tokens after the first whose logprobs a step was asked for
    hit_tokens: Counter[str] = field(default_factory=Counter)  # of that admission, by tier
    prompt_logprobs: list[float | None] = field(init=False)
    prompt_top_logprobs: list[TopLogprobs | None] = field(init=False)
    started: bool = False  # the prompt has been computed once
    reported: bool = False  # the caller has had the prompt's report
    search: Any = None
    on_loaded: Callable[[Lease], None] | None = None  # pins the prompt
    _members: int = 0

    def __post_init__(self) -> None:
        skipped = self.request.score_from
        self.scored = skipped - 1
        self.prompt_logprobs, self.prompt_top_logprobs = [None] * skipped, [None] * skipped

    @property
    def unscored(self) -> bool:
        return self.request.params.prompt_logprobs is not None and self.scored < len(self.request.prompt) - 1

    def spawn(self, tokens: list[int]) -> "Sequence":
        """Adds a sample or beam that starts with `tokens`."""
        request = self.request
        seq = Sequence(
            group=self,
            index=self._members,
            rank=(request.priority, self.arrival, self._members),
            tokens=tokens,
            lease=Lease(tokens, request.salt),
            goal=len(tokens),
            limit=len(request.prompt) + request.max_tokens,
        )
        self._members += 1
        self.live.append(seq)
        return seq


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample or beam. It has `goal - lease.computed` tokens still to compute."""

    group: Group
    index: int
    rank: tuple[int, int, int]  # the lowest runs first and is preempted last
    tokens: list[int]
    lease: Lease
    goal: int  # one more than `tokens` holds while a sampled token is still on the device
    limit: int
    queued: bool = False
    held: bool = False  # a beam that waits for the others
    finished: bool = False
    matcher: Any = None


@dataclass(slots=True)
class Work:
    """One sequence's share of a step: `count` tokens from `start`, then any drafts."""

    seq: Sequence
    lease: Lease
    start: int
    count: int
    samples: bool
    drafts: tuple[int, ...] = ()
