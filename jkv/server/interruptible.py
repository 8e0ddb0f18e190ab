"""Lets one task end what another task is doing, with an error of its choice."""

import asyncio
from typing import Any

from jkv.errors import Error


class Interruptible:
    """An `async with` block that stops waiting and raises the error that is passed to `interrupt`."""

    def __init__(self) -> None:
        # A timeout cancels its task, and can tell that cancellation from any other. `interrupt` fires it.
        self._timeout = asyncio.timeout(None)
        self._error: Error | None = None

    def interrupt(self, error: Error) -> None:
        if not self._error:
            self._error = error
            self._timeout.reschedule(0)

    async def __aenter__(self) -> "Interruptible":
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        # Setting an error makes any later `interrupt` do nothing.
        error, self._error = self._error, Error("the block is over")
        try:
            await self._timeout.__aexit__(*exception)
        except TimeoutError:
            assert error
            raise error from None
