"""Windows, quantized pages, offload and sparse pages, through the real engine."""

import numpy as np
import pytest
import safetensors.numpy

import jkv
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.saving import save_checkpoint
from tests import tiny
from tests.engine.small import greedy, masked_logprobs, prompt_logprobs, prompts, small_llm, tokens_of

pytestmark = pytest.mark.usefixtures("one_bucket")


def dense(folder, tokens):
    return tiny.dense_logprobs(folder, tokens)[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        ({"window": 21, "sink_tokens": 3}, {"num_pages": 4}),
        ({"window": 21, "sink_tokens": 3}, {"max_num_batched_tokens": 64, "kernels": "reference"}),
        ({"window": 9, "stride": 5, "sink_tokens": 17}, {}),
    ],
)
def test_windows_sinks_and_stride_equal_a_dense_mask(tiny_llama, mask, options):
    [tokens] = prompts(120)
    with small_llm(tiny_llama, **mask, **options) as llm:
        np.testing.assert_allclose(
            prompt_logprobs(llm, tokens), masked_logprobs(tiny_llama, tokens, **mask), atol=2e-4
        )


@pytest.mark.parametrize(("family", "pages"), [("mistral", 3), ("gemma2", 8)])
def test_a_models_own_windows_apply_layer_by_layer(tmp_path, family, pages):
    folder, [tokens] = tiny.write_model(tmp_path, family), prompts(120)
    with small_llm(folder, num_pages=pages) as llm:
        np.testing.assert_allclose(prompt_logprobs(llm, tokens), dense(folder, tokens), atol=2e-4)


@pytest.fixture(scope="module")
def plain_and_biased(tmp_path_factory):
    """One model twice; the second has key biases in the hundreds on slow RoPE channels, as Qwen2 does."""
    folders = [
        tiny.write_model(tmp_path_factory.mktemp("qwen"), "qwen2", hidden_size=128, rope_theta=1e8)
        for _ in "ab"
    ]
    config = Checkpoint.open(folders[1]).config
    params = tiny.lively_params(config)
    for layer in range(2):
        params[f"layers.{layer}.k_bias"][[15, 31, 47]] = 300, -200, 400
    save_checkpoint(folders[1], config, params, overwrite=True)
    tiny.write_tokenizer(folders[1])
    return folders


