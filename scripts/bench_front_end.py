"""Measures what the gRPC front end costs. Prints a JSON report.

python -m scripts.bench_front_end busy        how busy streaming callers keep a stand-in device
python -m scripts.bench_front_end throughput  a real model through gRPC, against the embedded engine
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from typing import Any

import grpc

import jkv
from jkv.messages import Event
from jkv.options import DEFAULT_MODEL
from jkv.v1 import inference_pb2 as pb
from jkv.v1.inference_pb2_grpc import InferenceServiceStub
from tests.fake_core import FakeCore
from tests.servers import Server, serve


class StandIn(FakeCore):
    """Like the engine, it queues one step on its device and then waits for the one before."""

    def __init__(self, folder: str, options: jkv.EngineOptions, step_seconds: float) -> None:
        super().__init__(folder, max_num_seqs=options.max_num_seqs)
        self._step_seconds = step_seconds
        self._free_at = 0.0
        self._in_flight: list[Event] = []
        self._tokens = 0

    def has_work(self) -> bool:
        return super().has_work() or bool(self._in_flight)

    def step(self) -> list[Event]:
        done, self._in_flight = self._in_flight, super().step()
        self._tokens += len(self._in_flight)
        now, done_at = time.monotonic(), self._free_at
        self._free_at = max(now, done_at) + self._step_seconds
        time.sleep(max(0, done_at - now))
        return done

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"device_clock": self._free_at, "generated_tokens": self._tokens}


def request(prompt: list[int], tokens: int) -> pb.GenerateStreamRequest:
    params = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return pb.GenerateStreamRequest(prompt={"token_ids": {"ids": prompt}}, params=params)


async def keep_busy(server: Server, args: argparse.Namespace) -> dict[str, Any]:
    received = messages = 0

    async def caller(rng: random.Random) -> None:
        nonlocal received, messages
        while True:
            async for reply in stub.GenerateStream(request(list(rng.randbytes(128)), rng.randint(128, 384))):
                received += sum(len(output.token_ids) for output in reply.result.outputs)
                messages += 1

    async def sample(after: float) -> dict[str, float]:
        await asyncio.sleep(after)
        stats = dict((await stub.GetStats(pb.GetStatsRequest())).stats)
        cpu = (await asyncio.to_thread(server.metrics)).get("process_cpu_seconds_total", 0)
        return stats | {"received": received, "messages": messages, "cpu": cpu}

    async with grpc.aio.insecure_channel(server.target) as channel, asyncio.TaskGroup() as group:
        stub = InferenceServiceStub(channel)
        callers = [group.create_task(caller(random.Random(seed))) for seed in range(args.callers)]
        start, end = await sample(3), await sample(args.seconds)
        for task in callers:
            task.cancel()
    change = {name: end[name] - start[name] for name in end}
    seconds = change["device_clock"]
    return {
        "device_busy": round(change["steps"] * args.step_ms / 1000 / seconds, 4),
        "sequences_per_step": round(change["generated_tokens"] / change["steps"], 1),
        "tokens_received_per_second": round(change["received"] / seconds),
        "tokens_per_message": round(change["received"] / change["messages"], 1),
        "front_end_cores": round(change["cpu"] / seconds, 2),
    }


def busy(args: argparse.Namespace) -> dict[str, Any]:
    flags = ["--http-port", 0, "--max-num-seqs", args.callers]
    with serve(*flags, load="scripts.bench_front_end:StandIn", step_seconds=args.step_ms / 1000) as server:
        return asyncio.run(keep_busy(server, args))


async def stream_all(server: Server, prompts: list[list[int]], tokens: int) -> float:
    async def one(prompt: list[int]) -> int:
        replies = [reply async for reply in stub.GenerateStream(request(prompt, tokens))]
        return replies[-1].result.usage.completion_tokens

    async with grpc.aio.insecure_channel(server.target) as channel:
        stub = InferenceServiceStub(channel)
        await channel.channel_ready()
        start = time.perf_counter()
        return sum(await asyncio.gather(*map(one, prompts))) / (time.perf_counter() - start)


def throughput(args: argparse.Namespace) -> dict[str, Any]:
    """The two take turns on the same prompts, so that a change in the machine's speed hits both."""
    options = {"max_num_seqs": args.callers, "max_model_len": 1024, "num_pages": 64 * args.callers}
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    params = jkv.SamplingParams(max_tokens=args.tokens, ignore_eos=True, temperature=0)
    rng, embedded, served = random.Random(0), [], []
    with serve(*flags, model=args.model, ready=3600) as server, jkv.LLM(args.model, **options) as llm:
        for _ in range(1 + args.rounds):
            prompts = [list(rng.randbytes(args.prompt_tokens)) for _ in range(args.callers)]
            start = time.perf_counter()
            made = sum(result.usage.completion_tokens for result in llm.generate(prompts, params))
            embedded.append(made / (time.perf_counter() - start))
            served.append(asyncio.run(stream_all(server, prompts, args.tokens)))
    del embedded[0], served[0]  # the embedded engine compiles in the first round
    return {
        "embedded_tokens_per_second": [round(rate, 1) for rate in embedded],
        "grpc_tokens_per_second": [round(rate, 1) for rate in served],
        "median_ratio": round(statistics.median(s / e for s, e in zip(served, embedded, strict=True)), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run, defaults in (
        (busy, {"callers": 256, "step_ms": 10.0, "seconds": 20.0}),
        (throughput, {"model": DEFAULT_MODEL, "callers": 32, "prompt_tokens": 32, "tokens": 64, "rounds": 7}),
    ):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        for name, default in defaults.items():
            command.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    args = parser.parse_args()
    print(json.dumps(args.run(args), indent=2))


if __name__ == "__main__":
    main()
