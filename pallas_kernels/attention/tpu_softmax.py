"""The TPU kernel's arithmetic: online softmax over tiles of query rows and keys.

A row is one query head of one token, and all the rows of a KV head share one product with its keys.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.attention.interface import Heads, Scoring
from pallas_kernels.attention.tpu_copies import Items, Span, Step, div
from pallas_kernels.attention.tpu_layout import TpuPages, load_codes, load_scales
from pallas_kernels.tpu_common import LANES, SUBLANES, dot, iota

_LOWEST = -1e30  # finite, so that a row that has seen nothing makes no NaN


class Tile(NamedTuple):
    rows: int
    keys: int
    unroll: bool  # whether to interleave the heads, which hides the latency of small products


@dataclass(frozen=True)
class Softmax:
    """Inside the kernel: the running state of one block of queries. Refs are [kv_heads, rows, lanes]."""

    heads: Heads
    scoring: Scoring
    queries: Any
    peak: Any  # the highest score so far, in every lane
    total: Any  # the weights' sum, still spread over the lanes
    mixed: Any  # the weighted sum of values

    @property
    def _factor(self) -> float:
        """What scores still lack. It goes into the exponent, where it is free."""
        return self.scoring.soft_cap or self.scoring.scale

    def reset(self) -> None:
        @pl.loop(0, self.peak.shape[0])
        def _(head: Array) -> None:
            for ref, value in (self.peak, _LOWEST), (self.total, 0), (self.mixed, 0):
                ref[head] = jnp.full(ref.shape[1:], value, jnp.float32)

    def finish(self, out: Any, lse: Any) -> None:
        """Writes the results; `lse` has a lane for each KV head."""

        @pl.loop(0, self.peak.shape[0])
        def _(head: Array) -> None:
            total = self.total[head].sum(1, keepdims=True)
            out[head] = (self.mixed[head] * jnp.where(total == 0, 0, 1 / total)).astype(out.dtype)
            mine = iota(lse.shape, 1) == head
            lse[...] = jnp.where(mine, self.peak[head] * self._factor + jnp.log(total), lse[...])

    def add(self, tile: Tile, items: Items, step: Step, pages: TpuPages) -> None:
        """Takes in one step's pages. Only tiles that hold the item's rows and visible keys are computed."""
        (item, block), group = step, self.heads.group
        per_tile = tile.keys // self.heads.page_size
        tiles = pages.codes.shape[0] // per_tile
        shift = items.first[item] - items.token[item]
        begin, end = items.token[item] * group, (items.stop[item] - shift) * group
        aligned = begin & -SUBLANES

        @pl.loop(0, div(end - aligned + tile.rows - 1, tile.rows))
        def _(index: Array) -> None:
            top = aligned + index * tile.rows
            low, high = jnp.maximum(top, begin), jnp.minimum(top + tile.rows, end)
            top = pl.multiple_of(jnp.minimum(top, self.peak.shape[1] - tile.rows), SUBLANES)
            row = top + iota((tile.rows, LANES), 0)
            token = ((row.astype(jnp.float32) + 0.5) * (1 / group)).astype(jnp.int32)  # no vector division
            position = jnp.where((row >= low) & (row < high), token + shift, -1)
            span = Span.of(self.scoring, div(low, group) + shift, div(high - 1, group) + shift + 1)
            first, stop = span.blocks(tile.keys)

            @pl.loop(jnp.maximum(first, block * tiles), jnp.minimum(stop, (block + 1) * tiles))
            def _(column: Array) -> None:
                part = pl.ds((column - block * tiles) * per_tile, per_tile)
                some = TpuPages(*(None if ref is None else ref.at[part] for ref in pages))
                self._add_tile(tile, some, pl.ds(top, tile.rows), position, span, column * tile.keys)

    def _add_tile(
        self, tile: Tile, pages: TpuPages, rows: Any, position: Array, span: Span, first_key: Array
    ) -> None:
        heads, scoring, dtype, width = self.heads, self.scoring, self.queries.dtype, self.mixed.shape[-1]
        key = first_key + iota((1, tile.keys), 1)
        exponent = self._factor * math.log2(math.e)

        def spread(x: Array, lanes: int) -> Array:
            return jnp.tile(x, (1, lanes // LANES))

        # A weight of zero does not hide NaN, so values that are not live must be masked too.
        if jnp.issubdtype(heads.format.dtype, jnp.floating):
            live = span.meets(first_key + iota((tile.keys, width), 0), 1).astype(jnp.float32).astype(dtype)

        @pl.loop(0, self.peak.shape[0], unroll=tile.unroll)
        def _(head: Array) -> None:
            scores = dot(self.queries[head, rows], load_codes(heads, pages.codes, head, 0, dtype), 1)
            if pages.scales is not None:
                scores *= load_scales(heads, pages.scales, head, 0)
            if scoring.soft_cap:
                scores = jnp.tanh(scores * (scoring.scale / scoring.soft_cap))
            scores = jnp.where(scoring.visible(spread(position, tile.keys), key), scores, -jnp.inf)

            old_peak = self.peak[head, rows]
            peak = jnp.maximum(old_peak, scores.max(1, keepdims=True))
            weights = jnp.exp2((scores - spread(peak, tile.keys)) * exponent)
            decay = jnp.exp2((old_peak - peak) * exponent)
            self.peak[head, rows] = peak
            sums = sum(jnp.split(weights, tile.keys // LANES, 1), decay * self.total[head, rows])
            self.total[head, rows] = sums

            values = load_codes(heads, pages.codes, head, 1, dtype)
            if jnp.issubdtype(heads.format.dtype, jnp.floating):
                values = jnp.where(live > 0, values, 0)
            if pages.scales is not None:
                weights *= jnp.where(span.meets(key, 1), load_scales(heads, pages.scales, head, 1), 0)
            # Rows of other sequences must not catch this one's NaN.
            update = jnp.where(spread(position, width) >= 0, dot(weights.astype(dtype), values, 0), 0)
            self.mixed[head, rows] = spread(decay, width) * self.mixed[head, rows] + update
