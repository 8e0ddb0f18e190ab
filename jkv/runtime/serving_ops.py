"""The decoder's operations for serving: packed weights and paged attention, on one device's share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jkv.models.config import LayerAttention
from jkv.models.dense import DenseOps
from jkv.runtime.conditioning import spread, turned_anywhere
from jkv.runtime.mesh import MODEL
from jkv.runtime.state import LayerState, Setup, scorings
from pallas_kernels.attention.interface import Ragged, Scoring
from pallas_kernels.attention.reference import Partial, merge


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightOps:
    """Enough for the output head, which does not attend."""

    setup: Setup = field(metadata={"static": True})
    live: Int[Array, ""]

    def embed(self, table: Any, ids: Array) -> Array:
        kernels = self.setup.kernels
        if self.setup.shards == 1:
            return kernels.linear.rows(table, ids).astype(kernels.activation_dtype)
        share = -(-self.setup.config.vocab_size // self.setup.shards)
        mine = (ids // share == jax.lax.axis_index(MODEL))[:, None]
        rows = jnp.where(mine, kernels.linear.rows(table, ids % share), 0)
        return self.reduce(rows.astype(kernels.activation_dtype))

    def linear(self, x: Array, weights: Sequence[Any]) -> list[Array]:
        return self.setup.kernels.linear.apply(x, weights, self.live)

    def reduce(self, x: Array) -> Array:
        return x if self.setup.shards == 1 else jax.lax.psum(x, MODEL)

    def logits(self, x: Array, table: Any) -> Array:
        logits = self.setup.kernels.linear.logits(x, table, self.live)
        if self.setup.shards > 1:
            logits = jax.lax.all_gather(logits, MODEL, axis=1, tiled=True)
        return logits[:, : self.setup.config.vocab_size]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedOps(WeightOps):
    positions: Int[Array, " tokens"]
    rows: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]
    batch: Ragged
    angles: list[tuple[Array, Array]]  # for each of `setup.ropes`

    def attend(
        self, layer: LayerAttention, q: Array, k: Array, v: Array, cache: LayerState
    ) -> tuple[Array, Any]:
        setup, unturned = self.setup, q
        kernel, heads = setup.kernels.attention, setup.heads
        stats = cache.stats if heads.format.scaled else None
        if layer.rope:
            angles = self.angles[setup.ropes.index(layer.rope)]
            q, k = layer.rope.turn(q, *angles), layer.rope.turn(k, *angles)
        mix = spread if heads.format.bits == 4 else lambda x: x
        pages = kernel.write(heads, cache.pages, stats.keys(k) if stats else k, mix(v), self.slots)

        def over(scoring: Scoring, q: Array) -> Partial:
            out, lse = kernel.attend(heads, scoring, pages, stats.queries(q) if stats else q, self.batch)
            return out, lse + layer.scale * stats.offset(q) if stats else lse

        recent, *sinks = scorings(layer, setup.options)
        result = over(recent, q)
        if sinks and recent.window:
            # Positions count inside the cache, so the sinks stay just behind the window.
            inside = jnp.minimum(self.positions, recent.start + recent.window - 1)
            result = merge(result, over(sinks[0], layer.rope.rotate(unturned, inside) if layer.rope else q))
        cache = cache._replace(pages=pages)
        if cache.sketch and cache.stats:
            sketch = cache.sketch.updated(cache.stats.keys(k), self.rows, self.positions)
            scores = sketch.page_scores(
                cache.stats.queries(q) * layer.scale, self.batch, self.positions, heads.page_size
            )
            cache = cache._replace(sketch=sketch, page_scores=self.reduce(scores))
        return mix(result[0]).astype(q.dtype), cache


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CalibrationOps(WeightOps):
    """Attends densely and gathers the statistics that condition keys."""

    positions: Int[Array, " tokens"]
    weight: Array

    def attend(
        self, layer: LayerAttention, q: Array, k: Array, v: Array, cache: LayerState
    ) -> tuple[Array, Any]:
        out, _ = DenseOps(self.positions, dtype=q.dtype).attend(layer, q, k, v, None)
        if layer.rope:
            q, k = (turned_anywhere(layer.rope, x, self.positions, self.setup.layout.max_len) for x in (q, k))
        if (copies := self.setup.shards // self.setup.config.num_kv_heads) > 1:
            # Every copy of a KV head must be conditioned alike, or the output would depend on the mesh.
            groups = np.arange(self.setup.shards).reshape(-1, copies).tolist()
            q = jax.lax.all_gather(q, MODEL, axis=1, tiled=True, axis_index_groups=groups)
        assert cache.stats is not None
        # A soft cap is not blind to a shift of all scores.
        return out, cache._replace(stats=cache.stats.mixed(q, k, self.weight, layer.soft_cap is None))
