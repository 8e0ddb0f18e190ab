import functools

import jax
import numpy as np
import pytest

from jkv import InvalidConfig
from jkv.models.decoder import Decoder
from jkv.models.dense import DenseOps
from jkv.models.families import config_from_dict
from jkv.uptrain.calibration import collect
from jkv.uptrain.heads import merge_heads, with_kv_heads
from jkv.uptrain.subspace import Subspaces, cheapest_groups
from tests import tiny

WINDOWS = np.random.default_rng(0).integers(256, size=(8, 48)).tolist()
PROBE = np.random.default_rng(1).integers(256, size=48)


@functools.partial(jax.jit, static_argnums=0)
def logits(config, params):
    decoder, ops = Decoder(config, params), DenseOps(np.arange(len(PROBE)))
    return decoder.logits(decoder(PROBE, ops)[0], ops)


def model(family, **keys):
    config = config_from_dict(tiny.config_dict(family, num_hidden_layers=1, **keys))
    return config, tiny.lively_params(config)


def error(config, params, kv_heads, method, **options):
    """The root mean square change of the logits."""
    statistics = collect(config, params, WINDOWS) if method == "fit" else ()
    merged = merge_heads(config, params, kv_heads, method, statistics=statistics, **options)
    change = np.asarray(logits(with_kv_heads(config, kv_heads), merged)) - np.asarray(logits(config, params))
    return np.sqrt(np.mean(change**2))


def key_map(config, rng):
    """A random map that commutes with RoPE and, where there is one, with the key norm."""
    dim, rope = config.attention[0].head_dim, config.attention[0].rope
    half = rope.dim // 2 if rope else 0
    if config.attention[0].qk_norm:
        return 2 * np.diag(np.tile(rng.choice([-1, 1], half), 2))
    out = np.zeros((dim, dim))
    re, im = (np.diag(rng.normal(size=half)) for _ in range(2))
    out[: 2 * half, : 2 * half] = np.block([[re, -im], [im, re]])
    out[2 * half :, 2 * half :] = rng.normal(size=(dim - 2 * half,) * 2) / 4
    return out


def with_copies(config, params, copies):
    """Makes KV head `copy` a transformed copy of `copies[copy]`."""
    rng, params = np.random.default_rng(2), dict(params)
    for copy, source in copies.items():
        for weight, transform in (
            ("k", key_map(config, rng)),
            ("v", rng.normal(size=(config.attention[0].head_dim,) * 2) / 4),
        ):
            for name in {f"layers.0.{weight}", f"layers.0.{weight}_bias"} & params.keys():
                heads = params[name].reshape(config.num_kv_heads, config.attention[0].head_dim, -1).copy()
                heads[copy] = transform @ heads[source]
                params[name] = heads.reshape(params[name].shape)
    return params


SHAPES = {
    "gpt2": {},  # no RoPE, all biases
    "gpt_neox": {},  # partial RoPE
    "qwen2": {"num_attention_heads": 8, "num_key_value_heads": 4},  # RoPE, grouped already, no output bias
    "gemma2": {"num_key_value_heads": 4},  # a soft cap and a window
    "qwen3": {"num_key_value_heads": 4},  # query and key norms
}


@pytest.mark.parametrize("family", SHAPES)
def test_the_same_head_count_keeps_the_logits(family):
    config, params = model(family, **SHAPES[family])
    for method in ("fit", "mean", "first"):
        assert error(config, params, 4, method) < 1e-5
    assert error(config, params, 4, "random") > 0.1


@pytest.mark.parametrize("family", SHAPES)
def test_fit_finds_and_merges_transformed_copies(family):
    config, params = model(family, **SHAPES[family])
    params = with_copies(config, params, {3: 0, 2: 1})
    assert error(config, params, 2, "fit") < 2e-4
    assert error(config, params, 2, "fit", regroup=False) > 0.1
    assert error(config, params, 2, "mean") > 0.1


@pytest.mark.parametrize("family", SHAPES)
def test_fit_beats_mean_on_unrelated_heads(family):
    config, params = model(family, **SHAPES[family])
    assert error(config, params, 2, "fit") < error(config, params, 2, "mean")


