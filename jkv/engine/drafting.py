"""The proposer that runs a draft model, on a paged cache of its own."""

import time

import numpy as np

from jkv.cache.lease import Lease
from jkv.cache.paged import PagedCache
from jkv.engine.feeder import Drawn, Feeder
from jkv.runtime.commands import NOT_FINITE
from jkv.runtime.device import Device
from jkv.scheduling.proposers import Offer
from jkv.scheduling.sequence import Sequence, Work
from jkv.scheduling.timing import StepTimes


class DraftProposer:
    """It catches up with a sequence only when asked to draft, so it costs nothing while it is not."""

    def __init__(self, device: Device, cache: PagedCache, max_len: int) -> None:
        self.cache = cache
        self._device, self._max_len = device, max_len
        self._feeder = Feeder(device, 1)
        self._times = StepTimes()
        self._leases: dict[Sequence, Lease] = {}
        self._drafted: dict[Sequence, list[int]] = {}

    def offer(self, seq: Sequence, most: int) -> Offer:
        behind = len(seq.tokens) - (self._leases[seq].computed if seq in self._leases else 0)
        setup = float(self._times.estimate(behind)) if behind > 2 else 0.0
        return Offer(max(min(most, self._max_len - len(seq.tokens)), 0), setup_seconds=setup)

    def seconds_per_round(self, seqs: int) -> float:
        return float(self._times.estimate(seqs))

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        goals = {seq: len(seq.tokens) for seq in wanted if self._resume(seq)}
        drafts: dict[Sequence, list[int]] = {seq: [] for seq in goals}
        self._drafted |= drafts
        rounds: list[tuple[int, list[Drawn]]] = []
        start, compiles = time.perf_counter(), self._device.compiles
        # Each round's token feeds the next on the device, so the host only waits at the end.
        while works := self._round(goals, wanted):
            _, ends = self._feeder.forward(works, self.cache.drain()[1])
            rounds.append((sum(work.count for work in works), self._feeder.sample(works, ends)))
            for work in works:
                self.cache.confirm(work.lease, min(work.lease.computed, len(work.seq.tokens)))
        for _, draws in rounds:
            for drawn in draws:
                for work, (_, token) in zip(
                    drawn.works, np.asarray(drawn.result.outcome).tolist(), strict=False
                ):
                    drafts[work.seq].append(token)
        if rounds and compiles == self._device.compiles:
            tokens = sum(count for count, _ in rounds)
            parts = len(rounds) if tokens <= 2 * len(wanted) * len(rounds) else 1
            self._times.record(tokens // parts, (time.perf_counter() - start) / parts)
        return {seq: d[: d.index(NOT_FINITE)] if NOT_FINITE in d else d for seq, d in drafts.items()}

    def _resume(self, seq: Sequence) -> bool:
        """Keeps the drafts that the target accepted, or opens a lease. False if the pool is full."""
        if lease := self._leases.get(seq):
            valid = lease.written
            for drafted, token in zip(self._drafted[seq], seq.tokens[valid:], strict=False):
                if drafted != token:
                    break
                valid += 1
            self.cache.rewind(lease, min(valid, lease.computed, len(seq.tokens) - 1))
            return True
        lease = Lease(seq.tokens, seq.lease.salt)
        hit = self.cache.find(lease, len(seq.tokens) - 1, wait=False)
        if hit is None or seq.lease.row is None or not self.cache.fits(hit, len(seq.tokens)):
            return False
        self.cache.open(lease, seq.lease.row, hit)
        self._leases[seq] = lease
        return True

    def _round(self, goals: dict[Sequence, int], wanted: dict[Sequence, int]) -> list[Work]:
        works, budget = [], self._feeder.layout.tokens
        for seq, goal in goals.items():
            lease = self._leases[seq]
            start = lease.computed
            if budget and start < goal and (count := self.cache.grow(lease, min(goal - start, budget))):
                budget -= count
                works.append(Work(seq, lease, start, count, start + count == goal))
                if start + count == goal < len(seq.tokens) + wanted[seq] - 1:
                    goals[seq] += 1
        return works

    def release(self, seq: Sequence) -> None:
        if seq in self._leases:
            self.cache.close(self._leases.pop(seq))
            del self._drafted[seq]
