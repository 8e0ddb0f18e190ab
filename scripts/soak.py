"""Sends many short requests to a server on a tiny model, with cancellations, deadlines and bad requests.

    python -m scripts.soak [--requests 100000] [--callers 256]

Prints a JSON report. Fails if a request is lost or answered wrongly, a page leaks, anything compiles after
the server is ready, or either process's memory ends over 5% above its size a tenth of the way through.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc

from jkv.service import wire
from jkv.v1 import inference_pb2 as pb
from jkv.v1.inference_pb2_grpc import InferenceServiceStub
from tests.servers import PATIENCE, Server, serve, wait_for

# Each kind of request, with its share and the outcomes that are right for it.
KINDS = {
    "unary": (55, {"OK"}),
    "stream": (25, {"OK"}),
    "batch": (5, {"OK"}),
    "cancel": (5, {"CANCELLED"}),
    "deadline": (5, {"OK", "DEADLINE_EXCEEDED"}),
    "bad": (5, {"INVALID_ARGUMENT"}),
}
VARIANTS = [{}, {"temperature": 0}, {"top_k": 5, "seed": 1}, {"top_p": 0.5}, {"n": 2}, {"logprobs": 2}]
VARIANTS += [{"presence_penalty": 1}, {"prompt_logprobs": 0}, {"beam_width": 2}]
MISTAKES = [{"logit_bias": {-1: 1}}, {"temperature": float("nan")}, {"n": 0}, {"stop_token_ids": [10**6]}]
# Fewer pages than the callers could fill, so that eviction and preemption are soaked too.
FLAGS = ["--num-pages", 128, "--max-num-seqs", 64, "--max-num-batched-tokens", 256, "--max-model-len", 256]


async def send(stub: InferenceServiceStub, kind: str, rng: random.Random) -> str:
    """Makes one call and names its outcome."""
    prompt = [rng.randrange(8)] * rng.choice([0, 16]) + [rng.randrange(256) for _ in range(rng.randint(1, 4))]
    count = 40 if kind in ("cancel", "deadline") else rng.randint(1, 3)
    params = {"max_tokens": count, "ignore_eos": True} | rng.choice(MISTAKES if kind == "bad" else VARIANTS)
    fields = {"prompt": {"token_ids": {"ids": prompt}}, "params": params, "id": str(rng.randrange(100))}
    timeout = rng.uniform(0.001, 0.5) if kind == "deadline" else PATIENCE
    try:
        if kind == "batch":
            call = stub.GenerateBatch(iter([pb.GenerateBatchRequest(**fields)]), timeout=timeout)
            pieces = [reply.result async for reply in call]
        elif kind in ("stream", "cancel"):
            call = stub.GenerateStream(pb.GenerateStreamRequest(**fields), timeout=timeout)
            if kind == "cancel":
                await (call.read() if rng.random() < 0.5 else asyncio.sleep(rng.uniform(0, 0.05)))
                call.cancel()
                return "CANCELLED"
            pieces = [reply.result async for reply in call]
        else:
            pieces = [(await stub.Generate(pb.GenerateRequest(**fields), timeout=timeout)).result]
    except grpc.aio.AioRpcError as error:
        return error.code().name
    *_, result = None, *map(wire.Joiner().add, pieces)
    expected = count * params.get("n", params.get("beam_width", 1))
    right = result and (result.prompt_token_ids, result.usage.completion_tokens) == (prompt, expected)
    return "OK" if right else "WRONG"


def resident_mib(server: Server) -> dict[str, float]:
    pids = {"front_end": server.process.pid, "engine": server.engine_pid}
    sizes = {
        name: subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)]) for name, pid in pids.items()
    }
    return {name: round(int(size) / 1024, 1) for name, size in sizes.items()}


async def drive(
    server: Server, requests: int, callers: int
) -> tuple[Counter[tuple[str, str]], dict[str, float]]:
    outcomes: Counter[tuple[str, str]] = Counter()
    numbers, early = iter(range(requests)), {}

    async def caller() -> None:
        for number in numbers:
            if number == requests // 10:
                early.update(resident_mib(server))
            rng = random.Random(number)
            [kind] = rng.choices(list(KINDS), [share for share, _ in KINDS.values()])
            outcome = await send(stub, kind, rng)
            outcomes[kind, outcome] += 1

    async with grpc.aio.insecure_channel(server.target) as channel:
        stub = InferenceServiceStub(channel)
        await asyncio.gather(*(caller() for _ in range(callers)))
    return outcomes, early


def soak(server: Server, requests: int, callers: int) -> dict:
    """Runs the load against a server that has an HTTP port."""
    before, start = server.stats(), time.monotonic()
    outcomes, early = asyncio.run(drive(server, requests, callers))
    seconds = time.monotonic() - start
    wait_for(lambda: not server.metrics()["jkv_requests_open"])
    wait_for(lambda: not (stats := server.stats())["running"] + stats["waiting"])
    after, late = server.stats(), resident_mib(server)
    return {
        "requests": requests,
        "seconds": round(seconds, 1),
        "outcomes": {" ".join(key): count for key, count in sorted(outcomes.items())},
        "lost": requests - sum(n for (kind, outcome), n in outcomes.items() if outcome in KINDS[kind][1]),
        "leaked_pages": int(after["pages_in_use"]),
        "compiles_after_ready": int(after["compiles"] - before["compiles"]),
        "errors_logged": server.log.count(" ERROR "),
        "preemptions": int(after["preemptions"]),
        "resident_mib_at_a_tenth": early,
        "resident_mib_at_the_end": late,
        "memory_growth": round(max(late[name] / early[name] - 1 for name in late), 4),
    }


def main() -> None:
    from tests.tiny import write_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--callers", type=int, default=256)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with serve("--http-port", 0, *FLAGS, model=folder, ready=1800) as server:
            report = soak(server, args.requests, args.callers)
    print(json.dumps(report, indent=2))
    faults = ("lost", "leaked_pages", "compiles_after_ready", "errors_logged")
    sys.exit(any(report[name] for name in faults) or report["memory_growth"] > 0.05)


if __name__ == "__main__":
    main()
