"""Names pages by their content, and finds the longest prefix that every cache group can serve."""

import hashlib
from array import array
from collections import Counter
from typing import NamedTuple

import numpy as np

from jkv.cache.groups import Grouping
from jkv.cache.lease import Lease
from jkv.cache.pool import PagePool
from jkv.cache.stores.tiers import Tiers

TIERS = "device", "host", "disk"


def page_key(prefix_hash: bytes, group: int) -> bytes:
    """The key's last byte is its group."""
    return prefix_hash + bytes((group,))


class Hit(NamedTuple):
    """A cached prefix, with the pages that will be read, by group and column."""

    tokens: int
    on_device: dict[tuple[int, int], int]
    elsewhere: dict[tuple[int, int], tuple[str, np.ndarray]]  # a tier, and the page's bytes

    def columns_by_tier(self) -> Counter[str]:
        """A column counts for the slowest tier that one of its pages came from."""
        tiers = {column: "device" for _, column in self.on_device}
        for (_, column), (tier, _) in self.elsewhere.items():
            tiers[column] = max(tier, tiers.get(column, tier), key=TIERS.index)
        return Counter(tiers.values())


MISS = Hit(0, {}, {})


class PrefixIndex:
    def __init__(self, grouping: Grouping, pool: PagePool, root: bytes, tiers: Tiers | None) -> None:
        """`root` names the model and whatever else shapes a page's bytes."""
        self._groups = [group.retention for group in grouping.groups]
        self._page_size = grouping.page_size
        self._pool, self._root, self._tiers = pool, root, tiers
        self._promised: dict[bytes, Lease] = {}  # prompt columns that a running sequence will publish

    def hashes(self, lease: Lease, columns: int) -> list[bytes]:
        """Those of at least the first `columns`. Each covers the root, the salt and all tokens so far."""
        hashes, size = lease.hashes, self._page_size
        for column in range(len(hashes), columns):
            before = hashes[-1] if hashes else hashlib.sha256(self._root + lease.salt).digest()
            tokens = array("I", lease.tokens[column * size : (column + 1) * size])
            hashes.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return hashes

    def find(self, lease: Lease, limit: int, wait: bool) -> Hit | None:
        """The longest cached prefix of at most `limit` tokens, or None while it is being read from disk.

        With `wait`, also None if a running sequence is about to make it longer.
        """
        most = limit // self._page_size
        hashes = self.hashes(lease, most)
        columns = self._longest_usable(hashes, most)
        if wait and columns < most and hashes[columns] in self._promised:
            return None
        on_device, absent = {}, {}
        for group, retention in enumerate(self._groups):
            for column in retention.live_columns(columns * self._page_size):
                key = page_key(hashes[column], group)
                if key in self._pool.index:
                    on_device[group, column] = self._pool.index[key]
                else:
                    absent[group, column] = key
        places = sorted(absent, key=lambda place: place[1])
        fetched = self._tiers.fetch([absent[place] for place in places]) if absent and self._tiers else []
        if fetched is None:
            return None
        return Hit(columns * self._page_size, on_device, dict(zip(places, fetched, strict=True)))

    def promise(self, lease: Lease) -> None:
        """Lets requests with the same prompt wait for this one's pages, rather than compute them too."""
        for prefix_hash in lease.hashes[lease.written // self._page_size :]:
            self._promised.setdefault(prefix_hash, lease)

    def withdraw(self, lease: Lease) -> None:
        for prefix_hash in lease.hashes[lease.written // self._page_size :]:
            if self._promised.get(prefix_hash) is lease:
                del self._promised[prefix_hash]

    def publish(self, lease: Lease, columns: range) -> None:
        hashes = self.hashes(lease, columns.stop)
        for column in columns:
            self._promised.pop(hashes[column], None)
            for group, pages in enumerate(lease.pages):
                self._pool.publish(pages[column], page_key(hashes[column], group))

    def _longest_usable(self, hashes: list[bytes], most: int) -> int:
        """A missing page ends the search, unless a window will have passed it at some longer length."""
        best, unbroken_from = 0, [0] * len(self._groups)
        for column in range(most):
            usable = True
            for group, retention in enumerate(self._groups):
                key = page_key(hashes[column], group)
                if key not in self._pool.index and not (self._tiers and key in self._tiers):
                    if retention.window is None or column < retention.sink_pages:
                        return best
                    unbroken_from[group] = column + 1
                if unbroken_from[group] > retention.first_live((column + 1) * self._page_size):
                    usable = False
            if usable:
                best = column + 1
        return best
