"""Gives sequences their pages: sharing, copy on write, prefix hits, and release behind a window."""

from typing import NamedTuple

import numpy as np

from jkv.cache.lease import GONE, Lease, Retention
from jkv.cache.pool import PagePool
from jkv.cache.tables import PageTables, TableUpdates
from jkv.cache.tiers import Tiers


class Copy(NamedTuple):
    source: int
    page: int


class Offload(NamedTuple):
    page: int
    key: bytes


class Restore(NamedTuple):
    page: int
    data: np.ndarray


Move = Copy | Offload | Restore


class Hit(NamedTuple):
    """A cached prefix: for each column that will be read, its tier and its page id or bytes."""

    tokens: int
    found: dict[int, tuple[str, int | np.ndarray]]


class PagedCache:
    """Bookkeeping only: what the device must do piles up until `drain`.

    The device runs commands in order, so a page can be given out again as soon as it is released.
    """

    def __init__(
        self,
        num_pages: int,
        rows: int,
        max_tokens: int,
        retention: Retention,
        root: bytes | None,
        tiers: Tiers | None = None,
    ) -> None:
        """`root` names the model and its settings; None turns prefix caching off."""
        self.pool = PagePool(num_pages, self._evicted)
        self.tables = PageTables(np.zeros((rows, retention.pages(max_tokens)), np.int32))
        self.retention = retention
        self.page_size = retention.page_size
        self.most_pages = retention.most_pages  # that a sequence of any length needs
        self._root = root
        self._tiers = tiers
        self._coming: dict[bytes, Lease] = {}  # prompt pages that a running sequence will publish
        self._changed: list[tuple[int, int]] = []
        self._moves: list[Move] = []

    def find(self, lease: Lease, limit: int, wait: bool = True) -> Hit | None:
        """The longest cached prefix of at most `limit` tokens, or None if a longer one is on its way."""
        if self._root is None:
            return Hit(0, {})
        count = limit // self.page_size
        keys = lease.hash_pages(count, self.page_size, self._root)
        pages = self._longest_usable(keys, count)
        if wait and pages < count and keys[pages] in self._coming:
            return None
        found: dict[int, tuple[str, int | np.ndarray]] = {}
        absent = {}
        for column in self.retention.live_columns(pages * self.page_size):
            if keys[column] in self.pool.index:
                found[column] = "device", self.pool.index[keys[column]]
            else:
                absent[column] = keys[column]
        if absent and self._tiers:
            fetched = self._tiers.fetch(list(absent.values()))
            if fetched is None:
                return None
            found.update(zip(absent, fetched, strict=True))
        return Hit(pages * self.page_size, found)

    def _longest_usable(self, keys: list[bytes], count: int) -> int:
        best = run_start = 0
        for column in range(count):
            if keys[column] in self.pool.index or (self._tiers and keys[column] in self._tiers):
                if run_start <= self.retention.first_live((column + 1) * self.page_size):
                    best = column + 1
            elif self.retention.window is None or column < self.retention.sink_pages:
                break
            else:
                run_start = column + 1
        return best

    def fits(self, hit: Hit, tokens: int, spare: int = 0) -> bool:
        """Whether a sequence that starts from `hit` has room to reach `tokens`."""
        need = len(hit.found) + self.retention.pages(tokens) - hit.tokens // self.page_size
        need = min(need, self.most_pages or need)
        shared = sum(isinstance(page, int) and self.pool.refs[page] > 0 for _, page in hit.found.values())
        return need - shared + spare <= self.pool.available

    def open(self, lease: Lease, row: int, hit: Hit) -> None:
        # Hold the pages that are here before making room for the others.
        pages = {column: page for column, (_, page) in hit.found.items() if isinstance(page, int)}
        for page in pages.values():
            self.pool.share(page)
        away = {column: data for column, (_, data) in hit.found.items() if not isinstance(data, int)}
        pages |= {column: self.pool.allocate() for column in away}
        for column, data in away.items():
            self._moves.append(Restore(pages[column], data))
            self.pool.publish(pages[column], lease.keys[column])
        if self._tiers:
            self._tiers.restored([lease.keys[column] for column in away])
        self._start(lease, row, hit.tokens, pages)
        for key in lease.keys[hit.tokens // self.page_size :]:
            self._coming.setdefault(key, lease)

    def fork(self, lease: Lease, row: int, donor: Lease, tokens: int) -> bool:
        """Starts from the donor's first `tokens`, if it still has their pages."""
        pages = {column: donor.pages[column] for column in self.retention.live_columns(tokens)}
        if GONE in pages.values():
            return False
        for page in pages.values():
            self.pool.share(page)
        lease.keys = donor.keys[: tokens // self.page_size]
        self._start(lease, row, tokens, pages)
        return True

    def follow(self, lease: Lease, donor: Lease, common: int) -> None:
        """Swaps its pages after the first `common` tokens for those of an equally long donor."""
        first = common // self.page_size
        lease.keys[first:] = donor.keys[first:]
        for column in range(first, len(lease.pages)):
            old, new = lease.pages[column], donor.pages[column]
            if GONE not in (old, new) and old != new:
                self.pool.share(new)
                self._assign(lease, column, new)
                if self.pool.refs[old] == 1:
                    self.pool.forget(old)
                self.pool.release(old)
        lease.fresh = True

    def _start(self, lease: Lease, row: int, tokens: int, pages: dict[int, int]) -> None:
        lease.row, lease.fresh = row, True
        lease.computed = lease.written = tokens
        lease.released, lease.skipped = self.retention.first_live(tokens), 0
        lease.pages = [GONE] * self.retention.pages(tokens)
        for column, page in pages.items():
            self._assign(lease, column, page)

    def grow(self, lease: Lease, count: int, spare: int = 0) -> int:
        """Takes slots of its own for up to `count` more tokens, and says how many it got.

        It adds no page that would leave fewer than `spare`.
        """
        pages, pool = lease.pages, self.pool
        start = lease.computed - lease.skipped
        if start % self.page_size and pool.refs[pages[-1]] > 1:
            if not pool.available:
                return 0
            shared = pages[-1]
            self._assign(lease, len(pages) - 1, pool.allocate())
            self._moves.append(Copy(shared, pages[-1]))
            pool.release(shared)
        elif start % self.page_size and lease.fresh:
            pool.forget(pages[-1])  # a fork can be left as the only holder of its donor's full page
        while len(pages) * self.page_size < start + count:
            if pool.available <= spare:
                count = len(pages) * self.page_size - start
                break
            pages.append(GONE)
            self._assign(lease, len(pages) - 1, pool.allocate())
        lease.computed += count
        return count

    def rewind(self, lease: Lease, tokens: int) -> None:
        """Gives back the slots after the first `tokens`."""
        lease.computed = tokens
        while len(lease.pages) > self.retention.pages(tokens):
            self.pool.release(lease.pages.pop())

    def confirm(self, lease: Lease, tokens: int) -> None:
        """The first `tokens` are written: others may now use them, and the window moves on."""
        done, full = lease.written // self.page_size, tokens // self.page_size
        lease.written = tokens
        if full > done and self._root is not None:
            keys = lease.hash_pages(full, self.page_size, self._root)
            for column in range(done, full):
                self.pool.publish(lease.pages[column], keys[column])
                self._coming.pop(keys[column], None)
        if self.retention.window is not None:
            while lease.released < self.retention.first_live(tokens - lease.lookback):
                self.pool.release(lease.pages[lease.released])
                lease.pages[lease.released] = GONE
                lease.released += 1

    def skip(self, lease: Lease, column: int, count: int) -> None:
        """Releases some columns and closes the gap, for a sparse table."""
        for page in lease.pages[column : column + count]:
            self.pool.release(page)
        del lease.pages[column : column + count]
        lease.skipped += count * self.page_size
        for later in range(column, len(lease.pages)):
            self._assign(lease, later, lease.pages[later])

    def hold(self, lease: Lease) -> list[int]:
        """Takes a reference on each full page that the sequence still has."""
        held = []
        for page, key in zip(lease.pages[: lease.written // self.page_size], lease.keys, strict=False):
            if page != GONE:
                self.pool.publish(page, key)
                held.append(self.pool.index[key])
                self.pool.share(held[-1])
        return held

    def close(self, lease: Lease, keep: bool = True) -> None:
        """Releases everything. Without `keep`, pages that only this sequence held are not cached."""
        for key in lease.keys[lease.written // self.page_size :]:
            if self._coming.get(key) is lease:
                del self._coming[key]
        # The end goes first, so that eviction shortens a prefix and does not behead it.
        for page in reversed(lease.pages):
            if page != GONE:
                if not keep and self.pool.refs[page] == 1:
                    self.pool.forget(page)
                self.pool.release(page)
        lease.row, lease.pages, lease.computed, lease.written = None, [], 0, 0

    def drain(self) -> tuple[list[Move], TableUpdates]:
        """What the device must do, in order, before the next step."""
        moves, self._moves = self._moves, []
        row, column = np.array(self._changed, np.int32).reshape(-1, 2).T
        self._changed.clear()
        return moves, TableUpdates(row, column, self.tables.pages[row, column])

    def _assign(self, lease: Lease, column: int, page: int) -> None:
        assert lease.row is not None
        lease.pages[column] = page
        if self.tables.pages[lease.row, column] != page:
            self.tables.pages[lease.row, column] = page
            self._changed.append((lease.row, column))

    def _evicted(self, page: int, key: bytes) -> None:
        if self._tiers and self._tiers.expect(key):
            self._moves.append(Offload(page, key))
