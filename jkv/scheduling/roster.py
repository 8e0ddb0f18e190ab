"""The live sequences, and each change of their status, with the row and the pages that go with it."""

from collections.abc import Callable

from jkv.cache.lease import Lease
from jkv.cache.manager import CacheManager
from jkv.cache.sparse import SparseContexts
from jkv.errors import Error
from jkv.messages import Request
from jkv.scheduling.beams import BeamSearch
from jkv.scheduling.reporter import Reporter
from jkv.scheduling.sequence import ParentRequest, Sequence, Status
from jkv.scheduling.shares import Shares
from jkv.scheduling.step import Speculation
from jkv.text.grammar.guides import Guide

WAITING, RUNNING, PAUSED, SUSPENDED, FINISHED = Status


class Roster:
    """It decides nothing: the scheduler says who runs, and a commit says who has finished."""

    def __init__(
        self,
        cache: CacheManager,
        shares: Shares,
        speculation: Speculation | None,
        sparse: SparseContexts | None,
        keep_preempted: Callable[[], bool],
    ) -> None:
        self.cache, self.shares, self.reporter = cache, shares, Reporter()
        self.parents: dict[int, ParentRequest] = {}
        self.free_rows = list(reversed(range(shares.rows)))
        self.preemptions = 0
        self._speculation, self._sparse, self._keep_preempted = speculation, sparse, keep_preempted

    def add(self, request: Request, guide: Guide | None, pin_seconds: float) -> None:
        search = BeamSearch(request) if request.params.beam_width > 1 else None
        parent = self.parents[request.id] = ParentRequest(
            request, self.shares.arrival(), request.score_from, search, pin_seconds
        )
        self.reporter.open(request)
        self.start(self.spawn(parent, request.prompt, guide))

    def spawn(self, parent: ParentRequest, tokens: list[int], guide: Guide | None = None) -> Sequence:
        request, index, tokens = parent.request, parent.spawned, list(tokens)
        # A pin must serve hits on its own prompt, which end on the page boundary before its last token.
        lease = Lease(tokens, request.salt, lookback=self.cache.page_size if parent.pin_seconds else 1)
        rank, limit = (request.priority, parent.arrival, index), len(request.prompt) + request.max_tokens
        parent.spawned += 1
        parent.live.append(Sequence(parent, index, rank, tokens, lease, limit, guide))
        return parent.live[-1]

    def start(self, seq: Sequence) -> None:
        """Runs a sequence on a sibling's pages if it can, or else queues it."""
        if not (self.free_rows and self.fork(seq)):
            seq.status = WAITING
            self.shares.enqueue(seq)

    def fork(self, seq: Sequence) -> bool:
        """Starts a sample or beam on a sibling's pages. A sparse context's pages change, so it lends none."""
        shared, donor = -1, None
        for other in () if self._sparse else seq.parent.live:
            if other.lease.written and (count := _shared_tokens(seq, other)) > shared:
                shared, donor = count, other
                if shared == seq.length - 1:  # none can give more, and comparing long outputs is slow
                    break
        if not (donor and self.cache.fork(seq.lease, self.free_rows[-1], donor.lease, shared)):
            return False
        self.run(seq)
        return True

    def run(self, seq: Sequence) -> None:
        self.free_rows.pop()
        seq.status, seq.new_to_row = RUNNING, True
        self.shares.run(seq)

    def pause(self, seq: Sequence) -> None:
        seq.status = PAUSED

    def resume(self, seq: Sequence) -> None:
        if seq.status is PAUSED:
            seq.status = RUNNING
        elif seq.status is SUSPENDED:
            self.start(seq)

    def preempt(self, seq: Sequence) -> None:
        self.preemptions += 1
        self._release(seq, self._keep_preempted())
        if seq.status is PAUSED:
            seq.status = SUSPENDED
        else:
            seq.status = WAITING
            self.shares.enqueue(seq)

    def finish(self, seq: Sequence, keep: bool = True) -> None:
        if seq.status is WAITING:
            self.shares.dequeue(seq)
        if seq.guide:
            seq.guide.close()
        self._release(seq, keep)
        seq.status = FINISHED
        seq.parent.live.remove(seq)
        if not seq.parent.live:
            del self.parents[seq.parent.request.id]
            self.reporter.close(seq.parent.request)

    def end(self, parent: ParentRequest, error: Error | None = None) -> None:
        if error and parent.live:
            self.reporter.failed(parent.request.id, error)
        for seq in parent.live.copy():
            self.finish(seq)

    def redirect(self, beam: Sequence, source: Sequence, common: int) -> None:
        """Makes a beam a copy of another. Their first `common` tokens are the same already."""
        beam.tokens[common:] = source.tokens[common:]
        if beam.status is PAUSED and source.status is SUSPENDED:
            self._release(beam, keep=False)
            beam.status = SUSPENDED
        self.cache.follow(beam.lease, source.lease, common)

    def _release(self, seq: Sequence, keep: bool) -> None:
        if seq.lease.row is None:
            return
        if self._speculation:
            self._speculation.release(seq)
        if self._sparse:
            self._sparse.release(seq.lease)
        self.free_rows.append(seq.lease.row)
        self.shares.release(seq)
        self.cache.close(seq.lease, keep)


def _shared_tokens(seq: Sequence, donor: Sequence) -> int:
    most = min(donor.lease.written, seq.length - 1)
    count = min(len(seq.parent.request.prompt), most)
    while count < most and seq.tokens[count] == donor.tokens[count]:
        count += 1
    return count
