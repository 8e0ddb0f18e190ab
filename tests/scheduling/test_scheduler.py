"""The scheduler's rules, one at a time, over the simulated device."""

import itertools
from types import SimpleNamespace

import pytest

from jkv import Overloaded
from tests import tiny
from tests.engine.harness import Harness, prompt_of
from tests.engine.simulation import POISON


def test_requests_that_arrive_together_compute_their_prefix_once(harness):
    h = harness(max_num_batched_tokens=40)
    ids = [h.add([*prompt_of(96, seed), i], 2) for i in range(3) for seed in (1, 2)]
    h.drain()
    assert [h.cached(i) for i in ids] == [0, 0, 96, 96, 96, 96]


def test_decodes_go_before_chunks_and_no_step_exceeds_the_budget(harness):
    h = harness(max_num_batched_tokens=8)
    short = h.add([1], 40)
    h.step(), h.step()
    h.add(prompt_of(140), 1)
    for _ in range(15):
        before = len(h.events[short])
        h.step()
        assert len(h.events[short]) == before + 1
        assert len(h.target.hidden) == 8


def test_salts_hit_then_miss_in_the_pool_and_on_the_host(harness):
    h = harness(num_pages=5, host_cache_bytes=10**6)
    hits = []
    for evict, salt in [(False, b"A"), (False, b"A"), (True, b"B"), (True, b"A")]:
        if evict:
            h.add(prompt_of(79, len(hits)), 1)
        request = h.add(prompt_of(50), 1, salt=salt)
        h.drain()
        hits.append(h.cached(request))
    assert hits == [0, 48, 0, 48]
    assert h.engine.stats()["cached_tokens_host"] == 48


def test_eviction_takes_the_least_recently_used_prefix(harness):
    h = harness(num_pages=6)
    hits = []
    for seed in (1, 2, 1, 3, 1, 2):
        request = h.add(prompt_of(33, seed), 1)
        h.drain()
        hits.append(h.cached(request))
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
    assert h.cached(again) <= 24 * steps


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
def test_a_preempted_sequence_is_swapped_only_when_that_is_cheaper(harness, monkeypatch, cheaper):
    monkeypatch.setattr("jkv.runtime.page_mover.PageMover.time_round_trip", lambda _: 0 if cheaper else 1e9)
    h = harness(num_pages=8, host_cache_bytes=10**6)
    ids = [h.add(prompt_of(40, seed), 80) for seed in (1, 2)]
    h.drain()
    for request_id in ids:
        h.check(request_id)
    stats = h.engine.stats()
    assert stats["preemptions"] > 0 and (h.target.restored > 0) == cheaper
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
    assert h.cached(hit) == 32 and h.engine.stats()["pages_pinned"] == 2
    monkeypatch.setattr("jkv.cache.pins.time.monotonic", lambda: 1e12)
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
        assert h.cached(request) == min(length + len(more) - 1, length) // 16 * 16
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
    pool, shared = h.scheduler.cache.pool, []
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
        return [h.cached(i) for i in ids]

    h = harness(disk_cache_dir=tmp_path)
    for seed in (1, 2):
        h.add(prompt_of(97, seed), 1)
        h.drain()
    with monkeypatch.context() as patch:
        clock = itertools.count(step=1.75)  # each page takes this long, so four make the deadline
        patch.setattr("jkv.cache.stores.tiers.time", SimpleNamespace(monotonic=lambda: next(clock)))
        h.engine.close()
    assert hits(1, 2) == [0, 64]
