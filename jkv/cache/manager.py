"""Gives sequences their pages, in every cache group. Nothing else changes a lease or the pool."""

import numpy as np

from jkv.cache.groups import SNAPSHOT, Grouping, StateGroup
from jkv.cache.lease import GONE, Lease
from jkv.cache.moves import Copy, Move, Offload, Restore
from jkv.cache.pool import PagePool
from jkv.cache.prefixes import MISS, Hit, PrefixIndex, page_key
from jkv.cache.snapshots import Snapshots
from jkv.cache.stores.tiers import Tiers
from jkv.cache.tables import PageTables, TableUpdates
from jkv.errors import Overloaded


class CacheManager:
    """It only keeps the books: what the device must do piles up until `drain`.

    The device runs commands in order, so a page can be given out again as soon as it is released.
    """

    def __init__(
        self,
        grouping: Grouping,
        blocks: int,
        rows: int,
        max_tokens: int,
        root: bytes | None,
        tiers: Tiers | None = None,
        states: StateGroup | None = None,
    ) -> None:
        """`root` names the model and its settings; None turns prefix caching off."""
        self.grouping, self.states, self.page_size = grouping, states, grouping.page_size
        self.pool = PagePool(blocks, self._evicted)
        self.tables = PageTables(
            np.zeros((grouping.tables * rows, -(-max_tokens // self.page_size)), np.int32)
        )
        self._rows, self._tiers = rows, tiers
        self._prefixes = None if root is None else PrefixIndex(grouping, self.pool, root, tiers, states)
        self._widths = [len(group.tables) for group in grouping.groups]
        self._windows = [
            (i, each.retention) for i, each in enumerate(grouping.groups) if each.retention.window
        ]
        self._changed: list[tuple[int, int]] = []
        self._moves: list[Move] = []
        self._snapshots = None
        if states:
            self._snapshots = Snapshots(states, self.page_size, self.pool, self._prefixes, self._moves.append)

    def passes_a_window(self, tokens: int) -> bool:
        """Whether a sequence of this length has given some pages back."""
        return any(each.pages_to_reach(tokens) < each.pages(tokens) for _, each in self._windows)

    def find(self, lease: Lease, limit: int, wait: bool = True) -> Hit | None:
        """The longest cached prefix of at most `limit` tokens, or None if a longer one is on its way."""
        return self._prefixes.find(lease, limit, wait) if self._prefixes else MISS

    def fits(self, hit: Hit, tokens: int, spare: int = 0) -> bool:
        """Whether a sequence that starts from `hit` can reach `tokens` and leave `spare` columns free."""
        refs = self.pool.refs
        shared = sum(self._widths[group] for (group, _), page in hit.on_device.items() if refs[page])
        needed = spare * self.grouping.tables - shared
        for width, (retention, _, _) in zip(self._widths, self.grouping.groups, strict=True):
            passed = max(
                min(retention.first_live(hit.tokens), hit.tokens // self.page_size) - retention.sink_pages, 0
            )
            needed += width * min(retention.pages(tokens) - passed, retention.pages_to_reach(tokens))
        return needed <= self.pool.available

    def open(self, lease: Lease, row: int, hit: Hit) -> None:
        self._start(lease, row, hit.tokens)
        # The pages that are here are held first, or making room for the others could evict them.
        for (group, column), page in hit.on_device.items():
            self.pool.share(page)
            self._assign(lease, group, column, page)
            # A window releases it early, so it would be evicted first, and then the prefix could not hit.
            if self.grouping.groups[group].retention.window:
                self.pool.spare_once(page)
        lease.wanted, lease.branch = dict.fromkeys(hit.wanted), hit.branch
        if self._snapshots and hit.snapshot is not None:
            self._snapshots.load(lease, self._hold_snapshot(lease, hit.snapshot))
        restored = {}
        for group, column in hit.elsewhere:
            restored[group, column] = page = self.pool.allocate(self._widths[group])
            self._assign(lease, group, column, page)
        for (group, column), page in restored.items():
            self._restore(page, page_key(lease.hashes[column], group), hit.elsewhere[group, column][1])
        if self._prefixes:
            self._prefixes.promise(lease)

    def fork(self, lease: Lease, row: int, donor: Lease, tokens: int) -> bool:
        """Starts from the donor's first `tokens`, if it still has their pages and their state."""
        pages = {
            (index, column): donor.pages[index][column]
            for index, group in enumerate(self.grouping.groups)
            for column in group.retention.live_columns(tokens)
        }
        if GONE in pages.values() or (self._snapshots and tokens < donor.settled):
            return False
        self._start(lease, row, tokens)
        lease.hashes, lease.borrowed = donor.hashes[: tokens // self.page_size], True
        for (group, column), page in pages.items():
            self.pool.share(page)
            self._assign(lease, group, column, page)
        if self._snapshots:
            self._snapshots.copy(lease, donor)
        return True

    def follow(self, lease: Lease, donor: Lease, common: int) -> None:
        """Drops what comes after the first `common` tokens, and takes an equally long donor's instead."""
        first = common // self.page_size
        del lease.hashes[first:]
        lease.borrowed = True
        if self._snapshots and lease.row is not None:
            self._snapshots.copy(lease, donor)
        for group, pages in enumerate(lease.pages):
            for column in range(first, len(pages)):
                old, new = pages[column], donor.pages[group][column]
                if GONE not in (old, new) and old != new:
                    self.pool.share(new)
                    self._assign(lease, group, column, new)
                    self.pool.release(old, keep=False)

    def most_tokens(self, lease: Lease) -> int | None:
        """The longest next chunk, if there is a limit."""
        return self._snapshots.most_tokens(lease) if self._snapshots else None

    def grow(self, lease: Lease, count: int, spare: int = 0) -> int:
        """Takes slots of its own for up to `count` more tokens, and says how many it got.

        It adds no column that would leave room for fewer than `spare` others.
        """
        if lease.borrowed and not self._own_last_column(lease):
            return 0
        room = len(lease.pages[0]) * self.page_size - lease.computed + lease.skipped
        while room < count and self.pool.available >= (spare + 1) * self.grouping.tables:
            for group, pages in enumerate(lease.pages):
                pages.append(GONE)
                self._assign(lease, group, len(pages) - 1, self.pool.allocate(self._widths[group]))
            room += self.page_size
        if room < count:
            count = room
        lease.computed += count
        if self._snapshots:
            self._snapshots.grown(lease)
        return count

    def shrink(self, lease: Lease, count: int) -> None:
        """Gives back the last `count` slots. It keeps their page, which the next few tokens will need."""
        lease.computed -= count

    def confirm(self, lease: Lease, tokens: int) -> None:
        """The first `tokens` are written: others may now use them, and the windows move on."""
        before, lease.written = lease.written, tokens
        if self._prefixes and tokens // self.page_size > before // self.page_size:
            self._prefixes.publish(lease, range(before // self.page_size, tokens // self.page_size))
        if self._snapshots and self._snapshots.confirmed(lease, before):
            self._refresh(lease)
        for group, retention in self._windows:
            pages = lease.pages[group]
            first, last = (retention.first_live(each - lease.lookback) for each in (before, tokens))
            for column in range(first, last):
                if pages[column] != GONE:
                    self.pool.release(pages[column])
                    pages[column] = GONE

    def skip(self, lease: Lease, column: int, count: int) -> None:
        """Releases some columns and closes the gap, for a sparse table."""
        lease.skipped += count * self.page_size
        for group, pages in enumerate(lease.pages):
            for page in pages[column : column + count]:
                self.pool.release(page)
            del pages[column : column + count]
            for later in range(column, len(pages)):
                self._assign(lease, group, later, pages[later])

    def overwrite(self, blocks: list[int], data: np.ndarray) -> None:
        """Puts other keys and values into pages that are never shared, as `Restore` describes."""
        self._moves.append(Restore(blocks, data))

    def snapshot_blocks(self, tokens: int) -> int:
        """What `hold` takes for a prefix of this length, beside its pages."""
        if not (self._snapshots and self.states):
            return 0
        return len(self._snapshots.pinned_positions(tokens)) * self.states.blocks

    def hold(self, lease: Lease) -> list[int]:
        """Takes a reference on all that a hit on the sequence's tokens needs, until `let_go`."""
        held = self._hold_pages(lease)
        if not self._snapshots:
            return held
        for position in self._snapshots.pinned_positions(lease.written):
            if (page := self._snapshots.hold(lease, position, pinned=True)) is None:
                self.let_go(held)
                raise Overloaded("the pool has no room for a snapshot of this prefix's recurrent state")
            held.append(page)
        return held

    def let_go(self, held: list[int]) -> None:
        for page in reversed(held):
            self.pool.release(page)

    def close(self, lease: Lease, keep: bool = True) -> None:
        """Releases everything. Without `keep`, pages that only this sequence held are not cached."""
        if self._prefixes:
            self._prefixes.withdraw(lease)
        if self._snapshots and self._snapshots.close(lease, keep):
            self._refresh(lease)
        # The end goes first, so that eviction shortens a prefix from its end.
        for column in zip(*map(reversed, lease.pages), strict=True):
            for page in column:
                if page != GONE:
                    self.pool.release(page, keep)
        lease.row, lease.pages, lease.computed, lease.written = None, [], 0, 0

    def drain(self) -> tuple[list[Move], TableUpdates]:
        """What the device must do before the next step."""
        moves = self._moves.copy()
        self._moves.clear()
        row, column = np.array(self._changed, np.int32).reshape(-1, 2).T
        self._changed.clear()
        return moves, TableUpdates(row, column, self.tables.blocks[row, column])

    def cached_pages(self) -> list[Offload]:
        """Those that are not in use: the newest prefix first, and each from its start."""
        return [self._offload(page, key) for page, key in self.pool.newest_first()]

    def _start(self, lease: Lease, row: int, tokens: int) -> None:
        lease.row, lease.skipped, lease.borrowed = row, 0, False
        lease.computed = lease.written = lease.settled = tokens
        lease.pages = [[GONE] * -(-tokens // self.page_size) for _ in self._widths]

    def _refresh(self, lease: Lease) -> None:
        """A new snapshot must not outlast the pages before it, which another sequence may have cached."""
        self.let_go(self._hold_pages(lease))
        if self._prefixes and 0 < lease.branch <= lease.written:
            self._prefixes.protect(lease, lease.branch)
            lease.branch = 0

    def _hold_pages(self, lease: Lease) -> list[int]:
        """Each full page that the sequence still has."""
        held = []
        for column in range(lease.written // self.page_size):
            for group, pages in enumerate(lease.pages):
                if pages[column] != GONE:
                    key = page_key(lease.hashes[column], group)
                    self.pool.publish(pages[column], key)
                    held.append(self.pool.index[key])
                    self.pool.share(held[-1])
        return held

    def _hold_snapshot(self, lease: Lease, found: int | tuple[str, np.ndarray]) -> int:
        assert self.states and self._prefixes
        if isinstance(found, int):
            self.pool.share(found)
            return found
        page = self.pool.allocate(self.states.blocks)
        self._restore(page, self._prefixes.snapshot_key(lease, lease.written), found[1])
        return page

    def _restore(self, page: int, key: bytes, data: np.ndarray) -> None:
        assert self._tiers
        blocks = np.repeat(self.pool.blocks[page], self.grouping.arrays).tolist()
        planes = self._planes(page, key)
        self._moves.append(Restore(blocks[:planes], data.reshape(planes, -1)))
        self.pool.publish(page, key)
        self._tiers.restored([key])

    def _own_last_column(self, lease: Lease) -> bool:
        """Copy on write. The lender never copies, because it only writes after the slots that it lent."""
        if lease.computed % self.page_size:
            pool, last = self.pool, [pages[-1] for pages in lease.pages]
            if sum(len(pool.blocks[page]) for page in last if pool.refs[page] > 1) > pool.available:
                return False
            for group, page in enumerate(last):
                if pool.refs[page] == 1:
                    pool.forget(page)  # the lender may have filled and published it
                    continue
                copy = pool.allocate(self._widths[group])
                self._moves += map(Copy, pool.blocks[page], pool.blocks[copy])
                self._assign(lease, group, len(lease.pages[group]) - 1, copy)
                pool.release(page)
        lease.borrowed = False
        return True

    def _assign(self, lease: Lease, group: int, column: int, page: int) -> None:
        assert lease.row is not None
        lease.pages[group][column] = page
        for table, block in zip(self.grouping.groups[group].tables, self.pool.blocks[page], strict=True):
            row = table * self._rows + lease.row
            if self.tables.blocks[row, column] != block:
                self.tables.blocks[row, column] = block
                self._changed.append((row, column))

    def _planes(self, page: int, key: bytes) -> int:
        if key[-1] == SNAPSHOT:
            return len(self.pool.blocks[page]) * self.grouping.arrays
        return len(self.grouping.groups[key[-1]].planes)

    def _offload(self, page: int, key: bytes) -> Offload:
        return Offload(key, self.pool.blocks[page], self._planes(page, key))

    def _evicted(self, page: int, key: bytes) -> None:
        if self._tiers and self._tiers.expect(key, -(-self._planes(page, key) // self.grouping.planes)):
            self._moves.append(self._offload(page, key))
