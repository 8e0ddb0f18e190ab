"""The decoder's operations for serving: packed weights and paged attention, on one device's share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jkv.kernels.interface import Inner, Recipe, Routing
from jkv.models.operations import KeysAndValues
from jkv.models.spec import AttentionSpec
from jkv.runtime.key_basis import KeyBasis, spread
from jkv.runtime.key_sketch import KeySketch
from jkv.runtime.mesh import MODEL
from jkv.runtime.planes import scorings
from jkv.runtime.state import Setup
from pallas_kernels.attention.interface import Heads, Pages, Ragged, Scoring
from pallas_kernels.attention.reference import Partial, merge
from pallas_kernels.attention.shared import Split, attend_split, is_causal
from pallas_kernels.recurrence.interface import Inputs, Spans, States, StateShape


class Plane(NamedTuple):
    """Where one plane of a layer is in this step, and how its keys are stored."""

    table_rows: Int[Array, " seqs"]
    slots: Int[Array, " tokens"]
    basis: KeyBasis | None = None
    sketch: KeySketch | None = None
    split: Split | None = None  # if the step has shared prefixes
    page_scores: Float[Array, "seqs columns"] | None = None  # only on its way out of a step


class LayerCache(NamedTuple):
    """Plane i lies in array `i % len(arrays)`."""

    arrays: list[Pages]
    planes: list[Plane]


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

    def linear(self, x: Array, weights: Sequence[Any], recipe: Recipe | None = None) -> list[Array]:
        return self.setup.kernels.linear.apply(x, weights, self.live, recipe)

    def own_experts(self, chosen: Array, experts: int) -> Array:
        share = -(-experts // self.setup.shards)
        mine = (jnp.arange(len(chosen)) < self.live)[:, None]
        if self.setup.shards > 1:
            mine &= chosen // share == jax.lax.axis_index(MODEL)
        return jnp.where(mine, chosen % share, -1)

    def experts(self, x: Array, routing: Routing, first: Sequence[Any], inner: Inner, down: Any) -> Array:
        assert self.setup.kernels.experts
        return self.setup.kernels.experts.apply(x, routing, first, inner, down)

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
    batch: Ragged
    angles: list[tuple[Array, Array]]  # for each of `setup.ropes`
    spans: Spans | None = None  # if there are recurrent layers

    def recur(self, shape: StateShape, inputs: Inputs, cache: States) -> tuple[Array, States]:
        kernel, stored = self.setup.kernels.recurrence, self.setup.state_shape
        assert kernel and stored and self.spans
        return kernel.advance(stored, cache, inputs, self.spans)

    def attend(
        self,
        spec: AttentionSpec,
        q: Array,
        kv: KeysAndValues | None,
        cache: LayerCache,
        sink_logits: Any = None,
    ) -> tuple[Array, LayerCache]:
        packing, (recent, *sinks) = self.setup.planes.packings[spec], scorings(spec, self.setup.options)
        heads, queries = packing.heads, packing.queries(self._rotate(spec, q))
        if kv is not None:
            keys, values = packing.keys(self._rotate(spec, kv[0])), packing.keys(kv[1])
            cache = self._write(heads, cache, keys, values)
            if self.setup.options.sparse_pages:
                planes = [self._sketch(spec, *each) for each in zip(cache.planes, queries, keys, strict=True)]
                cache = cache._replace(planes=planes)
        results = self._read(heads, recent, cache, queries)
        if sinks and recent.window:
            # Positions count inside the cache, so the sinks stay just behind the window.
            inside = jnp.minimum(self.positions, recent.start + recent.window - 1)
            near = packing.queries(spec.rope.rotate(q, inside) if spec.rope else q)
            results = list(map(merge, results, self._read(heads, sinks[0], cache, near)))
        if sink_logits is not None:
            # A sink has no value, so it only takes its part of the softmax from the keys.
            each = zip(results, jnp.split(sink_logits, len(results)), strict=True)
            results = [(out * jax.nn.sigmoid(lse - logits)[..., None], lse) for (out, lse), logits in each]
        return packing.outputs([_mix_values(heads, out).astype(q.dtype) for out, _ in results]), cache

    def _rotate(self, spec: AttentionSpec, x: Array) -> Array:
        return spec.rope.turn(x, *self.angles[self.setup.ropes.index(spec.rope)]) if spec.rope else x

    def _write(self, heads: Heads, cache: LayerCache, keys: list[Array], values: list[Array]) -> LayerCache:
        arrays = list(cache.arrays)
        for index, (plane, k, v) in enumerate(zip(cache.planes, keys, values, strict=True)):
            at, k = index % len(arrays), plane.basis.keys(k) if plane.basis and heads.format.scaled else k
            arrays[at] = self.setup.kernels.attention.write(
                heads, arrays[at], k, _mix_values(heads, v), plane.slots
            )
        return cache._replace(arrays=arrays)

    def _read(self, heads: Heads, scoring: Scoring, cache: LayerCache, queries: list[Array]) -> list[Partial]:
        kernel, results = self.setup.kernels.attention, []
        for index, (plane, q) in enumerate(zip(cache.planes, queries, strict=True)):
            pages, basis = (
                cache.arrays[index % len(cache.arrays)],
                plane.basis if heads.format.scaled else None,
            )
            turned = basis.queries(q) if basis else q
            if plane.split and is_causal(scoring):
                out, lse = attend_split(kernel, heads, scoring, pages, turned, plane.split)
            else:
                batch = self.batch._replace(row=plane.table_rows)
                out, lse = kernel.attend(heads, scoring, pages, turned, batch)
            if basis and heads.latent:
                out = basis.values(out)
            results.append((out, lse + scoring.scale * basis.offset(q) if basis else lse))
        return results

    def _sketch(self, spec: AttentionSpec, plane: Plane, q: Array, k: Array) -> Plane:
        assert plane.sketch and plane.basis
        sketch = plane.sketch.updated(plane.basis.keys(k), self.rows, self.positions)
        scaled, page_size = plane.basis.queries(q) * spec.scale, self.setup.options.page_size
        scores = sketch.page_scores(scaled, self.batch, self.positions, page_size)
        return plane._replace(sketch=sketch, page_scores=self.reduce(scores))


def _mix_values(heads: Heads, x: Array) -> Array:
    """Values in 4 bits are stored rotated, and the same rotation turns the output back. A latent is a key."""
    return spread(x) if heads.format.bits == 4 and not heads.latent else x
