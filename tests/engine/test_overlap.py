"""The device always has a step to run while the host works on the one before."""

import pytest

from jkv import EngineOptions
from jkv.engine.core import Engine
from jkv.messages import Request
from jkv.runtime import commands as c
from tests.engine.harness import prompt_of
from tests.engine.small import SMALL, greedy, prompts


def batches_queued_ahead(h, monkeypatch):
    """For each commit, the sequences of the next step, if its forward pass had been sent by then."""
    commit, sizes = h.scheduler.commit, []

    def watched(plan, results):
        sent = [each for role, each in h.device.log if role == "target" and isinstance(each, c.Forward)]
        sizes.append(int(sent[-1].count) if len(sent) > len(sizes) + 1 else 0)
        commit(plan, results)

    monkeypatch.setattr(h.scheduler, "commit", watched)
    h.drain()
    return sizes


@pytest.mark.parametrize("grammar", [None, [[0, 1, 2]] * 200])
@pytest.mark.parametrize("proposer", [None, "ngram", "draft"])
def test_grammars_and_drafts_run_with_a_step_in_flight(harness, tiny_llama, monkeypatch, proposer, grammar):
    options = {"speculative_model": proposer.replace("draft", str(tiny_llama))} if proposer else {}
    h = harness(**options, num_speculative_tokens=proposer and 3)
    ids = [h.add(prompt_of(20, seed), 100, allowed=grammar) for seed in range(8)]
    assert batches_queued_ahead(h, monkeypatch)[:20] == [8] * 20
    assert bool(proposer) == (h.engine.stats()["accepted_tokens"] > 0)
    for request in ids:
        h.check(request)


def test_beams_sit_out_every_other_step_and_nobody_waits_with_them(harness, monkeypatch):
    h = harness()
    ids = [h.add(prompt_of(20), 30, beam_width=3), *(h.add(prompt_of(20, seed), 70) for seed in range(1, 9))]
    assert batches_queued_ahead(h, monkeypatch)[:40] == [8, 11] * 20
    for request in ids:
        h.check(request)


def test_a_sparse_context_sits_out_while_a_short_sequence_runs_in_every_step(
    one_bucket, tiny_llama, monkeypatch
):
    engine = Engine(str(tiny_llama), EngineOptions(sparse_pages=2, **SMALL))
    schedule, steps = engine._scheduler.schedule, []

    def watched():
        plan = schedule()
        steps.append({each.seq.parent.request.id for each in plan.segments if each.start >= 200 or each.row})
        return plan

    monkeypatch.setattr(engine._scheduler, "schedule", watched)
    for index, (prompt, tokens) in enumerate(zip(prompts(200, 5), (20, 120), strict=True)):
        engine.add(Request(index, prompt, greedy(tokens), tokens, frozenset()))
    while engine.has_work():
        engine.step()
    first = next(index for index, ids in enumerate(steps) if 0 in ids)
    assert steps[first : first + 30] == [{0, 1}, {1}] * 15
