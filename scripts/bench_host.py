"""What the host costs: the time of a step, how busy it keeps a device, and the start of `jkv generate`."""

import argparse
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import time

import numpy as np

from jkv.frontend.requests import RequestBuilder
from jkv.params import SamplingParams
from scripts.experiments import Rows, command_line, random_tokens, run, timed
from scripts.stand_in import stand_in

_REVIEW = {
    "title": "A slow start, but the last hundred pages are worth the wait",
    "stars": 4,
    "mood": "pleased",
    "topics": ["family", "the sea", "a long war", "letters that never arrive"],
    "summary": "Three sisters leave a fishing town in turn, and each tells the same winter differently. " * 6,
    "recommended": True,
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        "mood": {"enum": ["pleased", "neutral", "annoyed"]},
        "topics": {"type": "array", "items": {"type": "string"}},
        "summary": {"type": "string"},
        "recommended": {"type": "boolean"},
    },
    "required": list(_REVIEW),
    "additionalProperties": False,
}


def step(args: argparse.Namespace) -> Rows:
    """Milliseconds to schedule 256 running sequences, build their batch and turn the results into events."""
    rng, engines = random.Random(0), {}
    for waiting, pages in ((0, 8_000), (10_000, 8_000), (0, 48_000)):
        stepper, _ = stand_in(args.model, num_pages=pages)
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


def overlap(args: argparse.Namespace) -> Rows:
    """256 sequences, each replaced when it ends, on a stand-in device that takes 10 ms a step."""
    cases = {
        "plain": ({}, {}),
        "a JSON schema each": ({}, {"json_schema": _SCHEMA}),
        "n-gram drafts, adaptive": ({"speculative_model": "ngram"}, {}),
        "n-gram drafts, 4": ({"speculative_model": "ngram", "num_speculative_tokens": 4}, {}),
        "one beam search": ({}, {}),
    }
    for name, (options, params) in cases.items():
        yield {"requests": name} | _keep_busy(args.model, options, params, beams=4 * ("beam" in name))


def _keep_busy(model: str, options: dict, params: dict, beams: int) -> dict[str, float]:
    stepper, device = stand_in(model, num_pages=16_000, **options)
    engine, rng = stepper.engine, random.Random(0)
    builder = RequestBuilder(engine.info)
    answer = [*builder.tokenizer.encode_continuation(json.dumps(_REVIEW)), engine.info.eos_token_ids[0]]
    device.step_seconds, device.script = 0.01, np.array(answer if params else [1000])

    def request(**more: int) -> object:
        lengths = {"max_tokens": rng.randrange(100, 400)}
        return builder.build(
            random_tokens(rng.randrange(32, 96), rng), SamplingParams(**lengths | params | more)
        )

    waiting = [request() for _ in range(6000)]  # a server builds them in another process
    if beams:
        engine.add(request(beam_width=beams, max_tokens=1000))
    for _ in range(256 - beams):
        engine.add(waiting.pop())
    gc.freeze()  # as a server's engine does once it is warm
    marks = []
    for steps in (200, 1200):
        while device.steps < steps:
            for event in engine.step():
                assert not event.error, event.error
                if event.finish_reason:
                    engine.add(waiting.pop())
        marks.append([device.free_at, device.steps, device.sequences, engine.stats()["drafted_tokens"]])
    seconds, steps, sequences, drafted = np.subtract(marks[1], marks[0])
    busy = steps * device.step_seconds / seconds
    return {
        "device busy, %": 100 * busy,
        "sequences a step": sequences / steps,
        "drafts a step": drafted / steps,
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
    run(command_line(__doc__), [start, step, overlap])
