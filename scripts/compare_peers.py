"""Measures jkv and its peers on this CPU, in alternation, and reports medians of ratios.

    python -m scripts.compare_peers --llama-cpp BUILD/bin --gguf 'SmolLM2-135M-{}.gguf' \\
        --openvino ENV/bin/python --openvino-models 'SmolLM2-135M-{}' --out 135M.json

Build llama.cpp with GGML_NATIVE=ON, and convert the model to F16, BF16, Q8_0 and Q4_0; the type replaces {}.
ik_llama.cpp is built in the same way, and reads the same files.
For OpenVINO, install openvino-genai and optimum-intel in an environment of their own. Export the model with
`optimum-cli export openvino --task text-generation-with-past --weight-format FORMAT`, in fp16, int8 and
int4 (with `--group-size 32 --sym`); the format replaces {}.

Each row first looks for each peer's fastest setting. --prompts takes Spec-Bench's question.jsonl, from
github.com/hemingkx/Spec-Bench. scripts/plot_peers.py draws the reports.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import platform
import re
import statistics
from pathlib import Path
from typing import Any

import jax

from jkv.bench.serving_limit import measure_limits
from jkv.kernels.cpu import CpuLinear
from jkv.kernels.cpu.library import thread_count
from scripts.experiments import Sides, alternate, command_line, median_ratio
from scripts.peers import limit, serving
from scripts.peers.embedded import Engines
from scripts.peers.llama_cpp import IkLlamaCpp, LlamaCpp
from scripts.peers.openvino_peer import OpenVino
from scripts.peers.rows import ROWS, Row
from scripts.peers.tuning import Peer, Setting, best_setting

VERSION = 2
OURS = "jkv", "jkv, 8-bit activations"


def read_report(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path} is not a report of version {VERSION}: {error}") from None
    if not isinstance(report, dict) or report.get("version") != VERSION:
        raise SystemExit(f"{path} is not a report of version {VERSION}")
    return report


def lead(speeds: dict[str, list[float]], ours: str) -> float:
    """Over the fastest of the sides that are not jkv."""
    return min(median_ratio(speeds[ours], speeds[name]) for name in speeds if name not in OURS)


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.engines, self.peers = args, Engines(args.model), dict[str, Peer]()
        if args.llama_cpp:
            self.peers["llama.cpp"] = LlamaCpp(args.llama_cpp, args.gguf)
        if args.ik_llama_cpp:
            self.peers["ik_llama.cpp"] = IkLlamaCpp(args.ik_llama_cpp, args.gguf)
        if args.openvino:
            self.peers["OpenVINO"] = OpenVino(args.openvino, args.openvino_models)
        self.earlier = read_report(args.settings)["rows"] if args.settings else {}

    @functools.cached_property
    def transformers(self) -> Any:
        from scripts.peers.transformers_peer import Transformers

        return Transformers(self.args.model)

    @functools.cached_property
    def prompts(self) -> list[list[int]]:
        return serving.sample_prompts(self.args.model, ROWS["serving"], self.args.prompts)

    def settings(self, name: str) -> dict[str, Setting]:
        """Of each peer that runs the row."""
        row, known = ROWS[name], self.earlier.get(name, {}).get("settings", {})
        short = dataclasses.replace(row, steps=max(row.steps // 3, 1))

        def trial(peer: Any, setting: Setting) -> float:
            if row.kind != "serving":
                return peer.speed(short, setting)
            with serving.llama_server(peer, setting, row, self.prompts) as url:
                return serving.speed(url, self.args.model, short, self.prompts[: row.sequences])

        return {
            side: known.get(side) or best_setting(peer.settings(row), functools.partial(trial, peer))
            for side, peer in self.peers.items()
            if row.against is None and peer.settings(row)
        }

    def servers(self, row: Row, settings: dict[str, Setting], stack: contextlib.ExitStack) -> Sides:
        servers = {"jkv": serving.jkv_server(self.args.model)}
        for side, setting in settings.items():
            servers[side] = serving.llama_server(self.peers[side], setting, row, self.prompts)
        return {
            side: functools.partial(
                serving.speed, stack.enter_context(server), self.args.model, row, self.prompts
            )
            for side, server in servers.items()
        }

    def embedded(self, row: Row, settings: dict[str, Setting]) -> Sides:
        sides: Sides = {"jkv": functools.partial(self.engines.speed, row, row.options)}
        if row.against is not None:
            return sides | {"jkv baseline": functools.partial(self.engines.speed, row, row.against)}
        if row.quantization and CpuLinear(byte_inputs=True).encoding(32, row.quantization).byte_inputs:
            options = row.options | {"quantize_activations": True}
            sides[OURS[1]] = functools.partial(self.engines.speed, row, options)
        for side, setting in settings.items():
            sides[side] = functools.partial(self.peers[side].speed, row, setting)
        if self.args.transformers and not row.quantization:
            sides["transformers"] = functools.partial(self.transformers.speed, row)
        return sides

    def limit(self, row: Row) -> float:
        return limit.tokens_per_second(self.args.model, row, measure_limits())

    def run(self, name: str) -> dict[str, Any]:
        row, settings = ROWS[name], self.settings(name)
        result: dict[str, Any] = {"title": row.title, "target": row.target, "settings": settings}
        if not self.args.rounds:
            return result
        with contextlib.ExitStack() as stack:
            stack.callback(self.engines.close)  # or a large model's engines would fill the memory
            if row.kind == "serving":
                return result | alternate(self.servers(row, settings, stack), self.args.rounds)
            # The machine's speed drifts, so its limit takes a turn in each round.
            sides = self.embedded(row, settings) | {"limit": functools.partial(self.limit, row)}
            result |= alternate(sides, self.args.rounds)
        del result["ratios"]["limit"]
        return result | {"limit": result["tokens_per_second"].pop("limit")}


def describe(result: dict[str, Any]) -> str:
    speeds, lines = result.get("tokens_per_second", {}), [f"{result['title']} (target {result['target']}x)"]
    for side, rounds in speeds.items():
        speed = statistics.median(rounds)
        lines.append(f"  {side}: {speed:.1f} tokens a second")
        if side in OURS and set(speeds) - set(OURS):
            lines[-1] += f", {lead(speeds, side):.2f}x the fastest other"
        if "limit" in result:
            lines[-1] += f", {median_ratio(rounds, result['limit']):.0%} of the limit"
    return "\n".join(lines + [f"  {side} had {setting}" for side, setting in result["settings"].items()])


def processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--ik-llama-cpp", type=Path, help="the folder of ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--gguf", default="{}.gguf", help="the GGUF files' path, with {} for the type")
    parser.add_argument("--openvino", type=Path, help="a Python that has openvino-genai")
    parser.add_argument(
        "--openvino-models", default="{}", help="the exported folders, with {} for the format"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5, help="0 only looks for the peers' settings")
    parser.add_argument("--settings", type=Path, help="an earlier report to take the peers' settings from")
    parser.add_argument("--prompts", type=Path, help="for the serving row; unset: random tokens")
    parser.add_argument("--transformers", action="store_true", help="also run transformers (needs torch)")
    parser.add_argument("--out", type=Path, help="where the JSON report goes, after every row")
    args = parser.parse_args()

    machine = {"processor": processor(), "threads": thread_count(), "jax": jax.__version__}
    report: dict[str, Any] = {"version": VERSION, "model": args.model, **machine, "rows": {}}
    comparison = Comparison(args)
    for name in args.rows:
        report["rows"][name] = comparison.run(name)
        print(describe(report["rows"][name]), flush=True)
        if args.out:
            args.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
