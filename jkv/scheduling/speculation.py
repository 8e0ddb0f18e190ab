"""Adds drafted tokens to a scheduled step, as many as are expected to pay for themselves."""

import numpy as np

from jkv.cache.paged import PagedCache
from jkv.scheduling.proposers import LONGEST_MATCH, Offer, Proposer
from jkv.scheduling.sequence import Sequence, Work
from jkv.scheduling.timing import StepTimes

_PROBE_SHARE = 0.015  # of the running time, spent on drafts that are expected to lose
_MARGIN = 1.05  # the estimates are rough, so a small expected gain is none
_SHORTEST_ANSWER = 16
_MEMORY = 0.95
_PATIENCE = 16


class Speculator:
    """Drafts use what the schedule left of the budget and the pool; they never preempt."""

    def __init__(
        self, proposer: Proposer, cache: PagedCache, times: StepTimes, most: int, fixed: bool
    ) -> None:
        self.proposer = proposer
        self.drafted = self.accepted = 0
        self._cache, self._times, self._most, self._fixed = cache, times, most, fixed
        # Each accepted token lengthens a match, so draft j of an offer counts under confidence + j.
        self._tried = np.full(LONGEST_MATCH + most, 2.0)
        self._stood = self._tried * np.linspace(0.5, 0.9, len(self._tried))
        self._confidence: dict[Sequence, int] = {}
        self._credit = 6.0  # in plain steps; enough for a first look
        self._idle_steps = 0

    @property
    def needs_tokens(self) -> bool:
        """Drafting needs the last token on the host. While it does not pay, steps overlap as usual."""
        return self._idle_steps < _PATIENCE

    def extend(self, works: list[Work], budget: int) -> None:
        tokens = sum(work.count for work in works)
        places = {
            w.seq: i for i, w in enumerate(works) if w.samples and w.count == 1 and not w.seq.group.search
        }
        offers = {}
        for seq in places:
            offer = self.proposer.offer(seq, min(self._most, seq.limit - seq.lease.computed - 1))
            if offer.length:
                offers[seq] = offer
        ready = self._fixed or self._times
        wanted = self._choose(offers, tokens, budget - tokens) if offers and tokens < budget and ready else {}
        self._idle_steps = 0 if wanted or self._fixed else self._idle_steps + 1
        wanted = {seq: count for seq, count in wanted.items() if seq.lease.computed == len(seq.tokens)}
        self._confidence = {seq: offers[seq].confidence for seq in wanted}
        for seq, drafts in self.proposer.propose(wanted).items():
            if drafts:
                count = self._cache.grow(seq.lease, len(drafts))
                works[places[seq]].drafts = tuple(drafts[:count])

    def observe(self, work: Work, accepted: int) -> None:
        self.drafted += len(work.drafts)
        self.accepted += accepted
        first = self._confidence[work.seq]
        tried = slice(first, first + min(accepted + 1, len(work.drafts)))
        self._tried[tried] = self._tried[tried] * _MEMORY + 1
        self._stood[tried] *= _MEMORY
        self._stood[first : first + accepted] += 1

    def _choose(self, offers: dict[Sequence, Offer], tokens: int, room: int) -> dict[Sequence, int]:
        """Takes drafted tokens in order of their chance to stand, up to the best tokens a second."""
        length, confidence, setup = (np.array(column) for column in zip(*offers.values(), strict=True))
        depths = np.arange(self._most)
        chance = np.cumprod((self._stood / self._tried)[confidence[:, None] + depths], 1)
        seq, depth = np.nonzero(depths < length[:, None])
        order = np.argsort(depth if self._fixed else -chance[seq, depth], kind="stable")[:room]
        seq, depth = seq[order], depth[order]
        taken = len(order)
        if not self._fixed:
            left = np.array([_expected_tokens(s) for s in offers])
            plain = float(self._times.estimate(tokens))
            seconds = self._times.estimate(tokens + 1 + np.arange(taken))
            seconds += (np.maximum.accumulate(depth) + 1) * self.proposer.seconds_per_round(len(offers))
            setup = np.where(depth == 0, setup[seq], 0)
            speed = (tokens + np.cumsum(chance[seq, depth])) / (seconds + np.cumsum(setup / left[seq]))
            taken = int(speed.argmax()) + 1
            if speed.max() * plain < _MARGIN * tokens:
                taken = self._probe(plain, seconds + np.cumsum(setup) - plain, len(offers))
        counts = np.bincount(seq[:taken], minlength=len(offers)).tolist()
        return {s: count for s, count in zip(offers, counts, strict=True) if count}

    def _probe(self, plain: float, extra: np.ndarray, seqs: int) -> int:
        """Now and then tries drafts all the same, so that the estimates follow the text and the load."""
        count = min(2 * seqs, 4, len(extra))
        price = max(extra[count - 1] / plain, 0.25)
        if self._credit < price:
            self._credit += _PROBE_SHARE
            return 0
        if self.needs_tokens:  # otherwise this step only turns waiting for tokens back on
            self._credit -= price
        return count


def _expected_tokens(seq: Sequence) -> int:
    """Over which a proposer's set-up must pay off. An answer may end early, so expect as much again."""
    made = len(seq.tokens) - len(seq.group.request.prompt)
    return min(seq.limit - seq.goal + 1, _SHORTEST_ANSWER + made)
