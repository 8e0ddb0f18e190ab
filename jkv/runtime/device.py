"""Holds the weights and the state, and runs the stream of commands on them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.loading import read_params
from jkv.runtime.commands import Command
from jkv.runtime.program import HANDLERS, Program, pack, some_weights
from jkv.runtime.state import SHARED, Role, State

Broadcast = Callable[[Role, Command, np.ndarray | None], None]


class _Model:
    def __init__(self, program: Program, checkpoint: Checkpoint, num_pages: int) -> None:
        placed = {spec.name: program.placer.place(spec, tensor) for spec, tensor in read_params(checkpoint)}
        self.program = program
        self.params = {
            which: jax.tree.leaves(some_weights(placed, which)) for which in ("all", "head", "none")
        }
        self.shapes = program.state(num_pages)
        allocated = program.allocator(self.shapes, num_pages).compile()()
        self.state = {name: getattr(allocated, name) for name in program.own_parts}
        self.compiled: dict[tuple, Any] = {}


class Device:
    """Calls return before the device has finished."""

    def __init__(
        self,
        programs: Mapping[Role, Program],
        checkpoints: Mapping[Role, Checkpoint],
        num_pages: int,
        broadcast: Broadcast | None = None,
    ) -> None:
        """`broadcast` sends each command to the other hosts."""
        self.programs = programs
        self.compiles = 0
        self._broadcast = broadcast
        self._models = {
            role: _Model(program, checkpoints[role], num_pages) for role, program in programs.items()
        }

    def run(self, role: Role, command: Command, blocks: np.ndarray | None = None) -> Any:
        """`blocks` are the bytes that `WriteBlocks` stores."""
        if self._broadcast:
            self._broadcast(role, command, blocks)
        model, handler, arrays = self._models[role], HANDLERS[type(command)], jax.tree.leaves(command)
        key = type(command), *(array.shape for array in arrays)
        if key not in model.compiled:  # nothing can compile but here
            model.compiled[key] = model.program.lower(command, model.shapes).compile()
            self.compiles += 1
        payload = () if blocks is None else (_to_payload(blocks, model.program.payload),)
        homes = {name: (self._models["target"] if name in SHARED else model).state for name in handler.state}
        state = State._make(homes[name][name] if name in homes else None for name in State._fields)
        state, result = model.compiled[key](model.params[handler.weights], state, pack(arrays), *payload)
        for name, home in homes.items():
            home[name] = getattr(state, name)
        return result

    def wait(self) -> None:
        jax.block_until_ready([model.state for model in self._models.values()])

    def close(self) -> None:
        self.wait()
        self._models = {}


def block_bytes(result: Any) -> np.ndarray:
    """What `ReadBlocks` returned, as bytes: [blocks, arrays, bytes]."""
    leaves = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(result)]
    return np.concatenate([leaf.reshape(*leaf.shape[:2], -1).view(np.uint8) for leaf in leaves], -1)


def _to_payload(blocks: np.ndarray, shapes: Any) -> Any:
    leaves, tree = jax.tree.flatten(shapes)
    ends = np.cumsum([np.prod(leaf.shape[2:]) * leaf.dtype.itemsize for leaf in leaves])
    parts = [
        np.ascontiguousarray(part).view(leaf.dtype).reshape(leaf.shape)
        for leaf, part in zip(leaves, np.split(blocks, ends[:-1], -1), strict=True)
    ]
    arrays = [
        jax.make_array_from_callback(leaf.shape, leaf.sharding, part.__getitem__)
        for leaf, part in zip(leaves, parts, strict=True)
    ]
    return jax.tree.unflatten(tree, arrays)
