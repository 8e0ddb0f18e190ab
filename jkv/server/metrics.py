"""Prometheus metrics. No label holds anything that a caller wrote."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from jkv.messages import Event, Request

_TIERS = ("device", "host", "disk")
_COUNTERS = {
    "steps": "Device steps.",
    "preemptions": "Sequences that gave up their pages to others.",
    "compiles": "Compilations; constant once the server is ready.",
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens proposed by speculation.",
    "accepted_tokens": "Proposed tokens that were accepted.",
}
_GAUGES = {
    "running": "Sequences that hold pages.",
    "waiting": "Sequences in the engine's queue.",
    "pages_total": "Pages in the pool.",
    "pages_in_use": "Pages that sequences hold.",
    "pages_cached": "Pages that only the prefix cache holds.",
    "pages_pinned": "Pages that pins hold.",
    "pages_saved_by_sharing": "Pages that sharing saves.",
    "acceptance_rate": "Share of proposed tokens accepted since the start.",
    "tokens_per_step": "Tokens that a decoding sequence gains in a step.",
}
_SECONDS = [round(scale * 10.0**power, 4) for power in range(-3, 3) for scale in (1, 1.5, 2.5, 4, 6.5)]


class _Latency:
    """A histogram. The library's takes locks that would cost more than the rest of a token's handling."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = name, text
        self._counts = [0] * (len(_SECONDS) + 1)
        self._sum = 0.0

    def add(self, seconds: float, tokens: int) -> None:
        self._counts[bisect_left(_SECONDS, seconds / tokens)] += tokens
        self._sum += seconds

    def metric(self) -> Metric:
        buckets = list(zip([*map(str, _SECONDS), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._text, buckets, self._sum)


class Metrics(Collector):
    """The server's metrics. Latencies follow each request's first sample, timed in the engine's process."""

    def __init__(self) -> None:
        self.engine: dict[str, Any] = {}  # its latest stats
        self.registry = registry = CollectorRegistry()
        self.ready = Gauge("jkv_ready", "1 while the server takes requests.", registry=registry)
        self.open = Gauge("jkv_requests_open", "Requests that count against max_requests.", registry=registry)
        self.requests = Counter("jkv_requests", "Requests by how they ended.", ["outcome"], registry=registry)
        self._first = _Latency(
            "jkv_time_to_first_token_seconds", "From joining the queue to the first token."
        )
        self._between = _Latency("jkv_time_between_tokens_seconds", "From one token to the next.")
        # For each request, the histogram that its next token belongs in, and when the wait for it began.
        self._clocks: dict[int, tuple[_Latency, float]] = {}
        registry.register(self)
        ProcessCollector(registry=registry)

    def submitted(self, requests: Sequence[Request]) -> None:
        start = self._first, time.monotonic()
        self._clocks.update((request.id, start) for request in requests)

    def aborted(self, request_id: int, sample: int | None) -> None:
        if not sample:
            self._clocks.pop(request_id, None)

    def stepped(self, when: float, events: list[Event]) -> None:
        for event in events:
            if event.error:
                self._clocks.pop(event.request_id, None)
            elif not event.sample and (clock := self._clocks.pop(event.request_id, None)):
                if count := len(event.token_ids):
                    latency, since = clock
                    latency.add(when - since, 1 if latency is self._first else count)
                    clock = self._between, when
                if not event.finish_reason:
                    self._clocks[event.request_id] = clock

    def collect(self) -> Iterator[Metric]:
        stats = self.engine
        for family, texts in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, text in texts.items():
                if stats.get(name) is not None:
                    # Prometheus keeps the suffix _total for counters.
                    yield family(f"jkv_{name.replace('_total', '_capacity')}", text, stats[name])
        hits = CounterMetricFamily("jkv_cached_tokens", "Prompt tokens found in a tier.", labels=["tier"])
        rates = GaugeMetricFamily(
            "jkv_cache_hit_rate", "Share of prompt tokens found in a tier since the start.", labels=["tier"]
        )
        for tier in _TIERS:
            found = stats.get(f"cached_tokens_{tier}", 0)
            hits.add_metric([tier], found)
            rates.add_metric([tier], found / max(stats.get("prompt_tokens", 0), 1))
        yield from (hits, rates, self._first.metric(), self._between.metric())
