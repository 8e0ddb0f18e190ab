"""The one owner of sequences: `schedule` decides what a step computes, and `commit` applies its results.

With speculation, `take_drafts` completes a plan between the two.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable
from operator import attrgetter

from jkv.cache.lease import Lease
from jkv.cache.manager import CacheManager
from jkv.cache.pins import Pins
from jkv.cache.sparse import SparseContexts
from jkv.errors import Error, GenerationError, Overloaded
from jkv.messages import Request
from jkv.scheduling.beams import BeamSearch, Path
from jkv.scheduling.reporter import Reporter
from jkv.scheduling.sequence import ParentRequest, Sequence, Status
from jkv.scheduling.step import DraftPlan, Segment, Speculation, StepPlan, StepResults, TokenLogprobs
from jkv.scheduling.waiting import WaitingQueue
from jkv.text.grammar import Matcher

WAITING, RUNNING, PAUSED, SUSPENDED, FINISHED = Status


class Scheduler:
    """Step N+1 is scheduled before step N is committed, so a result may find its sequence gone or preempted.

    The best-ranked sequence is never preempted for another, so none starves.
    """

    def __init__(
        self,
        cache: CacheManager,
        rows: int,
        budget: int,
        *,
        speculation: Speculation | None = None,
        sparse: SparseContexts | None = None,
        keep_preempted: Callable[[], bool] = lambda: True,
    ) -> None:
        """`budget` is the tokens of a step. `keep_preempted` says whether caching a victim's pages pays."""
        self.cache, self.pins, self.reporter = cache, Pins(cache), Reporter()
        self.parents: dict[int, ParentRequest] = {}
        self.running: list[Sequence] = []  # all that have pages, by rank
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self._budget, self._keep_preempted = budget, keep_preempted
        self._speculation, self._sparse = speculation, sparse
        self._free_rows = list(reversed(range(rows)))
        self._arrivals = itertools.count()
        self._starved: Sequence | None = None  # found no room in the last schedule

    def add(self, request: Request, matcher: Matcher | None = None, pin_seconds: float = 0) -> None:
        if pin_seconds:
            self.pins.check(len(request.prompt))
        search = BeamSearch(request) if request.params.beam_width > 1 else None
        parent = self.parents[request.id] = ParentRequest(
            request, next(self._arrivals), request.score_from, search, pin_seconds
        )
        self.reporter.open(request)
        self._start(self._spawn(parent, request.prompt, matcher))

    def abort(self, request_id: int, sample: int | None = None) -> None:
        if sample is None:
            self.pins.release(request_id)
        if parent := self.parents.get(request_id):
            for seq in [seq for seq in parent.live if sample in (None, seq.index)]:
                self._finish(seq)

    # Before a step.

    def schedule(self) -> StepPlan:
        """Spends the budget on running decodes, then chunks of prompts, then new requests, then drafts."""
        segments: list[Segment] = []
        preemptions = self.preemptions
        starved, self._starved = self._starved, None
        # A later or less urgent request makes way for one that found no room.
        if (
            starved
            and starved.status is WAITING
            and self.running
            and starved.rank[:2] < self.running[-1].rank[:2]
        ):
            self._preempt(self.running[-1])
        prefills = self._schedule_decodes(segments)
        budget = self._budget - len(segments)
        for seq in prefills:
            if budget and seq.status is RUNNING and not self._starved:
                budget -= self._schedule_chunk(seq, budget, segments)
        if preemptions == self.preemptions:
            budget = self._admit(budget, segments)
        drafts = self._reserve_drafts(segments, budget)
        for segment in segments:
            if segment.leaving is not None or (segment.seq.parent.search and segment.samples):
                segment.seq.status = PAUSED
        return StepPlan(segments, *self.cache.drain(), drafts)

    def take_drafts(self, plan: StepPlan, drafts: dict[Segment, tuple[int, ...]]) -> None:
        """Completes a plan with what the device drafted. The step before it must have been committed."""
        for segment in plan.segments:
            seq = segment.seq
            if segment.provisional:
                segment.start, segment.provisional = len(seq.tokens) - 1, False
            if segment.draft_slots:
                segment.drafts = drafts.get(segment, ())
                seq.in_flight += len(segment.drafts)
                if seq.status is RUNNING:
                    self.cache.shrink(seq.lease, segment.draft_slots - len(segment.drafts))

    def unblock(self) -> bool:
        """After an empty schedule with no step in flight: makes room, or ends a sequence that cannot fit.

        False if nothing lacks room, so that the engine only waits for a grammar or for pages from disk.
        """
        if not (seq := self._starved):
            return False
        if others := [other for other in self.running if other is not seq]:
            self._preempt(others[-1])
        elif self.reporter.has_reported(seq.parent.request):  # what the caller has had stands
            self.reporter.generated(seq.parent.request, seq.index, [], "length")
            self._finish(seq)
        else:
            self._end(
                seq.parent,
                Overloaded(f"this request does not fit the pool while pins hold {self.pins.pages} pages"),
            )
        return True

    def _schedule_decodes(self, segments: list[Segment]) -> list[Sequence]:
        """Schedules the sequences with one token to compute, and returns those with more."""
        prefills, grow = [], self.cache.grow
        for seq in self.running.copy():
            length = len(seq.tokens) + seq.in_flight
            if seq.status is not RUNNING or (seq.in_flight and length >= seq.limit):
                continue
            if length - seq.lease.computed > 1:
                prefills.append(seq)
            elif length > seq.lease.computed and len(segments) < self._budget:
                while not grow(seq.lease, 1):
                    if len(self.running) == 1:
                        self._starved = seq
                        break
                    self._preempt(self._victim(seq))
                    if seq.status is not RUNNING:
                        break
                else:
                    segments.append(self._segment(seq, 1))
        return prefills

    def _victim(self, seq: Sequence) -> Sequence:
        """The worst-ranked sequence. If that is `seq`, a beam that only waits for it goes first."""
        if self.running[-1] is not seq:
            return self.running[-1]
        return next((other for other in seq.parent.live if other.status is PAUSED), seq)

    def _schedule_chunk(self, seq: Sequence, budget: int, segments: list[Segment]) -> int:
        wanted = min(seq.length - seq.lease.computed, budget)
        if self._sparse:
            wanted = min(wanted, self._sparse.most_tokens(seq.lease, seq.length))
        # A sparse or windowed chunk takes more pages than it will keep, so it leaves some for the decodes.
        spare = (
            len(self.running) - 1
            if wanted > 1 and (self._sparse or self.cache.passes_a_window(seq.length))
            else 0
        )
        count = self.cache.grow(seq.lease, wanted, spare)
        if count < wanted:
            self._starved = seq
        if count:
            segments.append(self._segment(seq, count))
        return count

    def _segment(self, seq: Sequence, count: int) -> Segment:
        """For the `count` slots that the sequence has just taken."""
        lease, parent = seq.lease, seq.parent
        assert lease.row is not None
        end = lease.computed
        samples = end == len(seq.tokens) + seq.in_flight < seq.limit
        segment = Segment(seq, lease.row, end - count, count, samples, seq.new_to_row)
        segment.provisional = seq.in_flight > 1
        seq.in_flight += samples
        seq.new_to_row = False
        if not parent.prefilled and parent.unscored:
            segment.scores = range(parent.scored, min(end + 1, len(parent.request.prompt)))
            parent.scored += len(segment.scores)
        if self._sparse:
            segment.skipped, segment.leaving = lease.skipped, self._sparse.leaving(lease)
        return segment

    def _admit(self, budget: int, segments: list[Segment]) -> int:
        passed: list[Sequence] = []
        while budget and self.waiting and not self._starved and len(passed) <= len(self._free_rows):
            seq = self.waiting.first()
            if not (self._free_rows and self.cache.pool.available):
                self._starved = seq
            elif self._fork(seq) or self._open(seq):
                self.waiting.remove(seq)
                budget -= self._schedule_chunk(seq, budget, segments)
            elif not self._starved:
                self.waiting.remove(seq)  # its prefix is on its way, so others may pass
                passed.append(seq)
        for seq in passed:
            self.waiting.add(seq)
        return budget

    def _open(self, seq: Sequence) -> bool:
        parent, cache = seq.parent, self.cache
        # A token's logits come from computing the one before it.
        hit = cache.find(seq.lease, (parent.scored if parent.unscored else seq.length) - 1)
        if hit is None:
            return False
        # The running sequences keep some room to grow, or the newcomer would be preempted at once.
        spare = min(len(self.running), cache.pool.size // cache.grouping.tables // 32)
        if not cache.fits(
            hit, min(seq.length, self._sparse.most_held) if self._sparse else seq.length, spare
        ):
            self._starved = seq
            return False
        cache.open(seq.lease, self._free_rows[-1], hit)
        by_tier = {tier: count * cache.page_size for tier, count in hit.columns_by_tier().items()}
        self.reporter.admitted(parent.request, hit.tokens, Counter(by_tier))
        self._run(seq)
        return True

    def _fork(self, seq: Sequence) -> bool:
        """Starts a sample or beam on a sibling's pages. A sparse context's pages change, so it lends none."""
        donors = [] if self._sparse else [other for other in seq.parent.live if other.lease.written]
        if not donors:
            return False
        shared, donor = max(((_shared_tokens(seq, other), other) for other in donors), key=lambda x: x[0])
        if not self.cache.fork(seq.lease, self._free_rows[-1], donor.lease, shared):
            return False
        self._run(seq)
        return True

    def _reserve_drafts(self, segments: list[Segment], room: int) -> DraftPlan | None:
        """Drafts get what is left of the budget and the pool. They preempt nobody."""
        if not (self._speculation and room):
            return None
        decodes = [
            each for each in segments if each.samples and each.count == 1 and not each.seq.parent.search
        ]
        plan = self._speculation.plan(decodes, self._budget - room, room) if decodes else None
        for segment, wanted in zip(plan.segments, plan.wanted, strict=True) if plan else ():
            lease = segment.seq.lease
            if wanted := min(wanted, segment.seq.limit - lease.computed - 1):
                segment.draft_slots = self.cache.grow(lease, wanted, spare=len(self.running) - 1)
        return plan

    # After a step.

    def commit(self, plan: StepPlan, results: StepResults) -> None:
        for segment, error in results.failures:
            self._end(segment.seq.parent, error)
        for segment, score in results.scores:
            if segment.seq.status is not FINISHED:
                self.reporter.scored(segment.seq.parent.request, score)
        for segment in plan.segments:
            seq, written = segment.seq, segment.start + segment.count
            if seq.lease.row is not None:
                self.cache.confirm(seq.lease, written)
            if segment.leaving is not None:
                if self._sparse and seq.status is PAUSED:
                    self._sparse.after_step(seq.lease, *results.sparse[segment])
                self._resume(seq)
            if not seq.parent.prefilled and seq.status is not FINISHED and written == len(seq.tokens):
                self._prompt_done(seq, segment.samples)
        for segment, accepted, token in results.draws:
            seq, logprobs = segment.seq, results.logprobs.get(segment)
            seq.in_flight -= 1 + len(segment.drafts)
            if seq.status is FINISHED:
                continue
            if seq.parent.search and logprobs:
                self._advance_beams(seq.parent, seq.parent.search.report(seq, logprobs[0].top))
            else:
                self._append(segment, [*segment.drafts[:accepted], token], logprobs)

    def _prompt_done(self, seq: Sequence, samples: bool) -> None:
        parent, request = seq.parent, seq.parent.request
        if parent.pin_seconds:
            if seq.status is not RUNNING:  # it was preempted meanwhile, so it will run again
                return
            try:
                self.pins.hold(request.id, seq.lease, parent.pin_seconds)
            except Overloaded as error:
                return self._end(parent, error)
        parent.prefilled = True
        self.reporter.prefilled(request)
        if samples:
            for _ in range(request.params.n - 1):
                self._start(self._spawn(parent, seq.tokens, seq.matcher and seq.matcher.copy()))
        else:
            for sample in range(request.params.n):
                self.reporter.generated(request, sample, [], "length")
            self._finish(seq)

    def _append(self, segment: Segment, tokens: list[int], logprobs: list[TokenLogprobs] | None) -> None:
        """Adds the tokens up to the first that ends the sequence."""
        seq, request, reason = segment.seq, segment.seq.parent.request, None
        if segment.drafts and self._speculation:
            accepted = len(tokens) - 1
            self._speculation.verified(segment, accepted)
            if seq.status is RUNNING:
                self.cache.shrink(seq.lease, len(segment.drafts) - accepted)
        for token in tokens:
            if token in request.stop_token_ids:
                tokens, reason = tokens[: tokens.index(token) + 1], "stop"
                break
            if seq.matcher:
                try:
                    seq.matcher.advance(token)
                except GenerationError as error:
                    return self._end(seq.parent, error)
        seq.tokens += tokens
        reason = reason or ("length" if len(seq.tokens) == seq.limit else None)
        self.reporter.generated(request, seq.index, tokens, reason, logprobs)
        if reason:
            if seq.status is RUNNING:  # no later step will confirm the drafts that it has just accepted
                self.cache.confirm(seq.lease, len(seq.tokens) - 1)
            self._finish(seq)

    def _advance_beams(self, parent: ParentRequest, chosen: list[tuple[Sequence, Path]] | None) -> None:
        """`chosen` has each new beam with its source. It is None until all beams have reported."""
        search = parent.search
        if search is None or chosen is None:
            return
        if not chosen:
            for rank, (tokens, reason, logprobs) in enumerate(search.outputs()):
                self.reporter.generated(parent.request, rank, tokens, reason, logprobs, draws=len(tokens))
            return self._end(parent)
        sources = {source for source, _ in chosen}
        dropped = [seq for seq in parent.live if seq not in sources]
        beams: dict[Sequence, Path] = {}
        for source, path in chosen:
            beam = source
            if (
                source in beams and dropped
            ):  # a dropped beam already has most of the source's tokens and pages
                beam = dropped.pop()
                self._redirect(beam, source, search.common_tokens(beam, source))
            elif source in beams:
                beam = self._spawn(parent, source.tokens)
            beams[beam] = path
        search.paths = beams
        for seq in dropped:
            self._finish(seq, keep=False)
        for beam, path in beams.items():
            beam.tokens.append(path.token)
        for beam in beams:
            self._resume(beam)

    def _redirect(self, beam: Sequence, source: Sequence, common: int) -> None:
        beam.tokens[common:] = source.tokens[common:]
        if beam.status is PAUSED and source.status is SUSPENDED:
            self._release(beam, keep=False)
            beam.status = SUSPENDED
        self.cache.follow(beam.lease, source.lease, common)

    # Changes of status.

    def _spawn(self, parent: ParentRequest, tokens: list[int], matcher: Matcher | None = None) -> Sequence:
        request, index, tokens = parent.request, parent.spawned, list(tokens)
        # A pin must serve hits on its own prompt, which end on the page boundary before its last token.
        lease = Lease(tokens, request.salt, lookback=self.cache.page_size if parent.pin_seconds else 1)
        rank, limit = (request.priority, parent.arrival, index), len(request.prompt) + request.max_tokens
        parent.spawned += 1
        parent.live.append(Sequence(parent, index, rank, tokens, lease, limit, matcher, SUSPENDED))
        return parent.live[-1]

    def _start(self, seq: Sequence) -> None:
        """Runs a sequence on a sibling's pages if it can, or else queues it."""
        if not (self._free_rows and self._fork(seq)):
            seq.status = WAITING
            self.waiting.add(seq)

    def _run(self, seq: Sequence) -> None:
        self._free_rows.pop()
        seq.status, seq.new_to_row = RUNNING, True
        bisect.insort(self.running, seq, key=attrgetter("rank"))

    def _resume(self, seq: Sequence) -> None:
        if seq.status is PAUSED:
            seq.status = RUNNING
        elif seq.status is SUSPENDED:
            self._start(seq)

    def _preempt(self, seq: Sequence) -> None:
        self.preemptions += 1
        self._release(seq, self._keep_preempted())
        if seq.status is PAUSED:
            seq.status = SUSPENDED
        else:
            seq.status = WAITING
            self.waiting.add(seq)

    def _finish(self, seq: Sequence, keep: bool = True) -> None:
        self.waiting.remove(seq)
        self._release(seq, keep)
        seq.status = FINISHED
        seq.parent.live.remove(seq)
        if not seq.parent.live:
            del self.parents[seq.parent.request.id]
            self.reporter.close(seq.parent.request)

    def _end(self, parent: ParentRequest, error: Error | None = None) -> None:
        if error and parent.live:
            self.reporter.failed(parent.request.id, error)
        for seq in parent.live.copy():
            self._finish(seq)

    def _release(self, seq: Sequence, keep: bool) -> None:
        if seq.lease.row is None:
            return
        if self._speculation:
            self._speculation.release(seq)
        if self._sparse:
            self._sparse.release(seq.lease)
        self._free_rows.append(seq.lease.row)
        self.running.remove(seq)
        self.cache.close(seq.lease, keep)


def _shared_tokens(seq: Sequence, donor: Sequence) -> int:
    most = min(donor.lease.written, seq.length - 1)
    count = min(len(seq.parent.request.prompt), most)
    while count < most and seq.tokens[count] == donor.tokens[count]:
        count += 1
    return count
