"""Random add, step, cancel and pin on the real engine loop, over a simulated device and a small pool."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from jkv import EngineOptions, GenerationError, Overloaded, SamplingParams
from jkv.cache.lease import GONE
from jkv.engine.core import Engine
from jkv.messages import Request
from tests import tiny
from tests.engine.simulation import POISON, STOP, SimulatedDevice, next_logprobs, oracle_values


class Harness:
    def __init__(self, folder, monkeypatch, **options):
        monkeypatch.setattr("jkv.engine.startup.Device", SimulatedDevice)
        self.engine = Engine(str(folder), EngineOptions(kernels="reference", **options))
        self.reach = options.get("window"), options.get("sink_tokens", 0)
        parts = self.engine._parts
        self.draft = getattr(parts.speculator and parts.speculator.proposer, "cache", None)
        for model, cache in zip(self.engine._device.models, (parts.cache, self.draft), strict=False):
            model.pool = cache.pool
        self.ids = itertools.count()
        self.requests, self.events, self.aborted = {}, {}, set()
        self.pins, self.pinned_at_end = set(), {}

    def add(self, prompt, max_tokens, *, salt=b"", priority=0, stops=(), pin=False, **params):
        request = Request(
            next(self.ids), prompt, SamplingParams(**params), max_tokens, frozenset(stops), salt, priority
        )
        self.engine.pin(request, 1e6) if pin else self.engine.add(request)
        self.pins.update([request.id] * pin)
        self.requests[request.id], self.events[request.id] = request, []
        return request.id

    def abort(self, request_id):
        self.engine.abort(request_id)
        self.aborted.add(request_id)

    def step(self):
        for event in self.engine.step():
            assert event.request_id not in self.aborted
            self.events[event.request_id].append(event)
            if event.error or event.finish_reason:
                self.pinned_at_end[event.request_id, event.sample] = self.engine.stats()["pages_pinned"]
        self.audit()

    def drain(self):
        for _ in range(20_000):
            if not self.engine.has_work():
                return
            self.step()
        pytest.fail("the engine stalled")

    def audit(self):
        engine = self.engine
        pool = engine._cache.pool
        held = Counter(page for seq in engine._scheduler.running for page in seq.lease.pages if page != GONE)
        held += engine._pins._pages
        assert pool.refs == [held[page] for page in range(pool.size)]
        assert pool.available == pool.size - len(held)
        live = [seq for group in engine._progress.groups.values() for seq in group.live]
        assert engine._scheduler.waiting == sum(seq.queued for seq in live)

    def top(self, tokens):
        return next_logprobs(oracle_values(tokens, *self.reach)[-1])

    def greedy(self, request):
        out = []
        while len(out) < request.max_tokens and not request.stop_token_ids & set(out):
            out.append(next(iter(self.top(request.prompt + out))))
        return out

    def beams(self, request):
        going, width = [(0.0, [])], request.params.beam_width
        for _ in range(request.max_tokens):
            grown = [(s + p, [*b, t]) for s, b in going for t, p in self.top(request.prompt + b).items()]
            going = sorted(grown, reverse=True)[:width]
        return [beam for _, beam in going]

    def outputs(self, request_id):
        outputs = {}
        for event in self.events[request_id]:
            outputs.setdefault(event.sample, []).extend(event.token_ids)
        return [outputs[sample] for sample in sorted(outputs)]

    def pages_to_reach(self, tokens):
        window, sinks = self.reach
        return min(-(-tokens // 16), -(-sinks // 16) + -(-window // 16) + 1 if window else tokens)

    def pins_leave_no_room(self, event, tokens):
        pinned = self.pinned_at_end[event.request_id, event.sample]
        return pinned and pinned + self.pages_to_reach(tokens) > self.engine.stats()["pages_total"]

    def check(self, request_id):
        request, events = self.requests[request_id], self.events[request_id]
        params = request.params
        if POISON in request.prompt:
            assert [type(event.error) for event in events] == [GenerationError]
        elif events[-1].error:
            [event] = events
            assert isinstance(event.error, Overloaded)
            pins = self.pinned_at_end[request_id, 0] + len(request.prompt) // 16
            over_quota = request_id in self.pins and pins > self.engine.stats()["pages_total"] // 4
            # Beams say nothing until they end, so they can run out of room after the prompt.
            longest = len(request.prompt) + (request.max_tokens - 1) * (params.beam_width > 1)
            assert over_quota or self.pins_leave_no_room(event, longest)
        else:
            expected = self.beams(request) if params.beam_width > 1 else [self.greedy(request)] * params.n
            for event in events:
                if event.finish_reason and not event.token_ids and request.max_tokens:
                    cut = len(self.outputs(request_id)[event.sample])
                    assert event.finish_reason == "length"
                    assert self.pins_leave_no_room(event, len(request.prompt) + cut)
                    expected[event.sample] = expected[event.sample][:cut]
            assert self.outputs(request_id) == expected
            assert sum(bool(event.finish_reason) for event in events) == len(expected)
            assert [bool(event.prompt) for event in events] == [True] + [False] * (len(events) - 1)
            if params.prompt_logprobs is not None:
                values = oracle_values(request.prompt, *self.reach)
                scores = [next_logprobs(v)[t] for v, t in zip(values, request.prompt[1:], strict=False)]
                assert events[0].prompt.logprobs == [None, *scores]


@pytest.fixture
def harness(tiny_llama, monkeypatch):
    return lambda **options: Harness(tiny_llama, monkeypatch, **options)


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_gives_the_oracles_tokens_and_leaks_nothing(harness, tiny_llama, seed):
    rng = random.Random(seed)
    options = {
        "num_pages": rng.choice([6, 8, 12, 30]),
        "max_num_seqs": rng.choice([1, 3, 8]),
        "max_num_batched_tokens": rng.choice([3, 16, 50]),
    }
    options |= rng.choice([{}, {}, {"window": 20}, {"window": 33, "sink_tokens": 3}])
    options |= rng.choice([{}, {"prefix_caching": False}, {"host_cache_bytes": 40_000}])
    if proposer := rng.choice([None, "ngram", str(tiny_llama)]):
        options |= {"speculative_model": proposer, "num_speculative_tokens": rng.choice([None, 3, 3])}
    h = harness(**options)
    stems = [[rng.randrange(STOP) for _ in range(64)] for _ in range(2)]
    pins = []
    for _ in range(150):
        action = rng.random()
        prompt = rng.choice(stems)[: rng.choice([1, 15, 16, 17, 32, 48, 64])]
        prompt += [rng.randrange(STOP) for _ in range(rng.choice([0, 0, 5]))]
        if action < 0.15:
            params = rng.choice([{}, {}, {"n": 3}, {"prompt_logprobs": 0, "n": 2}])
            poison = [POISON] * (rng.random() < 0.05 and "prompt_logprobs" not in params)
            stops, salt = rng.choice([[], [STOP]]), rng.choice([b"", b"", b"a"])
            h.add(
                prompt + poison,
                rng.choice([0, 1, 5, 25]),
                stops=stops,
                salt=salt,
                priority=rng.randrange(2),
                **params,
            )
        elif action < 0.18:
            h.add(prompt, rng.choice([1, 8, 24]), beam_width=3)
        elif action < 0.21 and h.requests:
            h.abort(rng.choice(list(h.requests)))
        elif action < 0.23 and options.get("prefix_caching", True):
            pins.append(h.add(prompt[:20], 0, pin=True))
        else:
            h.step()
    h.drain()
    for request_id in h.requests.keys() - h.aborted:
        h.check(request_id)
    for pin in pins:
        h.engine.unpin(pin)
    stats = h.engine.stats()
    assert stats["pages_in_use"] == 0
    assert stats["cached_tokens_device"] + stats["cached_tokens_host"] <= stats["prompt_tokens"]
    assert not h.draft or not h.draft.pool.references
    h.engine.close()


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(STOP), k=length)


def cached(h, request_id):
    return h.events[request_id][0].prompt.cached_tokens


def test_requests_that_arrive_together_compute_their_prefix_once(harness):
    h = harness(max_num_batched_tokens=40)
    ids = [h.add([*prompt_of(96, seed), i], 2) for i in range(3) for seed in (1, 2)]
    h.drain()
    assert [cached(h, i) for i in ids] == [0, 0, 96, 96, 96, 96]


def test_decodes_go_before_chunks_and_no_step_exceeds_the_budget(harness):
    h = harness(max_num_batched_tokens=8)
    short = h.add([1], 40)
    h.step(), h.step()
    h.add(prompt_of(140), 1)
    for _ in range(15):
        before = len(h.events[short])
        h.step()
        assert len(h.events[short]) == before + 1
        assert len(h.engine._device.models[0].hidden) == 8


def test_salts_hit_then_miss_in_the_pool_and_on_the_host(harness):
    h = harness(num_pages=5, host_cache_bytes=10**6)
    hits = []
    for evict, salt in [(False, b"A"), (False, b"A"), (True, b"B"), (True, b"A")]:
        if evict:
            h.add(prompt_of(79, len(hits)), 1)
        request = h.add(prompt_of(50), 1, salt=salt)
        h.drain()
        hits.append(cached(h, request))
    assert hits == [0, 48, 0, 48]
    assert h.engine.stats()["cached_tokens_host"] == 48


def test_eviction_takes_the_least_recently_used_prefix(harness):
    h = harness(num_pages=6)
    hits = []
    for seed in (1, 2, 1, 3, 1, 2):
        request = h.add(prompt_of(33, seed), 1)
        h.drain()
        hits.append(cached(h, request))
    assert hits[:5] == [0, 0, 32, 0, 32] and hits[5] < 32


@pytest.mark.parametrize("steps", [0, 2, 12])
def test_cancelling_returns_pages_and_leaves_no_unwritten_page_to_hit(harness, steps):
    h = harness(max_num_batched_tokens=24)
    first = h.add(prompt_of(200), 50)
    for _ in range(steps):
        h.step()
    h.abort(first)
    assert h.engine.stats()["pages_in_use"] == 0
    again = h.add(prompt_of(200), 5)
    h.drain()
    h.check(again)
    assert cached(h, again) <= 24 * steps


def test_a_request_that_is_not_finite_is_not_cached(harness):
    h = harness()
    bad = h.add([POISON, *prompt_of(40)], 3)
    h.drain()
    h.check(bad)
    assert h.engine.stats()["pages_cached"] == 0


def test_the_oldest_request_finishes_under_endless_arrivals(harness):
    h = harness(num_pages=8)
    oldest = h.add(prompt_of(20), 100)
    for step in range(110):
        h.add(prompt_of(30, step + 1), 30)
        h.step()
    h.check(oldest)
    assert h.engine.stats()["preemptions"] > 0


def test_a_lower_priority_number_runs_first(harness):
    h = harness(max_num_seqs=1)
    late, urgent = h.add([1], 3), h.add([2], 3, priority=-1)
    while not h.events[urgent]:
        h.step()
    assert not h.events[late]


@pytest.mark.parametrize("cheaper", [True, False])
def test_a_preempted_sequence_is_swapped_only_when_that_is_cheaper(harness, cheaper):
    h = harness(num_pages=8, host_cache_bytes=10**6)
    h.engine._parts._swap_seconds = 0 if cheaper else 1e9
    ids = [h.add(prompt_of(40, seed), 80) for seed in (1, 2)]
    h.drain()
    for request_id in ids:
        h.check(request_id)
    stats = h.engine.stats()
    assert stats["preemptions"] > 0 and (h.engine._device.models[0].restored > 0) == cheaper
    assert stats["cached_tokens_host"] == stats["cached_tokens_device"] == 0, "coming back is no hit"


@pytest.mark.parametrize("params", [{"n": 4}, {"beam_width": 4}])
def test_samples_and_beams_share_the_prompts_pages(harness, params):
    h = harness(prefix_caching=False)
    request, most = h.add(prompt_of(100), 10, **params), 0
    while h.engine.has_work():
        h.step()
        most = max(most, h.engine.stats()["pages_in_use"])
    h.check(request)
    assert most == 6 + 4


def test_a_window_holds_page_use_flat_far_past_the_pool(harness):
    h = harness(num_pages=6, window=32, sink_tokens=4, max_num_batched_tokens=16)
    request = h.add(prompt_of(600), 20)
    h.drain()
    h.check(request)


def test_pins_outlast_eviction_are_bounded_and_expire(harness, monkeypatch):
    h = harness(num_pages=12)
    pin, refused = h.add(prompt_of(40), 0, pin=True), h.add(prompt_of(40, 1), 0, pin=True)
    h.add(prompt_of(150, 2), 1)
    h.drain()
    too_long, hit = h.add(prompt_of(180, 3), 1), h.add(prompt_of(40), 1)
    h.drain()
    assert isinstance(h.events[refused][0].error, Overloaded)
    assert isinstance(h.events[too_long][0].error, Overloaded)
    assert cached(h, hit) == 32 and h.engine.stats()["pages_pinned"] == 2
    monkeypatch.setattr("jkv.engine.pins.time.monotonic", lambda: 1e12)
    assert h.engine.stats()["pages_in_use"] == 0 and not h.engine.unpin(pin)


def test_the_fingerprint_follows_the_template_but_not_where_pages_are_kept(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path / "model")

    def fingerprint(**options):
        return Harness(folder, monkeypatch, **options).engine.info.fingerprint

    first = fingerprint()
    assert fingerprint(disk_cache_dir=tmp_path / "pages") == first != fingerprint(window=8)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert fingerprint() != first


@pytest.mark.parametrize(("window", "length"), [(20, 47), (32, 96), (18, 65)])
def test_a_pin_under_a_window_serves_its_own_prompt_and_longer_ones(harness, window, length):
    h = harness(num_pages=16, window=window, max_num_batched_tokens=8)
    pin = h.add(prompt_of(length), 0, pin=True)
    for more in ([], [1] * 20):
        h.add(prompt_of(400, 1 + len(more)), 1)
        h.drain()
        request = h.add(prompt_of(length) + more, 3)
        h.drain()
        h.check(request)
        assert cached(h, request) == min(length + len(more) - 1, length) // 16 * 16
    assert h.engine.unpin(pin) and h.engine.stats()["pages_in_use"] == 0


def test_output_that_pins_leave_no_room_for_ends_with_length(harness):
    h = harness(num_pages=8)
    h.add(prompt_of(32), 0, pin=True)
    request = h.add([1], 127)
    h.drain()
    h.check(request)
    assert len(h.outputs(request)[0]) == 96


@pytest.mark.parametrize("params", [{}, {"beam_width": 2}])
def test_less_urgent_requests_make_way(harness, params):
    h = harness(max_num_seqs=3)
    slow = [h.add([i], 100, priority=9) for i in range(3)]
    h.step()
    urgent = h.add([4], 4, priority=-9, **params)
    for _ in range(25):
        h.step()
    h.check(urgent)
    h.drain()
    for request in slow:
        h.check(request)


def test_a_windowed_prompt_leaves_pages_for_decodes(harness):
    h = harness(num_pages=9, window=32, sink_tokens=4)
    h.add([1], 300), h.add(prompt_of(1500), 1)
    h.drain()
    assert h.engine.stats()["preemptions"] == 0


def test_a_beam_step_touches_no_more_pages_late_than_early(harness, monkeypatch):
    h = harness(num_pages=200)
    pool, shared = h.engine._cache.pool, []
    share = pool.share
    monkeypatch.setattr(pool, "share", lambda page: (shared.append(h.engine._steps), share(page)))
    h.add([1], 500, beam_width=3)
    h.drain()
    assert sum(step > 400 for step in shared) < 2 * sum(step < 100 for step in shared)


def test_closing_saves_the_newest_prefix_from_its_head_until_the_deadline(harness, tmp_path, monkeypatch):
    def hits(*seeds):
        h = harness(disk_cache_dir=tmp_path)
        ids = [h.add(prompt_of(97, seed), 1) for seed in seeds]
        h.drain()
        return [cached(h, i) for i in ids]

    h = harness(disk_cache_dir=tmp_path)
    for seed in (1, 2):
        h.add(prompt_of(97, seed), 1)
        h.drain()
    with monkeypatch.context() as patch:
        clock = itertools.count(step=1.75)  # each page takes this long, so four make the deadline
        patch.setattr("jkv.cache.tiers.time", SimpleNamespace(monotonic=lambda: next(clock)))
        h.engine.close()
    assert hits(1, 2) == [0, 64]
