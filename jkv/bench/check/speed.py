"""Times the whole engine's steps, host included, as shares of the device's measured limits."""

import functools
import gc
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jkv.bench.check.logprobs import usable_kernels
from jkv.bench.check.task import FAILED, Report, Skip, Task
from jkv.engine.core import Engine
from jkv.errors import GenerationError
from jkv.messages import Request
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.params import SamplingParams
from jkv.planning import bounds
from jkv.runtime.program import Program

_SECONDS = 180
_SETTLING_STEPS = 3  # they may compile, and the first has no step before it to overlap with
_DECODE_STEPS, _PREFILL_STEPS = 24, 6
OUTPUT_ROOM = 96
"""A sequence decodes while the others' prompts are computed, and then in the timed steps."""

_GREEDY = SamplingParams(temperature=0)
_FILTERED = SamplingParams(top_k=50, top_p=0.95)


class Workload(NamedTuple):
    decodes: tuple[tuple[int, int], ...]  # sequences, and the tokens of each one's prompt
    prefill: int  # tokens


class Speed:
    """The tasks share one engine, which the last of them closes."""

    def __init__(self, checkpoint: Checkpoint, program: Program, workload: Workload) -> None:
        """`program` has the engine's options, and gives the bytes and operations that a step needs."""
        self._checkpoint, self._program, self._workload = checkpoint, program, workload
        self._engine: Engine | None = None
        self._ids, self._rng = itertools.count(), np.random.default_rng(0)

    def tasks(self) -> Iterator[Task]:
        decodes, prefill = self._workload
        works: dict[str, Callable[[Engine], Report]] = {"start the whole model": self._describe}
        for seqs, context in decodes:
            works[f"decode {seqs} x {context}"] = functools.partial(self._decode, seqs, context, _GREEDY)
        works[f"decode {seqs} x {context}, top-k and top-p"] = functools.partial(
            self._decode, seqs, context, _FILTERED
        )
        works[f"prefill {prefill}"] = functools.partial(self._prefill, prefill)
        for index, (name, work) in enumerate(works.items(), 1):
            run = functools.partial(self._run, work, index == len(works))
            yield Task({"name": name, "kind": "speed"}, run, _SECONDS)

    def _run(self, work: Callable[[Engine], Report], last: bool, report: Report) -> Report:
        failures = sum(row["kind"] == "speed" and "error" in row for row in report["tasks"])
        if failures > 1:
            raise Skip("the engine has failed twice")
        # After a failure nobody knows the engine's state, so it is kept only when its work is done.
        engine, self._engine = self._engine, None
        if engine is None:
            gc.collect()
            kernels = "xla" if failures else usable_kernels(report)
            engine = Engine(self._checkpoint, self._program.setup.options.replace(kernels=kernels))
        figures = {"kernels": engine.info.kernels} | work(engine)
        if last:
            engine.close()
        else:
            self._engine = engine
        limits = report.get("limits", {})
        for share, rate in (("bandwidth", "bytes_per_second"), ("arithmetic", "operations_per_second")):
            if rate in figures and limits.get(rate):
                figures[f"{share}_share"] = figures[rate] / limits[rate]
        return figures

    def _describe(self, engine: Engine) -> Report:
        return {"pages": engine.info.options.num_pages, "compiles": engine.stats()["compiles"]}

    def _decode(self, seqs: int, context: int, params: SamplingParams, engine: Engine) -> Report:
        ids, made = [self._add(engine, context, OUTPUT_ROOM, params) for _ in range(seqs)], Counter[int]()
        while len(made) < seqs:
            made.update(_step(engine))
        length = context + made.total() // seqs + _SETTLING_STEPS + _DECODE_STEPS // 2
        figures = self._time(engine, _DECODE_STEPS, seqs, seqs, length)
        for each in ids:
            engine.abort(each)
        _drain(engine)
        return figures

    def _prefill(self, tokens: int, engine: Engine) -> Report:
        for _ in range(_SETTLING_STEPS + _PREFILL_STEPS + 1):
            self._add(engine, tokens, 1, _GREEDY)
        figures = self._time(engine, _PREFILL_STEPS, 1, tokens, tokens)
        _drain(engine)
        return figures

    def _time(self, engine: Engine, steps: int, seqs: int, tokens: int, length: int) -> Report:
        """Each step must compute `tokens` of `seqs` sequences, which have `length` with them."""
        for _ in range(_SETTLING_STEPS):
            _step(engine)
        times, draws = [], []
        for _ in range(steps):
            start = time.perf_counter()
            draws.append(len(_step(engine)))
            times.append(time.perf_counter() - start)
        if set(draws) != {seqs}:
            return {"status": FAILED, "error": f"each step should draw {seqs} tokens, but they drew {draws}"}
        seconds, config = statistics.median(times), self._program.setup.config
        # The tokens that are computed have the same middle as a prompt of this length.
        operations = tokens * bounds.prefill_operations(self._program, 2 * length - tokens // seqs)
        operations += seqs * bounds.head_operations(config)
        return {
            "step_seconds": seconds,
            "every_step_seconds": [round(each, 6) for each in times],
            "tokens_per_second": tokens / seconds,
            "bytes_per_second": bounds.decode_bytes(self._program, seqs, length) / seconds,
            "operations_per_second": operations / seconds,
        }

    def _add(self, engine: Engine, length: int, max_tokens: int, params: SamplingParams) -> int:
        prompt = self._rng.integers(engine.info.vocab_size, size=length).tolist()
        request = Request(next(self._ids), prompt, params, max_tokens, frozenset())
        engine.add(request)
        return request.id


def _step(engine: Engine) -> list[int]:
    """The requests that got a token."""
    if not engine.has_work():
        raise GenerationError("the requests ended before they could be timed")
    events = engine.step()
    for event in events:
        if event.error:
            raise event.error
    return [event.request_id for event in events if event.token_ids]


def _drain(engine: Engine) -> None:
    while engine.has_work():
        _step(engine)
