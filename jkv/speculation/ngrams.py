"""The proposer that drafts what followed the same text earlier. Its confidence is the length of the match."""

from collections.abc import Callable

import jax
import numpy as np

from jkv.runtime.batch_builder import BatchBuilder
from jkv.runtime.device import Device
from jkv.scheduling.sequence import Sequence
from jkv.scheduling.step import DraftPlan
from jkv.speculation.proposer import CONFIDENCES, Proposals


class NgramProposer:
    confidences = range(CONFIDENCES)

    def __init__(self, device: Device, builder: BatchBuilder) -> None:
        self._device, self._builder = device, builder

    def setup_seconds(self, seq: Sequence) -> float:
        return 0.0

    def seconds_per_round(self, seqs: int) -> float:
        return 0.0

    def propose(self, plan: DraftPlan) -> Callable[[float], Proposals]:
        found = self._device.run("target", self._builder.find_ngrams(plan))
        jax.copy_to_host_async(found)

        def wait(since: float) -> Proposals:
            rows = dict(zip(plan.segments, np.asarray(found).tolist(), strict=False))
            drafts = {segment: tuple(row[2 : 2 + row[1]]) for segment, row in rows.items() if row[1]}
            return Proposals(drafts, {segment: row[0] for segment, row in rows.items()})

        return wait

    def rejected(self, seq: Sequence, count: int) -> None:
        """It keeps nothing between steps."""

    def release(self, seq: Sequence) -> None:
        """It keeps nothing between steps."""