@pytest.mark.parametrize(("name", "bits", "most"), [("int8", 8, 0.05), ("fp8", 8, 0.25), ("int4", 4, 0.6)])
def test_quantized_pages_are_small_and_survive_huge_key_biases(plain_and_biased, name, bits, most):
    [tokens], errors = prompts(200), []
    for folder in plain_and_biased:
        with small_llm(folder, kv_cache_dtype=name) as llm:
            errors.append(np.abs(prompt_logprobs(llm, tokens) - dense(folder, tokens)).mean())
            assert llm.stats()["kv_bytes_per_token"] == 2 * 2 * 2 * (32 * bits // 8 + 4)
    assert 0 < errors[0] < most and errors[1] < 1.3 * errors[0]


def test_calibration_text_is_used_and_sinks_work_on_centred_keys(tiny_llama, tmp_path):
    [tokens], mask, file = prompts(100), {"window": 21, "sink_tokens": 3}, tmp_path / "text.txt"
    file.write_text("short")
    with pytest.raises(jkv.InvalidConfig, match="has 5 tokens; it needs 256"):
        small_llm(tiny_llama, kv_cache_dtype="int8", kv_calibration=file)
    file.write_text("0123456789" * 60)
    scores = []
    for calibration in (None, file):
        with small_llm(tiny_llama, kv_cache_dtype="int8", kv_calibration=calibration, **mask) as llm:
            scores.append(prompt_logprobs(llm, tokens))
        assert np.abs(scores[-1] - masked_logprobs(tiny_llama, tokens, **mask)).mean() < 0.05
    assert scores[0] != scores[1]


def test_pages_return_bit_for_bit_from_host_and_from_disk_after_a_restart(tiny_llama, tmp_path):
    options = {"kv_cache_dtype": "int4", "num_pages": 6, "disk_cache_dir": tmp_path / "cache"}
    [prompt], params = prompts(65), greedy(8, logprobs=0, cache_salt="A")

    def ask(llm, params=params):
        [result] = llm.generate([prompt], params)
        return result.cached_tokens, result.outputs[0].logprobs

    with small_llm(tiny_llama, host_cache_bytes=10**6, **options) as llm:
        _, expected = ask(llm)
        llm.generate(prompts(90, seed=1), greedy(1))
        assert ask(llm) == (64, expected) and llm.stats()["cached_tokens_host"] == 64
    with small_llm(tiny_llama, **options) as llm:
        assert ask(llm) == (64, expected) and llm.stats()["cached_tokens_disk"] == 64
        assert ask(llm, params.replace(cache_salt="B")) == (0, expected)
    with small_llm(tiny.write_model(tmp_path / "retrained", seed=1), **options) as llm:
        assert ask(llm)[0] == 0
    for file in (tmp_path / "cache").rglob("?" * 64):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    with small_llm(tiny_llama, **options) as llm:
        assert ask(llm)[1] == expected and llm.stats()["cached_tokens_disk"] < 64


def test_sparse_pages_run_a_context_larger_than_the_pool_and_are_exact_while_it_fits(tiny_llama):
    [tokens] = prompts(500)
    exact = dense(tiny_llama, tokens)
    with small_llm(tiny_llama, sparse_pages=12, num_pages=22) as llm:
        errors = np.abs(prompt_logprobs(llm, tokens) - exact)
        outputs = tokens_of(llm.generate([tokens[:400], tokens[:30]], greedy(20, n=2)))
        assert outputs[0] == outputs[1] and outputs[2] == tiny.dense_greedy(tiny_llama, tokens[:30], 20)
        assert llm.stats()["pages_in_use"] == 0
        with pytest.raises(jkv.InvalidRequest, match="beam_width cannot be combined with sparse_pages"):
            llm.generate(prompts(3), jkv.SamplingParams(beam_width=2))
        with pytest.raises(jkv.InvalidRequest, match="pin cannot be combined with sparse_pages"):
            llm.pin(tokens[:40], 60)
    assert errors[: 21 * 16].max() < 2e-4
    assert errors[400:].mean() < np.abs(masked_logprobs(tiny_llama, tokens, 21 * 16) - exact)[400:].mean()


FACT, QUESTION, ANSWER = 128, 160, 200  # the first token of each kind


def write_recalling_model(folder):
    """A model that looks facts up. The token FACT + 4 * s + v says that subject s has the value v.

    At QUESTION + s, layer l attends to the fact about subject (s + l) % 4, and votes for ANSWER + 4 * l + v.
    """
    file = tiny.write_model(folder, rope_theta=1e12, tie_word_embeddings=False) / "model.safetensors"
    weights, rng = safetensors.numpy.load_file(file), np.random.default_rng(0)
    weights = {name: np.full_like(each, "norm" in name) for name, each in weights.items()}
    four, facts = np.arange(4), np.arange(16)
    subject, value, asked, noise = four, 4 + four, 8 + four, slice(32, 64)  # channels of the hidden state
    still = 4 + four  # channels of a head that RoPE hardly turns

    embed = weights["model.embed_tokens.weight"]
    embed[:, noise] = rng.standard_normal((len(embed), 32))
    embed[FACT + facts, subject[facts // 4]] = embed[FACT + facts, value[facts % 4]] = 3
    embed[QUESTION + four, asked] = 3
    for layer in range(2):
        q, k, v, o = (weights[f"model.layers.{layer}.self_attn.{name}_proj.weight"] for name in "qkvo")
        for matrix in (q, k):
            matrix[:, noise] = 0.1 * rng.standard_normal((len(matrix), 32))
        found = 12 + 4 * layer + four
        q[np.roll(still, -layer), asked] = k[still, subject] = 3
        v[four, value] = o[found, four] = 1
        weights["lm_head.weight"][ANSWER + 4 * layer + four, found] = 2
    safetensors.numpy.save_file(weights, file)
    return folder


def test_each_layer_fetches_the_sparse_page_that_holds_the_fact_it_needs(tmp_path):
    """The facts lie far behind the recent tokens, and two slots must find them among twenty pages."""
    text = np.random.default_rng(1).integers(ord("a"), ord("z"), 480)
    values = [2, 0, 3, 1]
    text[[90, 165, 230, 300]] = FACT + 4 * np.arange(4) + values
    batch = [[*text.tolist(), *[QUESTION + subject] * 3] for subject in range(4)]
    with small_llm(write_recalling_model(tmp_path), sparse_pages=2, num_pages=24) as llm:
        results = llm.generate(batch, greedy(1, logprobs=2))
    for subject, (prompt, result) in enumerate(zip(batch, results, strict=True)):
        answers = [ANSWER + 4 * layer + values[(subject + layer) % 4] for layer in range(2)]
        exact = dict(zip(answers, tiny.dense_logprobs(tmp_path, prompt)[-1, answers].tolist(), strict=True))
        assert result.outputs[0].top_logprobs[0] == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sink_tokens": 4}, "sink_tokens needs a window"),
        ({"stride": 4}, "stride needs a window"),
        ({"sparse_pages": 4, "window": 32}, "sparse_pages cannot be combined with a window"),
        ({"sparse_pages": 4, "speculative_model": "ngram"}, "cannot be combined with speculative_model"),
        ({"sparse_pages": 4, "prefix_caching": True}, "cannot be combined with prefix_caching"),
        ({"sparse_pages": 4, "num_pages": 8}, "needs a pool of 14 pages"),
        ({"max_model_len": 513}, "exceeds the model's 512 positions"),
        ({"host_cache_bytes": 1, "prefix_caching": False}, "need prefix_caching"),
        ({"host_cache_bytes": 100}, "too small to hold one page"),
        ({"window": 8, "sink_tokens": 2**31}, "sink_tokens"),
        ({"tensor_parallel_size": 3}, r"use one of \[1, 2, 4\]"),
        ({"tensor_parallel_size": 64}, "JAX finds"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny_llama, options, message):
    with pytest.raises(jkv.InvalidConfig, match=message):
        small_llm(tiny_llama, **options)
