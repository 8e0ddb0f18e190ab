"""Groups streamed tokens under load, so that callers get fewer, longer messages."""

import asyncio
import itertools
from collections.abc import Callable

from jkv.messages import Event

# A round writes the waiting tokens of every stream, and is followed by a pause this many times as long. gRPC
# needs the idle time: it does about as much work again in the background, and it accepts only one new call in
# each turn of the event loop, so a loop that is always writing would admit nobody.
PAUSE_FACTOR = 4
# An engine on the CPU needs longer pauses. When the server takes a core from one of the engine's threads,
# all the others wait for that thread.
CPU_ENGINE_PAUSE_FACTOR = 60
MAX_PAUSE_SECONDS = 0.5
# A delivery wakes the streams in one turn of the event loop, and they write in the next.
_TURNS_IN_A_ROUND = 2


class Coalescer:
    """Holds tokens back between rounds of messages. A request's first and last events are never held."""

    def __init__(self, deliver: Callable[[list[Event]], None]) -> None:
        self.deliver = deliver
        self.pause_factor = PAUSE_FACTOR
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
            pause = min(self.pause_factor * (clock() - start), MAX_PAUSE_SECONDS)
            if pause > 0.002:  # A shorter pause is not worth a timer.
                await asyncio.sleep(pause)
