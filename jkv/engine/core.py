"""The engine loop: schedule, run, apply. One step stays in flight while the host prepares the next."""

import itertools
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jkv.engine.feeder import Drawn, Feeder, Scored
from jkv.engine.hosts import Hosts, Link
from jkv.engine.parts import Parts
from jkv.engine.pins import Pins
from jkv.engine.progress import Progress
from jkv.engine.startup import start
from jkv.errors import Error, GenerationError, InvalidRequest, Overloaded
from jkv.messages import EngineInfo, Event, Request
from jkv.options import EngineOptions
from jkv.params import MAX_BEAM_WIDTH
from jkv.runtime.commands import TOP, Stepped
from jkv.runtime.jax_setup import configure_jax
from jkv.scheduling.beams import BeamSearch
from jkv.scheduling.sequence import Group, Sequence, Work
from jkv.text.grammar import Grammars


class _Flight(NamedTuple):
    works: list[Work]
    ends: list[int]
    stepped: Stepped
    scores: list[Scored]
    draws: list[Drawn]
    started: float | None  # None if it compiled, and so says nothing about speed


class Engine:
    """See `jkv.messages.Core`."""

    def __init__(self, model: str, options: EngineOptions, hosts: Hosts | None = None) -> None:
        configure_jax()
        self._link = Link(hosts) if hosts else None
        loaded = start(model, options, self._link)
        self._device = loaded.device
        self._device.listener = self._link.send if self._link else None
        self._parts = parts = Parts(loaded)
        self._scheduler, self._cache = parts.scheduler, parts.cache
        self._feeder = Feeder(self._device, 0)
        self._progress = Progress(self._scheduler)
        if parts.speculator:
            self._progress.on_verified = parts.speculator.observe
        self._pins = Pins(self._cache)
        self._flight: _Flight | None = None
        self._landed = 0.0
        self._steps = 0
        self._arrivals = itertools.count()

        vocab = self._feeder.layout.vocab
        self.info = EngineInfo(
            model=loaded.checkpoints[0].name,
            folder=str(loaded.checkpoints[0].folder),
            vocab_size=vocab,
            eos_token_ids=tuple(token for token in loaded.tokenizer.eos_token_ids if token < vocab),
            max_model_len=loaded.max_len,
            max_beam_width=MAX_BEAM_WIDTH,
            device=jax.local_devices()[0].device_kind,
            kernels=self._device.programs[0].setup.kernels.describe(),
            options=loaded.options,
            fingerprint=loaded.fingerprint,
        )
        self._grammars = Grammars(loaded.tokenizer, vocab, self.info.eos_token_ids)
        self._grammar_threads = ThreadPoolExecutor(4, "jkv-grammar")
        self._compiled: deque[tuple[Sequence, Future]] = deque()

    def add(self, request: Request) -> None:
        group = Group(request, next(self._arrivals))
        if (width := request.params.beam_width) > 1:
            if self._parts.sparse:
                raise InvalidRequest("beam_width cannot be combined with sparse_pages")
            if width + len(request.stop_token_ids) > (most := min(TOP, self.info.vocab_size)):
                raise InvalidRequest(f"beam_width and the number of stop tokens may add up to {most}")
            group.search = BeamSearch(group, self._scheduler)
        self._progress.groups[request.id] = group
        seq = group.spawn(list(request.prompt))
        if request.grammar is None:
            self._scheduler.add(seq)
        else:
            future = self._grammar_threads.submit(self._grammars.compile, request.grammar)
            future.add_done_callback(lambda done: self._compiled.append((seq, done)))

    def abort(self, request_id: int, sample: int | None = None) -> None:
        if sample is None:
            self._pins.release(request_id)
        if group := self._progress.groups.get(request_id):
            for seq in [seq for seq in group.live if sample in (None, seq.index)]:
                self._progress.finish(seq)

    def pin(self, request: Request, seconds: float) -> None:
        self._pins.check(request)
        self.add(request)
        group = self._progress.groups[request.id]
        group.on_loaded = lambda lease: self._pins.hold(request.id, lease, seconds)
        group.live[0].lease.lookback = self._cache.page_size  # a hit ends on a page boundary

    def unpin(self, request_id: int) -> bool:
        self._pins.expire()
        return self._pins.release(request_id)

    def has_work(self) -> bool:
        return bool(self._progress.groups or self._flight or self._progress.events)

    def step(self) -> list[Event]:
        self._pins.expire()
        self._admit_compiled()
        earlier = self._flight
        if earlier and self._must_wait(earlier):
            self._flight = None
        else:
            self._flight = self._launch(self._scheduler.schedule())
        if earlier:
            self._land(earlier)
        elif not self._flight:
            self._unblock()
        events, self._progress.events = self._progress.events, []
        return events

    def _must_wait(self, flight: _Flight) -> bool:
        """Whether the next step cannot be planned until this one's results are on the host."""
        speculator = self._parts.speculator
        if flight.started is None:  # the next step may compile too, and should not hold these tokens back
            return True
        if self._parts.sparse or (speculator and speculator.needs_tokens):
            return True
        return any(w.seq.matcher or w.seq.group.search or w.seq.group.on_loaded for w in flight.works)

    def _launch(self, works: list[Work]) -> _Flight | None:
        if works and self._parts.speculator:
            self._parts.speculator.extend(works, self._scheduler.budget)
        started, compiles = time.perf_counter(), self._device.compiles
        moves, updates = self._cache.drain()
        self._parts.mover.perform(moves, self._parts.tiers)
        if not works:
            self._feeder.update_tables(updates)
            return None
        stepped, ends = self._feeder.forward(works, updates)
        scores, draws = self._feeder.score(works, ends), self._feeder.sample(works, ends)
        jax.copy_to_host_async([stepped.finite, *(drawn.result.outcome for drawn in draws)])
        while self._feeder.failed:
            seq, error = self._feeder.failed.pop()
            self._progress.end(seq.group, error)
        self._steps += 1
        return _Flight(
            works, ends, stepped, scores, draws, started if compiles == self._device.compiles else None
        )

    def _land(self, flight: _Flight) -> None:
        finite = np.asarray(flight.stepped.finite)
        self._progress.apply(flight.works, flight.ends, finite, flight.scores, flight.draws)
        if self._parts.sparse:
            self._parts.sparse.after_step(flight.works, np.asarray(flight.stepped.page_scores))
        now = time.perf_counter()
        if flight.started and not (self._flight and self._flight.started is None):
            self._parts.times.record(flight.ends[-1], now - max(flight.started, self._landed))
        self._landed = now

    def _unblock(self) -> None:
        preemptions = self._scheduler.preemptions
        if seq := self._scheduler.unblock():
            message = f"this request does not fit the pool while pins hold {self._pins.pages} pages"
            self._progress.cut_short(seq, Overloaded(message))
        elif preemptions == self._scheduler.preemptions and not self._progress.events:
            time.sleep(0.001)  # for a grammar, or for pages from disk

    def _admit_compiled(self) -> None:
        while self._compiled:
            seq, future = self._compiled.popleft()
            if error := future.exception():
                self._progress.end(
                    seq.group, error if isinstance(error, Error) else GenerationError(repr(error))
                )
            elif not seq.finished:
                seq.matcher = future.result()
                self._scheduler.add(seq)

    def warm_up(self) -> None:
        for index, program in enumerate(self._device.programs):
            for command in program.layout.drafting_commands() if index else program.layout.serving_commands():
                self._device.run(index, command)
        self._device.wait()

    def stats(self) -> dict[str, Any]:
        self._pins.expire()
        pool, progress, speculator = self._cache.pool, self._progress, self._parts.speculator
        in_use = pool.size - pool.available
        drafted, accepted = (speculator.drafted, speculator.accepted) if speculator else (0, 0)
        return {
            "pages_total": pool.size,
            "pages_in_use": in_use,
            "pages_cached": pool.cached,
            "pages_pinned": self._pins.pages,
            "pages_saved_by_sharing": pool.references - in_use,
            "kv_bytes_per_token": self._parts.page_bytes // self._cache.page_size,
            "running": len(self._scheduler.running),
            "waiting": self._scheduler.waiting,
            "steps": self._steps,
            "preemptions": self._scheduler.preemptions,
            "compiles": self._device.compiles,
            "prompt_tokens": progress.prompt_tokens,
            "generated_tokens": progress.generated_tokens,
            **{f"cached_tokens_{tier}": progress.hit_tokens[tier] for tier in ("device", "host", "disk")},
            "drafted_tokens": drafted,
            "accepted_tokens": accepted,
            "acceptance_rate": accepted / drafted if drafted else 0.0,
            "tokens_per_step": progress.generated_tokens / progress.draws if progress.draws else 0.0,
        }

    def close(self) -> None:
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)
        for request_id in list(self._progress.groups):
            self.abort(request_id)
        self._pins.expire(now=float("inf"))
        self._parts.close()
        self._device.close()
        if self._link:
            self._link.close()
