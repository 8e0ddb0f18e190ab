"""How much one key's heavy requests delay another key's small ones, and the liveness probe.

    python -m scripts.bench_fairness [--seconds 5] [--only WORD ...]

The server is the real one, on a stand-in device that takes 10 ms a step. Each case sends its requests again
and again, and then hangs up. It fails if a small request ever takes over three times its usual
time, or a probe over 0.2 s.
"""

import argparse
import contextlib
import itertools
import json
import os
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc

from jkv.frontend.arguments import MAX_PRIORITY
from jkv.protocol.limits import MAX_MESSAGE_BYTES
from jkv.v1 import inference_pb2 as pb
from scripts.experiments import command_line, print_table, timed
from tests.servers import Server, fetch, serve, wait_for

MOST_SLOWDOWN, MOST_PROBE_SECONDS = 3, 0.2
FLAGS = ["--http-port", 0, "--max-num-seqs", 256, "--max-num-batched-tokens", 2048, "--num-pages", 8000]
KEYS = "heavy min_priority=0, light"

_numbers = itertools.count()


def plain() -> dict[str, Any]:
    return {"prompt": "Why is the sky blue?", "max_tokens": 8, "ignore_eos": True}


def choice() -> dict[str, Any]:
    """The choices are new each time, so that they need a trial."""
    return {"prompt": "Is the sky blue?", "choices": [f"yes {next(_numbers) % 10**4:04}", "very likely"]}


class Case(NamedTuple):
    body: Callable[[], dict[str, Any] | bytes]
    calls: int = 1  # at once
    small: Callable[[], dict[str, Any]] = plain
    hang_up_after: float | None = None
    route: str = "/v1/completions"  # or the name of a gRPC call


