"""Where evicted pages go: host memory, then disk. Copies and files are handled off the engine's thread."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jkv.cache.disk import DiskStore
from jkv.cache.lease import Lease

logger = logging.getLogger(__name__)

# Pages on their way down take memory too; past this much, evicted pages are dropped.
_BACKLOG_BYTES = 512 * 2**20


class Tiers:
    """Pages as flat byte arrays, by key."""

    def __init__(self, page_bytes: int, host_bytes: int, disk: DiskStore | None) -> None:
        self._page_bytes = page_bytes
        self._capacity = host_bytes // page_bytes
        self._disk = disk
        self._lock = threading.Lock()
        self._host: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._moving: set[bytes] = set()
        self._writer = ThreadPoolExecutor(1, "jkv-offload")
        self._reader = ThreadPoolExecutor(1, "jkv-restore")

    def __contains__(self, key: bytes) -> bool:
        with self._lock:
            return key in self._host or key in self._moving or (self._disk is not None and key in self._disk)

    def expect(self, key: bytes) -> bool:
        """Whether an evicted page should be sent. If so, `store` must follow."""
        if key in self or len(self._moving) * self._page_bytes > _BACKLOG_BYTES:
            return False
        with self._lock:
            self._moving.add(key)
        return True

    def store(self, keys: list[bytes], read: Callable[[], np.ndarray]) -> None:
        """`read` waits for the device and returns one page for each key."""
        self._writer.submit(self._receive, keys, read)

    def fetch(self, lease: Lease, keys: list[bytes]) -> list[tuple[str, np.ndarray]] | None:
        """Each page with its tier, or None until all are in memory. Never blocks; ask again."""
        if lease.loading and not lease.loading.done():
            return None
        loaded = lease.loading.result() if lease.loading else {}
        with self._lock:
            found = {key: ("disk", loaded[key]) for key in keys if key in loaded}
            for key in self._host.keys() & keys:
                self._host.move_to_end(key)
                found[key] = "host", self._host[key]
            missing = [key for key in keys if key not in found]
            if not missing:
                return [found[key] for key in keys]
            if self._moving.isdisjoint(missing):
                lease.loading = self._load(missing, loaded)
        return None

    def _load(self, keys: list[bytes], loaded: dict[bytes, np.ndarray]) -> Future:
        def read() -> dict[bytes, np.ndarray]:
            pages = {key: self._disk.read(key, self._page_bytes) for key in keys} if self._disk else {}
            return loaded | {key: data for key, data in pages.items() if data is not None}

        return self._reader.submit(read)

    def _receive(self, keys: list[bytes], read: Callable[[], np.ndarray]) -> None:
        try:
            pages = [page.ravel().copy() for page in read()]
            with self._lock:
                self._host.update(zip(keys, pages, strict=True))
        except Exception:
            logger.exception("could not copy evicted pages to the host; they will be recomputed")
        with self._lock:
            self._moving.difference_update(keys)
        self._spill(self._capacity)

    def _spill(self, keep: int) -> None:
        while len(self._host) > keep:
            with self._lock:
                key, data = next(iter(self._host.items()))
            if self._disk:
                self._disk.write(key, data)
            with self._lock:
                del self._host[key]

    def settle(self) -> None:
        """Waits until every stored page has arrived."""
        self._writer.submit(lambda: None).result()

    def close(self) -> None:
        """Moves the host's pages to disk, where the next run finds them."""
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self._spill(0)
