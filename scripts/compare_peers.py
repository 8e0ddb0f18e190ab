"""Measures jkv and its peers on this CPU, in alternation, and reports medians of ratios.

    python -m scripts.compare_peers --llama-cpp BUILD/bin --gguf 'SmolLM2-135M-{}.gguf' --out 135M.json

Build llama.cpp with GGML_NATIVE=ON, and convert the model to F16, BF16 and Q8_0; the type replaces {}.
Each row first looks for llama.cpp's fastest setting. --prompts takes Spec-Bench's question.jsonl, from
github.com/hemingkx/Spec-Bench. scripts/plot_peers.py draws the reports.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import platform
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jkv.kernels.cpu.library import thread_count
from jkv.options import DEFAULT_MODEL
from scripts.peers import serving
from scripts.peers.embedded import Engines
from scripts.peers.llama_cpp import LlamaCpp, Setting, best_setting
from scripts.peers.rows import ROWS, Row

VERSION = 1
Sides = dict[str, Callable[[], float]]
"""Who runs a row: first jkv, then what it is measured against, then any others."""


def read_report(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path} is not a report of version {VERSION}: {error}") from None
    if not isinstance(report, dict) or report.get("version") != VERSION:
        raise SystemExit(f"{path} is not a report of version {VERSION}")
    return report


def alternate(sides: Sides, rounds: int) -> dict[str, Any]:
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for index in range(rounds):
        for name in reversed(sides) if index % 2 else sides:  # so that drift favours nobody
            speeds[name].append(sides[name]())
    ours, *others = speeds
    ratios = {
        name: statistics.median(a / b for a, b in zip(speeds[ours], speeds[name], strict=True))
        for name in others
    }
    return {"tokens_per_second": speeds, "ratios": ratios}


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.engines = Engines(args.model)
        self.llama = LlamaCpp(args.llama_cpp, args.gguf)
        self.earlier = read_report(args.settings)["rows"] if args.settings else {}

    @functools.cached_property
    def transformers(self) -> Any:
        from scripts.peers.transformers_peer import Transformers

        return Transformers(self.args.model)

    @functools.cached_property
    def prompts(self) -> list[list[int]]:
        return serving.sample_prompts(self.args.model, ROWS["serving"], self.args.prompts)

    def setting(self, name: str) -> Setting:
        row = ROWS[name]

        def trial(setting: Setting) -> float:
            short = dataclasses.replace(row, steps=max(row.steps // 3, 1))
            if row.kind != "serving":
                return self.llama.speed(short, setting)
            with serving.llama_server(self.llama, setting, row, self.prompts) as url:
                return serving.speed(url, self.args.model, short, self.prompts[: row.sequences])

        return self.earlier.get(name, {}).get("llama_cpp_setting") or best_setting(row, trial)

    def sides(self, row: Row, setting: Setting, servers: contextlib.ExitStack) -> Sides:
        if row.kind == "serving":
            urls = {
                "jkv": servers.enter_context(serving.jkv_server(self.args.model)),
                "llama.cpp": servers.enter_context(
                    serving.llama_server(self.llama, setting, row, self.prompts)
                ),
            }
            return {
                name: functools.partial(serving.speed, url, self.args.model, row, self.prompts)
                for name, url in urls.items()
            }
        sides: Sides = {"jkv": functools.partial(self.engines.speed, row, row.options)}
        if row.against is not None:
            return sides | {"jkv baseline": functools.partial(self.engines.speed, row, row.against)}
        sides["llama.cpp"] = functools.partial(self.llama.speed, row, setting)
        if self.args.transformers and "quantization" not in row.options:
            sides["transformers"] = functools.partial(self.transformers.speed, row)
        return sides

    def run(self, name: str) -> dict[str, Any]:
        row = ROWS[name]
        setting = self.setting(name) if row.against is None else {}
        result = {"title": row.title, "target": row.target, "llama_cpp_setting": setting}
        with contextlib.ExitStack() as servers:
            if self.args.rounds:
                result |= alternate(self.sides(row, setting, servers), self.args.rounds)
        return result


def describe(result: dict[str, Any]) -> str:
    speeds = [f"{name} {statistics.median(s):.1f}" for name, s in result.get("tokens_per_second", {}).items()]
    ratios = [f"{ratio:.2f}x {name}" for name, ratio in result.get("ratios", {}).items()]
    notes = [f"target {result['target']}x", *result["llama_cpp_setting"].values()]
    return f"{result['title']}: {', '.join(speeds + ratios)} ({', '.join(notes)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--llama-cpp", type=Path, default=Path(), help="the folder of llama.cpp's programs")
    parser.add_argument("--gguf", default="{}.gguf", help="the GGUF files' path, with {} for the type")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3, help="0 only looks for llama.cpp's settings")
    parser.add_argument("--settings", type=Path, help="an earlier report to take llama.cpp's settings from")
    parser.add_argument("--prompts", type=Path, help="for the serving row; unset: random tokens")
    parser.add_argument("--transformers", action="store_true", help="also run transformers (needs torch)")
    parser.add_argument("--out", type=Path, help="where the JSON report goes, after every row")
    args = parser.parse_args()

    machine = {"processor": platform.machine(), "threads": thread_count(), "jax": jax.__version__}
    report: dict[str, Any] = {"version": VERSION, "model": args.model, **machine, "rows": {}}
    comparison = Comparison(args)
    with contextlib.closing(comparison.engines):
        for name in args.rows:
            report["rows"][name] = comparison.run(name)
            print(describe(report["rows"][name]), flush=True)
            if args.out:
                args.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
