"""The device always has a step to run while the host works on the one before."""

import pytest

from jkv.runtime import commands as c
from tests.engine.harness import prompt_of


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
