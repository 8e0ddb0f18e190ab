"""One model's compiled programs and memory needs, from its config alone: no weights, no hardware."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jkv.cache.groups import StateGroup
from jkv.cache.tables import TableUpdates
from jkv.kernels.selection import choose_kernels, with_byte_inputs
from jkv.models.decoder import Decoder, param_specs
from jkv.models.spec import ModelConfig
from jkv.options import EngineOptions
from jkv.runtime import block_programs, memory, model_step, recurrent_states
from jkv.runtime import commands as c
from jkv.runtime.buckets import TRANSFERS, Buckets
from jkv.runtime.calibration import calibrate
from jkv.runtime.compiler_options import compiler_options
from jkv.runtime.defaults import most_drafts, state_shape
from jkv.runtime.mesh import MODEL, make_mesh
from jkv.runtime.ngram_search import find_ngrams
from jkv.runtime.planes import Planes, scorings
from jkv.runtime.sampling import sampler
from jkv.runtime.sharing import choose_sharing
from jkv.runtime.state import SHARED, Role, Setup, State, count_bytes, empty_state, select
from jkv.runtime.weights import Placer, on_mesh, weight_format
from pallas_kernels.attention.interface import Heads, Scoring


class Handler(NamedTuple):
    """What a command runs. Each array passed to a program adds dispatch time, so it gets only its own."""

    function: Callable[..., tuple[State, Any]]
    weights: str  # all, head (those outside the layers) or none
    state: tuple[str, ...]


HANDLERS: dict[type, Handler] = {
    c.Forward: Handler(model_step.forward, "all", ("cache", "tables", "hidden", "history", "draft_counts")),
    c.Calibrate: Handler(calibrate, "all", ("cache",)),
    TableUpdates: Handler(model_step.update_tables, "none", ("tables",)),
    c.Sample: Handler(sampler.sample, "head", ("hidden", *SHARED)),
    c.Score: Handler(sampler.score, "head", ("hidden",)),
    c.ReadLogits: Handler(sampler.read_logits, "head", ("hidden",)),
    c.SetRow: Handler(sampler.set_row, "none", ("history", "edits")),
    c.SetMasks: Handler(sampler.set_masks, "none", ("edits",)),
    c.FindNgrams: Handler(find_ngrams, "none", ("history", "draft_counts")),
    c.CopyBlocks: Handler(block_programs.copy_blocks, "none", ("cache",)),
    c.ReadBlocks: Handler(block_programs.read_blocks, "none", ("cache",)),
    c.WriteBlocks: Handler(block_programs.write_blocks, "none", ("cache",)),
    c.CopyState: Handler(recurrent_states.copy_state, "none", ("cache",)),
    c.SaveState: Handler(recurrent_states.save_state, "none", ("cache",)),
    c.LoadState: Handler(recurrent_states.load_state, "none", ("cache",)),
}


class Program:
    """Byte counts are for one device."""

    def __init__(
        self,
        config: ModelConfig,
        options: EngineOptions,
        devices: Sequence[Any],
        *,
        vocab: int | None = None,
        role: Role = "target",
        check: bool = True,
    ) -> None:
        """`options` come from `defaults.resolve`. `vocab` is the number of tokens that can be drawn."""
        config = config.reaching(options.max_model_len)
        platform, planes = devices[0].platform, Planes(config, options, len(devices))
        uses: dict[Heads, list[Scoring]] = {}
        for spec, packing in planes.packings.items():
            uses.setdefault(packing.heads, []).extend(scorings(spec, options))
        local = next((d for d in devices if d.process_index == jax.process_index()), devices[0])
        schemes = list(dict.fromkeys(config.schemes.values()))
        states = state_shape(config, options, len(devices), drafting=role == "draft")
        kernels = choose_kernels(
            local,
            uses,
            weight_format(options),
            schemes=schemes,
            experts=bool(config.experts),
            states=states,
            reference=options.kernels == "reference",
            xla=options.kernels == "xla",
            check=check,
        )
        if options.quantize_activations and role == "target":
            kernels = with_byte_inputs(kernels, config.hidden_size, [weight_format(options), *schemes])
        pool = jax.eval_shape(lambda: kernels.attention.allocate(planes.shape, 1))
        # One device's share of one plane of a page.
        self.plane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), pool)
        self.states = None
        if states:
            blocks = recurrent_states.snapshot_blocks(
                states, len(config.recurrent), planes.grouping.arrays, self.plane
            )
            self.states = StateGroup(states.lag, blocks)
        assert options.max_num_seqs and options.max_num_batched_tokens and options.max_model_len
        drafts = most_drafts(options) if role == "target" else 0
        buckets = Buckets(
            rows=options.max_num_seqs,
            tokens=options.max_num_batched_tokens,
            max_len=options.max_model_len,
            page_size=options.page_size,
            vocab=vocab or config.vocab_size,
            arrays=planes.grouping.arrays,
            tables=planes.grouping.tables,
            smallest_bucket=1 if platform == "cpu" else 16,
            depths=tuple(sorted({0, drafts if options.num_speculative_tokens else drafts // 2, drafts})),
            snapshot_blocks=self.states.blocks if self.states else 0,
        )
        self._gpu = local if platform == "gpu" else None
        self.mesh = make_mesh(devices, len(devices))
        self.setup = Setup(role, config, options, buckets, planes, kernels, len(devices), platform, states)
        self.sharing = choose_sharing(self.setup, local, check)
        self.placer = Placer(self.setup, self.mesh)
        self._params = {spec.name: self.placer.shapes(spec) for spec in param_specs(config)}

    @cached_property
    def needs(self) -> memory.Needs:
        params, grouping = jax.tree.leaves(self._params), self.setup.planes.grouping
        weights = sum(math.prod(p.sharding.shard_shape(p.shape)) * p.dtype.itemsize for p in params)
        block = count_bytes(self.plane) * grouping.arrays
        buffers = count_bytes(jax.eval_shape(lambda: self._own_state(1))) - block
        return memory.Needs(
            weights,
            buffers,
            memory.scratch_bytes(self.setup, block),
            count_bytes(self.plane) * grouping.planes,
        )

    def state(self, num_pages: int) -> State:
        """The shapes of the whole state, on the mesh."""
        share = jax.eval_shape(
            lambda: empty_state(self.setup, self.setup.planes.grouping.to_blocks(num_pages))
        )
        whole = jax.tree.map(lambda leaf: on_mesh(leaf, self.mesh, split=False), share)
        return whole._replace(cache=jax.tree.map(lambda leaf: on_mesh(leaf, self.mesh, True), share.cache))

    @property
    def own_parts(self) -> tuple[str, ...]:
        return tuple(name for name in State._fields if self.setup.role == "target" or name not in SHARED)

    def allocator(self, state: State, num_pages: int) -> jax.stages.Lowered:
        """Makes the model's own parts of the state."""
        blocks = self.setup.planes.grouping.to_blocks(num_pages)
        return self._lower(lambda: self._own_state(blocks), (), _specs(select(state, self.own_parts)))

    @cached_property
    def payload(self) -> Any:
        """The shapes of what `WriteBlocks` carries."""
        sharding = NamedSharding(self.mesh, PartitionSpec(None, None, MODEL))
        lead = TRANSFERS, self.setup.buckets.arrays, self.setup.shards
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(lead + x.shape, x.dtype, sharding=sharding), self.plane
        )

    def lower(self, command: c.Command, state: State) -> jax.stages.Lowered:
        """Takes (params, state, the packed command, any payload) and gives (state, result)."""
        handler, (leaves, tree) = HANDLERS[type(command)], jax.tree.flatten(command)
        ends, state = np.cumsum([leaf.size for leaf in leaves]), select(state, handler.state)
        # Calls pass a flat list, because walking a tree on each would cost more than a small step.
        params, param_tree = jax.tree.flatten(some_weights(self._params, handler.weights))

        def run(params: list[jax.Array], state: State, packed: jax.Array, *payload: Any) -> tuple[State, Any]:
            parts = [
                jax.lax.bitcast_convert_type(packed[end - leaf.size : end], leaf.dtype).reshape(leaf.shape)
                for leaf, end in zip(leaves, ends, strict=True)
            ]
            decoder = Decoder(self.setup.config, jax.tree.unflatten(param_tree, params))
            return handler.function(self.setup, decoder, state, jax.tree.unflatten(tree, parts), *payload)

        run.__name__ = handler.function.__name__
        arguments = params, state, on_mesh(pack(leaves), self.mesh, split=False)
        payload = (self.payload,) if isinstance(command, c.WriteBlocks) else ()
        return self._lower(run, arguments + payload, (_specs(state), PartitionSpec()), donate=(1,))

    def _own_state(self, blocks: int) -> State:
        return select(empty_state(self.setup, blocks), self.own_parts)

    def _lower(
        self, function: Any, arguments: tuple, out: Any, donate: tuple[int, ...] = ()
    ) -> jax.stages.Lowered:
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=_specs(arguments), out_specs=out, check_vma=False
        )
        options = compiler_options(self.setup)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            traced = jax.jit(mapped, donate_argnums=donate, compiler_options=options).trace(*arguments)
            # Mosaic GPU lowers for the default device, which is a CPU when jkv only compiles.
            with jax.default_device(self._gpu) if self._gpu else contextlib.nullcontext():
                return traced.lower()


def some_weights(params: dict[str, Any], which: str) -> dict[str, Any]:
    """Those that a `Handler` names."""
    if which == "head":
        return {name: value for name, value in params.items() if not name.startswith("layers.")}
    return params if which == "all" else {}


def pack(arrays: list[np.ndarray]) -> np.ndarray:
    """A command's arrays as one, because each transfer to a device costs more than all their bytes do."""
    return np.concatenate([array.ravel().view(np.int32) for array in arrays])


def _specs(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, tree)
