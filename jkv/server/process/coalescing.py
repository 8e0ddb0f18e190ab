"""Fewer, longer messages under load."""

import asyncio
import itertools
from collections.abc import Callable

from jkv.messages import Event

# After a round of messages, the next waits this many times as long as that one took. gRPC does about as much
# again in the background, and accepts one call a turn of the event loop, so a busy loop would admit nobody.
REST = 4
# An engine on the CPU loses the time that the front end takes: all its threads wait for the displaced one.
REST_BESIDE_A_CPU_ENGINE = 60
MAX_REST_SECONDS = 0.5
# A delivery wakes the streams in one turn of the event loop, and they write in the next.
_TURNS_IN_A_ROUND = 2


class Coalescer:
    """Holds tokens back between rounds of messages. A request's first and last events are never held."""

    def __init__(self, deliver: Callable[[list[Event]], None]) -> None:
        self.deliver = deliver
        self.rest = REST
        self._held: dict[int, list[Event]] = {}
        self._rounds: asyncio.Task[None] | None = None

    def add(self, events: list[Event]) -> None:
        urgent: list[Event] = []
        for event in events:
            self._held.setdefault(event.request_id, []).append(event)
            if event.finish_reason or event.prompt or event.error:
                urgent += self._held.pop(event.request_id)
        if urgent:
            self.deliver(urgent)
        if self._held and (not self._rounds or self._rounds.done()):
            self._rounds = asyncio.create_task(self._run_rounds())

    def flush(self) -> None:
        held, self._held = self._held, {}
        self.deliver(list(itertools.chain.from_iterable(held.values())))

    async def _run_rounds(self) -> None:
        clock = asyncio.get_running_loop().time
        while self._held:
            start = clock()
            self.flush()
            for _ in range(_TURNS_IN_A_ROUND):
                await asyncio.sleep(0)
            rest = min(self.rest * (clock() - start), MAX_REST_SECONDS)
            if rest > 0.002:  # or it is not worth a timer
                await asyncio.sleep(rest)
