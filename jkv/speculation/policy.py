"""Decides how many tokens to draft: as many as are expected to pay for themselves.

The host plans a step before it knows the last one's tokens, and so before the proposer knows how confident it
is. The plan therefore gives a length for each level of confidence, and the device picks among them.
"""

from collections.abc import Callable

import numpy as np

from jkv.scheduling.sequence import Sequence
from jkv.scheduling.step import DraftPlan, Segment
from jkv.scheduling.timing import StepTimes
from jkv.speculation.acceptance import Acceptance
from jkv.speculation.proposer import CONFIDENCES, Proposals, Proposer

_PROBE_SHARE = 0.015  # of the running time, spent on drafts that are expected to lose
_DISCOUNT = 0.85  # on the expected gain, because the estimates are rough
_SETUP_SHARE = 0.15  # of an answer's time, at most: it is spent before the text has shown how well it drafts
_SHORTEST_ANSWER = 16
_MEMORY = 0.95


class Speculator:
    def __init__(self, proposer: Proposer, times: StepTimes, most: int, fixed: bool) -> None:
        """With `fixed`, it drafts `most` tokens whenever the proposer can."""
        self.proposer = proposer
        self.drafted = self.accepted = 0
        self._times, self._most, self._fixed = times, most, fixed
        self._acceptance = Acceptance(np.linspace(0.45, 0.9, CONFIDENCES + most))
        self._usual_answer_tokens = 0.0
        self._possible = np.isin(np.arange(CONFIDENCES), proposer.confidences)
        self._seen = np.zeros(CONFIDENCES)  # how often each level of confidence has come up lately
        self._latest: dict[Sequence, tuple[int, int]] = {}  # the last confidence, and the position it was for
        self._credit = 6.0  # in plain steps; enough for a first look

    def plan(self, decodes: list[Segment], tokens: int, room: int) -> DraftPlan | None:
        if self._fixed:
            return self._reserve(decodes, _always(self._most), room)
        if not self._times:
            return None
        plain = float(self._times.estimate(tokens))
        lengths, room, per_token = self._best_lengths(len(decodes), tokens, room)
        stake = _SETUP_SHARE * plain / tokens
        saving = min(plain / tokens - per_token, stake)
        if saving > 0 and (paying := [each for each in decodes if self._setup_pays(each.seq, saving)]):
            return self._reserve(paying, lengths, room)
        cheap = [each for each in decodes[:2] if self._setup_pays(each.seq, stake)]
        return self._probe(cheap, tokens, room, plain) if cheap else None

    def propose(self, plan: DraftPlan) -> Callable[[float], Proposals]:
        """See `Proposer.propose`."""
        wait = self.proposer.propose(plan)

        def observe(since: float) -> Proposals:
            proposals = wait(since)
            levels = np.bincount(list(proposals.confidences.values()), minlength=CONFIDENCES)
            self._seen = _MEMORY * self._seen + levels / len(proposals.confidences)
            for segment, confidence in proposals.confidences.items():
                if segment.seq.lease.row is not None:
                    self._latest[segment.seq] = confidence, len(segment.seq.tokens) - 1
            return proposals

        return observe

    def verified(self, segment: Segment, accepted: int) -> None:
        self.drafted += len(segment.drafts)
        self.accepted += accepted
        self.proposer.rejected(segment.seq, len(segment.drafts) - accepted)
        if not self._fixed and (latest := self._latest.get(segment.seq)):
            self._acceptance.add(latest[0], len(segment.drafts), accepted)

    def release(self, seq: Sequence) -> None:
        if self._latest.pop(seq, None):
            self._acceptance.forget(1 / (len(self._latest) + 1))
        if _made(seq) and not seq.parent.search:  # scores, pins and beams are never drafted for
            self._usual_answer_tokens += 0.1 * (_made(seq) - self._usual_answer_tokens)
        self.proposer.release(seq)

    def _reserve(self, decodes: list[Segment], lengths: np.ndarray, room: int) -> DraftPlan:
        """Confidence rises by at most one a token, so a sequence that had little needs few slots."""
        longest, wanted = np.maximum.accumulate(lengths * self._possible).tolist(), []
        for segment in decodes:
            confidence, position = self._latest.get(segment.seq, (CONFIDENCES, 0))
            wanted.append(longest[min(confidence + segment.start - position, CONFIDENCES - 1)])
        return DraftPlan(decodes, wanted, lengths, room)

    def _best_lengths(self, seqs: int, tokens: int, room: int) -> tuple[np.ndarray, int, float]:
        """Drafts every token whose chance is above the threshold that gives the most tokens a second.

        Returns the lengths, the room that they should need, and the seconds for each token made.
        """
        shares = self._seen + 0.1 * self._possible
        shares /= shares.sum()
        levels = np.arange(CONFIDENCES)[:, None]
        chance = np.cumprod(self._acceptance.rates()[levels + np.arange(self._most)], 1)
        chance *= self._possible[:, None] & (levels > 0)
        taken = chance >= np.unique(chance[chance > 0])[:, None, None]  # [thresholds, levels, depths]
        lengths, gain = taken.sum(2), seqs * (taken * chance).sum(2) @ shares
        mean = lengths @ shares
        # One sequence's length varies with its confidence, while the others' lengths average out.
        drafts = (seqs - 1) * mean[:, None] + lengths
        seconds = self._times.estimate(tokens + drafts) @ shares
        seconds += lengths.max(1) * self.proposer.seconds_per_round(seqs)
        per_token = seconds / (tokens + _DISCOUNT * gain)
        per_token[seqs * mean > np.maximum(room, seqs * mean.min())] = np.inf
        best = per_token.argmin()
        needed = int(1.25 * (seqs - 1) * mean[best]) + lengths[best].max()
        return lengths[best], min(room, int(needed)), float(per_token[best])

    def _setup_pays(self, seq: Sequence, saving: float) -> bool:
        """Whether drafts repay the set-up, if the answer reaches the usual length or at least doubles."""
        if not (seconds := self.proposer.setup_seconds(seq)):
            return True
        left = max(self._usual_answer_tokens - _made(seq), _SHORTEST_ANSWER + _made(seq))
        return seconds < saving * min(seq.limit - len(seq.tokens), left)

    def _probe(self, decodes: list[Segment], tokens: int, room: int, plain: float) -> DraftPlan | None:
        """Now and then tries drafts all the same, so that the estimates follow the text and the load."""
        depth = min(2, self._most)
        seconds = float(self._times.estimate(tokens + depth * len(decodes)))
        seconds += depth * self.proposer.seconds_per_round(len(decodes))
        seconds += sum(self.proposer.setup_seconds(each.seq) for each in decodes)
        price = max(seconds / plain - 1, 0.25)
        if self._credit < price:
            self._credit += _PROBE_SHARE
            return None
        self._credit -= price
        return self._reserve(decodes, _always(depth), room)


def _made(seq: Sequence) -> int:
    return len(seq.tokens) - len(seq.parent.request.prompt)


def _always(length: int) -> np.ndarray:
    """The same length at every level of confidence that has a draft."""
    return np.where(np.arange(CONFIDENCES) > 0, length, 0)
