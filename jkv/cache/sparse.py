"""Contexts larger than the pool: old pages live on the host, and the likeliest to matter are brought back.

A long sequence's table is its first page, then N slots, then its latest pages. Each layer fills the slots
with its own choice, made from the last step's queries. Keys are stored rotated, so their order is free.
Windows are refused with it, so there is one cache group, and each of its pages is one block.
"""

from dataclasses import dataclass, field

import numpy as np

from jkv.cache.lease import Lease
from jkv.cache.manager import CacheManager

RECENT_TOKENS = 128
_FADE = 0.7
_CAREFUL_TOKENS = 8  # a prompt's last tokens run one by one, so that the question steers the choice


def sparse_columns(slots: int, page_size: int) -> int:
    """The pages that let a sequence of any length advance."""
    return 1 + slots + -(-RECENT_TOKENS // page_size) + 1


@dataclass
class _Context:
    slots: np.ndarray  # [planes, N]: the column that each slot holds
    interest: np.ndarray | float = 0.0  # [planes, columns]: recent attention, fading
    stored: list[np.ndarray] = field(default_factory=list)  # columns from 1 on, each [planes, bytes]


class SparseContexts:
    def __init__(self, cache: CacheManager, slots: int) -> None:
        self._cache, self._slots = cache, slots
        self._recent = -(-RECENT_TOKENS // cache.page_size)
        self.most_held = sparse_columns(slots, cache.page_size) * cache.page_size  # tokens
        self._contexts: dict[Lease, _Context] = {}

    def most_tokens(self, lease: Lease, length: int) -> int:
        """The longest next chunk. Once pages have left, a choice serves one window of recent tokens."""
        size, computed = self._cache.page_size, lease.computed
        exact = self.most_held - size
        if length <= exact:
            return exact
        return max(min(max(exact - computed, self._recent * size), length - computed - _CAREFUL_TOKENS), 1)

    def leaving(self, lease: Lease) -> list[int] | None:
        """The pages to copy to the host after the step just scheduled, or None while all of them stay."""
        first, excess = 1 + self._slots, self._excess(lease)
        if lease in self._contexts:
            return lease.pages[0][first : first + excess]
        return lease.pages[0][1 : first + excess] if excess else None

    def after_step(self, lease: Lease, left: np.ndarray, page_scores: np.ndarray) -> None:
        """Takes the bytes of the pages that `leaving` named, and each plane's attention to each column."""
        first = 1 + self._slots
        if lease not in self._contexts:
            self._contexts[lease] = _Context(np.tile(np.arange(1, first), (len(page_scores), 1)))
        self._contexts[lease].stored.extend(left)
        self._cache.skip(lease, first, self._excess(lease))
        self._choose(self._contexts[lease], lease.pages[0][1:first], page_scores)

    def release(self, lease: Lease) -> None:
        self._contexts.pop(lease, None)

    def _excess(self, lease: Lease) -> int:
        full = (lease.computed - lease.skipped) // self._cache.page_size
        return max(full - 1 - self._slots - self._recent, 0)

    def _choose(self, context: _Context, pages: list[int], scores: np.ndarray) -> None:
        context.interest = scores + _FADE * context.interest
        own = context.interest[:, 1 : 1 + len(context.stored)]
        # What follows a page that matters tends to be read next.
        likely = own + 0.5 * np.pad(own[:, :-1], ((0, 0), (1, 0)))
        best = np.argpartition(-likely, self._slots - 1, axis=1)[:, : self._slots] + 1
        targets = np.full((self._slots, len(best)), -1)
        data = np.empty((self._slots, *context.stored[0].shape), np.uint8)
        for plane, (held, wanted) in enumerate(zip(context.slots, best.tolist(), strict=True)):
            spare = np.flatnonzero(~np.isin(held, wanted))
            held[spare] = sorted(set(wanted).difference(held.tolist()))
            for i, slot in enumerate(spare):
                targets[i, plane], data[i, plane] = pages[slot], context.stored[held[slot] - 1][plane]
        for blocks, planes in zip(targets.tolist(), data, strict=True):
            if max(blocks) >= 0:
                self._cache.overwrite(blocks, planes)
