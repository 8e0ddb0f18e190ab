"""Holds the weights and the state, and runs the stream of commands on them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jkv.models.checkpoint import Checkpoint
from jkv.models.loading import read_params
from jkv.runtime.actions import RUNS_LAYERS, narrowed
from jkv.runtime.commands import Command
from jkv.runtime.program import Program, outside_layers, pack
from jkv.runtime.state import State

Listener = Callable[[int, Command, np.ndarray | None], None]


class _Model:
    def __init__(self, program: Program, checkpoint: Checkpoint, num_pages: int) -> None:
        placed = {spec.name: program.placer.place(spec, tensor) for spec, tensor in read_params(checkpoint)}
        self.program = program
        self.params, self.outer_params = jax.tree.leaves(placed), jax.tree.leaves(outside_layers(placed))
        self.shapes = program.state(num_pages)
        self.state = program.allocator(self.shapes, num_pages).compile()()
        self.compiled: dict[tuple[type, tuple[int, ...], int], Any] = {}


class Device:
    """Model 0 is served; model 1, if there is one, drafts. Calls return before the device has finished."""

    def __init__(
        self, programs: Sequence[Program], checkpoints: Sequence[Checkpoint], num_pages: int
    ) -> None:
        self.programs = programs
        self.compiles = 0
        self.listener: Listener | None = None  # the other hosts
        self._draft_logits: jax.Array | None = None
        self._models: list[_Model] = []
        for program, checkpoint in zip(programs, checkpoints, strict=True):
            model = _Model(program, checkpoint, num_pages)
            self._keep(model, model.state)
            self._models.append(model)

    def run(self, index: int, command: Command, pages: np.ndarray | None = None) -> Any:
        """`pages` are the bytes that `WritePages` stores."""
        if self.listener:
            self.listener(index, command, pages)
        model, packed = self._models[index], pack(command)
        # These sizes tell a command's buckets apart. Nothing can compile but here.
        key = type(command), command[0].shape, packed.size
        if key not in model.compiled:
            model.compiled[key] = model.program.lower(command, model.shapes).compile()
            self.compiles += 1
        payload = () if pages is None else (_to_payload(pages, model.program.payload),)
        params = model.params if isinstance(command, RUNS_LAYERS) else model.outer_params
        state = narrowed(model.state._replace(draft_logits=self._draft_logits), command)
        state, result = model.compiled[key](params, state, packed, *payload)
        self._keep(model, state)
        return result

    def _keep(self, model: _Model, state: State) -> None:
        old = model.state
        model.state = State(state.layers or old.layers, state.buffers, state.shaping or old.shaping, None)
        if state.draft_logits is not None:
            self._draft_logits = state.draft_logits

    def wait(self) -> None:
        jax.block_until_ready([model.state for model in self._models])

    def close(self) -> None:
        self.wait()
        self._models, self._draft_logits = [], None


def page_bytes(result: Any) -> np.ndarray:
    """What `ReadPages` returned, as bytes: [pages, layers, bytes]."""
    leaves = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(result)]
    return np.concatenate([leaf.reshape(*leaf.shape[:2], -1).view(np.uint8) for leaf in leaves], -1)


def _to_payload(pages: np.ndarray, shapes: Any) -> Any:
    leaves, tree = jax.tree.flatten(shapes)
    ends = np.cumsum([np.prod(leaf.shape[2:]) * leaf.dtype.itemsize for leaf in leaves])
    parts = [
        np.ascontiguousarray(part).view(leaf.dtype).reshape(leaf.shape)
        for leaf, part in zip(leaves, np.split(pages, ends[:-1], -1), strict=True)
    ]
    arrays = [
        jax.make_array_from_callback(leaf.shape, leaf.sharding, part.__getitem__)
        for leaf, part in zip(leaves, parts, strict=True)
    ]
    return jax.tree.unflatten(tree, arrays)