def test_a_head_count_that_does_not_divide_the_old_one():
    config, params = model("llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=48)
    assert error(config, with_copies(config, params, {1: 0, 2: 0}), 2, "fit") < 2e-4
    old = params["layers.0.k"].reshape(3, 8, -1)
    new = merge_heads(config, params, 2, "mean")["layers.0.k"].reshape(2, 8, -1)
    np.testing.assert_allclose(new, [(2 * old[0] + old[1]) / 3, (old[1] + 2 * old[2]) / 3], atol=1e-6)


def test_the_papers_methods():
    config, params = model("gpt2")
    mean, first, random = (merge_heads(config, params, 2, method) for method in ("mean", "first", "random"))
    for name, old in params.items():
        if name.removeprefix("layers.0.") in ("k", "v", "k_bias", "v_bias"):
            a, b, c, d = np.split(old, 4)
            np.testing.assert_allclose(mean[name], np.concatenate([a + b, c + d]) / 2, atol=1e-6)
            np.testing.assert_array_equal(first[name], np.concatenate([a, c]))
        else:
            assert mean[name] is first[name] is random[name] is old
    assert random["layers.0.k"].std() == pytest.approx(params["layers.0.k"].std(), rel=0.1)
    assert not np.array_equal(
        merge_heads(config, params, 2, "random", seed=1)["layers.0.k"], random["layers.0.k"]
    )


def test_fit_keeps_what_queries_and_the_output_read():
    """Each head reads only half of its channels, so two fit into one although they are unrelated."""
    config, params = model("gpt2")
    unread = np.arange(64) % 16 >= 8
    params["layers.0.q"][unread] = params["layers.0.q_bias"][unread] = params["layers.0.o"][:, unread] = 0
    assert error(config, params, 2, "fit") < 1e-3


def test_fit_ignores_a_huge_key_bias_that_softmax_ignores():
    config, params = model("gpt2")
    params = with_copies(config, params, {3: 0, 2: 1})
    params["layers.0.k_bias"] = params["layers.0.k_bias"] + np.linspace(-300, 300, 64, dtype=np.float32)
    assert error(config, params, 2, "fit") < 2e-3


def test_statistics_weigh_tokens_by_the_attention_they_receive():
    config, params = model("opt", do_layer_norm_before=False)  # Attention reads the embeddings themselves.
    params["layers.0.q"][:] = params["layers.0.q_bias"][:] = 0  # Each query attends evenly.
    windows = [WINDOWS[0][:9], WINDOWS[1][:4]]
    [layer] = collect(config, params, windows)
    x = np.concatenate([params["embed"][w] + params["positions"][2 : 2 + len(w)] for w in windows])
    weights = np.concatenate([np.cumsum(1 / np.arange(len(w), 0, -1))[::-1] for w in windows])
    values = x @ params["layers.0.v"].T + params["layers.0.v_bias"]
    np.testing.assert_allclose(layer.values.mean, np.average(values, axis=0, weights=weights), atol=1e-5)
    np.testing.assert_allclose(layer.values.covariance, np.cov(values.T, aweights=weights, ddof=0), atol=1e-5)


def test_the_solution_has_the_stated_loss():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(500, 6)) + 1j * rng.normal(size=(500, 6))) @ rng.normal(size=(6, 6))
    readers = rng.normal(size=(3, 2, 2))
    moment = (x.T @ x.conj() / len(x)).reshape(1, 3, 2, 3, 2)
    problem = Subspaces(moment, (readers.swapaxes(1, 2) @ readers)[None])
    [encode], [decode] = problem.solve([0, 1, 2])
    heads = x.reshape(-1, 3, 2)
    errors = heads - np.einsum("hij,gjk,tgk->thi", decode, encode, heads)
    loss = (abs(np.einsum("hij,thj->thi", readers, errors)) ** 2).sum() / len(x)
    assert loss == pytest.approx(problem.loss([0, 1, 2]), rel=1e-4)


def test_planted_groups_are_found():
    labels = np.random.default_rng(0).permutation(np.arange(24) % 4)
    groups = cheapest_groups(1.0 * (labels[:, None] != labels), 4)
    assert sorted(groups.ravel()) == list(range(24))
    assert all(len(set(labels[group])) == 1 for group in groups)


@pytest.mark.parametrize("kv_heads", [0, -1, 3, 4])
def test_an_impossible_head_count_is_refused(kv_heads):
    with pytest.raises(InvalidConfig, match="choose from 1, 2, not"):
        with_kv_heads(model("llama")[0], kv_heads)
