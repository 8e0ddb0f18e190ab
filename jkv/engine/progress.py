"""Applies what the device returned to the sequences, and says what callers should hear."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from jkv.engine.feeder import Drawn, Scored
from jkv.errors import Error, GenerationError
from jkv.messages import Event, PromptReport
from jkv.results import TopLogprobs
from jkv.runtime.commands import NOT_FINITE, Logprobs
from jkv.scheduling.beams import Path
from jkv.scheduling.scheduler import Scheduler
from jkv.scheduling.sequence import Group, Sequence, Work


class Progress:
    """Owns the requests in the engine. A result for a sequence that has ended meanwhile is dropped."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.groups: dict[int, Group] = {}
        self.events: list[Event] = []
        self.prompt_tokens = self.generated_tokens = self.draws = 0
        self.hit_tokens: Counter[str] = Counter()  # counted with prompt_tokens, so never more than those
        self.on_verified: Callable[[Work, int], None] = lambda work, accepted: None
        self._scheduler = scheduler
        self._cache = scheduler.cache

    def finish(self, seq: Sequence, keep: bool = True) -> None:
        self._scheduler.finish(seq, keep)
        if not seq.group.live:
            del self.groups[seq.group.request.id]

    def end(self, group: Group, error: Error | None = None) -> None:
        if error and group.live:
            self.events.append(Event(group.request.id, 0, [], error=error))
        for seq in list(group.live):
            self.finish(seq)

    def cut_short(self, seq: Sequence, error: Error) -> None:
        """Ends a sequence that cannot grow. If the caller has had output, that stands."""
        if seq.group.reported:
            self._emit(seq.group, seq.index, [], "length", [], [])
            self.finish(seq)
        else:
            self.end(seq.group, error)

    def apply(
        self, works: list[Work], ends: list[int], finite: np.ndarray, scores: list[Scored], draws: list[Drawn]
    ) -> None:
        if not finite.all():
            for work, end in zip(works, ends, strict=True):
                last = end - len(work.drafts)  # a draft that is rejected harms nobody
                if not finite[last - work.count : last].all():
                    self._not_finite(work.seq)
        for scored in scores:
            self._take_scores(scored)
        for work in works:
            seq, written = work.seq, work.start + work.count
            if work.lease.row is not None:
                self._cache.confirm(work.lease, written)
            if not seq.group.started and not seq.finished and written == len(seq.tokens):
                self._prompt_done(seq, work.samples)
        for drawn in draws:
            self._take_tokens(drawn)

    def _not_finite(self, seq: Sequence) -> None:
        self.end(seq.group, GenerationError("the model's output for this request is not finite"))

    def _take_scores(self, scored: Scored) -> None:
        logprobs = _fetch(scored.result)
        for row, (seq, value) in enumerate(zip(scored.seqs, logprobs.chosen.tolist(), strict=False)):
            if not np.isfinite(value):
                self._not_finite(seq)
            seq.group.prompt_logprobs.append(value)
            if count := seq.group.request.params.prompt_logprobs:
                seq.group.prompt_top_logprobs.append(_alternatives(logprobs, row, count))

    def _prompt_done(self, seq: Sequence, samples: bool) -> None:
        group = seq.group
        group.started = True
        self.prompt_tokens += len(seq.tokens)
        self.hit_tokens += group.hit_tokens
        if samples:
            for _ in range(group.request.params.n - 1):
                sibling = group.spawn(list(seq.tokens))
                sibling.matcher = seq.matcher and seq.matcher.copy()
                self._scheduler.add(sibling)
            return
        try:
            if group.on_loaded:
                group.on_loaded(seq.lease)
        except Error as error:
            self.end(group, error)
            return
        for sample in range(group.request.params.n):
            self._emit(group, sample, [], "length", [], [])
        self.finish(seq)

    def _take_tokens(self, drawn: Drawn) -> None:
        accepted, draws = np.asarray(drawn.result.outcome).T.tolist()
        width = len(drawn.result.logprobs.chosen) // len(draws)
        logprobs = None
        for row, work in enumerate(drawn.works):
            seq, token = work.seq, draws[row]
            if seq.finished:
                continue
            if token == NOT_FINITE:
                self._not_finite(seq)
                continue
            group = seq.group
            wanted = group.request.params.logprobs
            if logprobs is None and (group.search or wanted is not None):
                logprobs = _fetch(drawn.result.logprobs)
            if group.search:
                self._take_beam(seq, _alternatives(logprobs, row, None))
                continue
            tokens = [*work.drafts[: accepted[row]], token] if work.drafts else [token]
            try:
                reason = self._extend(work, tokens)
            except GenerationError as error:
                self.end(group, error)
                continue
            if logprobs is None or wanted is None:
                self._emit(group, seq.index, tokens, reason)
            else:
                rows = range(row * width, row * width + len(tokens))
                top = [_alternatives(logprobs, at, wanted) for at in rows]
                self._emit(group, seq.index, tokens, reason, logprobs.chosen[rows].tolist(), top)
            if reason:
                self.finish(seq)

    def _extend(self, work: Work, tokens: list[int]) -> str | None:
        """Appends the tokens up to the first that ends the sequence, cuts `tokens` there, and says why."""
        seq, reason = work.seq, None
        if work.drafts:
            self.on_verified(work, len(tokens) - 1)
        for token in tokens:
            if token in seq.group.request.stop_token_ids:
                del tokens[tokens.index(token) + 1 :]
                reason = "stop"
                break
            if seq.matcher:
                seq.matcher.advance(token)
        seq.tokens += tokens
        self.draws += 1
        if work.drafts:
            seq.goal = len(seq.tokens)
            self._cache.rewind(seq.lease, seq.goal - 1)
            self._cache.confirm(seq.lease, seq.goal - 1)
        return reason or ("length" if len(seq.tokens) == seq.limit else None)

    def _take_beam(self, seq: Sequence, top: TopLogprobs) -> None:
        group = seq.group
        beams: list[Path] | None = group.search.report(seq, top)
        if beams is None:
            return
        wanted = group.request.params.logprobs or 0
        for rank, beam in enumerate(beams):
            steps = beam.steps()
            reason = "stop" if beam.token in group.request.stop_token_ids else "length"
            tokens, logprobs = [each.token for each in steps], [each.top[each.token] for each in steps]
            alternatives = [dict(list(each.top.items())[:wanted]) for each in steps]
            self._emit(group, rank, tokens, reason, logprobs, alternatives)
            self.draws += len(steps)
        self.end(group)

    def _emit(
        self,
        group: Group,
        sample: int,
        tokens: list[int],
        reason: str | None,
        logprobs: list[float] | None = None,
        top: list[TopLogprobs] | None = None,
    ) -> None:
        request, report = group.request, None
        if not group.reported:
            group.reported, wanted = True, request.params.prompt_logprobs
            report = PromptReport(
                group.cached_tokens or 0,
                None if wanted is None else group.prompt_logprobs,
                group.prompt_top_logprobs if wanted else None,
            )
        if logprobs is not None:
            wanted = request.params.logprobs
            logprobs, top = None if wanted is None else logprobs, top if wanted else None
        self.generated_tokens += len(tokens)
        self.events.append(Event(request.id, sample, tokens, reason, logprobs, top, report))


def _fetch(logprobs: Logprobs) -> Logprobs:
    return Logprobs(*map(np.asarray, logprobs))


def _alternatives(logprobs: Any, row: int, count: int | None) -> TopLogprobs:
    return dict(zip(logprobs.top_ids[row, :count].tolist(), logprobs.top[row, :count].tolist(), strict=True))
