"""Large bodies and replies take other paths than small ones, and give the same answers."""

import asyncio
import json
import os
import pickle
import signal
import subprocess
import threading

import grpc
import pytest

from jkv import InvalidRequest, Overloaded
from jkv.processes import start_module
from jkv.protocol.limits import MAX_VALUES
from jkv.protocol.openai_requests import COMPLETIONS
from jkv.server import bodies, http_encoding, pacing
from jkv.server.pacing import Pacer
from jkv.server.workers import Workers
from jkv.v1 import inference_pb2 as pb
from tests.servers import failure, fetch

PADDING = {"metadata": {"lists": [[]] * 50_000}}
LISTS = {"a": [[]] * MAX_VALUES}


def answer(server, body):
    status, text = fetch(f"{server.url}/v1/completions", body, {"x-request-id": "same"})
    parsed = [json.loads(line[6:]) for line in text.split("\n\n")[:-2]] or [json.loads(text)]
    return status, [choice for each in parsed for choice in each.get("choices", [each])]


@pytest.mark.parametrize(
    "body", [{"prompt": ["say:é;", "b"], "seed": 1}, {"prompt": "a", "temprature": 0}, {"prompt": "\ud800"}]
)
def test_a_large_body_gets_the_answer_of_a_small_one(server, body):
    assert answer(server, body | PADDING) == answer(server, body)


def test_a_large_body_that_is_not_json_or_too_deep(server):
    for body, cause in ((b"[" * 10**6, "nested"), (json.dumps(PADDING).encode()[:-1], "not valid JSON")):
        status, [error] = answer(server, body)
        assert status == 400 and cause in error["error"]["message"]


def test_too_many_values_are_refused_wherever_they_are_but_token_ids_do_not_count(server):
    user, text = {"role": "user", "content": "a"}, json.dumps(LISTS)
    called = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": text}]}
    for route, body in (
        ("completions", {"prompt": [LISTS["a"]]}),
        ("completions", {"prompt": "a", "json_schema": LISTS}),
        ("chat/completions", {"messages": [user | LISTS]}),
        ("chat/completions", {"messages": [user, called]}),
        ("chat/completions", {"messages": [user], "chat_template_kwargs": LISTS}),
    ):
        status, error = fetch(f"{server.url}/v1/{route}", body)
        assert status == 400 and "too many values" in error

    ids, params = [1] * 2 * MAX_VALUES, {"truncate_prompt_tokens": 3, "max_tokens": 1}
    assert fetch(f"{server.url}/v1/completions", {"prompt": ids} | params)[0] == 200
    prompts = {
        "messages": {"chat": {"messages": [{"content_parts": [""] * 1000}] * 300}},
        "arguments": {"chat": {"messages": [called]}},
        "kwargs": {"chat": {"messages": [user], "chat_template_kwargs": text}},
        "ids": {"token_ids": {"ids": ids}},
    }
    items = (pb.GenerateBatchRequest(id=id, prompt=prompt, params=params) for id, prompt in prompts.items())
    errors = {each.id: each.error.message for each in server.stub.GenerateBatch(items)}
    assert not errors.pop("ids") and ["too many values" in each for each in errors.values()] == [True] * 3
    huge = pb.GenerateRequest(prompt={"token_ids": {"ids": bytes(2**21)}}, params=params)
    assert "2097152 tokens" in failure(grpc.StatusCode.INVALID_ARGUMENT, server.stub.Generate, huge)
    score = pb.ScoreRequest(prompt=prompts["kwargs"], continuations=[{"text": "a"}])
    assert "too many values" in failure(grpc.StatusCode.INVALID_ARGUMENT, server.stub.Score, score)


@pytest.mark.parametrize("size", [1, 10**6])
def test_bytes_that_are_no_message_are_refused(server, size):
    call = server.channel.unary_unary("/jkv.v1.InferenceService/Generate")
    assert "not a valid GenerateRequest" in failure(grpc.StatusCode.INVALID_ARGUMENT, call, b"\xff" * size)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_repeats_a_small_one(server, stream):
    body = {"prompt": list(range(70)), "echo": True, "logprobs": 5, "max_tokens": 0, "stream": stream}
    _, [one] = answer(server, body)
    assert answer(server, body | {"n": 128}) == (200, [one | {"index": index} for index in range(128)])


@pytest.mark.parametrize("count", [0, 1, 2, 64, 65, 20_000])
def test_pieces_join_to_what_json_writes(count):
    choices = [{"a": {"b": [None, {"é\n": 0.5}] * count, "c": [[1]], "d": {}}, "e": '"'}] * min(count, 3)
    pieces = list(http_encoding.whole_in_pieces({"id": 1}, choices))
    assert b"".join(pieces) == json.dumps({"id": 1, "choices": choices}, separators=(",", ":")).encode()
    assert (len(pieces) > 1) == (count > 65)


def test_work_waits_only_for_its_own_key_and_ends_with_its_caller():
    async def scenario():
        pacer, release, made = Pacer(), threading.Event(), []

        def pieces():
            for number in range(9):
                made.append(release.wait(60))
                yield number

        async def read():
            return [piece async for piece in pacer.convert_each("heavy", pieces())]

        readers = [asyncio.create_task(read()) for _ in range(100)]
        assert [piece async for piece in pacer.convert_each("light", iter("ab"))] == ["a", "b"]
        await asyncio.sleep(0.05)
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
        release.set()
        assert not [piece async for piece in pacer.convert_each("heavy", iter(""))] and len(made) <= 1

    asyncio.run(scenario())


def test_a_key_gets_only_its_part_of_each_turn_of_the_loop():
    async def scenario():
        pacer, order = Pacer(), []

        async def work(name):
            await pacer.take_turn(name[0], pacing._TURN_SIZE // 2)
            order.append(name)

        tasks = [asyncio.create_task(work(name)) for name in ("a1", "a2", "a3", "a4", "a5", "a6", "b1")]
        await asyncio.sleep(0)
        assert order == ["a1", "a2", "b1"]
        tasks[2].cancel()
        await asyncio.wait(tasks)
        assert order[3:] == ["a4", "a5", "a6"] and not pacer._waiting

    asyncio.run(scenario())


def test_the_parsing_process_is_reused_and_ends_with_its_caller():
    async def scenario():
        workers, body = Workers(Pacer()), json.dumps(PADDING).encode()

        async def parse():
            with pytest.raises(InvalidRequest, match="prompt"):
                await bodies.read_call(workers, "", COMPLETIONS, body)
            [process] = workers._idle
            return process

        first = await parse()
        assert await parse() is first
        for end in ("cancel", "kill"):
            process = await parse()
            process.send_signal(signal.SIGSTOP)
            parsing = asyncio.create_task(bodies.read_call(workers, "", COMPLETIONS, body))
            while workers._idle:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)
            parsing.cancel() if end == "cancel" else process.kill()
            with pytest.raises(asyncio.CancelledError if end == "cancel" else Overloaded):
                await parsing
            assert process.wait(60) == -signal.SIGKILL

    asyncio.run(scenario())


def test_a_worker_that_is_stopped_while_it_writes_still_sends_its_whole_answer():
    with start_module("jkv.server.workers", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        pickle.dump((bytes, 10**6), worker.stdin)
        worker.stdin.close()
        worker.stdout.peek()  # The answer is far larger than the pipe, so the worker is now inside its write.
        worker.send_signal(signal.SIGSTOP)
        os.waitpid(worker.pid, os.WUNTRACED)
        worker.send_signal(signal.SIGCONT)
        assert pickle.load(worker.stdout) == bytes(10**6)
