"""Contexts larger than the pool: old pages live on the host, and the likeliest to matter are brought back.

A long sequence's table is its first page, then N slots, then its latest pages. Each layer fills the slots
with its own choice, made from the last step's queries. Keys are stored rotated, so their order is free.
"""

from dataclasses import dataclass, field

import numpy as np

from jkv.cache.paged import PagedCache
from jkv.engine.mover import Mover
from jkv.scheduling.sequence import Sequence, Work

_FADE = 0.7
_CAREFUL_TOKENS = 8  # a prompt's last tokens run one by one, so that the question steers the choice


@dataclass
class _Context:
    slots: np.ndarray  # [layers, N]: the column that each slot holds
    interest: np.ndarray | float = 0.0  # [layers, columns]: recent attention, fading
    stored: list[np.ndarray] = field(default_factory=list)  # columns from 1 on, each [layers, bytes]


class SparseContexts:
    def __init__(self, cache: PagedCache, mover: Mover, slots: int, recent_pages: int) -> None:
        self._cache, self._mover = cache, mover
        self._slots, self._recent = slots, recent_pages
        self._contexts: dict[Sequence, _Context] = {}

    def most_tokens(self, seq: Sequence) -> int:
        """The longest next chunk. Once pages have left, a choice serves one window of recent tokens."""
        size, computed = self._cache.page_size, seq.lease.computed
        exact = (1 + self._slots + self._recent) * size
        if seq.goal <= exact:
            return exact
        return max(min(max(exact - computed, self._recent * size), seq.goal - computed - _CAREFUL_TOKENS), 1)

    def after_step(self, works: list[Work], page_scores: np.ndarray) -> None:
        for index, work in enumerate(works):
            if work.lease.row is not None:
                self._retire(work.seq, len(page_scores))
                if context := self._contexts.get(work.seq):
                    self._choose(context, work.lease.pages[1 : 1 + self._slots], page_scores[:, index])

    def release(self, seq: Sequence) -> None:
        self._contexts.pop(seq, None)

    def _retire(self, seq: Sequence, layers: int) -> None:
        lease, first = seq.lease, 1 + self._slots
        excess = (lease.computed - lease.skipped) // self._cache.page_size - first - self._recent
        if excess > 0:
            new = seq not in self._contexts
            context = self._contexts.setdefault(seq, _Context(np.tile(np.arange(1, first), (layers, 1))))
            context.stored.extend(self._mover.read(lease.pages[1 if new else first : first + excess])())
            self._cache.skip(lease, first, excess)

    def _choose(self, context: _Context, pages: list[int], scores: np.ndarray) -> None:
        context.interest = scores + _FADE * context.interest
        own = context.interest[:, 1 : 1 + len(context.stored)]
        # What follows a page that matters tends to be read next.
        likely = own + 0.5 * np.pad(own[:, :-1], ((0, 0), (1, 0)))
        best = np.argpartition(-likely, self._slots - 1, axis=1)[:, : self._slots] + 1
        targets = np.full((self._slots, len(best)), -1)
        data = np.empty((self._slots, *context.stored[0].shape), np.uint8)
        for layer, (held, wanted) in enumerate(zip(context.slots, best.tolist(), strict=True)):
            spare = np.flatnonzero(~np.isin(held, wanted))
            held[spare] = sorted(set(wanted).difference(held.tolist()))
            for i, slot in enumerate(spare):
                targets[i, layer], data[i, layer] = pages[slot], context.stored[held[slot] - 1][layer]
        used = int((targets >= 0).any(1).sum())
        self._mover.write(targets[:used].tolist(), list(data[:used]))
