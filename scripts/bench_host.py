"""What the host costs: the time of a step with no device behind it, and the start of `jkv generate`."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from typing import Any
from unittest import mock

import numpy as np

from jkv.runtime import commands as c
from jkv.runtime.program import pack
from scripts.experiments import Rows, Stepper, command_line, random_tokens, run, timed


class InstantDevice:
    """Packs each command, as the real one does, and answers at once."""

    compiles = 0

    def __init__(self, programs: Any, *_: Any) -> None:
        self.programs = programs

    def run(self, index: int, command: c.Command) -> Any:
        pack(command)
        if isinstance(command, c.Sample):
            outcome = np.tile(np.array([0, 1000], np.int32), (len(command.row), 1))
            return c.Sampled(outcome, c.Logprobs(command.row, None, None))
        return c.Stepped(np.ones(len(command[0]), bool), None)


def step(args: argparse.Namespace) -> Rows:
    """Milliseconds to schedule 256 running sequences, build their batch and turn the results into events."""
    rng, engines = random.Random(0), {}
    for waiting, pages in ((0, 8_000), (10_000, 8_000), (0, 48_000)):
        with mock.patch("jkv.engine.startup.Device", InstantDevice):
            shape = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "num_pages": pages}
            stepper = Stepper(args.model, warm=False, **shape)
        for _ in range(256 + waiting):
            stepper.add(random_tokens(rng.randrange(32, 96), rng), 500)
        engines[waiting, pages] = stepper.engine
    times: dict[tuple[int, int], list[float]] = {case: [] for case in engines}
    for _ in range(20):  # in turns, so that a change in the machine's speed hits all alike
        for case, engine in engines.items():
            times[case] += [1e3 * timed(engine.step)[0] for _ in range(20)]
    for (waiting, pages), each in times.items():
        steady = each[40:]
        yield {
            "waiting": waiting,
            "pages": pages,
            "median": statistics.median(steady),
            "mean": statistics.fmean(steady),
        }


def start(args: argparse.Namespace) -> Rows:
    """From launch to the first byte of `jkv generate`. The first launch may fill the caches."""
    command = [
        sys.executable,
        "-m",
        "jkv",
        "generate",
        "Why is the sky blue?",
        "--model",
        args.model,
        "--max-tokens",
        "64",
    ]
    for launch in range(1, 5):
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.stdout.read()
            peak = os.wait4(process.pid, 0)[2].ru_maxrss
        yield {"launch": launch, "first token, s": seconds, "peak resident MB": peak // 1000}


if __name__ == "__main__":
    run(command_line(__doc__), [start, step])
