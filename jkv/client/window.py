"""Runs a long series of calls with a limited number in flight, for asyncio and for threads."""

import asyncio
import concurrent.futures
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
F = TypeVar("F", asyncio.Future[Any], concurrent.futures.Future[Any])


class Window(Generic[F]):
    """The calls in flight. `futures` must be lazy, and start a call each time that it is read."""

    def __init__(self, futures: Iterable[F], limit: int, on_done: Callable[[F], None]) -> None:
        self._unstarted: Iterable[tuple[int, F]] = enumerate(futures)
        self._limit = limit
        self._on_done: Callable[[F], None] = on_done
        self.running: dict[F, int] = {}

    def fill(self) -> bool:
        """Starts calls up to the limit. Returns False once every call has been started and taken."""
        for index, future in itertools.islice(self._unstarted, self._limit - len(self.running)):
            self.running[future] = index
            future.add_done_callback(self._on_done)
        return bool(self.running)

    def take(self, future: F) -> tuple[int, Any]:
        """Removes a finished call, and returns its index in the series with its value."""
        return self.running.pop(future), future.result()

    def cancel(self) -> None:
        for future in self.running:
            future.cancel()


async def as_finished(work: Iterable[Awaitable[T]], limit: int) -> AsyncGenerator[tuple[int, T], None]:
    """Runs up to `limit` at a time, and yields their indices and values. Closing it cancels the rest."""
    done: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
    window = Window((asyncio.ensure_future(each) for each in work), limit, done.put_nowait)
    try:
        while window.fill():
            yield window.take(await done.get())
    finally:
        window.cancel()
        await asyncio.gather(*window.running, return_exceptions=True)
