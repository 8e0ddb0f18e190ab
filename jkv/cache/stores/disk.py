"""The disk tier: one checksummed file a page, least recently used first out.

Format 1: `<folder>/pages-v1/<key in hex>` holds "JKVP", the version and the CRC-32 of key and data (both
little-endian uint32), then the data. Any file that does not check out is a miss.
"""

import contextlib
import logging
import os
import re
import struct
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jkv.errors import InvalidConfig

logger = logging.getLogger(__name__)

VERSION = 1
_HEADER = struct.Struct("<4sII")
_NAME = re.compile(r"([0-9a-f]{64})(\.\d+\.part)?")


def _header(key: bytes, data: np.ndarray) -> bytes:
    return _HEADER.pack(b"JKVP", VERSION, zlib.crc32(data.data, zlib.crc32(key)))


class DiskStore:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder.expanduser() / f"pages-v{VERSION}"
        self._limit = limit
        self._lock = threading.Lock()
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        self._used = 0
        self._warned = False
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._folder.lstat().st_uid != os.getuid():
                raise InvalidConfig(f"disk_cache_dir: {self._folder} belongs to another user")
            self._folder.chmod(0o700)
            self._scan()
        except OSError as error:
            raise InvalidConfig(f"disk_cache_dir: cannot use {folder}: {error.strerror}") from None
        self._make_room(0)

    def _scan(self) -> None:
        files = []
        for entry in os.scandir(self._folder):
            name = _NAME.fullmatch(entry.name)
            with contextlib.suppress(FileNotFoundError):
                if name and name[2]:
                    os.unlink(entry.path)  # left by a kill mid-write
                elif name:
                    files.append((entry.stat().st_mtime_ns, bytes.fromhex(name[1]), entry.stat().st_size))
        self._sizes.update((key, size) for _, key, size in sorted(files))
        self._used = sum(self._sizes.values())

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes

    def read(self, key: bytes, size: int) -> np.ndarray | None:
        path = self._folder / key.hex()
        with contextlib.suppress(OSError), path.open("rb") as file:
            header, data = file.read(_HEADER.size), np.frombuffer(file.read(size + 1), np.uint8)
            if len(data) == size and header == _header(key, data):
                self._touch(key, time.time_ns())
                return data
        logger.warning("disk cache: %s is missing or corrupt, so its page will be recomputed", path)
        self._remove(key)
        return None

    def write(self, key: bytes, data: np.ndarray) -> None:
        size = _HEADER.size + data.nbytes
        if key in self or size > self._limit:
            return
        self._make_room(size)
        part = self._folder / f"{key.hex()}.{os.getpid()}.part"
        try:
            with open(part, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_header(key, data))
                file.write(data.data)
            part.replace(self._folder / key.hex())
        except OSError as error:
            if not self._warned:
                logger.warning("disk cache: %s; pages that cannot be written will be recomputed", error)
            self._warned = True
            with contextlib.suppress(OSError):
                part.unlink()
            return
        with self._lock:
            self._sizes[key] = size
            self._used += size

    def write_best_first(self, pages: Iterable[tuple[bytes, np.ndarray]]) -> None:
        """Writes pages until they alone fill the store. The next run evicts the last of them first."""
        now, room, written = time.time_ns(), self._limit, set[bytes]()
        for key, data in pages:
            if key in written:
                continue
            written.add(key)
            room -= _HEADER.size + data.nbytes
            if room < 0:
                return
            self.write(key, np.ascontiguousarray(data))
            self._touch(key, now - 1000 * len(written))

    def _touch(self, key: bytes, nanoseconds: int) -> None:
        """Marks a page as used. The file's time carries that to the next run."""
        with contextlib.suppress(OSError):
            os.utime(self._folder / key.hex(), ns=(nanoseconds, nanoseconds))
        with self._lock:
            if key in self._sizes:
                self._sizes.move_to_end(key)

    def _make_room(self, size: int) -> None:
        while True:
            with self._lock:
                if self._used + size <= self._limit:
                    return
                oldest = next(iter(self._sizes))
            self._remove(oldest)

    def _remove(self, key: bytes) -> None:
        with self._lock:
            self._used -= self._sizes.pop(key, 0)
        with contextlib.suppress(OSError):
            (self._folder / key.hex()).unlink()
