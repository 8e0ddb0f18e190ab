"""One model's compiled programs and memory needs, from its config alone: no weights, no hardware."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jkv.models.config import ModelConfig, param_specs
from jkv.models.decoder import Decoder
from jkv.ops import cpu
from jkv.ops.selection import Kernels, choose_kernels
from jkv.options import EngineOptions
from jkv.runtime import sizing
from jkv.runtime.actions import ACTIONS, RUNS_LAYERS, narrowed
from jkv.runtime.commands import Command, WritePages
from jkv.runtime.layout import TRANSFERS
from jkv.runtime.mesh import MODEL, make_mesh
from jkv.runtime.state import Setup, State, count_bytes, empty_state, scorings
from jkv.runtime.weights import Placer, on_mesh, weight_format


class Program:
    """Byte counts are for one device."""

    def __init__(
        self,
        config: ModelConfig,
        options: EngineOptions,
        devices: Sequence[Any],
        *,
        vocab: int | None = None,
        drafting: bool = False,
        check: bool = True,
        kernels: Kernels | None = None,
    ) -> None:
        """`options` come from `sizing.resolve`. `vocab` is the number of tokens that can be drawn."""
        platform = devices[0].platform
        heads = sizing.heads(config, options, len(devices))
        self.scorings = list(dict.fromkeys(s for layer in config.attention for s in scorings(layer, options)))
        local = next((d for d in devices if d.process_index == jax.process_index()), devices[0])
        reference = options.kernels == "reference"
        self.mesh = make_mesh(devices, len(devices))
        self.layout = sizing.layout(config, options, platform, vocab or config.vocab_size, drafting)
        self.setup = Setup(
            config=config,
            options=options,
            layout=self.layout,
            heads=heads,
            kernels=kernels
            or choose_kernels(
                local, heads, self.scorings, weight_format(options), reference=reference, check=check
            ),
            shards=len(devices),
            platform=platform,
            drafting=drafting,
            draft_depth=sizing.most_drafts(options) if sizing.has_draft_model(options) else 0,
        )
        self.placer = Placer(self.setup, self.mesh)
        shapes = {spec.name: self.placer.shapes(spec) for spec in param_specs(config)}
        self.params = jax.tree.leaves(shapes)
        self._shapes = shapes

    @cached_property
    def page(self) -> Any:
        """One device's share of one page of one layer."""
        setup = self.setup
        pool = jax.eval_shape(lambda: setup.kernels.attention.allocate(setup.heads, 1))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), pool)

    @cached_property
    def needs(self) -> sizing.Needs:
        weights = sum(math.prod(p.sharding.shard_shape(p.shape)) * p.dtype.itemsize for p in self.params)
        page = count_bytes(self.page) * self.layout.layers
        state = jax.eval_shape(lambda: empty_state(self.setup, 1))
        buffers = count_bytes(state._replace(draft_logits=None) if self.setup.drafting else state) - page
        return sizing.Needs(weights, buffers, sizing.scratch_bytes(self.setup, page), page)

    def state(self, num_pages: int) -> State:
        share = jax.eval_shape(lambda: empty_state(self.setup, num_pages))
        whole = jax.tree.map(lambda leaf: on_mesh(leaf, self.mesh, split=False), share)
        return whole._replace(layers=jax.tree.map(lambda leaf: on_mesh(leaf, self.mesh, True), share.layers))

    @cached_property
    def payload(self) -> Any:
        """The shapes of what `WritePages` carries."""
        sharding = NamedSharding(self.mesh, PartitionSpec(None, None, MODEL))
        lead = TRANSFERS, self.layout.layers, self.setup.shards
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(lead + x.shape, x.dtype, sharding=sharding), self.page
        )

    def allocator(self, state: State, num_pages: int) -> jax.stages.Lowered:
        return self._lower(lambda: empty_state(self.setup, num_pages), (), _specs(state))

    def lower(self, command: Command, state: State) -> jax.stages.Lowered:
        """Takes (params, state, `pack(command)`, any payload) and gives (state, result)."""
        leaves, tree = jax.tree.flatten(command)
        ends = np.cumsum([leaf.size for leaf in leaves])
        config, shapes = self.setup.config, self._shapes
        if not isinstance(command, RUNS_LAYERS):
            config, shapes = dataclasses.replace(config, num_layers=0), outside_layers(shapes)
        state = narrowed(state, command)
        # Calls pass a flat list, because walking a tree on each would cost more than a small step.
        params, param_tree = jax.tree.flatten(shapes)

        def run(params: list[jax.Array], state: State, packed: jax.Array, *payload: Any) -> tuple[State, Any]:
            parts = [
                jax.lax.bitcast_convert_type(packed[end - leaf.size : end], leaf.dtype).reshape(leaf.shape)
                for leaf, end in zip(leaves, ends, strict=True)
            ]
            decoder = Decoder(config, jax.tree.unflatten(param_tree, params))
            return ACTIONS[type(command)](
                self.setup, decoder, state, jax.tree.unflatten(tree, parts), *payload
            )

        run.__name__ = ACTIONS[type(command)].__name__
        arguments = params, state, on_mesh(pack(command), self.mesh, split=False)
        payload = (self.payload,) if isinstance(command, WritePages) else ()
        return self._lower(run, arguments + payload, (_specs(state), PartitionSpec()), donate=(1,))

    def _lower(
        self, function: Any, arguments: tuple, out: Any, donate: tuple[int, ...] = ()
    ) -> jax.stages.Lowered:
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=_specs(arguments), out_specs=out, check_vma=False
        )
        options = cpu.COMPILER_OPTIONS if isinstance(self.setup.kernels.linear, cpu.CpuLinear) else None
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.jit(mapped, donate_argnums=donate, compiler_options=options).lower(*arguments)


def outside_layers(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if not name.startswith("layers.")}


def pack(command: Command) -> np.ndarray:
    """One array, because each transfer to a device costs more than a whole command's bytes do."""
    return np.concatenate([leaf.ravel().view(np.int32) for leaf in jax.tree.leaves(command)])


def _specs(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, tree)
