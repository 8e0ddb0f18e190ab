"""Starts the engine's process, and reports whether it is running, stopped by a signal, or ended."""

import asyncio
import os
import signal
import socket
import subprocess

from jkv.processes import start_module
from jkv.server.process import engine_main

_POLL_SECONDS = 0.02


class Child:
    """Starts the process, which talks on `channel`. Only the event loop's thread may use it."""

    def __init__(self, channel: socket.socket, *, in_group: bool) -> None:
        self._process = start_module(
            engine_main.__name__,
            str(channel.fileno()),
            pass_fds=[channel.fileno()],
            stdin=subprocess.DEVNULL,
        )
        self.pid, self._in_group = self._process.pid, in_group
        self._stopped_by: str | None = None

    def stopped_by(self) -> str | None:
        """The name of the signal that has the process stopped, if one has."""
        self._poll()
        return self._stopped_by

    async def wait(self, seconds: float) -> int | None:
        """The exit status, or minus the signal that ended the process. None if it still runs by then."""
        for _ in range(round(seconds / _POLL_SECONDS)):
            if self._poll() is not None:
                break
            await asyncio.sleep(_POLL_SECONDS)
        return self._poll()

    def kill(self) -> None:
        self._process.kill()

    def describe_end(self) -> str:
        status = self._poll()
        if status is None:
            return "the engine's process closed its connection to the server"
        if status >= 0:
            return f"the engine's process exited with status {status}"
        death = f"the engine's process died of {_signal_name(-status)}"
        if status == -signal.SIGKILL:
            return f"{death}; if nobody sent that, the kernel did because memory ran out"
        if status == -signal.SIGABRT and self._in_group:
            return f"{death}; jax.distributed does that when a host is lost, and the log then names the host"
        return f"{death} ({signal.strsignal(-status)})"

    def _poll(self) -> int | None:
        """`Popen.poll`, but it also notices when the process is stopped and continued."""
        process = self._process
        if process.returncode is None:
            changed, status = os.waitpid(process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed:
                self._stopped_by = _signal_name(os.WSTOPSIG(status)) if os.WIFSTOPPED(status) else None
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    process.returncode = os.waitstatus_to_exitcode(status)
        return process.returncode


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
