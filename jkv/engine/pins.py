"""Prefixes that callers keep in the cache for a time."""

import time
from collections import Counter

from jkv.cache.lease import Lease
from jkv.cache.paged import PagedCache
from jkv.errors import InvalidRequest, Overloaded
from jkv.messages import Request

POOL_SHARE = 0.25
MAX_PINS = 1024


class Pins:
    def __init__(self, cache: PagedCache) -> None:
        self._cache = cache
        self._limit = int(cache.pool.size * POOL_SHARE)
        self._pages: Counter[int] = Counter()
        self._held: dict[int, tuple[float, list[int]]] = {}
        self._next_expiry = float("inf")

    @property
    def pages(self) -> int:
        return len(self._pages)

    def check(self, request: Request) -> None:
        """Refuses at once what could never be pinned."""
        size = self._cache.page_size
        pages = len(self._cache.retention.live_columns(len(request.prompt) // size * size))
        if pages > self._limit:
            raise InvalidRequest(
                f"this prefix takes {pages} pages; pins may hold {self._limit}, {POOL_SHARE:.0%} of the pool"
            )

    def hold(self, request_id: int, lease: Lease, seconds: float) -> None:
        self.expire()
        if len(self._held) == MAX_PINS:
            raise Overloaded(f"there are {MAX_PINS} pins already; release one")
        pages, expiry = self._cache.hold(lease), time.monotonic() + seconds
        self._pages.update(pages)
        self._held[request_id] = expiry, pages
        self._next_expiry = min(self._next_expiry, expiry)
        if self.pages > self._limit:
            self.release(request_id)
            raise Overloaded(f"pins may hold {self._limit} pages and already hold {self.pages}; release one")

    def release(self, request_id: int) -> bool:
        if request_id not in self._held:
            return False
        _, pages = self._held.pop(request_id)
        self._pages -= Counter(pages)
        for page in reversed(pages):
            self._cache.pool.release(page)
        return True

    def expire(self, now: float | None = None) -> None:
        now = now or time.monotonic()
        if now >= self._next_expiry:
            for request_id in [key for key, (expiry, _) in self._held.items() if expiry <= now]:
                self.release(request_id)
            self._next_expiry = min((expiry for expiry, _ in self._held.values()), default=float("inf"))
