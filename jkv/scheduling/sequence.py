"""Requests as the scheduler sees them. Other modules only read these."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jkv.cache.lease import Lease
from jkv.messages import Request

if TYPE_CHECKING:
    from jkv.scheduling.beams import BeamSearch
    from jkv.text.grammar.guides import Guide


class Status(enum.Enum):
    WAITING = enum.auto()  # in the queue, with no pages
    RUNNING = enum.auto()
    PAUSED = enum.auto()  # keeps its pages, but sits out until the host has acted on its last step
    SUSPENDED = enum.auto()  # has no pages and is not in the queue: it is new, or lost its pages while paused
    FINISHED = enum.auto()


@dataclass(slots=True, eq=False)
class ParentRequest:
    """A request with its unfinished samples or beams."""

    request: Request
    arrival: int
    scored: int  # the prompt's logprobs before this position are not wanted, or have been scheduled
    search: BeamSearch | None = None
    pin_seconds: float = 0
    live: list[Sequence] = field(default_factory=list)
    spawned: int = 0
    prefilled: bool = False  # the prompt has been computed once

    @property
    def unscored(self) -> bool:
        return self.request.params.prompt_logprobs is not None and self.scored < len(self.request.prompt)


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample or beam."""

    parent: ParentRequest
    index: int
    rank: tuple[int, int, int]  # the lowest runs first and is preempted last
    tokens: list[int]  # those that the host knows
    lease: Lease
    limit: int  # the length at which it ends
    guide: Guide | None = None
    status: Status = Status.SUSPENDED
    in_flight: int = 0  # the most tokens that steps on the device can add: their drafts, and one draw each
    new_to_row: bool = False  # the device has yet to get its sampling options

    @property
    def length(self) -> int:
        """Once the steps in flight have returned, if they accept every draft."""
        return len(self.tokens) + self.in_flight
