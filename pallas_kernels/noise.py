"""Counter-based noise, in operations that every kernel has, so that all of them draw the same token.

A key is two uint32 words. The noise for a token id depends on nothing else, so a kernel can stream
over the vocabulary in any order.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32


def _mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * jnp.uint32(0x21F0AAAD)
    x = (x ^ (x >> 15)) * jnp.uint32(0x735A2D97)
    return x ^ (x >> 15)


def uniform(key0: UInt32[Array, "..."], key1: UInt32[Array, "..."], counter: Array) -> Float[Array, "..."]:
    """Uniform in the open interval (0, 1). The arguments broadcast."""
    bits = _mix(_mix(counter.astype(jnp.uint32) ^ key0) + key1)
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def gumbel(key0: UInt32[Array, "..."], key1: UInt32[Array, "..."], token: Array) -> Float[Array, "..."]:
    """The argmax of logits plus this noise is a draw from their softmax."""
    return -jnp.log(-jnp.log(uniform(key0, key1, token)))


def fold(key: UInt32[Array, "... 2"], number: Array | int) -> UInt32[Array, "... 2"]:
    """An unrelated key for each number."""
    first = _mix(key[..., 0] + _mix(jnp.asarray(number).astype(jnp.uint32) + jnp.uint32(0x9E3779B9)))
    return jnp.stack([first, _mix(key[..., 1] ^ first)], -1)
