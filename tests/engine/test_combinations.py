"""Features together, and on several devices, against the reference kernels on one."""

import os
import random

import numpy as np
import pytest

import jkv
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


# Each seed costs two engines' compiles, so the usual ones are a short run that draws every choice.
# To try others: JKV_TEST_SEEDS=100:200 pytest tests/engine/test_combinations.py
USUAL_SEEDS = range(2873, 2878)
SEEDS = range(*map(int, os.environ["JKV_TEST_SEEDS"].split(":"))) if "JKV_TEST_SEEDS" in os.environ else None
CHOICES = {
    "family": ["llama", "mistral", "gemma3_text"],  # windows on no layer, on all, and on some
    "kv_cache_dtype": ["auto", "int8", "fp8", "int4"],
    "mask": [{}, {"window": 20}, {"window": 24, "sink_tokens": 2}, {"window": 10, "stride": 3}],
    "proposer": [None, "ngram", "itself"],
    "tier": [None, "host", "disk"],
    "tensor_parallel_size": [1, 2, 4],
    "page_size": [16, 32],
    "max_num_batched_tokens": [7, 16],
    "pool_tokens": [128, 1024],
}
# Another order of sums can round a stored code the other way, and the coarser the code the more that shows.
TOLERANCE = {"auto": 0.001, "int8": 0.03, "fp8": 0.1, "int4": 0.3}


def draw_settings(rng):
    return {name: rng.choice(values) for name, values in CHOICES.items()}


def draw_requests(rng):
    """One request of each kind. The prompts share a start, and repeat themselves for the n-gram proposer."""
    start = rng.choices(range(256), k=50)
    kinds = [{"n": 2, "temperature": 1, "seed": rng.randrange(100)}, {"beam_width": 2}, {}, {}]
    rng.shuffle(kinds)
    batch = [start[: rng.randrange(50)] + rng.choices(range(256), k=3) * rng.randint(1, 4) for _ in kinds]
    common = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    return batch, [jkv.SamplingParams(max_tokens=rng.randint(8, 30), **common | kind) for kind in kinds]


def test_the_usual_seeds_draw_every_choice():
    drawn = [draw_settings(random.Random(seed)) for seed in USUAL_SEEDS]
    assert [(n, v) for n, values in CHOICES.items() for v in values if all(d[n] != v for d in drawn)] == []


@pytest.mark.parametrize("seed", SEEDS or USUAL_SEEDS)
def test_random_combinations_equal_the_reference_kernel(tmp_path, seed):
    rng = random.Random(seed)
    drawn, (batch, params) = draw_settings(rng), draw_requests(rng)
    print(drawn)
    folder = tiny.write_model(tmp_path / "model", drawn["family"])
    same = {"kv_cache_dtype": drawn["kv_cache_dtype"], "max_model_len": 128, **drawn["mask"]}
    options = {name: drawn[name] for name in ("tensor_parallel_size", "page_size", "max_num_batched_tokens")}
    options["num_pages"] = drawn["pool_tokens"] // drawn["page_size"]
    if proposer := drawn["proposer"]:
        options |= {"speculative_model": folder if proposer == "itself" else proposer}
        options |= {"num_speculative_tokens": 3}
    options |= {"host": {"host_cache_bytes": 10**6}, "disk": {"disk_cache_dir": tmp_path / "cache"}}.get(
        drawn["tier"], {}
    )
    with small_llm(folder, **same, **options) as llm:
        cold = llm.generate(batch, params)
        llm.generate(prompts(120), greedy(1))  # this pushes every page out of a small pool
        warm = llm.generate(batch, params)
        assert llm.stats()["pages_in_use"] == 0
    with small_llm(folder, kernels="reference", prefix_caching=False, **same) as reference:
        for result, asked in zip(cold + warm, params * 2, strict=True):
            assert_agrees(reference, result, asked, TOLERANCE[drawn["kv_cache_dtype"]])


def assert_agrees(reference, result, asked, tolerance):
    """The reference scores what was generated, so the comparison goes on past any near tie."""
    lengths = [len(output.token_ids) for output in result.outputs]
    assert lengths == [asked.max_tokens] * max(asked.n, asked.beam_width)
    scored = reference.score(result.prompt_token_ids, tokens_of([result]), logprobs=1)
    for output, [expected] in zip(result.outputs, (each.outputs for each in scored), strict=True):
        np.testing.assert_allclose(output.logprobs, expected.logprobs, atol=tolerance, rtol=0)
        if not asked.temperature and asked.beam_width == 1:
            best = [max(top.values()) for top in expected.top_logprobs]
            np.testing.assert_allclose(expected.logprobs, best, atol=tolerance, rtol=0)
    if asked.beam_width > 1 and reference.info()["options"]["kv_cache_dtype"] == "auto":
        assert tokens_of([result]) == tokens_of(reference.generate([result.prompt_token_ids], asked))
