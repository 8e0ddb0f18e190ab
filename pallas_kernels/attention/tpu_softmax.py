"""The TPU kernel's arithmetic: online softmax over tiles of query rows and keys.

A row is one query head of one token, and all the rows of a KV head share one product with its keys.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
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
    heads: int  # computed together, so that one's products overlap another's softmax


class _Rows(NamedTuple):
    """A tile starts at `top`. Only rows `low:high` are the item's, and the others must not change."""

    top: Array
    low: Array
    high: Array
    shift: Array  # from a token of the block to its position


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
        """The scale or cap that scores have yet to get. It goes into the exponent, where it is free."""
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
            rows = _Rows(jnp.minimum(top, self.peak.shape[1] - tile.rows), low, high, shift)
            earliest, latest = div(low, group) + shift, div(high - 1, group) + shift
            by_any = Span.of(self.scoring, earliest, latest + 1)
            by_all = Span.of(self.scoring, latest, earliest + 1)
            first, stop = by_any.blocks(tile.keys)

            @pl.loop(jnp.maximum(first, block * tiles), jnp.minimum(stop, (block + 1) * tiles))
            def _(column: Array) -> None:
                part, key = pl.ds((column - block * tiles) * per_tile, per_tile), column * tile.keys
                some = TpuPages._make(None if ref is None else ref.at[part] for ref in pages)
                add = partial(self._add_tile, tile, some, rows, key)
                # Masks are a third of the vector work, and only tiles at an edge need them.
                inside = (by_all.near <= key) & (key + tile.keys <= by_all.high)
                jax.lax.cond(inside, lambda: add(None), lambda: add(by_any))

    def _add_tile(
        self, tile: Tile, pages: TpuPages, rows: _Rows, first_key: Array, live: Span | None
    ) -> None:
        """`live` is None if every row sees every key."""
        heads, scoring, dtype, width = self.heads, self.scoring, self.queries.dtype, self.mixed.shape[-1]
        exponent = self._factor * math.log2(math.e)

        @pl.loop(0, self.peak.shape[0], step=tile.heads)
        def _(head: Array) -> None:
            at = pl.ds(head, tile.heads), pl.ds(pl.multiple_of(rows.top, SUBLANES), tile.rows)
            row, key = rows.top + iota((tile.rows, LANES), 0), first_key + iota((1, tile.keys), 1)

            def load(read: Any, ref: Any, *args: Any) -> Array:
                return jnp.stack([read(heads, ref, head + i, *args) for i in range(tile.heads)])

            def store(ref: Any, new: Array) -> None:
                mine = _spread(row, new.shape[-1])
                ref[at] = jnp.where((rows.low <= mine) & (mine < rows.high), new, ref[at])

            scores = dot("hqd,hkd->hqk", self.queries[at], load(load_codes, pages.codes, 0, dtype))
            if pages.scales is not None:
                scores *= load(load_scales, pages.scales, 0)
            if scoring.soft_cap:
                scores = jnp.tanh(scores * (scoring.scale / scoring.soft_cap))
            if live is not None:
                # This is row // group.
                token = ((row.astype(jnp.float32) + 0.5) * (1 / heads.group)).astype(jnp.int32)
                scores = jnp.where(
                    scoring.visible(_spread(token + rows.shift, tile.keys), key), scores, -jnp.inf
                )

            old_peak = self.peak[at]
            peak = jnp.maximum(old_peak, scores.max(2, keepdims=True))
            weights = jnp.exp2((scores - _spread(peak, tile.keys)) * exponent)
            decay = jnp.exp2((old_peak - peak) * exponent)
            store(self.peak, peak)
            store(self.total, sum(jnp.split(weights, tile.keys // LANES, 2), decay * self.total[at]))

            # A weight of zero does not hide NaN, so values and scales that are not live are masked too.
            values = load(load_codes, pages.codes, 1, dtype)
            if live is not None and jnp.issubdtype(heads.format.dtype, jnp.floating):
                keep = live.meets(first_key + iota((tile.keys, width), 0), 1).astype(jnp.float32)
                values = jnp.where(keep.astype(dtype) > 0, values, 0)
            if pages.scales is not None:
                scales = load(load_scales, pages.scales, 1)
                weights *= scales if live is None else jnp.where(live.meets(key, 1), scales, 0)
            update = dot("hqk,hkd->hqd", weights.astype(dtype), values)
            store(self.mixed, _spread(decay, width) * self.mixed[at] + update)


def _spread(x: Array, lanes: int) -> Array:
    """Widens an array whose 128 lanes are all equal, which moves no data."""
    return jnp.concatenate([x] * (lanes // LANES), -1)
