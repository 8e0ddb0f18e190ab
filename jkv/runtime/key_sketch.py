"""Key summaries for sparse attention: two bits a channel, enough to tell which pages a query would read.

Bounds on each page's channels take as much room, but are too loose to find a planted fact.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pallas_kernels.attention.interface import Ragged
from pallas_kernels.rounding import round_up

_RECENT_QUERIES = 2
_BLOCK = 1024  # tokens scored at a time, so that the cost follows the context and not its limit


class KeySketch(NamedTuple):
    """Byte j holds channels j, j + dim / 4 and so on."""

    codes: UInt8[Array, "rows tokens kv_heads dim/4"]
    scales: Float[Array, "rows tokens kv_heads"]

    @classmethod
    def empty(cls, rows: int, tokens: int, kv_heads: int, dim: int) -> Self:
        shape = rows, round_up(tokens, _BLOCK), kv_heads
        return cls(jnp.zeros((*shape, -(-dim // 4)), jnp.uint8), jnp.zeros(shape, jnp.float32))

    def updated(self, k: Array, rows: Array, positions: Array) -> Self:
        k = _quarters(k)
        power = jnp.square(k).mean((-2, -1), keepdims=True) + 1e-12
        codes = jnp.floor(k * jax.lax.rsqrt(power) + 2).clip(0, 3)
        # This scale leaves a key's product with itself exact, and so the highest scores unbiased.
        scales = power[..., 0, 0] / ((k * (codes - 1.5)).mean((-2, -1)) + 1e-12)
        packed = (codes * 4 ** jnp.arange(4)[:, None]).sum(-2).astype(jnp.uint8)
        return type(self)(
            self.codes.at[rows, positions].set(packed, mode="drop"),
            self.scales.at[rows, positions].set(scales, mode="drop"),
        )

    def page_scores(
        self, q: Array, batch: Ragged, positions: Array, page_size: int
    ) -> Float[Array, "seqs columns"]:
        """The attention that each sequence's latest queries would give to each of its pages."""
        last = batch.query_start[1:, None] - 1
        latest = jnp.maximum(last - jnp.arange(_RECENT_QUERIES), batch.query_start[:-1, None])
        seqs, (_, tokens, kv_heads) = len(latest), self.scales.shape
        q = _quarters(q[latest]).reshape(seqs, _RECENT_QUERIES, kv_heads, -1, 4 * self.codes.shape[-1])
        blocks = tokens // _BLOCK

        def score_block(index: Array, totals: Array) -> Array:
            seq, block = index % batch.count, index // batch.count
            codes, scales = (
                x.reshape(len(x), blocks, _BLOCK, *x.shape[2:])[batch.row[seq], block] for x in self
            )
            k = jnp.concatenate([(codes >> 2 * i) & 3 for i in range(4)], -1).astype(jnp.float32) - 1.5
            scores = jnp.einsum("qhgd,thd->hqgt", q[seq], k) * scales.T[:, None, None]
            seen = block * _BLOCK + jnp.arange(_BLOCK) <= positions[last[seq]]
            pages = jnp.where(seen, scores, -jnp.inf).reshape(totals.shape[1], -1, page_size)
            return totals.at[seq, :, block].set(jax.nn.logsumexp(pages, -1))

        totals = jnp.full((seqs, q[0, ..., 0].size, blocks, _BLOCK // page_size), -jnp.inf)
        totals = jax.lax.fori_loop(0, (positions.max() // _BLOCK + 1) * batch.count, score_block, totals)
        return jax.nn.softmax(totals.reshape(*totals.shape[:2], -1)).sum(1)


def _quarters(x: Float[Array, "... dim"]) -> Float[Array, "... 4 dim/4"]:
    x = jnp.pad(x.astype(jnp.float32), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 4)])
    return x.reshape(*x.shape[:-1], 4, -1)
