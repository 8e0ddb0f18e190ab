"""The draft length, under made-up step times and acceptance."""

import random

from jkv import SamplingParams
from jkv.cache.lease import Retention
from jkv.cache.paged import PagedCache
from jkv.messages import Request
from jkv.scheduling.proposers import NgramProposer, Offer
from jkv.scheduling.scheduler import Scheduler
from jkv.scheduling.sequence import Group
from jkv.scheduling.speculation import Speculator
from jkv.scheduling.timing import StepTimes


def sequence(tokens, arrival=0):
    return Group(Request(arrival, tokens, SamplingParams(), 30_000, frozenset()), arrival).spawn(list(tokens))


class Guesser:
    def __init__(self, setup):
        self.setup = setup

    def offer(self, seq, most):
        return Offer(most, setup_seconds=self.setup)

    def seconds_per_round(self, seqs):
        return 0.15

    def propose(self, wanted):
        self.setup *= not wanted
        return {seq: [0] * count for seq, count in wanted.items()}


def drafts_per_step(seqs, acceptances, setup=0):
    """A step takes one second up to 8 tokens, and is bound by arithmetic beyond."""
    rng, times, drafted = random.Random(0), StepTimes(), []
    cache = PagedCache(20_000, seqs, 2**15, Retention(16), None)
    scheduler = Scheduler(cache, seqs, 512)
    speculator = Speculator(Guesser(setup), cache, times, 4, fixed=False)
    if setup:
        times.record(512, 64)  # the long prompt
        times.record(1, 1)
    for arrival in range(seqs):
        scheduler.add(sequence([0], arrival))
    for acceptance in acceptances:
        works = scheduler.schedule()
        speculator.extend(works, 512)
        drafted.append(sum(len(work.drafts) for work in works) / seqs)
        tokens = sum(work.count + len(work.drafts) for work in works)
        times.record(tokens, max(1, tokens / 8))
        for work in works:
            accepted = next(
                (i for i in range(len(work.drafts)) if rng.random() > acceptance), len(work.drafts)
            )
            if work.drafts:
                speculator.observe(work, accepted)
            work.seq.tokens += [0] * (accepted + 1)
            work.seq.goal = len(work.seq.tokens)
            cache.rewind(work.lease, work.seq.goal - 1)
    return drafted


def test_the_length_falls_to_zero_keeps_probing_and_recovers():
    drafted = drafts_per_step(1, [0.9] * 100 + [0.0] * 400 + [0.9] * 800)
    assert min(drafted[50:100]) >= 2
    assert 0 < sum(map(bool, drafted[300:500])) < 20
    assert min(drafted[-50:]) >= 2


def test_a_costly_set_up_waits_until_the_answer_has_proved_long():
    drafted = drafts_per_step(1, [0.9] * 200, setup=15)
    assert not any(drafted[:30]) and min(drafted[-50:]) >= 2


def test_a_device_that_is_busy_only_gets_probes():
    assert sum(drafts_per_step(32, [0.7] * 200)[50:]) / 150 < 0.03


def test_ngrams_continue_the_latest_of_the_longest_matches():
    proposer, seq = NgramProposer(), sequence([1, 2, 3, 4, 5, 9, 3, 7, 2, 3, 8, 6, 3, 0, 2, 3])
    assert proposer.offer(seq, 3) == Offer(3, 2) and proposer.propose({seq: 3}) == {seq: [8, 6, 3]}
    seq.tokens += [70_000]
    assert proposer.offer(seq, 3).length == 0
    seq.tokens += [70_000]
    assert proposer.offer(seq, 3).length and proposer.propose({seq: 3}) == {seq: [70_000] * 3}
