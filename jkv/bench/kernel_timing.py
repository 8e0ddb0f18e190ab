"""Checks and times kernels on the default device."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jkv.bench.kernel_work import CONTIGUOUS, TimedCall
from jkv.kernels.cpu import huge_pages

Row = dict[str, Any]
_ROUNDS = 15
_MOST_LAYERS = 32


def _copy(array: jax.Array) -> jax.Array:
    """On a CPU the engine keeps its weights and its pool in huge pages, so what is timed lies there too."""
    if jax.default_backend() != "cpu":
        return jnp.copy(array)
    copy = huge_pages.zeros(array.shape, array.dtype)
    copy[...] = array
    return jax.device_put(copy)


def _timer(work: TimedCall, uncached: int, seconds: float) -> Callable[[], float]:
    """A function that measures the seconds of one run.

    One program runs the work on several copies of what it streams, as a model's layers would. That keeps
    the data out of the device's caches and the cost of a dispatch out of the result.
    """
    stored, inputs = jax.device_put((work.stored(), work.inputs()))
    heavy = max(work.bytes, work.operations / 16)  # long arithmetic needs no help on either count
    layers = [jax.tree.map(_copy, stored) for _ in range(min(math.ceil(uncached / heavy), _MOST_LAYERS))]
    program = jax.jit(
        lambda layers, *inputs: [work.run(layer, *inputs) for layer in layers],
        donate_argnums=0 if work.in_place else (),
    )

    def measure(calls: int) -> float:
        nonlocal layers
        start = time.perf_counter()
        for _ in range(calls):
            results = program(layers, *inputs)
            layers = results if work.in_place else layers
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls

    measure(1)
    calls = min(math.ceil(seconds / _ROUNDS / measure(1)), 64)

    def timer() -> float:
        measure(1)  # whatever ran before may have left threads spinning and memory to free
        return measure(calls) / len(layers)

    return timer


def time_work(works: Iterable[TimedCall], uncached: int, seconds: float) -> Iterator[Row]:
    """A row for each call. One that fails its check or its compiler has an `error` in place of a time."""
    order = random.Random(0)  # so that no call always follows the same one
    for _, group in itertools.groupby(works, lambda work: (work.op, work.shape)):
        rows, timed = [], []
        for work in group:
            row: Row = {name: getattr(work, name) for name in ("op", "shape", "kernel", "format")}
            rows.append(row)
            try:
                if work.check:
                    row["correct"] = False
                    work.check()
                    row["correct"] = True
                timed.append((row, work, _timer(work, uncached, seconds)))
            except Exception as error:  # one broken kernel must not cost the rest of the picture
                row["error"] = f"{type(error).__name__}: {str(error)[:1000]}"
        times: list[list[float]] = [[] for _ in timed]
        for _ in range(_ROUNDS):
            for index in order.sample(range(len(timed)), len(timed)):
                times[index].append(timed[index][2]())
        for (row, work, _), each in zip(timed, times, strict=True):
            row["seconds"] = statistics.median(each)
            row["bytes_per_second"] = float(work.bytes / row["seconds"])
            row["operations_per_second"] = float(work.operations / row["seconds"])
        yield from rows


def sets_limit(op: str, number_format: str) -> bool:
    """A tuned product can beat XLA's plain sum and product, so it counts towards the limits."""
    return op in ("limit", "linear") and "float" in number_format


def summarize(rows: list[Row]) -> dict[str, Any]:
    """The device's limits, each row's share of them, and what paging costs on each shape."""
    timed = [row for row in rows if "seconds" in row]
    plain = [row for row in timed if sets_limit(row["op"], row["format"])]
    limits = {
        rate: max((row[rate] for row in plain), default=0.0)
        for rate in ("bytes_per_second", "operations_per_second")
    }
    for row in timed:
        for share, (rate, limit) in zip(("bandwidth_share", "arithmetic_share"), limits.items(), strict=True):
            row[share] = row[rate] / limit if limit else 0.0
    paging = {}
    for shape, group in itertools.groupby((r for r in rows if r["op"] == "attention"), lambda r: r["shape"]):
        paged, *others = group
        contiguous = [row["seconds"] for row in others if CONTIGUOUS in row["kernel"] and "seconds" in row]
        if contiguous and "seconds" in paged:
            paging[shape] = paged["seconds"] / min(contiguous) - 1
    return {"limits": limits, "rows": rows, "paging_overhead": paging}
