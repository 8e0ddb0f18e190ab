"""Top-k, top-p and min-p, each as a threshold on the logits, found without a sort."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_SHORTLIST = 128


def apply_filters(
    logits: Float[Array, "rows vocab"], top_k: Array, top_p: Array, min_p: Array, shortlist: bool
) -> Float[Array, "rows vocab"]:
    """Filtered tokens become -inf; tokens that tie with the last one kept are kept.

    With `shortlist`, tries the likeliest few first. That does not pay on a TPU, where it is a sort.
    """
    top_k, top_p, best = top_k[:, None], top_p[:, None], logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - best)

    def search() -> Array:
        floor = _search(logits, jnp.ones(()), top_k, top_k > 0)
        mass = jnp.where(logits >= floor, weights, 0).sum(-1, keepdims=True)
        return jnp.maximum(floor, _search(logits, weights, top_p * mass, top_p < 1))

    def from_shortlist() -> Array:
        top = jax.lax.top_k(logits, _SHORTLIST)[0]
        kth = jnp.take_along_axis(top, (top_k - 1).clip(0, _SHORTLIST - 1), 1)
        floor = jnp.where(top_k > 0, kth, -jnp.inf)
        wanted = top_p * jnp.where(logits >= floor, weights, 0).sum(-1, keepdims=True)
        enough = jnp.cumsum(jnp.exp(top - best), -1) >= wanted
        nucleus = jnp.where(enough & (top_p < 1), top, -jnp.inf).max(-1, keepdims=True)
        settled = (top_k <= _SHORTLIST) & ((top_p == 1) | enough[:, -1:])
        return jax.lax.cond(settled.all(), lambda: jnp.maximum(floor, nucleus), search)

    find = from_shortlist if shortlist and logits.shape[1] > _SHORTLIST else search
    floor = jax.lax.cond(((top_k > 0) | (top_p < 1)).any(), find, lambda: jnp.full_like(best, -jnp.inf))
    floor = jnp.minimum(jnp.maximum(floor, best + jnp.log(min_p[:, None])), best)
    return jnp.where(logits >= floor, logits, -jnp.inf)


def _search(logits: Array, weights: Array, wanted: Array, active: Array) -> Float[Array, "rows 1"]:
    """The highest threshold that keeps `wanted` weight, one bit of the float at a time."""

    def as_float(ordered: Array) -> Array:
        bits = jnp.where(ordered >> 31 == 1, ordered ^ jnp.uint32(1 << 31), ~ordered)
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def try_bit(i: Array, ordered: Array) -> Array:
        higher = ordered | (jnp.uint32(1 << 31) >> i.astype(jnp.uint32))
        kept = jnp.where(logits >= as_float(higher), weights, 0).sum(-1, keepdims=True)
        return jnp.where((kept >= wanted) & (kept > 0), higher, ordered)

    found = as_float(jax.lax.fori_loop(0, 32 * active.any(), try_bit, jnp.zeros(wanted.shape, jnp.uint32)))
    return jnp.where(active & ~jnp.isnan(found), found, -jnp.inf)
