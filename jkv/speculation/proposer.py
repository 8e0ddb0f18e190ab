"""What every source of drafts offers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jkv.runtime.commands import LONGEST_MATCH
from jkv.scheduling.sequence import Sequence
from jkv.scheduling.step import DraftPlan, Segment

CONFIDENCES = LONGEST_MATCH + 1
"""Acceptance is measured apart for each level of confidence. At level 0 a proposer has nothing to draft."""


class Proposals(NamedTuple):
    drafts: dict[Segment, tuple[int, ...]]
    confidences: dict[Segment, int]
    seconds: float = 0.0  # for which the proposer kept the device busy


class Proposer(Protocol):
    """It drafts on the device, into the token history, so that it need not wait for the step in flight."""

    confidences: range  # the levels that it can report

    def setup_seconds(self, seq: Sequence) -> float:
        """The time that it must spend once, before its first draft for this sequence."""

    def seconds_per_round(self, seqs: int) -> float:
        """The time to draft one token for each of this many sequences."""

    def propose(self, plan: DraftPlan) -> Callable[[float], Proposals]:
        """Starts drafting, and returns a function that waits for the drafts.

        That function takes the time at which the device finished the step before.
        """

    def rejected(self, seq: Sequence, count: int) -> None:
        """The target has turned down the last `count` drafts."""

    def release(self, seq: Sequence) -> None: ...
