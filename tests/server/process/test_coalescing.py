import asyncio
import time

from jkv.errors import GenerationError
from jkv.messages import Event, PromptReport
from jkv.server.process.coalescing import Coalescer


def test_costly_rounds_carry_more_tokens_but_no_start_or_end_waits():
    async def main():
        deliveries = asyncio.Queue()

        def deliver_slowly(events):
            deliveries.put_nowait(events)
            time.sleep(0.05)

        coalescer = Coalescer(deliver_slowly)
        coalescer.add([Event(request, 0, [0]) for request in range(3)])
        assert await deliveries.get() == [Event(request, 0, [0]) for request in range(3)]

        for token in range(1, 9):
            coalescer.add([Event(request, 0, [token]) for request in range(3)])
            await asyncio.sleep(0)
        assert deliveries.empty()
        held = [[Event(request, 0, [token]) for token in range(1, 9)] for request in range(3)]

        first, last = Event(7, 0, [0], prompt=PromptReport(0)), Event(0, 0, [9], "stop")
        failed = Event(1, 0, [], error=GenerationError())
        coalescer.add([first, last, failed])
        assert deliveries.get_nowait() == [first, *held[0], last, *held[1], failed]
        assert await asyncio.wait_for(deliveries.get(), 60) == held[2], "it needs no further step"

    asyncio.run(main())
