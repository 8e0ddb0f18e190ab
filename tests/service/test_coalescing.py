import asyncio

from jkv.errors import GenerationError
from jkv.messages import Event, PromptReport
from jkv.service import process_backend


def test_many_streams_get_fewer_messages_but_no_late_start_or_end(monkeypatch):
    monkeypatch.setattr(process_backend, "MESSAGES_PER_SECOND", 0.001)

    async def main():
        deliveries = []
        coalescer = process_backend.Coalescer(deliveries.append)
        for token in range(3):
            coalescer.add([Event(request, 0, [token]) for request in range(3)])
        assert deliveries == [[Event(request, 0, [0]) for request in range(3)]]

        first, last = Event(7, 0, [0], prompt=PromptReport(0)), Event(0, 0, [3], "stop")
        failed = Event(1, 0, [], error=GenerationError())
        coalescer.add([first, last, failed])
        held = [[Event(request, 0, [token]) for token in (1, 2)] for request in range(3)]
        assert deliveries[1:] == [[first, *held[0], last, *held[1], failed]]
        coalescer.flush()
        assert deliveries[2:] == [held[2]]

    asyncio.run(main())


def test_held_tokens_arrive_without_another_step(monkeypatch):
    monkeypatch.setattr(process_backend, "MESSAGES_PER_SECOND", 20)

    async def main():
        deliveries = asyncio.Queue()
        coalescer = process_backend.Coalescer(deliveries.put_nowait)
        for token in range(2):
            coalescer.add([Event(1, 0, [token])])
        for token in range(2):
            assert await asyncio.wait_for(deliveries.get(), 60) == [Event(1, 0, [token])]

    asyncio.run(main())
