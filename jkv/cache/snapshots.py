"""The recurrent group: a state in each running sequence's row, and snapshots of states in the pool.

A prefix hit needs the state at its end, which must have been saved in passing. So a snapshot is taken where
a prompt leaves the pages that are cached, at the end of a prompt, at the end of a sequence and for a pin.
Each is at the end of a page, and is cached and evicted as one large page. Most are never used, so
those at a branch, which two prompts have wanted, are protected from the others.
"""

from collections.abc import Callable

from jkv.cache.groups import TURN_LAG, StateGroup
from jkv.cache.lease import Lease
from jkv.cache.moves import CopyState, LoadState, Move, SaveState
from jkv.cache.pool import PagePool
from jkv.cache.prefixes import PrefixIndex


class Snapshots:
    """The cache manager's helper. A state can be had at any position from `lease.settled` on."""

    def __init__(
        self,
        group: StateGroup,
        page_size: int,
        pool: PagePool,
        prefixes: PrefixIndex | None,
        move: Callable[[Move], None],
    ) -> None:
        self._group, self._page_size = group, page_size
        self._pool, self._prefixes, self._move = pool, prefixes, move

    def load(self, lease: Lease, snapshot: int) -> None:
        """Starts a sequence from a snapshot, and gives up the caller's reference to that."""
        assert lease.row is not None
        self._move(LoadState(lease.row, lease.written, self._pool.blocks[snapshot]))
        self._pool.spare_once(snapshot)  # it has been of use, and most never are
        self._pool.release(snapshot)

    def copy(self, lease: Lease, donor: Lease) -> None:
        assert lease.row is not None and donor.row is not None
        lease.settled = donor.settled
        self._move(CopyState(donor.row, lease.row))

    def most_tokens(self, lease: Lease) -> int | None:
        """A step must end while the next snapshot can still be taken."""
        ahead = [position for position in lease.wanted if position > lease.computed]
        return min(ahead) + self._group.lag - lease.computed if ahead else None

    def grown(self, lease: Lease) -> None:
        """Saves what the coming step would put out of reach. It is published once it proves finite."""
        lease.settled = max(lease.settled, lease.computed - self._group.lag)
        for position, page in lease.wanted.items():
            if page is None and lease.settled > position:
                lease.wanted[position] = self._save(lease, position)
                if lease.wanted[position] is None:
                    self._give_up(lease, position)
                    return self.grown(lease)

    def confirmed(self, lease: Lease, before: int) -> bool:
        """Caches the snapshots that have become due since `before` tokens, and says if there were any."""
        due = [position for position in lease.wanted if position <= lease.written]
        for position in due:
            if (page := lease.wanted[position]) is not None:
                self._publish(lease, position, page)
            else:
                self._cache(lease, position)
            self._give_up(lease, position)
        last = self._page_end(lease.written)
        if self._page_size > TURN_LAG and last > before and not (due or lease.wanted) and self._prefixes:
            # A state cannot go back over so long a page, so each page's end gets a snapshot, in place of
            # the one before.
            if (old := self._pool.index.get(lease.latest)) is not None and not self._pool.refs[old]:
                self._pool.forget(old)
            key = self._prefixes.snapshot_key(lease, last)
            lease.latest = b"" if key in self._pool.index else key
            return self._cache(lease, last)
        return bool(due)

    def close(self, lease: Lease, keep: bool) -> bool:
        """Says whether it has cached a snapshot of the sequence's last whole page."""
        for position, page in list(lease.wanted.items()):
            self._give_up(lease, position)
            if page is not None:
                self._pool.release(page)
        return keep and self._cache(lease, self._page_end(lease.written))

    def pinned_positions(self, tokens: int) -> list[int]:
        """A pin serves longer prompts, and its own, whose last token must be computed again."""
        return sorted({self._page_end(tokens - 1), self._page_end(tokens)} - {0})

    def hold(self, lease: Lease, position: int, pinned: bool = False) -> int | None:
        """A reference to a published snapshot, or None if there is none and none can be taken."""
        if not (self._prefixes and position):
            return None
        key = self._prefixes.snapshot_key(lease, position)
        if (page := self._pool.index.get(key)) is not None:
            self._pool.share(page)
        elif position >= lease.settled and (page := self._save(lease, position, pinned)) is not None:
            self._pool.publish(page, key)
        return page

    def _cache(self, lease: Lease, position: int) -> bool:
        if (page := self.hold(lease, position)) is not None:
            self._pool.release(page)
        return page is not None

    def _save(self, lease: Lease, position: int, pinned: bool = False) -> int | None:
        """It evicts cached pages if it must, but takes nothing from a running sequence."""
        assert lease.row is not None
        off_limits = 0 if pinned or position == lease.branch else self._pool.protected
        if self._pool.available - off_limits < self._group.blocks:
            return None
        page = self._pool.allocate(self._group.blocks)
        self._move(SaveState(lease.row, position, self._pool.blocks[page]))
        return page

    def _publish(self, lease: Lease, position: int, page: int) -> None:
        assert self._prefixes
        self._pool.publish(page, self._prefixes.snapshot_key(lease, position))
        self._pool.release(page)

    def _give_up(self, lease: Lease, position: int) -> None:
        assert self._prefixes
        self._prefixes.withdraw_snapshot(lease, position)
        del lease.wanted[position]

    def _page_end(self, tokens: int) -> int:
        return tokens - tokens % self._page_size
