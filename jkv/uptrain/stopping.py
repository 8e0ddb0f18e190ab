"""Puts SIGTERM and SIGINT off until every host has reached the same step."""

import logging
import signal
import threading
from types import FrameType
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

logger = logging.getLogger(__name__)

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class StopSignals:
    """A block that notes these signals, and raises `SystemExit` or `KeyboardInterrupt` for them at its end.

    A signal for which the program has its own handler is left to that handler.
    """

    def __enter__(self) -> Self:
        self._noted = 0
        on_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
        self._taken = [
            n for n, usual in _DEFAULT_HANDLERS.items() if on_main and signal.getsignal(n) == usual
        ]
        for number in self._taken:
            signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number in self._taken:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        if kind is None and (number := self.received()):
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def received(self) -> int:
        """The signal that any host has had, or 0. All hosts call this together, and get the same answer."""
        if jax.process_count() == 1:
            return self._noted
        return int(multihost_utils.process_allgather(np.int32(self._noted)).max())

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Launchers often send SIGTERM twice, to the process and to its group, so only Ctrl-C can insist.
        if number == self._noted == signal.SIGINT:
            raise KeyboardInterrupt
        self._noted = number
        logger.warning("Got %s; stopping after this step", signal.Signals(number).name)
