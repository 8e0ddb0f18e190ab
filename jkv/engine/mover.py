"""Moves pages: within the pool, to the host and back."""

import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

from jkv.cache.paged import Copy, Move, Offload
from jkv.cache.tiers import Tiers
from jkv.engine.feeder import pieces
from jkv.runtime.device import Device, page_bytes
from jkv.runtime.layout import COPIES, TRANSFERS


class Mover:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._layout = device.programs[0].layout

    def perform(self, moves: list[Move], tiers: Tiers | None) -> None:
        """In order, because one move may free or fill the page that the next one uses."""
        for kind, run in itertools.groupby(moves, type):
            first, second = map(list, zip(*run, strict=True))
            if kind is Copy:
                self._copy(first, second)
            elif kind is Offload:
                assert tiers is not None
                tiers.store(second, self.read(first))
            else:
                self.write([[page] * self._layout.layers for page in first], second)

    def _copy(self, sources: list[int], targets: list[int]) -> None:
        for source, target in zip(pieces(sources, COPIES), pieces(targets, COPIES), strict=True):
            command, count = self._layout.copy_pages(), len(source)
            command.source[:count], command.target[:count], command.count[...] = source, target, count
            self._device.run(0, command)

    def read(self, pages: list[int]) -> Callable[[], np.ndarray]:
        """Starts copying pages to the host. The function waits, on any thread, for [pages, layers, bytes]."""
        results = []
        for piece in pieces(pages, TRANSFERS):
            command = self._layout.read_pages()
            command.pages[: len(piece)] = piece
            results.append(self._device.run(0, command))
            jax.copy_to_host_async(results[-1])
        return lambda: np.concatenate([page_bytes(result) for result in results])[: len(pages)]

    def write(self, pages: list[list[int]], data: list[np.ndarray]) -> None:
        """`data[i]` has bytes for every layer; layer l's go to page `pages[i][l]`, unless that is -1."""
        for targets, piece in zip(pieces(pages, TRANSFERS), pieces(data, TRANSFERS), strict=True):
            command = self._layout.write_pages()
            command.pages[: len(piece)], command.count[...] = targets, len(piece)
            padded = np.stack(piece + piece[:1] * (TRANSFERS - len(piece)))
            self._device.run(0, command, padded.reshape(TRANSFERS, self._layout.layers, -1))

    def time_round_trip(self) -> float:
        """Seconds for one page to go to the host and back. The first round compiles."""
        for _ in range(2):
            start = time.perf_counter()
            self.write([[-1] * self._layout.layers] * TRANSFERS, list(self.read([0] * TRANSFERS)()))
            self._device.wait()
        return (time.perf_counter() - start) / TRANSFERS
