"""Speculation, and the pages that samples and beams share. Run it with nothing else running.

--prompts takes Spec-Bench's question.jsonl (github.com/hemingkx/Spec-Bench); without it, a few built-in
prompts stand in. The `beams` experiment needs torch and transformers.
"""

import argparse
import functools
import random
import statistics
from collections import defaultdict
from pathlib import Path

import jkv
from jkv.engine.core import Engine
from jkv.frontend.backend import ThreadBackend
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.options import DEFAULT_MODEL
from jkv.text.tokenizer import Tokenizer
from jkv.userfiles import read_jsonl
from scripts.experiments import Rows, Stepper, command_line, run, text_of, timed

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


def conversations(file: Path | None) -> dict[str, list]:
    found = defaultdict(list)
    rows = [row for _, row in read_jsonl(file)] if file else []
    for row in rows or [{"category": "chat", "turns": [part]} for part in text_of(None).split("\n\n")]:
        category = row["category"] if row["category"] in CATEGORIES else "chat"
        found[category].append([{"role": "user", "content": row["turns"][0]}])
    return {name: random.Random(0).sample(prompts, len(prompts)) for name, prompts in found.items()}


@functools.cache
def engines(model: str, draft: str) -> dict[str, jkv.LLM]:
    settings: dict[str, dict] = {"plain": {}}
    for name, proposer in (("n-gram", "ngram"), ("draft", draft)):
        settings[f"{name}, 4"] = {"speculative_model": proposer, "num_speculative_tokens": 4}
        settings[f"{name}, adaptive"] = {"speculative_model": proposer}
    shape = {"max_num_seqs": 32, "max_num_batched_tokens": 256, "num_pages": 2048, "prefix_caching": False}
    cores = {name: Engine(model, jkv.EngineOptions(**shape, **options)) for name, options in settings.items()}
    for core in cores.values():
        core.warm_up()
    return {name: jkv.LLM(ThreadBackend(core)) for name, core in cores.items()}


def compare(args: argparse.Namespace, work: str, batches: list[list], tokens: int, skip: str = "?") -> Rows:
    """Each batch runs on every engine in turn, there and back. The better time counts, prompt and all."""
    llms = {name: llm for name, llm in engines(args.model, args.draft).items() if not name.endswith(skip)}
    before = {name: llm.stats() for name, llm in llms.items()}
    seconds: dict[str, float] = defaultdict(float)
    params = jkv.SamplingParams(temperature=0, max_tokens=tokens)
    for batch in batches:
        times = defaultdict(list)
        for name in (*llms, *reversed(llms)):
            times[name].append(timed(llms[name].generate, batch, params)[0])
        for name, pair in times.items():
            seconds[name] += min(pair)
    counts = {
        name: {key: value - before[name][key] for key, value in llm.stats().items()}
        for name, llm in llms.items()
    }
    speed = {name: counts[name]["generated_tokens"] / seconds[name] for name in llms}
    for name, count in list(counts.items())[1:]:
        made, accepted = count["generated_tokens"], count["accepted_tokens"]
        yield {
            "work": work,
            "proposer": name,
            "acceptance": accepted / max(count["drafted_tokens"], 1),
            "tokens a step": made / (made - accepted),
            "speed-up": speed[name] / speed["plain"],
        }


def alone(args: argparse.Namespace) -> Rows:
    """One sequence at a time."""
    for category, prompts in conversations(args.prompts).items():
        yield from compare(args, category, [[prompt] for prompt in prompts[: args.each]], args.tokens)
    yield from compare(args, "edit a file", [[EDIT]], 140)


def loaded(args: argparse.Namespace) -> Rows:
    """32 sequences at once, from all categories."""
    mixed = [prompt for group in zip(*conversations(args.prompts).values(), strict=False) for prompt in group]
    yield from compare(args, "all", [(mixed * 32)[:32]], args.tokens, skip="4")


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
    parser.add_argument("--each", type=int, default=4, help="prompts from each category")
    parser.add_argument("--tokens", type=int, default=96)
    run(parser, [alone, loaded, sharing, beams])
