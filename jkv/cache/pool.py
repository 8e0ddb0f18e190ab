"""Reference-counted page ids, with an index of the pages whose content is known by key."""

from collections import OrderedDict
from collections.abc import Callable


class PagePool:
    """A page is free, in use, or cached: unused but still indexed, until its space is needed."""

    def __init__(self, size: int, on_evict: Callable[[int, bytes], None]) -> None:
        self.size = size
        self.refs = [0] * size
        self.index: dict[bytes, int] = {}
        self.references = 0
        self._keys: dict[int, bytes] = {}
        # A stack, so that a CPU keeps touching the same memory.
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._on_evict = on_evict

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def newest_first(self) -> list[tuple[int, bytes]]:
        """The cached pages with their keys. A prefix is released from its end, so its head comes first."""
        return [(page, self._keys[page]) for page in reversed(self._cached)]

    def allocate(self) -> int:
        """Takes a free page, or else the least recently used cached one. One must be `available`."""
        if not self._free:
            self.evict()
        page = self._free.pop()
        self.share(page)
        return page

    def evict(self) -> None:
        page = next(iter(self._cached))
        self._on_evict(page, self._keys[page])
        self.forget(page)

    def share(self, page: int) -> None:
        self._cached.pop(page, None)
        self.refs[page] += 1
        self.references += 1

    def release(self, page: int) -> None:
        if not self.refs[page]:
            raise RuntimeError(f"page {page} was released twice")
        self.refs[page] -= 1
        self.references -= 1
        if self.refs[page]:
            return
        if page in self._keys:
            self._cached[page] = None
        else:
            self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Indexes a full, written page, unless its content is there already."""
        if key not in self.index and page not in self._keys:
            self.index[key] = page
            self._keys[page] = key

    def forget(self, page: int) -> None:
        """Takes a page out of the index."""
        if page in self._keys:
            del self.index[self._keys.pop(page)]
        if page in self._cached:
            del self._cached[page]
            self._free.append(page)
