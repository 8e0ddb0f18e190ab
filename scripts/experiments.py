"""What the experiment scripts share: their command line, their tables, and an engine stepped by hand."""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jkv
from jkv.engine.core import Engine
from jkv.messages import Event, Request
from jkv.options import DEFAULT_MODEL
from jkv.userfiles import read_text

Rows = Iterator[dict[str, Any]]
Experiment = Callable[[argparse.Namespace], Rows]
Sides = dict[str, Callable[[], float]]
"""Who runs a row: first jkv, then what it is measured against, then any others."""


def command_line(doc: str | None, model: str = DEFAULT_MODEL) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=model)
    return parser


def run(parser: argparse.ArgumentParser, experiments: Sequence[Experiment]) -> None:
    """Prints a Markdown table for each experiment, a row as soon as it is measured."""
    by_name = {experiment.__name__: experiment for experiment in experiments}
    parser.add_argument("--only", nargs="+", choices=list(by_name), default=list(by_name))
    args = parser.parse_args()
    for name in args.only:
        print(f"\n{name}: {by_name[name].__doc__}\n")
        print_table(by_name[name](args))


def print_table(rows: Rows) -> list[dict[str, Any]]:
    printed: list[dict[str, Any]] = []
    for row in rows:
        if not printed:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        cells = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.values())
        print(f"| {' | '.join(cells)} |", flush=True)
        printed.append(row)
    return printed


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def alternate(sides: Sides, rounds: int) -> dict[str, Any]:
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for index in range(rounds):
        for name in reversed(sides) if index % 2 else sides:  # so that drift favours nobody
            speeds[name].append(sides[name]())
    ours, *others = speeds
    ratios = {name: median_ratio(speeds[ours], speeds[name]) for name in others}
    return {"tokens_per_second": speeds, "ratios": ratios}


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def text_of(file: Path | None) -> str:
    """A file's text, or else a page of prose that ships with jkv."""
    return (
        read_text(file)
        if file
        else resources.files("jkv.engine").joinpath("calibration.txt").read_text("utf-8")
    )


def random_tokens(count: int, rng: random.Random) -> list[int]:
    return [rng.randrange(20, 250) for _ in range(count)]


class Stepper:
    """Greedy requests of exact lengths, on an engine whose every step can be watched."""

    def __init__(self, model: str, warm: bool = True, **options: Any) -> None:
        self.engine = Engine(model, jkv.EngineOptions(**options))
        self._ids = itertools.count()
        if warm:
            self.engine.warm_up()

    def add(self, prompt: list[int], tokens: int, salt: str = "", **params: Any) -> int:
        params = {"temperature": 0} | params
        request = Request(
            next(self._ids), prompt, jkv.SamplingParams(**params), tokens, frozenset(), salt.encode()
        )
        self.engine.add(request)
        return request.id

    def steps(self) -> Iterator[list[Event]]:
        while self.engine.has_work():
            yield self.engine.step()

    def finish(self) -> list[Event]:
        return [event for events in self.steps() for event in events]
