"""Several replicas of an engine as one `Backend`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jkv.errors import Unavailable
from jkv.frontend.backend import Backend, ThreadBackend
from jkv.frontend.routing import choose, prefix_key
from jkv.frontend.stats import combine_stats
from jkv.messages import Core, EngineInfo, Event, Request
from jkv.options import EngineOptions
from jkv.params import output_count

T = TypeVar("T")


def start_backend(load: Callable[..., Core], options: EngineOptions) -> Backend:
    """Runs each replica on a thread of this process. `load` takes options and any replica's index."""
    if options.data_parallel_size == 1:
        return ThreadBackend(load(options))
    replicas = DataParallel()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(replicas.close)
        for index in reversed(range(options.data_parallel_size)):  # so that too few devices show at once
            replicas.add(index, ThreadBackend(load(replica_options(options, index), index)))
        on_failure.pop_all()
    return replicas


def replica_options(options: EngineOptions, index: int) -> EngineOptions:
    """A disk cache has one writer, so each replica after the first gets a folder inside the first one's."""
    if index and options.disk_cache_dir:
        return options.replace(disk_cache_dir=options.disk_cache_dir / f"replica-{index}")
    return options


@dataclass(slots=True, eq=False)
class _Replica:
    address: str
    backend: Backend
    unfinished: dict[int, set[int]] = field(default_factory=dict)  # each request's samples
    load: int = 0  # how many those are, as last counted


class DataParallel:
    """Routes by prefix and load. When a replica stops, only its own requests fail, until it was the last.

    `abort` takes no lock, because the garbage collector may call it at any point.
    """

    info: EngineInfo

    def __init__(self) -> None:
        self.up: dict[int, _Replica] = {}
        self._reason = "the engine is closed"  # why the latest replica stopped
        self._reporting = threading.RLock()  # the listener hears one replica at a time
        self._on_events: Callable[[list[Event]], None] = lambda events: None
        self._on_stop: Callable[[Unavailable], None] = lambda error: None

    def add(self, index: int, backend: Backend) -> None:
        """Requests must fit every replica, so `info` is that of the one with the shortest context."""
        if not self.up or backend.info.max_model_len <= self.info.max_model_len:
            self.info = backend.info
        replica = self.up[index] = _Replica(str(index), backend)
        backend.listen(functools.partial(self._report, replica), functools.partial(self._lose, index))

    def listen(
        self, on_events: Callable[[list[Event]], None], on_stop: Callable[[Unavailable], None]
    ) -> None:
        self._on_events, self._on_stop = on_events, on_stop

    def submit(self, requests: Sequence[Request]) -> None:
        up, chosen = self._replicas(), dict[_Replica, list[Request]]()
        for replica in up if len(up) > 1 else ():
            replica.load = sum(map(len, replica.unfinished.copy().values()))
        for request in requests:
            replica = choose(up, request.salt + prefix_key(request.prompt)) if len(up) > 1 else up[0]
            samples = output_count(request.params)
            replica.unfinished[request.id] = set(range(samples))
            replica.load += samples
            chosen.setdefault(replica, []).append(request)
        for replica, own in chosen.items():
            replica.backend.submit(own)

    def abort(self, request_id: int, sample: int | None = None) -> None:
        for replica in self.up.copy().values():
            if request_id in replica.unfinished:
                _end(replica, request_id, sample)
                replica.backend.abort(request_id, sample)

    def pin(self, request: Request, seconds: float) -> None:
        """Pins on every replica, since load can send a prompt to any of them."""
        up = self._replicas()
        for replica in up:
            replica.unfinished[request.id] = {0}
        for replica in up:
            replica.backend.pin(request, seconds)

    def unpin(self, request_id: int) -> Future[bool]:
        return self._ask_all(lambda _, backend: backend.unpin(request_id), any)

    def stats(self) -> Future[dict[str, Any]]:
        return self._ask_all(lambda _, backend: backend.stats(), combine_stats)

    def close(self) -> None:
        for replica in self.up.copy().values():
            replica.backend.close()

    def _replicas(self) -> list[_Replica]:
        if not (up := list(self.up.copy().values())):
            raise Unavailable(self._reason)
        return up

    def _report(self, replica: _Replica, events: list[Event]) -> None:
        with self._reporting:
            self._on_events(
                [
                    each
                    for each in events
                    if not (each.finish_reason or each.error) or self._ends(replica, each)
                ]
            )

    def _ends(self, replica: _Replica, event: Event) -> bool:
        """Takes a sample's last event, and says whether the caller should hear it. A pin ends everywhere."""
        _end(replica, event.request_id, None if event.error else event.sample)
        if event.error:
            self.abort(event.request_id)
        others = (each for each in self.up.copy().values() if each is not replica)
        return not any(event.request_id in each.unfinished for each in others)

    def _lose(self, index: int, error: Unavailable) -> None:
        with self._reporting:
            replica, self._reason = self.up.pop(index), str(error)
            self._report(replica, [Event(each, 0, [], error=error) for each in replica.unfinished.copy()])
            if not self.up:
                self._on_stop(error)

    def _ask_all(
        self, ask: Callable[[int, Any], Future[Any]], combine: Callable[[list[Any]], T]
    ) -> Future[T]:
        """Combines the replicas' answers. One that fails is left out, unless all do."""
        answers = [ask(index, replica.backend) for index, replica in self.up.copy().items()]
        combined: Future[T] = Future()
        combined.set_running_or_notify_cancel()

        def wait_from(start: int) -> None:
            if start < len(answers):
                answers[start].add_done_callback(lambda _: wait_from(start + 1))
            elif values := [each.result() for each in answers if not each.exception()]:
                combined.set_result(combine(values))
            else:
                combined.set_exception(answers[0].exception() if answers else Unavailable(self._reason))

        wait_from(0)
        return combined


def _end(replica: _Replica, request_id: int, sample: int | None) -> None:
    samples = replica.unfinished.get(request_id, set())
    samples.discard(sample)  # type: ignore[arg-type]
    if sample is None or not samples:
        replica.unfinished.pop(request_id, None)
