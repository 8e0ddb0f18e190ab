from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jkv.errors import ModelError
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.loading import random_params
from jkv.models.decoder import Decoder, param_specs
from jkv.models.dense import DenseOps
from jkv.models.families import config_from_dict
from jkv.models.spec import AttentionSpec
from jkv.uptrain.scanning import scanned_hidden
from tests import layered, tiny

TOKENS = np.random.default_rng(0).integers(0, 256, 40)
POSITIONS = np.arange(40)


def build(family="llama", **overrides):
    config = config_from_dict(tiny.config_dict(family, **overrides))
    return config, tiny.lively_params(config)


def forward(config, params, ops, tokens=TOKENS, remat=False):
    decoder = Decoder(config, params)
    return decoder.logits(scanned_hidden(decoder, tokens, ops) if remat else decoder(tokens, ops)[0], ops)


compiled = tiny.quick_jit(forward, static_argnums=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedOps(DenseOps):
    reductions: ClassVar[list] = []

    def reduce(self, x):
        self.reductions.append(x.shape)
        return jax.lax.psum(x, "model")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedOps(DenseOps):
    def linear(self, x, weights, recipe=None):
        return super().linear(x, [weight["codes"] * weight["scale"] for weight in weights])

    def attend(self, spec, q, kv, cache, sink_logits):
        return super().attend(spec, q, kv, None)[0], cache + 1


@pytest.mark.parametrize("remat", [False, True])
def test_layers_equal_a_numpy_forward_pass(tmp_path, monkeypatch, remat):
    """12 query heads on 3 KV heads with a window, then other heads, then two that read the first's cache."""
    first = {"heads": 12, "kv_heads": 3, "head_dim": 8, "window": 9}
    layers = [first, {"heads": 2, "kv_heads": 1, "head_dim": 24}, *[first | {"kv_from": 0, "window": 5}] * 2]
    config = Checkpoint.open(layered.write_model(tmp_path, monkeypatch, layers)).config
    params = tiny.lively_params(config)
    p = {name: array.astype(np.float64) for name, array in params.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * p[name]

    def turned(x):
        half = x.shape[1] // 2
        radians = POSITIONS[:, None] / 10_000 ** (np.arange(half) / half)
        return (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * radians)

    x, distance, cached = p["embed"][TOKENS], POSITIONS[:, None] - POSITIONS, {}
    for index, shape in enumerate(layers):
        layer, dim, group = f"layers.{index}.", shape["head_dim"], shape["heads"] // shape["kv_heads"]
        names = "q" if "kv_from" in shape else "qkv"
        q, *cached[index] = (
            (norm(x, layer + "attn_norm") @ p[layer + n].T).reshape(40, -1, dim) for n in names
        )
        (k, v), heads = cached[shape.get("kv_from", index)], []
        for h in range(shape["heads"]):
            scores = (turned(q[:, h]) @ turned(k[:, h // group]).conj().T).real / dim**0.5
            shares = np.exp(scores) * ((distance >= 0) & (distance < shape.get("window", 40)))
            heads.append(shares / shares.sum(-1, keepdims=True) @ v[:, h // group])
        x = x + np.concatenate(heads, -1) @ p[layer + "o"].T
        gate, up = (norm(x, layer + "mlp_norm") @ p[layer + name].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ p[layer + "down"].T
    expected = norm(x, "final_norm") @ p["head"].T
    logits = tiny.quick_jit(lambda params: forward(config, params, DenseOps(POSITIONS), remat=remat))(params)
    np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.parametrize(
    "layers",
    [[{"kv_from": 1}, {}], [{}, {"kv_from": 0}, {"kv_from": 1}], [{}, {"kv_from": 0, "kv_heads": 1}]],
)
def test_a_layer_can_only_read_an_earlier_layers_own_cache_of_its_shape(tmp_path, monkeypatch, layers):
    with pytest.raises(ModelError, match="must read an earlier layer's own cache"):
        layered.write_model(tmp_path, monkeypatch, layers)


@pytest.mark.parametrize(
    ("family", "overrides", "reductions"),
    [
        ("qwen3", {"attention_bias": True}, 2),
        ("gemma2", {"attention_bias": True, "sliding_window": None}, 2),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 24}, 2),
        ("gpt_neox", {}, 1),
    ],
)
def test_shares_of_heads_and_mlp_sum_to_the_whole(family, overrides, reductions):
    config, params = build(family, **overrides)
    specs = {
        spec.name: P(*("model" if axis in ("heads", "kv_heads", "mlp") else None for axis in spec.axes))
        for spec in param_specs(config)
    }
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("model",))
    ShardedOps.reductions.clear()
    sharded = jax.shard_map(
        lambda params: forward(config, params, ShardedOps(POSITIONS)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=P(),
    )
    np.testing.assert_allclose(
        tiny.quick_jit(sharded)(params), compiled(config, params, DenseOps(POSITIONS)), atol=2e-4
    )
    assert len(ShardedOps.reductions) == reductions  # For both layers, because they share one trace.


def test_weights_may_be_any_pytree_and_caches_pass_through():
    config, params = build()
    matrices = [spec.name for spec in param_specs(config) if spec.kind == "matrix"]
    packed = params | {name: {"codes": params[name] * 2, "scale": np.float32(0.5)} for name in matrices}
    graph, state = nnx.split(Decoder(config, packed))

    @tiny.quick_jit
    def step(state, ops, caches):
        decoder = nnx.merge(graph, state)
        hidden, caches = decoder(TOKENS, ops, caches)
        return decoder.logits(hidden, ops), caches

    logits, caches = step(state, PackedOps(POSITIONS), [10, 20])
    assert caches == [11, 21]
    np.testing.assert_allclose(logits, compiled(config, params, DenseOps(POSITIONS)), atol=2e-4)
    assert nnx.merge(graph, state).params.keys() == params.keys()


def test_an_abstract_70b_decoder_lowers_one_layer():
    config = Checkpoint.open("llama-3-70b", weights=False).config
    params = {spec.name: jax.ShapeDtypeStruct(spec.shape, jnp.bfloat16) for spec in param_specs(config)}
    program = compiled.lower(config, params, DenseOps(POSITIONS, dtype=jnp.bfloat16)).as_text()
    assert program.count("stablehlo.dot_general") == 7 + 2 + 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bfloat16_keeps_far_positions_apart(family):
    config, params = build(family, max_position_embeddings=8192)
    far = POSITIONS + 8000
    exact = compiled(config, params, DenseOps(far))
    rounded = compiled(config, params, DenseOps(far, dtype=jnp.bfloat16))
    assert rounded.dtype == jnp.float32
    assert 1e-4 < np.abs(np.asarray(rounded) - exact).mean() < 0.08


def test_norms_angles_and_softmax_are_float32_under_bfloat16():
    config, params = build("gemma3_text")
    params = {name: array.astype(jnp.bfloat16) for name, array in params.items()}
    program = compiled.lower(config, params, DenseOps(POSITIONS, dtype=jnp.bfloat16)).as_text()
    for op in ("rsqrt", "cosine", "sine", "exponential", "reduce"):
        lines = [line for line in program.splitlines() if f"stablehlo.{op}" in line]
        assert lines and not any("bf16" in line for line in lines), op


def test_dense_attention_batches_caps_and_keeps_segments_apart():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 6, 1, 4), np.float32)
    segments = np.array([[0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1]])
    spec = AttentionSpec(heads=1, kv_heads=1, head_dim=4, scale=3.0, soft_cap=2.0)
    attend = tiny.quick_jit(lambda ops: ops.attend(spec, q, (k, v), None)[0])
    out = np.asarray(attend(DenseOps(np.arange(6), segments)))
    for row, token in np.ndindex(2, 6):
        seen = [i for i in range(token + 1) if segments[row, i] == segments[row, token]]
        shares = np.exp(2 * np.tanh(k[row, seen, 0] @ q[row, token, 0] * 3 / 2))
        np.testing.assert_allclose(out[row, token, 0], shares / shares.sum() @ v[row, seen, 0], atol=1e-5)


def test_a_random_hybrid_starts_with_every_scale_in_effect_one():
    config, _ = build("qwen3_5_text")
    starts = {spec.name.split(".")[-1]: array.mean() for spec, array in random_params(config)}
    assert (starts["out_scale"], starts["q_norm"] + config.layers[0].norm.offset) == (1, 1)


def test_a_random_model_starts_near_uniform_and_rematerializes_to_the_same_gradients():
    config, _ = build("gemma2", num_hidden_layers=1)
    params, again = ({spec.name: array for spec, array in random_params(config, seed=1)} for _ in range(2))
    np.testing.assert_equal(params, again)

    def loss(params, remat):
        logprobs = jax.nn.log_softmax(forward(config, params, DenseOps(POSITIONS), remat=remat))
        return -logprobs[POSITIONS[:-1], TOKENS[1:]].mean()

    gradient = tiny.quick_jit(jax.value_and_grad(loss), static_argnums=1)
    (value, plain), (_, again) = gradient(params, False), gradient(params, True)
    assert value == pytest.approx(np.log(config.vocab_size), abs=0.1)
    for name in params:
        assert np.asarray(plain[name]).any(), name
        np.testing.assert_allclose(again[name], plain[name], atol=1e-4)
    products = [gradient.lower(params, remat).as_text().count("dot_general") for remat in (False, True)]
    assert products[0] < products[1]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tiny_models_say_varied_things_that_depend_on_the_whole_prompt(tmp_path, family):
    folder = tiny.write_model(tmp_path, family)
    first, second = (tiny.dense_greedy(folder, [start, 2, 3, 4], 16) for start in (0, 1))
    assert first != second and len(set(first)) > 6
