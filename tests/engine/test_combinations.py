"""Features together, and on several devices, against the reference kernels on one."""

import random

import numpy as np
import pytest

from tests import tiny
from tests.engine.small import greedy, prompt_logprobs, prompts, small_llm, tokens_of

pytestmark = pytest.mark.usefixtures("one_bucket")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Eight query heads on two KV heads, biases, and sizes that eight devices do not divide."""
    shape = {"hidden_size": 128, "num_attention_heads": 8, "intermediate_size": 100, "vocab_size": 267}
    return tiny.write_model(tmp_path_factory.mktemp("wide"), attention_bias=True, mlp_bias=True, **shape)


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_tokens_on_several_devices_equal_those_on_one(wide, devices):
    batch = prompts(7, 40)
    with small_llm(wide, tensor_parallel_size=devices) as llm:
        assert tokens_of(llm.generate(batch, greedy(16))) == [tiny.dense_greedy(wide, p, 16) for p in batch]


@pytest.mark.parametrize(
    ("options", "error"), [({"quantization": "int8"}, 0.15), ({"quantization": "int4"}, 0.7), ({}, 0.03)]
)
def test_packed_weights_stay_close_when_sharded(wide, options, error):
    [tokens] = prompts(60)
    exact = tiny.dense_logprobs(wide, tokens)[np.arange(59), tokens[1:]]
    with small_llm(wide, dtype="bfloat16", tensor_parallel_size=2, **options) as llm:
        assert error / 10 < np.abs(prompt_logprobs(llm, tokens) - exact).mean() < error


def _combinations(count, seed):
    rng = random.Random(seed)
    columns = [
        [{"kv_cache_dtype": name} for name in ("auto", "int8", "fp8", "int4")],
        [{}, {"window": 20}, {"window": 24, "sink_tokens": 2}, {"window": 10, "stride": 3}],
        [{}, {"speculative_model": "ngram"}, {"speculative_model": "self"}],
        [{}, {"host_cache_bytes": 10**6}],
        [{}, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 4}],
        [{"num_pages": 7}, {"num_pages": 7}, {"num_pages": 64}],
    ]
    rows = zip(*(rng.sample((column * count)[:count], count) for column in columns), strict=True)
    return [{key: value for part in row for key, value in part.items()} for row in rows]


def assert_same(tokens, reference, exact):
    """A sum in another order can round a stored code the other way, which may only decide a near tie."""
    if tokens != reference.token_ids:
        assert not exact
        at = np.flatnonzero(np.not_equal(tokens, reference.token_ids))[0]
        assert reference.logprobs[at] - reference.top_logprobs[at][tokens[at]] < 0.02


@pytest.mark.parametrize("options", _combinations(4, seed=0), ids=str)
def test_random_combinations_equal_the_reference_kernel(tiny_llama, options):
    batch = [*prompts(50, 45), prompts(3)[0] * 4]
    batch += [batch[0][:40] + batch[2]]
    params = [greedy(24, logprobs=2, **each) for each in ({"n": 2}, {}, {})] + [greedy(6, beam_width=2)]
    same = {k: v for k, v in options.items() if k in ("kv_cache_dtype", "window", "sink_tokens", "stride")}
    with small_llm(tiny_llama, kernels="reference", prefix_caching=False, **same) as llm:
        expected = [output for result in llm.generate(batch, params) for output in result.outputs]
    if proposer := options.get("speculative_model"):
        options = options | {
            "speculative_model": proposer.replace("self", str(tiny_llama)),
            "num_speculative_tokens": 3,
        }
    with small_llm(tiny_llama, **options) as llm:
        for _ in range(2):
            for tokens, reference in zip(tokens_of(llm.generate(batch, params)), expected, strict=True):
                assert_same(tokens, reference, exact=options["kv_cache_dtype"] == "auto")
        assert llm.stats()["pages_in_use"] == 0
