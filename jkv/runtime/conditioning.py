"""Makes keys and values easier to quantize, in ways that attention cannot see.

Keys are centred, since that moves all of a query's scores alike, and each channel's scale is traded between
keys and queries. In 4 bits, each head is also turned by a Hadamard matrix, which spreads outliers.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class KeyStats(NamedTuple):
    mean: Float[Array, "kv_heads dim"]
    square: Float[Array, "kv_heads dim"]
    query_square: Float[Array, "kv_heads dim"]
    scale: Float[Array, "kv_heads dim"]

    @classmethod
    def neutral(cls, kv_heads: int, dim: int) -> Self:
        return cls(jnp.zeros((kv_heads, dim)), *(jnp.ones((kv_heads, dim)) for _ in range(3)))

    def mixed(self, q: Array, k: Array, weight: Array, centre: bool) -> Self:
        """With these rotated queries and keys given `weight` of the whole."""
        q, k = q.astype(jnp.float32).reshape(*k.shape[:2], -1, k.shape[2]), k.astype(jnp.float32)
        new = k.mean(0) * centre, jnp.square(k).mean(0), jnp.square(q).mean((0, 2))
        mean, square, query_square = (a + weight * (b - a) for a, b in zip(self[:3], new, strict=True))
        # This scale minimizes the error of the scores: both sides end up with the same spread.
        scale = (_floored(square - mean**2) / _floored(query_square)) ** 0.25
        return type(self)(mean, square, query_square, scale)

    def keys(self, k: Array) -> Array:
        return (k - self.mean) / self.scale

    def queries(self, q: Array) -> Array:
        return q * jnp.repeat(self.scale, q.shape[1] // len(self.scale), 0)

    def offset(self, q: Array) -> Float[Array, "tokens heads"]:
        """What centring took from each of a query's products."""
        return (q * jnp.repeat(self.mean, q.shape[1] // len(self.mean), 0)).sum(-1)


def _floored(variance: Array) -> Array:
    """A channel that was silent in the calibration text may not be in the user's."""
    return jnp.maximum(variance, 0.01 * jnp.median(variance, -1, keepdims=True).clip(0) + 1e-12)


def hadamard(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Its own inverse. A size that is no power of two is turned in blocks."""
    dim = x.shape[-1]
    block = np.ones((1, 1))
    while dim % (2 * len(block)) == 0:
        block = np.kron(block, [[1, 1], [1, -1]]) / np.sqrt(2)
    matrix = np.kron(block, np.eye(dim // len(block))).astype(np.float32)
    return jnp.matmul(x.astype(jnp.float32), matrix, precision="highest")
