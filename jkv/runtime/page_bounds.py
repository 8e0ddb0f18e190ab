"""Key summaries for sparse attention: each page's least and greatest value in each channel, as in Quest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention.interface import Ragged

_RECENT_QUERIES = 4


def update(bounds: Array, k: Array, rows: Array, positions: Array, page_size: int) -> Array:
    column = positions // page_size
    starts = jnp.where(positions % page_size == 0, rows, len(bounds))
    both = jnp.stack([-k, k], 1).clip(-6e4, 6e4).astype(bounds.dtype)  # the least is kept negated
    return bounds.at[starts, column].set(both, mode="drop").at[rows, column].max(both, mode="drop")


def score(
    bounds: Array, q: Array, batch: Ragged, positions: Array, page_size: int
) -> Float[Array, "seqs columns"]:
    """How much attention each sequence's latest queries could give to each of its pages."""
    last = batch.query_start[1:, None] - 1
    latest = jnp.maximum(last - jnp.arange(_RECENT_QUERIES), batch.query_start[:-1, None])
    q = q[latest].astype(jnp.float32).reshape(*latest.shape, bounds.shape[3], -1, q.shape[-1])
    signed = jax.nn.relu(jnp.stack([-q, q], -2))
    most = jnp.einsum("sqhgbd,scbhd->sqhgc", signed, bounds[batch.row].astype(jnp.float32))
    written = jnp.arange(bounds.shape[1]) <= positions[last] // page_size
    return jax.nn.softmax(jnp.where(written[:, None, None, None], most, -1e30)).sum((1, 2, 3))
