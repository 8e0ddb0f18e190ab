"""Runs GPU kernels on a Hopper GPU or else in the interpreter, watches the interpreter, and compiles them."""

import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jkv.planning.devices import parse_target
from pallas_kernels.gpu import lacks_interpreter, lacks_jax

INTERPRET = getattr(jax.devices()[0], "compute_capability", None) != "9.0"

interprets = pytest.mark.skipif(bool(lacks_interpreter()), reason=str(lacks_interpreter()))
runs = pytest.mark.skipif(bool(lacks_jax(INTERPRET)), reason=str(lacks_jax(INTERPRET)))


class Event(NamedTuple):
    kind: str  # "copy" into shared memory, "load" into registers, or "product"
    program: tuple
    warpgroup: int
    array: tuple = ()  # the shape of what is read from
    source: tuple = ()  # the indices there
    stage: int = 0  # the first index of a copy's destination
    bytes: int = 0


def watch(monkeypatch):
    """A list that gathers the interpreter's events in order, for the kernels traced from now on."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as interpreter

    events, start_copy, get, wgmma = (
        [],
        interpreter.AsyncCopyTask.__init__,
        interpreter._get,
        interpreter.wgmma,
    )

    def note(kind, where, key=None, access=None, stage=0):
        details = ()
        if key is not None:
            array = interpreter._get_shared_memory().buffer_shape_and_dtype(key)
            size = math.prod(access.shape) * np.dtype(array.dtype).itemsize
            details = tuple(array.shape), access.range, stage, size
        events.append(Event(kind, tuple(map(int, where.cluster_coords)), int(where.thread_id), *details))

    def watched_copy(task, **arguments):
        start_copy(task, **arguments)
        if isinstance(task, interpreter.AsyncCopyGmemToSmemTask):
            note(
                "copy", task.mesh_location, task.src_allocation_key, task.src_access, task.dst_access.range[0]
            )

    def watched_get(token, where, thread, key, transforms, *args, **kwargs):
        if where is not None:  # not the reading of results
            host_key = interpreter.HostAllocationKey.from_array(key)
            access = interpreter._get_shared_memory().access(host_key, jax.tree.map(int, transforms))
            note("load", where, host_key, access)
        return get(token, where, thread, key, transforms, *args, **kwargs)

    def watched_wgmma(**arguments):
        note("product", arguments["mesh_location"])
        return wgmma(**arguments)

    monkeypatch.setattr(interpreter.AsyncCopyTask, "__init__", watched_copy)
    monkeypatch.setattr(interpreter, "_get", watched_get)
    monkeypatch.setattr(interpreter, "wgmma", watched_wgmma)
    return events


def compile_for_h100(monkeypatch, capfd, function, *shapes, kernel, **jit_options):
    """Compiles under `shard_map`, as the engine does, and asserts that the assembler had no complaint.

    The assembler sees a kernel once in a process, so give shapes that no other test compiles.
    """
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    mesh = jax.sharding.Mesh(np.array(parse_target("h100").devices()), ("x",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), shapes)
    function = jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(function, **jit_options).lower(*shapes).compile()
    report = "".join(capfd.readouterr())
    assert re.search(f'custom-call.*op_name="[^"]*/{kernel}/', compiled.as_text())
    assert f"Function properties for {kernel}" in report
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
    assert "Performance Loss" not in report, report  # serialized products, or an ignored register shift
    return compiled
