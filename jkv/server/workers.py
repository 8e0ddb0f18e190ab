"""Processes that run a function for the server, where a thread would hold the GIL for too long.

As a program, it is one of them. It ends when its input closes, as it does with the server.
"""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from jkv.errors import Error, InvalidRequest, Overloaded
from jkv.processes import start_module
from jkv.protocol.statuses import error_for_caller
from jkv.server.pacing import Pacer

T = TypeVar("T")

_MOST_IDLE = 4

_Process = subprocess.Popen[bytes]


class Workers:
    """Starts processes as they are needed. Unlike a pool's, each can be killed when its caller leaves."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer, self._idle = pacer, list[_Process]()

    async def run(self, owner: str, function: Callable[..., T], *inputs: Any) -> T:
        taken: Future[_Process] = Future()

        def ask() -> T | Error:
            taken.set_result(process := self._take())
            assert process.stdin and process.stdout
            try:
                pickle.dump((function, *inputs), process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)  # this lets go of the GIL for each 64 KiB that it reads
            except (OSError, EOFError, pickle.UnpicklingError):
                process.wait()
                raise Overloaded(
                    "the process that reads large requests died; memory may have run out"
                ) from None

        try:
            answer = await self._pacer.prepare(owner, ask)
        except BaseException:
            taken.add_done_callback(lambda _: taken.result().kill())
            raise
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(taken.result())
        else:
            taken.result().kill()
        if isinstance(answer, Error):
            raise answer
        return answer

    def _take(self) -> _Process:
        with contextlib.suppress(IndexError):
            while True:
                if (process := self._idle.pop()).poll() is None:
                    return process
        return start_module(
            __name__,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for the server to handle
        )


def _answer(function: Callable[..., Any], *inputs: Any) -> bytes:
    try:
        return pickle.dumps(function(*inputs))
    except RecursionError:
        return pickle.dumps(InvalidRequest("the request is nested too deeply"))
    except Exception as error:
        return pickle.dumps(error_for_caller(error))


if __name__ == "__main__":
    os.nice(5)
    gc.disable()  # it would walk a body's lists again and again while they are made
    with (
        contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError),
        open(1, "wb", closefd=False) as answers,  # sys.stdout is unbuffered, and so may write only a part
    ):
        while True:
            answers.write(_answer(*pickle.load(sys.stdin.buffer)))
            answers.flush()
            gc.collect(1)
