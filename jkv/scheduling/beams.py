"""Beam search. Each beam is an ordinary sequence; this says which to fork and which to drop."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from jkv.messages import Request
from jkv.results import TopLogprobs
from jkv.scheduling.sequence import Sequence
from jkv.scheduling.step import TokenLogprobs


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


class BeamSearch:
    """Ranks and stops as transformers does with `early_stopping=False`."""

    def __init__(self, request: Request) -> None:
        self.paths: dict[Sequence, Path] = {}  # of the live beams
        self._request, self._width = request, request.params.beam_width
        self._reports: dict[Sequence, TopLogprobs] = {}
        self._ended: list[Path] = []

    def report(self, seq: Sequence, top: TopLogprobs) -> list[tuple[Sequence, Path]] | None:
        """Takes one beam's likeliest next tokens, and returns None until all beams have given theirs.

        Then it returns each new beam's source and path, or none of them if the search is over.
        """
        self.paths = self.paths or {seq: Path()}
        self._reports[seq] = top
        if len(self._reports) < len(self.paths):
            return None
        going_on = self._choose()
        self._reports = {}
        full = len(self._ended) == self._width
        if going_on and full and self._score(going_on[0][1]) <= self._score(self._ended[-1]):
            return []
        return going_on

    def common_tokens(self, a: Sequence, b: Sequence) -> int:
        """How many first tokens two live beams share, the prompt included."""
        one, other = self.paths[a], self.paths[b]
        while one is not other and one.before and other.before:
            one, other = one.before, other.before
        return len(self._request.prompt) + one.length

    def outputs(self) -> Iterator[tuple[list[int], str, list[TokenLogprobs]]]:
        """The tokens, finish reason and logprobs of each ended beam, best first."""
        for path in self._ended:
            steps, reason = path.steps(), "stop" if path.token in self._request.stop_token_ids else "length"
            logprobs = [TokenLogprobs(each.top[each.token], each.top) for each in steps]
            yield [each.token for each in steps], reason, logprobs

    def _score(self, path: Path) -> float:
        return path.total / path.length**self._request.params.length_penalty

    def _choose(self) -> list[tuple[Sequence, Path]]:
        """Moves the best continuations that end to `_ended`, and returns the best that do not."""
        request, paths = self._request, self.paths
        length = next(iter(paths.values())).length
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
