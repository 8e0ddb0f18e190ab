"""Beam search. Each beam is an ordinary sequence; between steps this forks some and drops others."""

from typing import NamedTuple

from jkv.results import TopLogprobs
from jkv.scheduling.scheduler import Scheduler
from jkv.scheduling.sequence import Group, Sequence


class Path(NamedTuple):
    """The tokens of a beam, with their logprobs and the alternatives at each."""

    total: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    alternatives: tuple[TopLogprobs, ...] = ()

    def then(self, token: int, top: TopLogprobs) -> "Path":
        return Path(
            self.total + top[token],
            (*self.tokens, token),
            (*self.logprobs, top[token]),
            (*self.alternatives, top),
        )


class BeamSearch:
    """Ranks and stops as transformers does with `early_stopping=False`."""

    def __init__(self, group: Group, scheduler: Scheduler) -> None:
        self._group = group
        self._scheduler = scheduler
        self._width = group.request.params.beam_width
        self._paths: dict[Sequence, Path] = {}
        self._reports: dict[Sequence, TopLogprobs] = {}
        self._ended: list[Path] = []

    def report(self, seq: Sequence, top: TopLogprobs) -> list[Path] | None:
        """Takes one beam's likeliest next tokens. Once the search is over, returns the beams, best first."""
        self._reports[seq] = top
        self._scheduler.hold(seq)
        if len(self._reports) < len(self._group.live):
            return None
        going_on = self._choose()
        self._reports = {}
        full = len(self._ended) == self._width
        if not going_on or (full and self._score(going_on[0][1]) <= self._score(self._ended[-1])):
            return self._ended
        self._branch(going_on)
        return None

    def _score(self, path: Path) -> float:
        return path.total / len(path.tokens) ** self._group.request.params.length_penalty

    def _choose(self) -> list[tuple[Sequence, Path]]:
        """Moves the best continuations that end to `_ended`, and returns the best that do not."""
        request = self._group.request
        paths = {seq: self._paths.get(seq, Path()) for seq in self._group.live}
        length = len(paths[self._group.live[0]].tokens)
        banned = request.stop_token_ids if length < request.params.min_tokens else ()
        candidates = [
            (path.total + logprob, token, seq)
            for seq, path in paths.items()
            for token, logprob in self._reports[seq].items()
            if token not in banned
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        going_on: list[tuple[Sequence, Path]] = []
        for place, (_, token, seq) in enumerate(candidates):
            if token not in request.stop_token_ids and length + 1 < request.max_tokens:
                going_on.append((seq, paths[seq].then(token, self._reports[seq])))
                if len(going_on) == self._width:
                    break
            elif place < self._width:
                self._ended.append(paths[seq].then(token, self._reports[seq]))
        self._ended = sorted(self._ended, key=self._score, reverse=True)[: self._width]
        return going_on

    def _branch(self, going_on: list[tuple[Sequence, Path]]) -> None:
        parents = {seq for seq, _ in going_on}
        for seq in [seq for seq in self._group.live if seq not in parents]:
            self._scheduler.finish(seq, keep=False)
        self._paths = {}
        for parent, path in going_on:
            if parent in self._paths:
                beam = self._group.spawn([*parent.tokens[:-1], path.tokens[-1]])
            else:
                beam = parent
                beam.tokens.append(path.tokens[-1])
                beam.goal, beam.held = len(beam.tokens), False
            self._paths[beam] = path
            self._scheduler.add(beam)
