"""A task for each kernel that the device is offered, in each format and with each mask."""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jkv.bench.check.task import HUNG, Report, Skip, Task, may_overlap
from jkv.kernels.checks import CHECKS, Usage
from jkv.kernels.cpu.library import thread_count
from jkv.kernels.interface import WeightFormat
from jkv.kernels.selection import choose_kernels, offers
from pallas_kernels.attention.interface import Heads, Scoring
from pallas_kernels.formats import FORMATS
from pallas_kernels.recurrence.interface import StateShape
from pallas_kernels.schemes import MXFP4, Scheme

_SECONDS = 60
_MOST_THREADS = 8
# jkv's own, and one for each way in which kernels unpack a checkpoint that is already quantized.
_WEIGHTS: tuple[WeightFormat, ...] = (
    *("int8", "int4", MXFP4, Scheme("fp8"), Scheme("fp8", 128)),
    *(Scheme("int4", 128, zero_points=True, reordered=True), Scheme("int8", 128, "bfloat16")),
)
# Query heads, key and latent: DeepSeek V3 on eight devices, and a small model from `jkv convert`.
_LATENTS = {(16, 576, 512): ("bfloat16", "fp8"), (9, 128, 80): ("bfloat16", "int8", "fp8", "int4")}
_MASKS = {
    "causal": [Scoring(1)],
    "a window": [Scoring(1, window=170)],
    "a window and a stride": [Scoring(1, window=170, stride=24)],
    "a window and sinks": [Scoring(1, window=170, start=4), Scoring(1, stop=4)],
    "a soft cap": [Scoring(1, soft_cap=3.0)],
}


def kernel_tasks(
    device: jax.Device, heads: Heads, *, experts: bool = False, states: StateShape | None = None
) -> Iterator[Task]:
    """In a row, `chosen` says that the engine would pick this kernel, and `default` that it would unasked."""
    seen = set()
    for index, (cases, pages, scorings, weights) in enumerate(_cases(heads)):
        picked = choose_kernels(
            device, {pages: scorings}, weights, experts=experts, states=states, check=False
        )
        usage = Usage({pages: scorings}, weights, picked.activation_dtype, states=states)
        offered = list(offers(device, [weights], usage.dtype, []))
        # Attention's pick may have the user's block sizes, and plain XLA products are picked with no offer.
        kernels: list[tuple[str, Any]] = [
            ("attention", picked.attention),
            ("linear", picked.linear),
            *offered,
        ]
        for op, kernel in kernels:
            label, case = _label(kernel), cases.get(CHECKS[op].varies_with)
            name = ", ".join(filter(None, [f"{op}: {label}", case]))
            if name in seen or CHECKS[op].lacks(kernel, usage):
                continue
            seen.add(name)
            chosen = label == _label(getattr(picked, op, None))
            row: dict[str, Any] = {"name": name, "kind": "kernel", "kernel": label}
            row |= {"chosen": chosen, "default": chosen and index == 0}
            yield Task(row, functools.partial(_check, op, kernel, usage), _SECONDS)


def overlapping(tasks: list[Task]) -> Iterator[Task]:
    """The first to run starts them all in threads, since they spend most of their time in the compiler."""
    futures: list[Future] = []

    def run(index: int, report: Report) -> Report | None:
        if not may_overlap(report):
            return tasks[index].run(report)
        if not futures:
            pool = ThreadPoolExecutor(min(thread_count(), _MOST_THREADS))
            futures.extend(pool.submit(task.run, report) for task in tasks)
            pool.shutdown(wait=False)
        return futures[index].result()

    for index, task in enumerate(tasks):
        yield Task(task.row | {"overlaps": True}, functools.partial(run, index), task.seconds)


def _cases(heads: Heads) -> Iterator[tuple[dict[str | None, str], Heads, list[Scoring], WeightFormat]]:
    """The default first. Then one thing changes at a time, so that a failure names its cause."""
    cases: list[tuple[str, str, WeightFormat]] = [("bfloat16", "causal", "bfloat16")]
    cases += [("bfloat16", "causal", each) for each in _WEIGHTS]
    cases += [(name, "causal", "float32" if name == "float32" else "bfloat16") for name in FORMATS]
    cases += [("bfloat16", mask, "bfloat16") for mask in _MASKS]
    for pages, mask, weights in cases:
        names: dict[str | None, str] = {"pages": f"{pages} pages, {mask}", "weights": f"{weights} weights"}
        yield names, dataclasses.replace(heads, format=FORMATS[pages]), _MASKS[mask], weights
    for (group, dim, latent), formats in _LATENTS.items():
        for pages in formats:
            names = {"pages": f"{pages} pages, a latent of {latent}", "weights": "bfloat16 weights"}
            shape = Heads(1, group, dim, heads.page_size, FORMATS[pages], latent)
            yield names, shape, _MASKS["causal"], "bfloat16"


def _check(op: str, kernel: Any, usage: Usage, report: Report) -> None:
    if any(row["status"] == HUNG and row.get("kernel") == _label(kernel) for row in report["tasks"]):
        raise Skip("this kernel has hung once, and another wait would cost the other tasks their time")
    CHECKS[op].run(kernel, usage)


def _label(kernel: Any) -> str:
    """The class with its settings, or the function. Kernels that share a layout also share a `name`."""
    if dataclasses.is_dataclass(kernel):
        values = (
            (each.name, getattr(kernel, each.name), each.default) for each in dataclasses.fields(kernel)
        )
        settings = ", ".join(f"{name}={_label(value)}" for name, value, usual in values if value != usual)
        return type(kernel).__name__ + (f"({settings})" if settings else "")
    if callable(kernel):
        function = getattr(kernel, "func", kernel)
        return f"{function.__module__.removeprefix('pallas_kernels.')}.{function.__name__}"
    return str(kernel)
