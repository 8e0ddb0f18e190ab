"""The engine's process. It runs the step loop and nothing else, so no caller can hold up the device.

It talks to the server's process over one socket, in pickles with their length in front. In come a `Launch`
and then lists of `(method, *arguments)`; out go `(kind, *values)`, one "events" a step.
"""

import contextlib
import ctypes
import logging
import os
import pickle
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jkv.errors import Error
from jkv.frontend.backend import ThreadBackend
from jkv.messages import Core, Event
from jkv.options import EngineOptions
from jkv.server.options import ServerOptions

log = logging.getLogger(__package__)  # In the child process, __name__ is "__main__".

HEADER = struct.Struct("<Q")
# From when the engine begins to close: the time that it gives its disk cache, and as much again to exit.
CLOSE_SECONDS = 16
_PR_SET_PDEATHSIG = 1

Loader = Callable[[str, EngineOptions], Core]


@dataclass(frozen=True, slots=True)
class Launch:
    model: str
    options: EngineOptions
    server: ServerOptions
    log_level: int
    log_formatter: logging.Formatter | None
    load: Loader | None = None  # stands in for the real engine in tests and benchmarks


def frame(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class _Link:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self._file = self.socket.makefile("rb")
        self._lock = threading.Lock()

    def receive(self) -> Any:
        """None once the server has hung up."""
        with contextlib.suppress(OSError, EOFError, struct.error, pickle.UnpicklingError):
            return pickle.loads(self._file.read(*HEADER.unpack(self._file.read(HEADER.size))))
        return None

    def send(self, *message: Any) -> None:
        data = frame(message)
        with self._lock, contextlib.suppress(OSError):  # `receive` notices a server that is gone
            self.socket.sendall(data)


def _record_trace(folder: Path, seconds: float) -> None:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the loop that it measures
    with jax.profiler.trace(folder, profiler_options=options):
        time.sleep(seconds)


class _Commands:
    """What the server may ask. Those that answer take a ticket to answer under."""

    def __init__(self, backend: ThreadBackend, link: _Link) -> None:
        self._backend, self._link = backend, link
        self.submit, self.abort, self.pin = backend.submit, backend.abort, backend.pin

    def unpin(self, ticket: int, request_id: int) -> None:
        self._answer(ticket, self._backend.unpin(request_id))

    def stats(self, ticket: int) -> None:
        self._answer(ticket, self._backend.stats())

    def profile(self, ticket: int, folder: Path, seconds: float) -> None:
        def record() -> None:
            try:
                future.set_result(_record_trace(folder, seconds))  # type: ignore[func-returns-value]
            except Exception as error:
                future.set_exception(error)

        future: Future[None] = Future()
        self._answer(ticket, future)
        threading.Thread(target=record, daemon=True).start()

    def _answer(self, ticket: int, future: Future[Any]) -> None:
        def done(_: object) -> None:
            if error := future.exception():
                self._link.send("reply", ticket, None, _portable(error))
            else:
                self._link.send("reply", ticket, future.result(), None)

        future.add_done_callback(done)


def _portable(error: BaseException) -> Error:
    """An error that unpickles without JAX."""
    return error if type(error).__module__ == Error.__module__ else Error(f"{type(error).__name__}: {error}")  # type: ignore[return-value]


def _load(launch: Launch, link: _Link) -> Core | None:
    """The engine, warm. On any host but the first, it follows until the group stops, and returns None."""
    server, group = launch.server, {}
    if server.coordinator:
        from jkv.engine.follower import follow
        from jkv.runtime.hosts import Hosts

        group["hosts"] = Hosts(
            server.coordinator,
            server.num_hosts,
            server.host_index,
            on_failure=lambda reason: link.send("stopped", Error(reason)),
        )
        if server.host_index:
            link.send("ready", None)
            follow(launch.model, launch.options, group["hosts"], lambda: link.send("joined"))
            return None
    if launch.load:
        core = launch.load(launch.model, launch.options)
    else:
        from jkv.engine.core import Engine

        core = Engine(launch.model, launch.options, **group)
    log.info("warming up")
    core.warm_up()
    return core


def _serve(core: Core, link: _Link, stall_seconds: float) -> None:
    def on_events(events: list[Event]) -> None:
        link.send("events", time.monotonic(), list(map(tuple, events)))  # plain tuples pickle faster

    def obey() -> None:
        commands = _Commands(backend, link)
        with contextlib.suppress(Error):  # the engine died, and has said so
            while batch := link.receive():
                for method, *arguments in batch:
                    getattr(commands, method)(*arguments)
        # This runs between steps, so "stopped" tells the server that the close itself has begun.
        backend.call(lambda _: backend.close())
        time.sleep(stall_seconds + CLOSE_SECONDS)  # in case no server is left to end a close that hangs
        os._exit(1)

    backend = ThreadBackend(core, start=False)
    backend.listen(on_events, lambda error: link.send("stopped", error))
    threading.Thread(target=obey, daemon=True).start()
    link.send("ready", core.info)
    backend.run()


def _follow_parent(link: _Link, serving: threading.Event) -> None:
    """Ends this process with the server's, which alone decides what a signal means."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # works even if this process is stuck
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        select.select([link.socket], [], [])  # nothing but a hang-up comes before "ready"
        if not serving.is_set():
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(descriptor: int) -> None:
    link, serving = _Link(descriptor), threading.Event()
    if (launch := link.receive()) is None:
        return
    _follow_parent(link, serving)
    logging.basicConfig()
    logging.getLogger().handlers[0].setFormatter(launch.log_formatter)
    logging.getLogger("jkv").setLevel(launch.log_level)
    log.info("loading %s in process %d", launch.model, os.getpid())
    try:
        core = _load(launch, link)
    except Exception as error:
        if not isinstance(error, Error):
            log.exception("the engine failed")
        link.send("stopped", _portable(error))
        os._exit(1)  # a normal exit would wait for the other hosts
    serving.set()
    if core is None:
        link.send("stopped", None)
    else:
        _serve(core, link, launch.server.stall_seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
