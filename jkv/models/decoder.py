"""The one decoder, for every family, for serving and for training."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jkv.models.config import LayerAttention, ModelConfig
from jkv.models.ops import Ops

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Weights(nnx.Module):
    """Named parameters. A value is any pytree that the ops understand."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.names = tuple(sorted(values))
        for name, value in values.items():
            setattr(self, name, nnx.Param(value))

    def read(self) -> dict[str, Any]:
        return {name: getattr(self, name).get_value() for name in self.names}


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, params: Mapping[str, Any]) -> None:
        """`params` has a value for each name in `param_specs(config)`."""
        groups: dict[str, dict[str, Any]] = {}
        for path, value in params.items():
            group, _, name = path.rpartition(".")
            groups.setdefault(group, {})[name] = value
        self.config = config
        self.outer = Weights(groups[""])
        self.layers = nnx.List([Weights(groups[f"layers.{index}"]) for index in range(config.num_layers)])

    def params(self) -> dict[str, Any]:
        """The flat view that the constructor takes."""
        flat = self.outer.read()
        for index, layer in enumerate(self.layers):
            flat |= {f"layers.{index}.{name}": value for name, value in layer.read().items()}
        return flat

    def __call__(
        self,
        tokens: Int[Array, "*tokens"],
        ops: Ops,
        caches: Sequence[Any] | None = None,
        *,
        remat: bool = False,
    ) -> tuple[Float[Array, "*tokens hidden"], list[Any]]:
        """The last hidden states, normalized, and what `ops.attend` returned as each layer's cache."""
        config, weights = self.config, self.outer.read()
        x = ops.embed(weights["embed"], tokens)
        if config.embed_scale != 1:
            x = (x.astype(jnp.float32) * config.embed_scale).astype(x.dtype)
        if config.embed_size:
            [x] = _project(weights, ops, x, "project_in")
        if config.learned_positions:
            rows = jnp.take(weights["positions"], ops.positions + config.position_offset, axis=0, mode="clip")
            x = (x + rows).astype(x.dtype)
        run = _rematerialized_layer if remat else _jitted_layer
        new_caches = []
        for index, layer in enumerate(self.layers):
            cache = None if caches is None else caches[index]
            x, cache = run(config, config.attention[index], layer.read(), ops, x, cache)
            new_caches.append(cache)
        return _norm(config, weights, "final_norm", x) if config.final_norm else x, new_caches

    def logits(self, hidden: Float[Array, "*tokens hidden"], ops: Ops) -> Float[Array, "*tokens vocab"]:
        config, weights = self.config, self.outer.read()
        if config.embed_size:
            [hidden] = _project(weights, ops, hidden, "project_out")
        logits = ops.logits(hidden, weights["embed" if config.tied_head else "head"])
        cap = config.logit_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)


def _layer(
    config: ModelConfig, attention: LayerAttention, weights: dict[str, Any], ops: Ops, x: Array, cache: Any
) -> tuple[Array, Any]:
    norm = functools.partial(_norm, config, weights)

    def attend(x: Array) -> tuple[Array, Any]:
        projected = _project(weights, ops, x, "q", "k", "v")
        q, k, v = (
            y.reshape(*x.shape[:-1], y.shape[-1] // config.head_dim, config.head_dim) for y in projected
        )
        if config.qk_norm:
            q, k = norm("q_norm", q), norm("k_norm", k)
        heads, new_cache = ops.attend(attention, q, k, v, cache)
        return ops.linear(heads.reshape(projected[0].shape).astype(x.dtype), [weights["o"]])[0], new_cache

    def mlp(x: Array) -> Array:
        first, *up = _project(weights, ops, x, *(("gate", "up") if config.gated_mlp else ("up",)))
        inner = _ACTIVATIONS[config.activation](first.astype(jnp.float32))
        return ops.linear((inner * up[0] if up else inner).astype(x.dtype), [weights["down"]])[0]

    def total(share: Array, *names: str) -> Array:
        return _add_biases(weights, ops.reduce(share), *names).astype(x.dtype)

    if config.block == "post_norm":
        attended, new_cache = attend(x)
        x = norm("attn_norm", x + total(attended, "o"))
        return norm("mlp_norm", x + total(mlp(x), "down")), new_cache
    normed = norm("attn_norm", x)
    attended, new_cache = attend(normed)
    if config.block in ("parallel", "parallel_one_norm"):
        mixed = mlp(norm("mlp_norm", x) if config.block == "parallel" else normed)
        return x + total(attended + mixed, "o", "down"), new_cache
    out_norm = norm if config.block == "sandwich" else lambda _, y: y
    x = x + out_norm("attn_out_norm", total(attended, "o"))
    return x + out_norm("mlp_out_norm", total(mlp(norm("mlp_norm", x)), "down")), new_cache


# Layers that are alike share one trace and one lowering, which is most of the time to start.
_jitted_layer = jax.jit(_layer, static_argnums=(0, 1))
_rematerialized_layer = jax.jit(jax.checkpoint(_layer, static_argnums=(0, 1)), static_argnums=(0, 1))


def _project(weights: dict[str, Any], ops: Ops, x: Array, *names: str) -> list[Array]:
    products = ops.linear(x, [weights[name] for name in names])
    return [_add_biases(weights, y, name).astype(x.dtype) for name, y in zip(names, products, strict=True)]


def _add_biases(weights: dict[str, Any], x: Array, *names: str) -> Array:
    for name in names:
        if f"{name}_bias" in weights:
            x = x.astype(jnp.float32) + weights[f"{name}_bias"]
    return x


def _norm(config: ModelConfig, weights: dict[str, Any], name: str, x: Array) -> Array:
    y = x.astype(jnp.float32)
    if config.norm == "layer":
        y = y - y.mean(-1, keepdims=True)
    y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + config.norm_eps)
    scale = weights[name].astype(jnp.float32)
    y = y * (scale + config.norm_offset if config.norm_offset else scale)
    return _add_biases(weights, y, name).astype(x.dtype)
