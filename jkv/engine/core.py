"""The engine loop. The host works on one step's results while the device computes the next."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jkv.cache.prefixes import TIERS
from jkv.engine.construction import build
from jkv.engine.grammar_queue import GrammarQueue
from jkv.engine.startup import all_commands, start
from jkv.errors import Error
from jkv.messages import EngineInfo, Event, Request
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.options import EngineOptions
from jkv.runtime.hosts import Hosts, Link
from jkv.runtime.jax_setup import configure_jax
from jkv.runtime.runner import InFlight
from jkv.runtime.state import state_bytes
from jkv.text.grammar import Grammars


class _Step(NamedTuple):
    in_flight: InFlight
    started: float  # when the device was free to begin its forward pass
    compiled: bool


class Engine:
    """See `jkv.messages.Core`."""

    def __init__(
        self,
        model: str | Checkpoint,
        options: EngineOptions,
        hosts: Hosts | None = None,
        *,
        replica: int = 0,
        compile_all: bool = False,
    ) -> None:
        """`replica` picks the devices. `compile_all` does most of `warm_up`'s work while the weights load."""
        configure_jax()
        self._link = Link(hosts) if hosts else None
        loaded = start(model, options, self._link, replica, compile_all=compile_all)
        self._device, self._page_bytes = loaded.device, loaded.page_bytes
        self._scheduler, self._runner, self._times, self._mover, self._tiers, self._speculator = build(loaded)
        self._last: _Step | None = None
        self._steps = 0

        setup, target = self._device.programs["target"].setup, loaded.checkpoints["target"]
        vocab, self._state_bytes = setup.buckets.vocab, state_bytes(setup) * setup.shards
        self.info = EngineInfo(
            model=target.name,
            folder=str(target.folder),
            vocab_size=vocab,
            eos_token_ids=tuple(token for token in loaded.tokenizer.eos_token_ids if token < vocab),
            max_model_len=loaded.max_len,
            device=jax.local_devices()[0].device_kind,
            kernels=setup.kernels.describe(),
            options=loaded.options,
            fingerprint=loaded.fingerprint,
        )
        grammars = Grammars(loaded.tokenizer, vocab, self.info.eos_token_ids)
        self._compiling = GrammarQueue(grammars, setup.buckets.mask_words)

    def add(self, request: Request) -> None:
        if request.grammar is None:
            self._scheduler.add(request)
        else:
            self._compiling.add(request, request.grammar)

    def abort(self, request_id: int, sample: int | None = None) -> None:
        if not sample:
            self._compiling.abort(request_id)
        self._scheduler.abort(request_id, sample)

    def pin(self, request: Request, seconds: float) -> None:
        self._scheduler.add(request, pin_seconds=seconds)

    def unpin(self, request_id: int) -> bool:
        self._scheduler.pins.expire()
        return self._scheduler.pins.release(request_id)

    def has_work(self) -> bool:
        return bool(
            self._scheduler.parents or self._compiling or self._last or self._scheduler.reporter.events
        )

    def step(self) -> list[Event]:
        scheduler, reporter = self._scheduler, self._scheduler.reporter
        scheduler.pins.expire()
        for request, guide in self._compiling.ready():
            if isinstance(guide, Error):
                reporter.failed(request.id, guide)
            else:
                scheduler.add(request, guide)
        last, self._last = self._last, None
        if last and last.compiled:  # the next step may compile too, which should not hold these tokens back
            self._commit(last, timed=False)
        else:
            self._overlap(last)
        if not (last or self._last or scheduler.unblock() or reporter.events):
            time.sleep(0.001)  # for a grammar, or for pages from disk
        return reporter.take_events()

    def prompt_logits(self, request: Request) -> Iterator[np.ndarray]:
        """Runs a request for prompt logprobs on an idle engine, and yields their logits in order."""
        self.add(request)
        while self.has_work():
            for event in self.step():
                if event.error:
                    raise event.error
            if self._last:
                yield from self._runner.logits(self._last.in_flight)

    def _overlap(self, last: _Step | None) -> None:
        """Forward N+1, commit N, sample N+1. The host does the last two during the first."""
        scheduler, runner, compiles = self._scheduler, self._runner, self._device.compiles
        plan = scheduler.schedule()
        runner.prepare(plan)
        started = time.perf_counter()
        drafting = self._speculator.propose(plan.drafts) if self._speculator and plan.drafts else None
        forwarded = runner.forward(plan) if plan.segments else None
        if last:
            started = self._commit(last, timed=compiles == self._device.compiles)
        if forwarded is None:
            return
        if self._speculator:
            drafts, _, seconds = drafting(started) if drafting else ({}, {}, 0.0)
            scheduler.take_drafts(plan, drafts)
            started += seconds
        self._last = _Step(runner.sample(plan, forwarded), started, compiles != self._device.compiles)
        self._steps += 1

    def _commit(self, step: _Step, timed: bool) -> float:
        """Waits for a step's results and applies them. Returns when they arrived."""
        results = self._runner.results(step.in_flight)
        arrived = time.perf_counter()
        if timed:
            self._times.record(step.in_flight.ends[-1], arrived - step.started)
        self._scheduler.commit(step.in_flight.plan, results)
        return arrived

    def warm_up(self) -> None:
        commands = all_commands(self._device.programs)
        self._device.compile(commands)
        for role, command in commands:
            self._device.run(role, command)
        self._compiling.grammars.warm_up()
        self._device.wait()

    def stats(self) -> dict[str, Any]:
        scheduler, reporter, speculator = self._scheduler, self._scheduler.reporter, self._speculator
        scheduler.pins.expire()
        pool, grouping = scheduler.cache.pool, scheduler.cache.grouping
        in_use = pool.size - pool.available
        drafted, accepted = (speculator.drafted, speculator.accepted) if speculator else (0, 0)
        memories = [each.memory_stats() for each in self._device.programs["target"].mesh.local_devices]
        return {
            "pages_total": grouping.to_pages(pool.size),
            "pages_in_use": grouping.to_pages(in_use),
            "pages_cached": grouping.to_pages(in_use + pool.cached) - grouping.to_pages(in_use),
            "pages_pinned": scheduler.pins.pages,
            "pages_saved_by_sharing": grouping.to_pages(pool.held - in_use),
            "cache_bytes_in_use": in_use * grouping.arrays * self._page_bytes // grouping.planes
            + len(scheduler.running) * self._state_bytes,
            "device_bytes_in_use": sum(each["bytes_in_use"] for each in memories if each),
            "kv_bytes_per_token": self._page_bytes // grouping.page_size,
            "running": len(scheduler.running),
            "waiting": scheduler.shares.waiting,
            "steps": self._steps,
            "preemptions": scheduler.preemptions,
            "compiles": self._device.compiles,
            "prompt_tokens": reporter.prompt_tokens,
            "generated_tokens": reporter.generated_tokens,
            **{f"cached_tokens_{tier}": reporter.cached_tokens[tier] for tier in TIERS},
            "drafted_tokens": drafted,
            "accepted_tokens": accepted,
            "acceptance_rate": accepted / drafted if drafted else 0.0,
            "tokens_per_step": reporter.generated_tokens / reporter.draws if reporter.draws else 0.0,
        }

    def close(self) -> None:
        self._compiling.close()
        for request_id in list(self._scheduler.parents):
            self._scheduler.abort(request_id)
        self._scheduler.pins.expire(now=float("inf"))
        if self._tiers:
            self._mover.perform(self._scheduler.cache.drain()[0])
            self._tiers.close(self._mover.read_each(self._scheduler.cache.cached_pages()))
        self._device.close()
        if self._link:
            self._link.close()
