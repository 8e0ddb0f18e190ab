"""Beam search. Each beam is an ordinary sequence; between steps this forks some and drops others."""

from dataclasses import dataclass, field

from jkv.results import TopLogprobs
from jkv.scheduling.scheduler import Scheduler
from jkv.scheduling.sequence import Group, Sequence


@dataclass(frozen=True, slots=True, eq=False)
class Path:
    """A beam's last token and the path before it, so that a step costs the same at any length."""

    before: "Path | None" = None
    token: int = -1
    top: TopLogprobs = field(default_factory=dict)  # the alternatives to `token`, itself among them
    total: float = 0.0
    length: int = 0

    def then(self, token: int, top: TopLogprobs) -> "Path":
        return Path(self, token, top, self.total + top[token], self.length + 1)

    def steps(self) -> list["Path"]:
        """The path up to each of its tokens, shortest first."""
        steps, path = [], self
        while path.before:
            steps.append(path)
            path = path.before
        return steps[::-1]

    def common_length(self, other: "Path") -> int:
        """How many first tokens two equally long paths share."""
        path = self
        while path is not other and path.before and other.before:
            path, other = path.before, other.before
        return path.length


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
        return path.total / path.length**self._group.request.params.length_penalty

    def _choose(self) -> list[tuple[Sequence, Path]]:
        """Moves the best continuations that end to `_ended`, and returns the best that do not."""
        request = self._group.request
        paths = {seq: self._paths.get(seq, Path()) for seq in self._group.live}
        length = paths[self._group.live[0]].length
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
        parents, old = {seq for seq, _ in going_on}, self._paths
        dropped = [seq for seq in self._group.live if seq not in parents]
        self._paths = {}
        for parent, path in going_on:
            beam = parent
            if parent in self._paths and dropped:
                # A dropped beam already holds most of the parent's tokens and pages.
                beam = dropped.pop()
                common = len(self._group.request.prompt) + old[beam].common_length(old[parent])
                self._scheduler.redirect(beam, parent, common)
            elif parent in self._paths:
                beam = self._group.spawn(list(parent.tokens))
            self._paths[beam] = path
        for seq in dropped:
            self._scheduler.finish(seq, keep=False)
        for beam, path in self._paths.items():
            beam.tokens.append(path.token)
            beam.goal, beam.held = len(beam.tokens), False
        for beam in self._paths:
            self._scheduler.add(beam)