def filled(start: bytes, item: bytes, end: bytes = b"") -> bytes:
    """Nearly as large as a request may be."""
    return start + item * ((MAX_MESSAGE_BYTES - 200) // len(item)) + end


def grpc_case(route: str, data: bytes) -> Case:
    return Case(lambda: data, route=route)


def generate(**fields: Any) -> bytes:
    """Joining two such messages joins their lists."""
    return pb.GenerateRequest(**fields).SerializeToString()


def slow_regex() -> dict[str, Any]:
    return {"prompt": "a", "regex": "(?i)" + r"\p{Any}" * 60 + str(next(_numbers))}


LONG = {"prompt": "Once", "n": 128, "max_tokens": 8000, "ignore_eos": True}
ECHO = {"prompt": list(range(1000, 1500)), "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}
WIDE = {"prompt": [f"Prompt {number}" for number in range(256)], "n": 128}
LISTS = filled(b'{"prompt": "a", "metadata": {"a": [', b"[],", b"[]]}}")
IN_A_MESSAGE = filled(b'{"messages": [{"role": "user", "content": "a", "a": [', b"[],", b"[]]}]}")
IDS = filled(b'{"prompt": [', b"1,", b"1]}")
SCORE = {
    "prompt": {"text": "a"},
    "continuations": [{"token_ids": {"ids": ECHO["prompt"]}}] * 128,
    "logprobs": 20,
}
FORCED = {"prompt": "a", "regex": "ab" * 32_000, "max_tokens": 8000}
CASES = {
    "n=128 of 8,000 tokens, three calls": Case(lambda: LONG, 3),
    "the same at the most urgent priority": Case(lambda: LONG | {"priority": -MAX_PRIORITY}, 3),
    "500 ids echoed 128 times with 20 logprobs": Case(lambda: ECHO),
    "the same, streamed": Case(lambda: ECHO | {"stream": True}),
    "256 prompts with n=128, four calls": Case(lambda: WIDE, 4),
    "the same with no output": Case(lambda: WIDE | {"max_tokens": 0}, 4),
    "2,048 prompts, which fill the queue": Case(lambda: WIDE | {"n": 1, "max_tokens": 8000}, 8),
    "16 MiB of empty lists": Case(lambda: LISTS),
    "16 MiB of empty lists in a message": Case(lambda: IN_A_MESSAGE, route="/v1/chat/completions"),
    "16 MiB of token ids": Case(lambda: IDS),
    "256 prompts streamed with 20 logprobs": Case(
        lambda: WIDE | {"n": 1, "max_tokens": 8000, "logprobs": 20, "stream": True}
    ),
    "six regexes of 60 \\p{Any}, hanging up": Case(slow_regex, 6, choice, 0.5),
    "sixteen of them, staying": Case(slow_regex, 16, choice),
    "a regex of 32,000 ab": Case(lambda: FORCED),
    "the same with n=128, beside choices": Case(lambda: FORCED | {"n": 128}, small=choice),
    "gRPC: 16 MiB of empty messages": grpc_case(
        "Generate", filled(b"", generate(prompt={"chat": {"messages": [{}] * 1000}}))
    ),
    "gRPC: 16 MiB of token ids": grpc_case(
        "Generate", filled(b"", generate(prompt={"token_ids": {"ids": [1] * 1000}}))
    ),
    "gRPC: 128 continuations of 500 ids with 20 logprobs": grpc_case(
        "Score", pb.ScoreRequest(**SCORE).SerializeToString()
    ),
}


def call_until(server: Server, case: Case, over: threading.Event) -> Counter[str]:
    """`send_until` for gRPC."""
    options, statuses = (
        [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)],
        Counter[str](),
    )
    with grpc.insecure_channel(server.target, options) as channel:
        method = channel.unary_unary(f"/jkv.v1.InferenceService/{case.route}")
        while not over.is_set():
            call = method.future(case.body(), metadata=[("authorization", "Bearer heavy")])
            while not (call.done() or over.wait(0.02)):
                pass
            call.cancel()
            statuses[call.code().name] += 1
    return statuses


def send_until(server: Server, case: Case, over: threading.Event) -> Counter[str]:
    """Reads each reply without parsing it, and counts the statuses."""
    (host, port), statuses = server.address("HTTP").split(":"), Counter[str]()
    head = f"POST {case.route} HTTP/1.1\r\nhost: jkv\r\nauthorization: Bearer heavy\r\nconnection: close\r\n"
    while not over.is_set():
        data = body if isinstance(body := case.body(), bytes) else json.dumps(body).encode()
        deadline, status = time.monotonic() + (case.hang_up_after or 1e9), None
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(f"{head}content-length: {len(data)}\r\n\r\n".encode())
            connection.sendall(data)
            connection.settimeout(0.05)
            while not over.is_set() and time.monotonic() < deadline:
                with contextlib.suppress(TimeoutError):
                    if not (piece := connection.recv(2**20)):
                        break
                    status = status or piece.split()[1].decode()
        statuses[status or "hung up"] += 1
    return statuses


def seconds_of(call: Callable[[], tuple[int, str]], over: Callable[[], bool]) -> list[float]:
    times: list[float] = []
    while not over():
        seconds, (status, text) = timed(call)
        assert status == 200, text
        times.append(seconds)
        time.sleep(0.02)
    return times


def measure(server: Server, case: Case, seconds: float) -> dict[str, Any]:
    def small() -> tuple[int, str]:
        return fetch(f"{server.url}/v1/completions", case.small(), {"authorization": "Bearer light"})

    def is_idle() -> bool:
        metrics = server.metrics()
        return not any(metrics[f"jkv_{name}"] for name in ("requests_open", "running", "waiting"))

    calls, over = itertools.count(), threading.Event()
    usual = statistics.median(seconds_of(small, lambda: next(calls) == 5))
    with ThreadPoolExecutor(case.calls + 2) as threads:
        send = send_until if case.route.startswith("/") else call_until
        heavy = [threads.submit(send, server, case, over) for _ in range(case.calls)]
        loaded = threads.submit(seconds_of, small, over.is_set)
        probes = threads.submit(seconds_of, lambda: fetch(f"{server.url}/health/live"), over.is_set)
        time.sleep(seconds)
        over.set()
    return {
        "usual, s": usual,
        "median, times that": statistics.median(loaded.result()) / usual,
        "worst": max(loaded.result()) / usual,
        "worst probe, s": max(probes.result()),
        "idle after, s": timed(wait_for, is_idle)[0],
        "heavy calls": dict(sum((each.result() for each in heavy), Counter())),
    }


def rows(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    device = {
        "load": "scripts.stand_in:served",
        "checkpoint": args.model,
        "step_seconds": 0.01,
        "script": [1000],
    }
    with serve(*FLAGS, env=os.environ | {"JKV_API_KEYS": KEYS}, **device) as server:
        for name, case in CASES.items():
            if any(word in name for word in args.only):
                yield {"heavy requests": name} | measure(server, case, args.seconds)
        assert " ERROR " not in server.log, server.log


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each case")
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold one of these")
    measured = print_table(rows(parser.parse_args()))
    sys.exit(
        any(row["worst"] > MOST_SLOWDOWN or row["worst probe, s"] > MOST_PROBE_SECONDS for row in measured)
    )


if __name__ == "__main__":
    main()
