"""Differentiable ops on plain weights, with no cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jkv.models.config import LayerAttention


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseOps:
    """The last token axis is the sequence; any axes before it are a batch."""

    positions: Int[Array, "*#batch length"]
    segments: Int[Array, "*#batch length"] | None = None
    """Where given, a token attends only to tokens with its own number."""
    dtype: Any = field(default=jnp.float32, metadata={"static": True})
    """Of activations and of the inputs of products. Sums and softmax are float32."""

    def embed(self, table: Array, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens hidden"]:
        return jnp.take(table, ids, axis=0).astype(self.dtype)

    def linear(self, x: Array, weights: Sequence[Array]) -> list[Array]:
        return [self._einsum("...i,oi->...o", x, weight).astype(self.dtype) for weight in weights]

    def reduce(self, x: Array) -> Array:
        return x

    def attend(self, layer: LayerAttention, q: Array, k: Array, v: Array, cache: Any) -> tuple[Array, Any]:
        if layer.rope is not None:
            q, k = layer.rope.rotate(q, self.positions), layer.rope.rotate(k, self.positions)
        grouped = q.reshape(*q.shape[:-2], k.shape[-2], -1, q.shape[-1])
        scores = self._einsum("...qhgd,...khd->...hgqk", grouped, k) * layer.scale
        if layer.soft_cap is not None:
            scores = layer.soft_cap * jnp.tanh(scores / layer.soft_cap)
        visible = jnp.tri(q.shape[-3], dtype=bool)
        if layer.window is not None:
            visible &= self.positions[..., :, None] - self.positions[..., None, :] < layer.window
        if self.segments is not None:
            visible &= self.segments[..., :, None] == self.segments[..., None, :]
        shares = jax.nn.softmax(jnp.where(visible[..., None, None, :, :], scores, -jnp.inf))
        return self._einsum("...hgqk,...khd->...qhgd", shares, v).reshape(q.shape).astype(self.dtype), cache

    def logits(self, x: Array, table: Array) -> Float[Array, "*tokens vocab"]:
        return self._einsum("...i,oi->...o", x, table)

    def _einsum(self, spec: str, a: Array, b: Array) -> Array:
        # By default accelerators round float32 inputs to fewer bits.
        precision = "highest" if jnp.dtype(self.dtype) == jnp.float32 else None
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)
