"""The proposer that runs a smaller model, on a paged cache of its own."""

import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

from jkv.cache.lease import Lease
from jkv.cache.manager import CacheManager
from jkv.runtime import commands as c
from jkv.runtime.batch_builder import BatchBuilder
from jkv.runtime.device import Device
from jkv.scheduling.sequence import Sequence
from jkv.scheduling.step import DraftPlan, Segment
from jkv.scheduling.timing import StepTimes, smoothed
from jkv.speculation.proposer import Proposals

_USUAL_LAG = 2  # tokens


class DraftCosts:
    """The draft model's times, as shares of the target's for as many tokens.

    It may sit idle for long, and a share stays true while the machine's speed drifts.
    """

    def __init__(self, target: StepTimes, share: float) -> None:
        """`share` is a first guess."""
        self._target = target
        self._round = self._catch_up = share

    def round(self, seqs: int) -> float:
        return self._round * float(self._target.estimate(seqs))

    def catch_up(self, tokens: int) -> float:
        return self._catch_up * float(self._target.estimate(tokens))

    def record(self, sizes: list[int], seqs: int, seconds: float) -> None:
        """Steps of these sizes, for this many sequences, took so long together."""
        if not self._target:
            return
        share = seconds / float(self._target.estimate(np.array(sizes)).sum())
        if max(sizes) > _USUAL_LAG * seqs:
            self._catch_up = smoothed(self._catch_up, share)
        else:
            self._round = smoothed(self._round, share)


class DraftModelProposer:
    """It catches up with a sequence only when asked to draft, so it costs nothing while it is not.

    After a step with drafts it is always two tokens behind, however many were accepted. So it can be planned
    as if all were, and the device moves its positions back, just as it does the target's.
    """

    confidences = range(6, 7)  # always as sure as a long match, so that it is given a try

    def __init__(
        self, device: Device, builder: BatchBuilder, cache: CacheManager, max_len: int, costs: DraftCosts
    ) -> None:
        self.cache = cache
        self._device, self._builder, self._max_len, self._costs = device, builder, max_len, costs
        self._leases: dict[Sequence, Lease] = {}

    def setup_seconds(self, seq: Sequence) -> float:
        behind = len(seq.tokens) - (self._leases[seq].computed if seq in self._leases else 0)
        return self._costs.catch_up(behind) if behind > _USUAL_LAG else 0.0

    def seconds_per_round(self, seqs: int) -> float:
        return self._costs.round(seqs)

    def propose(self, plan: DraftPlan) -> Callable[[float], Proposals]:
        wanted, room = {}, plan.room
        for segment in plan.segments:
            count = min(segment.draft_slots, room, self._max_len - segment.start - segment.count)
            if count > 0 and self._open(segment):
                wanted[segment], room = count, room - count
        drafted = dict.fromkeys(wanted, 0)
        draws: list[tuple[list[Segment], c.Sampled]] = []
        sizes, compiles = [], self._device.compiles
        # Each round's token feeds the next on the device, so the host waits for none of them.
        while own := self._schedule_round(
            {each: done for each, done in drafted.items() if done < wanted[each]}
        ):
            sizes.append(sum(each.count for each in own.values()))
            draws += self._run_round(own, drafted)

        def wait(since: float) -> Proposals:
            drafts = dict.fromkeys(wanted, tuple[int, ...]())
            for segments, sampled in draws:
                for segment, (_, token) in zip(segments, np.asarray(sampled.outcome).tolist(), strict=False):
                    drafts[segment] += (token,)
            seconds = time.perf_counter() - since
            if sizes and compiles == self._device.compiles:
                self._costs.record(sizes, len(wanted), seconds)
            return Proposals(drafts, dict.fromkeys(plan.segments, self.confidences[0]), seconds)

        return wait

    def rejected(self, seq: Sequence, count: int) -> None:
        if seq in self._leases:
            self.cache.shrink(self._leases[seq], count)

    def release(self, seq: Sequence) -> None:
        if seq in self._leases:
            self.cache.close(self._leases.pop(seq))

    def _open(self, segment: Segment) -> bool:
        """False if the pool has no room for the sequence."""
        seq = segment.seq
        if seq not in self._leases:
            lease = Lease(seq.tokens, seq.lease.salt)
            hit = self.cache.find(lease, len(seq.tokens) - 1, wait=False)
            if hit is None or not self.cache.fits(hit, segment.start + segment.count):
                return False
            self.cache.open(lease, segment.row, hit)
            self._leases[seq] = lease
        return True

    def _schedule_round(self, drafted: dict[Segment, int]) -> dict[Segment, Segment]:
        """For each of the target's segments, the draft model's own share of the next round."""
        own, budget = {}, self._builder.buckets.tokens
        for target, done in drafted.items():
            lease, end = self._leases[target.seq], target.start + target.count + done
            start = lease.computed
            if budget and (count := self.cache.grow(lease, min(end - start, budget))):
                budget -= count
                samples = start + count == end
                own[target] = Segment(
                    target.seq, target.row, start, count, samples, provisional=target.provisional
                )
        return own

    def _run_round(
        self, own: dict[Segment, Segment], drafted: dict[Segment, int]
    ) -> list[tuple[list[Segment], c.Sampled]]:
        for command in self._builder.forward(list(own.values()), self.cache.drain()[1]):
            self._device.run("draft", command)
        for segment in own.values():
            lease = self._leases[segment.seq]
            self.cache.confirm(lease, min(lease.computed, len(lease.tokens) - 1))
        ends = dict(zip(own, itertools.accumulate(each.count for each in own.values()), strict=True))
        if not (drawing := [target for target, each in own.items() if each.samples]):
            return []
        batch = self._builder.draft_sample(
            [own[each] for each in drawing],
            [ends[each] for each in drawing],
            [drafted[each] for each in drawing],
        )
        for target in drawing:
            drafted[target] += 1
        sampled = self._device.run("draft", batch)
        jax.copy_to_host_async(sampled.outcome)
        return [(drawing, sampled)]
