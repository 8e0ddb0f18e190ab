import asyncio
import threading

import pytest

import jkv
from jkv import SamplingParams
from jkv.frontend import requests
from jkv.frontend.backend import ThreadBackend
from tests.fake_core import FakeCore, logprob


@pytest.fixture
def run(folder):
    async def within(scenario):
        async with jkv.AsyncLLM(ThreadBackend(FakeCore(folder, delay=0.001, max_model_len=10**6))) as llm:
            await asyncio.wait_for(scenario(llm), 60)

    return lambda scenario: asyncio.run(within(scenario))


async def until_running(llm, count):
    while (await llm.stats())["running"] != count:
        await asyncio.sleep(0.001)


def test_every_method(run):
    async def scenario(llm):
        results = await asyncio.gather(*(llm.generate(f"say:{i};") for i in range(50)))
        assert [result.outputs[0].text for [result] in results] == [str(i) for i in range(50)]
        assert (await llm.chat([{"role": "user", "content": "say:hi;"}]))[0].outputs[0].text == "hi"
        assert (await llm.score("a", "b"))[0].outputs[0].logprobs == [logprob(98)]
        assert await llm.detokenize(await llm.tokenize("é" * 5000)) == "é" * 5000
        assert await llm.unpin(await llm.pin("a" * 16, 600))
        assert (await llm.info())["max_model_len"] == 10**6

    run(scenario)


def test_a_stalled_reader_gets_one_merged_chunk_a_sample(run):
    async def scenario(llm):
        stream = llm.stream("a", SamplingParams(max_tokens=100, n=2))
        chunks = [await anext(stream)]
        await until_running(llm, 0)
        chunks += [chunk async for chunk in stream]
        assert len(chunks) <= 4
        for output in chunks[-1].result.outputs:
            assert "".join(chunk.text for chunk in chunks if chunk.index == output.index) == output.text
            assert len(output.text) == 100

    run(scenario)


def test_cancelling_or_leaving_aborts(run):
    async def scenario(llm):
        task = asyncio.create_task(llm.generate(["endless"] * 2))
        async for _ in llm.stream("endless"):
            await until_running(llm, 3)
            break
        task.cancel()
        await until_running(llm, 0)
        assert (await llm.stats())["aborts"] == 3

    run(scenario)


def test_a_cancelled_pin_is_released(run):
    async def scenario(llm):
        task = asyncio.create_task(llm.pin("a" * 16, 600))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (await llm.stats())["pins"] == 0

    run(scenario)


def test_slow_preparation_leaves_the_event_loop(run, monkeypatch):
    on_loop = []
    monkeypatch.setattr(
        requests,
        "grammar_for",
        lambda _: on_loop.append(threading.current_thread() is threading.main_thread()),
    )

    async def scenario(llm):
        one = SamplingParams(max_tokens=1)
        await llm.generate("short", one)
        await llm.generate("short", one.replace(regex="a"))
        await llm.generate("long " * 1000, one)
        await llm.chat([{"role": "user", "content": "long " * 1000}], one)

    run(scenario)
    assert on_loop == [True, False, False, False]


def test_a_dead_engine_fails_every_waiting_call(run):
    async def scenario(llm):
        waiting = asyncio.gather(*(llm.generate("endless") for _ in range(3)), return_exceptions=True)
        await until_running(llm, 3)
        with pytest.raises(jkv.Unavailable, match="died"):
            await anext(llm.stream("<die>"))
        assert [type(error) for error in await waiting] == [jkv.Unavailable] * 3

    run(scenario)
