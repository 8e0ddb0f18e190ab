"""What each sampling option costs, on this machine's CPU or accelerator. Run it with nothing else running."""

import argparse
import functools
import statistics
from pathlib import Path

import jkv
from scripts.bench_speculation import conversations
from scripts.experiments import Rows, alternate, command_line, run, timed

SETTINGS: dict[str, dict] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1},
    "top_p": {"temperature": 1, "top_p": 0.95},
    "top_p, top_k": {"temperature": 1, "top_p": 0.95, "top_k": 50},
    "top_p, penalties": {"temperature": 1, "top_p": 0.95, "repetition_penalty": 1.1, "presence_penalty": 0.5},
}


def decode(args: argparse.Namespace) -> Rows:
    """32 chat prompts at once, already cached. Ratios are to greedy decoding in the same round."""
    prompts = (conversations(args.prompts)["chat"] * 32)[:32]
    with jkv.LLM(args.model) as llm:

        def speed(options: dict) -> float:
            # A prompt's last page is computed again, so that time is measured apart and taken off.
            first, whole = (
                timed(llm.chat, prompts, jkv.SamplingParams(max_tokens=n, ignore_eos=True, **options))[0]
                for n in (1, 1 + args.tokens)
            )
            return len(prompts) * args.tokens / (whole - first)

        speed(SETTINGS["greedy"]), speed(SETTINGS["top_p"])  # fills the cache, and compiles
        sides = {name: functools.partial(speed, options) for name, options in SETTINGS.items()}
        speeds = alternate(sides, args.rounds)["tokens_per_second"]
    for name, each in speeds.items():
        ratios = [a / b for a, b in zip(each, speeds["greedy"], strict=True)]
        yield {
            "options": name,
            "tokens a second": statistics.median(each),
            "ratio": statistics.median(ratios),
            "lowest": min(ratios),
            "highest": max(ratios),
        }


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=7)
    run(parser, [decode])
