"""Where drafted tokens come from."""

from typing import NamedTuple, Protocol

from jkv.scheduling.sequence import Sequence

LONGEST_MATCH = 8


class Offer(NamedTuple):
    """What a proposer could draft for a sequence, known before any work is done."""

    length: int
    confidence: int = 0  # 0 to LONGEST_MATCH; acceptance is measured for each value apart
    setup_seconds: float = 0.0  # paid once, before the first draft


class Proposer(Protocol):
    def offer(self, seq: Sequence, most: int) -> Offer: ...

    def seconds_per_round(self, seqs: int) -> float:
        """The time to draft one token for each of this many sequences."""

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to the wanted number of tokens for each sequence."""

    def release(self, seq: Sequence) -> None:
        """The sequence has stopped running, for now or for good."""


class NgramProposer:
    """Drafts what followed the latest earlier occurrence of the sequence's longest repeated ending."""

    def __init__(self) -> None:
        self._texts: dict[Sequence, str] = {}  # one character a token, for the speed of `str.rfind`
        self._sources: dict[Sequence, int] = {}

    def offer(self, seq: Sequence, most: int) -> Offer:
        text = self._texts.get(seq, "")
        text = self._texts[seq] = text + "".join(map(chr, seq.tokens[len(text) :]))
        matched, end = 0, len(text) - 1
        while matched < LONGEST_MATCH and (at := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            end = self._sources[seq] = at + matched
        return Offer(most if matched else 0, matched)

    def seconds_per_round(self, seqs: int) -> float:
        return 0.0

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # A match close to the end is a loop, so it is repeated.
        return {
            seq: (seq.tokens[self._sources[seq] :][:count] * count)[:count] for seq, count in wanted.items()
        }

    def release(self, seq: Sequence) -> None:
        self._texts.pop(seq, None)
        self._sources.pop(seq, None)
