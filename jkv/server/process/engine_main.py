"""The main program of the engine's process. It only runs the step loop, so no caller can delay a step."""

import contextlib
import gc
import logging
import os
import select
import signal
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
from jkv.processes import end_with_parent
from jkv.server.options import ServerOptions
from jkv.server.process.devices import take_devices
from jkv.server.process.link import BlockingLink

log = logging.getLogger(__package__)  # In the child process, __name__ is "__main__".

# How long the engine may take to close. Half is for saving its disk cache, and half for exiting.
CLOSE_SECONDS = 16
# How soon a busy thread must hand over the GIL. The event loop and the step loop let go of it at each system
# call, so with Python's 5 ms, one busy thread would slow them many times over.
SWITCH_SECONDS = 0.0002

Loader = Callable[[str, EngineOptions], Core]


@dataclass(frozen=True, slots=True)
class Launch:
    """The first message to the engine's process, which says what to load."""

    model: str
    options: EngineOptions
    server: ServerOptions
    log_level: int
    log_formatter: logging.Formatter | None
    load: Loader | None = None  # stands in for the real engine in tests and benchmarks
    replica: int = 0


def _record_trace(folder: Path, seconds: float) -> None:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the loop that it measures
    with jax.profiler.trace(folder, profiler_options=options):
        time.sleep(seconds)


class _Commands:
    """The commands that the server may send. A reply carries its command's `ticket`, to match them up."""

    def __init__(self, backend: ThreadBackend, link: BlockingLink) -> None:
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
                self._link.send("reply", ticket, None, _as_jkv_error(error))
            else:
                self._link.send("reply", ticket, future.result(), None)

        future.add_done_callback(done)


def _as_jkv_error(error: BaseException) -> Error:
    """Converts a foreign exception, since unpickling it could make the server's process import JAX."""
    return error if type(error).__module__ == Error.__module__ else Error(f"{type(error).__name__}: {error}")  # type: ignore[return-value]


def _load(launch: Launch, link: BlockingLink) -> Core | None:
    """Loads the engine and warms it up.

    On any host but the first, it instead repeats host 0's commands until the group stops, and returns None.
    """
    server, hosts = launch.server, None
    if launch.options.data_parallel_size > 1:
        take_devices(launch.options, launch.replica)
    if server.coordinator:
        from jkv.engine.follower import follow
        from jkv.runtime.hosts import Hosts

        hosts = Hosts(
            server.coordinator,
            server.num_hosts,
            server.host_index,
            on_failure=lambda reason: link.send("stopped", Error(reason)),
        )
        if server.host_index:
            link.send("ready", None)
            follow(launch.model, launch.options, hosts, lambda: link.send("joined"))
            return None
    if launch.load:
        core = launch.load(launch.model, launch.options)
    else:
        from jkv.engine.core import Engine

        core = Engine(launch.model, launch.options, hosts=hosts, compile_all=True)
    log.info("warming up")
    core.warm_up()
    gc.freeze()  # or every full collection would walk all of JAX while the device waits
    return core


def _serve(core: Core, link: BlockingLink, stall_seconds: float) -> None:
    def on_events(events: list[Event]) -> None:
        link.send("events", time.monotonic(), list(map(tuple, events)))  # plain tuples pickle faster

    def run_commands() -> None:
        commands = _Commands(backend, link)
        with contextlib.suppress(Error):  # The engine died, and has already told the server.
            while batch := link.receive():
                for method, *arguments in batch:
                    getattr(commands, method)(*arguments)
        # The server has hung up. The close waits for the step to end and then sends "stopped", at which the
        # server starts to count CLOSE_SECONDS.
        backend.call(lambda _: backend.close())
        # If the close hangs, the server kills this process. This is for when the server is gone too.
        time.sleep(stall_seconds + CLOSE_SECONDS)
        os._exit(1)

    backend = ThreadBackend(core, start=False)
    backend.listen(on_events, lambda error: link.send("stopped", error))
    threading.Thread(target=run_commands, daemon=True).start()
    link.send("ready", core.info)
    backend.run()


def _exit_with_parent(link: BlockingLink, serving: threading.Event) -> None:
    """Makes this process end when the server's does. Signals are left to the server, which drains first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_with_parent()

    def watch() -> None:
        select.select([link.socket], [], [])  # Before "ready", only a hang-up makes it readable.
        if not serving.is_set():
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(descriptor: int) -> None:
    link, serving = BlockingLink(descriptor), threading.Event()
    if (launch := link.receive()) is None:
        return
    _exit_with_parent(link, serving)
    logging.basicConfig()
    logging.getLogger().handlers[0].setFormatter(launch.log_formatter)
    logging.getLogger("jkv").setLevel(launch.log_level)
    sys.setswitchinterval(SWITCH_SECONDS)
    part = f" as replica {launch.replica}" if launch.options.data_parallel_size > 1 else ""
    log.info("loading %s%s in process %d", launch.model, part, os.getpid())
    try:
        core = _load(launch, link)
    except Exception as error:
        if not isinstance(error, Error):
            log.exception("the engine failed")
        link.send("stopped", _as_jkv_error(error))
        os._exit(1)  # a normal exit would wait for the other hosts
    serving.set()
    if core is None:
        link.send("stopped", None)
    else:
        _serve(core, link, launch.server.stall_seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
