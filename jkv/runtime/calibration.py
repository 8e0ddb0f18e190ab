"""The program that runs a text through the model to choose the bases in which keys are stored."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jkv.models.decoder import Decoder
from jkv.models.dense import DenseOps
from jkv.models.operations import KeysAndValues
from jkv.models.spec import AttentionSpec, RecurrentSpec
from jkv.runtime import commands as c
from jkv.runtime.key_basis import KeyBasis, turned_anywhere
from jkv.runtime.mesh import MODEL
from jkv.runtime.paged_ops import WeightOps
from jkv.runtime.state import Setup, State
from pallas_kernels.recurrence.interface import Inputs, StateShape


class Calibrating(NamedTuple):
    bases: list[KeyBasis]  # of the layer's planes
    dense: Any = None  # the cache of `DenseOps`


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CalibrationOps(WeightOps):
    """Attends densely, and gathers the statistics from which each plane's basis is chosen."""

    positions: Int[Array, " tokens"]
    weight: Array

    def recur(self, shape: StateShape, inputs: Inputs, cache: Any) -> tuple[Array, Any]:
        return DenseOps(self.positions).recur(shape, inputs, cache)

    def attend(
        self,
        spec: AttentionSpec,
        q: Array,
        kv: KeysAndValues | None,
        cache: Calibrating,
        sink_logits: Any = None,
    ) -> tuple[Array, Calibrating]:
        out, dense = DenseOps(self.positions, dtype=q.dtype).attend(spec, q, kv, cache.dense, sink_logits)
        if kv is None:
            return out, cache
        setup, k = self.setup, kv[0]
        if spec.rope:
            q, k = (turned_anywhere(spec.rope, x, self.positions, setup.buckets.max_len) for x in (q, k))
        if (copies := setup.shards // spec.kv_heads) > 1:
            # Every copy of a KV head must get the same basis, or the output would depend on the mesh.
            groups = np.arange(setup.shards).reshape(-1, copies).tolist()
            q = jax.lax.all_gather(q, MODEL, axis=1, tiled=True, axis_index_groups=groups)
        packing = setup.planes.packings[spec]
        planes = zip(cache.bases, packing.queries(q), packing.keys(k), strict=True)
        centre = spec.soft_cap is None  # a soft cap is not blind to a shift of all scores
        return out, Calibrating([basis.mixed(q, k, self.weight, centre) for basis, q, k in planes], dense)


def calibrate(setup: Setup, decoder: Decoder, state: State, text: c.Calibrate) -> tuple[State, None]:
    ops = CalibrationOps(setup, jnp.int32(len(text.tokens)), text.positions, text.weight)
    bases: list[Any] = list(state.cache.bases)
    own_bases = (Calibrating(bases[own.start : own.stop]) for own in setup.planes.of_layer)
    before = [
        None if isinstance(each.mixer, RecurrentSpec) else next(own_bases) for each in setup.config.layers
    ]
    for own, layer in zip(
        setup.planes.of_layer, filter(None, decoder(text.tokens, ops, before)[1]), strict=True
    ):
        bases[own.start : own.stop] = layer.bases
    # Eigendecompositions and sorts are slow to compile, so the planes share one loop body.
    layers = zip(setup.config.attention, setup.planes.of_layer, strict=True)
    latents = {plane: spec.latent for spec, own in layers for plane in own}
    for latent in dict.fromkeys(latents.values()):
        alike = [plane for plane in latents if latents[plane] == latent]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *(bases[plane] for plane in alike))
        stacked = jax.lax.map(functools.partial(KeyBasis.with_maps, latent=latent), stacked)
        for plane, each in zip(alike, zip(*stacked, strict=True), strict=True):
            bases[plane] = KeyBasis(*each)
    return state._replace(cache=state.cache._replace(bases=bases)), None
