from types import SimpleNamespace

import jax
import numpy as np

from jkv import EngineOptions
from jkv.runtime.buckets import Buckets
from jkv.runtime.ngram_search import find_ngrams
from jkv.runtime.state import DraftCounts, State
from tests.engine.simulation import ngram_drafts


def test_drafts_continue_the_latest_of_the_longest_matches_as_a_plain_search_does():
    assert ngram_drafts([1, 2, 3, 4, 5, 9, 3, 7, 2, 3, 8, 6, 3, 0, 2, 3], 3) == (2, [8, 6, 3])
    rng, buckets = np.random.default_rng(0), Buckets(6, 16, 64, 16, 9, 1, 1, smallest_bucket=1)
    setup = SimpleNamespace(buckets=buckets, options=EngineOptions(speculative_model="ngram"))
    search = jax.jit(lambda state, wanted: find_ngrams(setup, None, state, wanted))
    for _ in range(60):
        history, rejected = rng.integers(0, rng.choice([1, 2, 30]), (6, 64)), rng.integers(0, 3, 6)
        wanted = buckets.find_ngrams(5, 64)
        wanted.row[:5], wanted.length[:5] = rng.permutation(6)[:5], rng.integers(3, 57, 5)
        wanted.provisional[:5], wanted.slots[:5] = rng.integers(0, 2, 5), rng.integers(0, 8, 5)
        wanted.lengths[1:], wanted.room[...] = rng.integers(0, 8, 8), (room := int(rng.choice([4, 99])))
        state = State(None, None, None, history, None, DraftCounts(np.zeros(6, int), rejected), None)
        state, found = jax.device_get(search(state, wanted))
        for s, row in enumerate(wanted.row[:5]):
            length = wanted.length[s] - wanted.provisional[s] * rejected[row]
            match, drafts = ngram_drafts(history[row, :length].tolist(), min(wanted.slots[s], room))
            drafts = drafts[: wanted.lengths[match]]
            room -= len(drafts)
            history[row, length : length + len(drafts)] = drafts
            assert found[s, : 2 + found[s, 1]].tolist() == [match, len(drafts), *drafts]
            assert state.draft_counts.proposed[row] == len(drafts)
        np.testing.assert_array_equal(state.history, history)
