"""The real TPU compiler, and a view into the TPU interpreter."""

import contextlib
import math
import re
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax._src.pallas.mosaic.interpret import shared_memory

from jkv.planning.devices import parse_target

spec = jax.ShapeDtypeStruct


def compile_for(chip, function, *args, donate=()):
    """Compiles inside `shard_map`, as the engine does."""
    mesh = jax.sharding.Mesh(np.array(parse_target(chip).devices()), ("x",))
    whole = jax.sharding.PartitionSpec()
    sharding = jax.sharding.NamedSharding(mesh, whole)
    args = jax.tree.map(lambda x: spec(x.shape, x.dtype, sharding=sharding), args)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(mapped, donate_argnums=donate).lower(*args).compile()


def makers(compiled, leaf):
    """The operations that make an array of the leaf's size. `memory_analysis` misses those in VMEM."""
    found = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
    ops = {op for shape, op in found if math.prod(map(int, shape.split(","))) == leaf.size}
    return ops - {"parameter", "bitcast", "get-tuple-element"}


def assert_no_race():
    """Older versions of JAX only print the races that they find."""
    assert not interpreter.races.races_found


class Event(NamedTuple):
    kind: str  # a copy's "start" or "land", or a "read"
    memory: str
    buffer: int
    slot: object  # the index on the buffer's first axis
    size: int = 0


@contextlib.contextmanager
def watch():
    """Lists the interpreter's events. It lands a copy as late as it may, when the kernel waits for it."""
    events, read = [], shared_memory.SharedMemory.get_buffer_content

    class Copy(interpreter.DMA):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.note("start")

        def execute_write(self):
            self.note("land", self.data_size)
            super().execute_write()

        def note(self, kind, size=0):
            memory = interpreter.TPU_MEMORY_SPACE_NAMES[self.dst_memory_space]
            events.append(Event(kind, memory, self.dst_buffer_id, self.dst_transforms[0].indices[0], size))

    def noted_read(self, key, where, *args, **kwargs):
        events.append(Event("read", *key[:2], where[0] if where else None))
        return read(self, key, where, *args, **kwargs)

    with (
        mock.patch.object(interpreter, "DMA", Copy),
        mock.patch.object(shared_memory.SharedMemory, "get_buffer_content", noted_read),
    ):
        yield events
