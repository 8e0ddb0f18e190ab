"""The field's claims about KV caches, measured on jkv. Run it with nothing else running."""

import argparse
import functools
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.loading import random_params
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.families import config_from_dict, config_to_dict
from scripts.experiments import Rows, Stepper, command_line, random_tokens, run, timed

rng = random.Random(0)


@functools.cache
def default_engine(model: str) -> Stepper:
    return Stepper(model)


def step_ends(stepper: Stepper, request: int) -> list[float]:
    """When each of one request's tokens arrived."""
    return [time.perf_counter() for events in stepper.steps() for e in events if e.request_id == request]


def gaps(times: list[float]) -> list[float]:
    return [b - a for a, b in itertools.pairwise(times)]


def cache(args: argparse.Namespace) -> Rows:
    """Milliseconds for one more token: from the cache, or by computing the whole context again."""
    stepper = default_engine(args.model)
    for context in (64, 256, 1024):
        start = time.perf_counter()
        times = step_ends(stepper, stepper.add(random_tokens(context, rng), 16))
        cached, again = 1e3 * statistics.median(gaps(times)), 1e3 * (times[0] - start)
        yield {"context": context, "cache": cached, "no cache": again, "ratio": again / cached}


def batching(args: argparse.Namespace) -> Rows:
    """48 requests of uneven lengths in 4,096 slots, under a limit of 1,024 tokens a sequence."""
    stepper = Stepper(args.model, num_pages=256, max_model_len=1024, prefix_caching=False)
    lengths = random.Random(0)
    work = [(lengths.randrange(16, 128), min(8 + int(lengths.expovariate(1 / 48)), 256)) for _ in range(48)]

    def serve(at_once: int, refill: bool) -> tuple[float, float, float]:
        waiting, active, held, paged, reserved = list(work), 0, 0, 0, 0
        start = time.perf_counter()
        while waiting or active:
            for _ in range(min(at_once - active, len(waiting)) if refill or not active else 0):
                prompt, tokens = waiting.pop()
                stepper.add(random_tokens(prompt, rng), tokens)
                active += 1
            active -= sum(bool(event.finish_reason) for event in stepper.engine.step())
            running = stepper.engine._scheduler.running
            held += sum(seq.lease.computed for seq in running)
            paged += 16 * sum(len(seq.lease.pages[0]) for seq in running)
            reserved += 1024 * len(running)
        return (
            sum(tokens for _, tokens in work) / (time.perf_counter() - start),
            held / paged,
            held / reserved,
        )

    for name, at_once, refill in (
        ("paged", 48, True),
        ("1,024 slots reserved for each", 4, True),
        ("continuous, 16 at once", 16, True),
        ("static batches of 16", 16, False),
    ):
        speed, paged, reserved = serve(at_once, refill)
        yield {
            "batching": name,
            "tokens/s": speed,
            "slots that hold tokens": reserved if at_once == 4 else paged,
        }


def prefixes(args: argparse.Namespace) -> Rows:
    """16 requests of 24 tokens in and 24 out, after a shared prefix; a salt for each turns sharing off."""
    stepper = default_engine(args.model)
    for name, length in (("one example, 80 tokens", 80), ("five examples, 341 tokens", 341)):
        seconds = []
        for shared in (True, False):
            prefix = random_tokens(length, rng)
            for index in range(16):
                stepper.add(prefix + random_tokens(24, rng), 24, salt="" if shared else str(index))
            seconds.append(timed(stepper.finish)[0])
        yield {
            "prefix": name,
            "shared, s": seconds[0],
            "apart, s": seconds[1],
            "ratio": seconds[1] / seconds[0],
        }


def chat(args: argparse.Namespace) -> Rows:
    """Six turns of 30 tokens in and 40 out: the share of prompt tokens found in the cache."""
    stepper, history, sent, found = default_engine(args.model), list[int](), 0, 0
    for _ in range(6):
        history += random_tokens(30, rng)
        stepper.add(list(history), 40)
        events = stepper.finish()
        sent, found = sent + len(history), found + events[0].prompt.cached_tokens
        history += [token for event in events for token in event.token_ids]
    yield {"prompt tokens": sent, "hit rate": found / sent}


def chunking(args: argparse.Namespace) -> Rows:
    """The worst gap between one sequence's tokens while a 2,000-token prompt arrives."""
    for budget in (2048, 512, 128):
        stepper = Stepper(args.model, warm=False, max_num_batched_tokens=budget, max_num_seqs=2)
        for _ in range(2):  # the first round compiles
            request = stepper.add(random_tokens(1, rng), 24)
            for _ in range(4):
                stepper.engine.step()
            stepper.add(random_tokens(2000, rng), 1)
            worst = max(gaps([time.perf_counter(), *step_ends(stepper, request)]))
        yield {"tokens a step": budget, "worst gap, ms": 1e3 * worst}


def heads(args: argparse.Namespace) -> Rows:
    """A decode step for 8 sequences of 2,048 tokens, on six random layers of the model's shape."""
    config = Checkpoint.open(args.model).config
    for kv_heads in dict.fromkeys((config.attention[0].heads, config.num_kv_heads, 1)):
        shape = {"num_key_value_heads": kv_heads, "num_hidden_layers": 6, "vocab_size": 256}
        small = config_from_dict(config_to_dict(config) | shape)
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint(
                Path(folder),
                small,
                {spec.name: array for spec, array in random_params(small)},
                overwrite=True,
            )
            stepper = Stepper(folder, warm=False, max_num_seqs=8)
        requests = [stepper.add(random_tokens(2048, rng), 100) for _ in range(8)]
        step = statistics.median(gaps(step_ends(stepper, requests[-1]))[2:40])
        yield {
            "KV heads": kv_heads,
            "ms a step": 1e3 * step,
            "bytes a token": stepper.engine.stats()["kv_bytes_per_token"],
        }


if __name__ == "__main__":
    run(command_line(__doc__), [cache, batching, prefixes, chat, chunking, heads])
