"""Speculation, and the pages that samples and beams share. Run it with nothing else running.

--prompts takes Spec-Bench's question.jsonl (github.com/hemingkx/Spec-Bench); without it, a few built-in
prompts stand in. The `beams` experiment needs torch and transformers.
"""

import argparse
import functools
import itertools
import random
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np

import jkv
from jkv.engine.core import Engine
from jkv.frontend.prompts import PromptEncoder
from jkv.messages import Request
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.options import DEFAULT_MODEL
from jkv.text.tokenizer import Tokenizer
from jkv.userfiles import read_jsonl
from scripts.experiments import Rows, Stepper, command_line, run, text_of, timed
from scripts.lockstep import TimedEngine, finish

CATEGORIES = ("translation", "summarization", "qa", "math_reasoning", "rag")
CODE = """def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.split(",")
            scores[name] = float(value)
    return scores


def best_student(scores):
    if not scores:
        raise ValueError("there are no scores")
    return max(scores, key=scores.get)


def describe(scores):
    average = sum(scores.values()) / len(scores)
    lines = [f"{name}: {value:.1f}" for name, value in sorted(scores.items())]
    lines.append(f"average: {average:.1f}")
    return "; ".join(lines)
"""
EDIT = f"```python\n{CODE}```\n\nThe same file, with best_student renamed to top_student:\n\n```python\n"
_ids = itertools.count()


def conversations(file: Path | None) -> dict[str, list]:
    found = defaultdict(list)
    rows = [row for _, row in read_jsonl(file)] if file else []
    for row in rows or [{"category": "chat", "turns": [part]} for part in text_of(None).split("\n\n")]:
        category = row["category"] if row["category"] in CATEGORIES else "chat"
        found[category].append([{"role": "user", "content": row["turns"][0]}])
    return {name: random.Random(0).sample(prompts, len(prompts)) for name, prompts in found.items()}


@functools.cache
def engines(model: str, draft: str) -> dict[str, TimedEngine]:
    settings: dict[str, dict] = {"plain": {}}
    for name, proposer in (("n-gram", "ngram"), ("draft", draft)):
        settings[f"{name}, 4"] = {"speculative_model": proposer, "num_speculative_tokens": 4}
        settings[f"{name}, adaptive"] = {"speculative_model": proposer}
    shape = {"max_num_seqs": 32, "max_num_batched_tokens": 256, "num_pages": 2048, "prefix_caching": False}
    cores = {name: Engine(model, jkv.EngineOptions(**shape, **options)) for name, options in settings.items()}
    for core in cores.values():
        core.warm_up()
    return {name: TimedEngine(core) for name, core in cores.items()}


def compare(sides: dict[str, TimedEngine], work: list[tuple[str, list, int]]) -> Rows:
    """Every engine runs each kind's batch of prompts, greedily. The time includes the prompts."""
    info, params = sides["plain"].engine.info, jkv.SamplingParams(temperature=0)
    encoder, stops = PromptEncoder(info), frozenset(info.eos_token_ids)
    rng, runs = np.random.default_rng(0), defaultdict(list)
    for kind, batch, tokens in work:
        before = {name: counts(side) for name, side in sides.items()}
        for prompt, side in itertools.product(
            [encoder.tokenize(each, True) for each in batch], sides.values()
        ):
            side.engine.add(Request(next(_ids), prompt, params, tokens, stops))
        finish(sides.values())
        for name, side in sides.items():
            runs[kind, name].append(counts(side) - before[name])
    for kind, name in itertools.product(dict.fromkeys(kind for kind, _ in runs), list(sides)[1:]):
        pairs = np.stack([runs[kind, name], runs[kind, "plain"]], 1)
        _, _, drafted, accepted = pairs[:, 0].sum(0)
        yield {
            "work": kind,
            "proposer": name,
            "acceptance": accepted / max(drafted, 1),
            "speed-up": speed_up(pairs),
            "standard error": np.std([speed_up(rng.choice(pairs, len(pairs))) for _ in range(1000)]),
        }


def counts(side: TimedEngine) -> np.ndarray:
    stats = side.engine.stats()
    return np.array(
        [side.seconds, *(stats[f"{kind}_tokens"] for kind in ("generated", "drafted", "accepted"))]
    )


def speed_up(pairs: np.ndarray) -> float:
    seconds, made, *_ = pairs.sum(0).T
    own, plain = made / seconds
    return own / plain


def alone(args: argparse.Namespace) -> Rows:
    """One sequence at a time. The kinds take turns, so that no engine can settle on one."""
    kinds = conversations(args.prompts)
    work = []
    for index in range(args.each):
        work += [(kind, [prompts[index % len(prompts)]], args.tokens) for kind, prompts in kinds.items()]
        work += [] if index % 3 else [("edit a file", [EDIT], 140)]
    yield from compare(engines(args.model, args.draft), work)


def loaded(args: argparse.Namespace) -> Rows:
    """32 sequences at once, from all categories, with adaptive lengths only."""
    groups = zip(*conversations(args.prompts).values(), strict=False)
    mixed = itertools.cycle(prompt for group in groups for prompt in group)
    work = [("all", list(itertools.islice(mixed, 32)), args.tokens) for _ in range(args.batches)]
    sides = engines(args.model, args.draft)
    yield from compare({name: sides[name] for name in sides if not name.endswith("4")}, work)


def sharing(args: argparse.Namespace) -> Rows:
    """The share of pages saved, summed over steps: 128-token prompts and 64 new tokens."""
    stepper = Stepper(args.draft, warm=False, prefix_caching=False)
    prompt = prose_tokens(args.draft)
    for params in ({"n": 2}, {"n": 6}, {"beam_width": 2}, {"beam_width": 6}):
        stepper.add(prompt, 64, temperature=1, **params)
        stats = [stepper.engine.stats() for _ in stepper.steps()]
        saved, used = (sum(each[key] for each in stats) for key in ("pages_saved_by_sharing", "pages_in_use"))
        yield {"request": params, "saved": saved / (saved + used)}


def beams(args: argparse.Namespace) -> Rows:
    """Width 4, a 128-token prompt and 32 new tokens; transformers in float32; the median of three."""
    import torch
    import transformers

    prompt = prose_tokens(args.draft)
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.draft, dtype=torch.float32)
    lengths = {"max_new_tokens": 32, "min_new_tokens": 32}
    with jkv.LLM(args.draft, prefix_caching=False) as llm:
        params = jkv.SamplingParams(beam_width=4, max_tokens=32, min_tokens=32)
        pairs = [
            (
                timed(llm.generate, [prompt], params)[0],
                timed(peer.generate, torch.tensor([prompt]), num_beams=4, **lengths)[0],
            )
            for _ in range(4)
        ][1:]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    yield {"jkv, s": ours, "transformers, s": theirs, "ratio": statistics.median(b / a for a, b in pairs)}


def prose_tokens(model: str) -> list[int]:
    return Tokenizer(Checkpoint.open(model).folder).encode(text_of(None))[:128]


if __name__ == "__main__":
    parser = command_line(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default=DEFAULT_MODEL, help="also the model of `sharing` and `beams`")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--each", type=int, default=12, help="prompts from each category")
    parser.add_argument("--batches", type=int, default=3, help="of 32 prompts")
    parser.add_argument("--tokens", type=int, default=96)
    run(parser, [alone, loaded, sharing, beams])
