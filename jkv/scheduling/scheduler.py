"""Decides what each step computes: running decodes, then chunks of prompts, then new requests."""

import bisect
import heapq
from collections.abc import Callable
from operator import attrgetter

from jkv.cache.paged import PagedCache
from jkv.scheduling.sequence import Sequence, Work


class Scheduler:
    """The best-ranked sequence is never preempted for another, so none starves."""

    def __init__(self, cache: PagedCache, max_seqs: int, budget: int) -> None:
        self.cache = cache
        self.budget = budget
        self.running: list[Sequence] = []  # by rank
        self.waiting = 0
        self.preemptions = 0
        # Set by the features that need them.
        self.sharing = True
        self.most_tokens: Callable[[Sequence], int] = lambda seq: budget
        self.keep_preempted: Callable[[], bool] = lambda: True
        self.on_release: Callable[[Sequence], None] = lambda seq: None
        self._queue: list[tuple[tuple[int, int, int], Sequence]] = []  # stale entries are dropped when met
        self._rows = list(reversed(range(max_seqs)))
        self._starved: Sequence | None = None

    def add(self, seq: Sequence) -> None:
        """Starts a sequence on a running sibling's pages if it can, or else queues it."""
        if seq.lease.row is None and not seq.queued and not (self._rows and self._fork(seq)):
            self._enqueue(seq)

    def finish(self, seq: Sequence, keep: bool = True) -> None:
        """Ends a sequence wherever it is. A step in flight may still name it."""
        seq.finished = True
        seq.group.live.remove(seq)
        self._dequeue(seq)
        self._release(seq, keep)

    def hold(self, seq: Sequence) -> None:
        """Keeps a sequence out of the queue until it is added again."""
        seq.held = True
        self._dequeue(seq)

    def redirect(self, seq: Sequence, donor: Sequence, common: int) -> None:
        """Makes a held beam a copy of another, from which it differs after `common` tokens."""
        seq.tokens[common:] = donor.tokens[common:]
        if seq.lease.row is not None and donor.lease.row is not None:
            self.cache.follow(seq.lease, donor.lease, common)
        else:
            self._release(seq, keep=False)
            del seq.lease.keys[common // self.cache.page_size :]

    def schedule(self) -> list[Work]:
        works: list[Work] = []
        preemptions = self.preemptions
        blocked, self._starved = self._starved, None
        # A later or less urgent request makes way for one that found no room.
        if blocked and blocked.queued and self.running and blocked.rank[:2] < self.running[-1].rank[:2]:
            self._preempt(self.running[-1])
        prefills = self._decodes(works)
        budget = self.budget - len(works)
        for seq in prefills:
            if budget and seq.lease.row is not None and not self._starved:
                budget -= self._chunk(seq, budget, works)
        if preemptions == self.preemptions:
            self._admit(budget, works)
        return works

    def unblock(self) -> Sequence | None:
        """After an empty schedule with no step in flight: makes room, or names a sequence that cannot fit."""
        others = [seq for seq in self.running if seq is not self._starved]
        if self._starved and others:
            self._preempt(others[-1])
            return None
        return self._starved

    def _decodes(self, works: list[Work]) -> list[Sequence]:
        """Schedules the sequences with one token to compute, and returns those with more."""
        prefills = []
        for seq in self.running:
            todo = seq.goal - seq.lease.computed
            if todo > 1:
                prefills.append(seq)
            elif todo and len(works) < self.budget:
                while not self.cache.grow(seq.lease, 1):
                    if len(self.running) == 1:
                        self._starved = seq
                        break
                    self._preempt(self._victim(seq))
                    if seq.lease.row is None:
                        break
                else:
                    works.append(self._work(seq, 1))
        return prefills

    def _victim(self, seq: Sequence) -> Sequence:
        """The worst-ranked sequence. If that is `seq`, a sibling that only waits for it goes first."""
        if self.running[-1] is not seq:
            return self.running[-1]
        return next((other for other in seq.group.live if other.held and other.lease.row is not None), seq)

    def _chunk(self, seq: Sequence, budget: int, works: list[Work]) -> int:
        wanted = min(seq.goal - seq.lease.computed, budget, self.most_tokens(seq))
        # Such a prompt can advance on a few pages, so it should not take those that decodes will need.
        spare = len(self.running) - 1 if self.cache.most_pages and wanted > 1 else 0
        count = self.cache.grow(seq.lease, wanted, spare)
        if count < wanted:
            self._starved = seq
        if count:
            works.append(self._work(seq, count))
        return count

    def _work(self, seq: Sequence, count: int) -> Work:
        end = seq.lease.computed
        samples = end == seq.goal < seq.limit
        # The next step can be planned before this token reaches the host. A beam's is chosen there.
        if samples and end + 1 < seq.limit and seq.group.search is None:
            seq.goal += 1
        return Work(seq, seq.lease, end - count, count, samples)

    def _admit(self, budget: int, works: list[Work]) -> None:
        passed: list[Sequence] = []
        while budget and self._queue and not self._starved and len(passed) <= len(self._rows):
            seq = self._queue[0][1]
            if not seq.queued:
                heapq.heappop(self._queue)
            elif not (self._rows and self.cache.pool.available):
                self._starved = seq
            elif self._fork(seq) or self._open(seq):
                self._dequeue(seq)
                budget -= self._chunk(seq, budget, works)
            elif not self._starved:
                self._dequeue(seq)  # its prefix is on its way, so others may pass
                passed.append(seq)
        for seq in passed:
            self._enqueue(seq)

    def _open(self, seq: Sequence) -> bool:
        group = seq.group
        # The last token is always computed, for its logits; so is any token that still needs a score.
        hit = self.cache.find(seq.lease, group.scored if group.unscored else seq.goal - 1)
        if hit is None:
            return False
        # Leaves the running sequences some room to grow, or the newcomer would be preempted at once.
        if not self.cache.fits(hit, seq.goal, spare=min(len(self.running), self.cache.pool.size // 32)):
            self._starved = seq
            return False
        self.cache.open(seq.lease, self._rows[-1], hit)
        if group.cached_tokens is None:
            group.cached_tokens = hit.tokens
            for tier, _ in hit.found.values():
                group.hit_tokens[tier] += self.cache.page_size
        self._run(seq)
        return True

    def _fork(self, seq: Sequence) -> bool:
        donors = [other for other in seq.group.live if other.lease.written] if self.sharing else []
        if not donors:
            return False
        shared, donor = max(((_shared_tokens(seq, other), other) for other in donors), key=lambda x: x[0])
        if not self.cache.fork(seq.lease, self._rows[-1], donor.lease, shared):
            return False
        self._run(seq)
        return True

    def _run(self, seq: Sequence) -> None:
        self._rows.pop()
        bisect.insort(self.running, seq, key=attrgetter("rank"))

    def _preempt(self, seq: Sequence) -> None:
        self.preemptions += 1
        self._release(seq, self.keep_preempted())
        if not seq.held:
            self._enqueue(seq)

    def _release(self, seq: Sequence, keep: bool) -> None:
        if seq.lease.row is not None:
            self.on_release(seq)
            self._rows.append(seq.lease.row)
            self.running.remove(seq)
            self.cache.close(seq.lease, keep)

    def _enqueue(self, seq: Sequence) -> None:
        seq.queued = True
        self.waiting += 1
        heapq.heappush(self._queue, (seq.rank, seq))

    def _dequeue(self, seq: Sequence) -> None:
        self.waiting -= seq.queued
        seq.queued = False
        while self._queue and not self._queue[0][1].queued:
            heapq.heappop(self._queue)


def _shared_tokens(seq: Sequence, donor: Sequence) -> int:
    most = min(donor.lease.written, seq.goal - 1)
    count = min(len(seq.group.request.prompt), most)
    while count < most and seq.tokens[count] == donor.tokens[count]:
        count += 1
    return count
