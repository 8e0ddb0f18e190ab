"""The grouped product for any GPU that has `mma`, in Mosaic GPU.

As on Hopper, the kernel computes the transposed product, so an expert's few rows take the narrow side.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gpu, mma
from pallas_kernels.experts.tiles import Tiles
from pallas_kernels.matmul.gpu_mma import MmaPacked
from pallas_kernels.matmul.gpu_weights import GpuWeights

_OUTPUTS = MmaPacked.panel  # of a program
_PLAIN_DEPTH = 64  # a step's inputs, where the weights are a plain array: more would overflow an L4
_STAGES = 3


@dataclass(frozen=True)
class MmaGrouped:
    capability: gpu.Capability
    interpret: bool = False

    multiple = _OUTPUTS
    most_rows = 64  # More sums would not fit in the registers.

    def apply(self, x: Array, tiles: Tiles, weights: Array | GpuWeights) -> Array:
        return _apply(x, tiles, weights, mma.Instructions(self.capability, self.interpret))


@functools.partial(jax.jit, static_argnums=3)
def _apply(x: Array, tiles: Tiles, weights: Array | GpuWeights, instructions: mma.Instructions) -> Array:
    (count, rows, inputs), arrays = x.shape, jax.tree.leaves(weights)
    packed = weights if isinstance(weights, GpuWeights) else None
    outputs, depth = (arrays[0].shape[2], packed.panel) if packed else (arrays[0].shape[1], _PLAIN_DEPTH)
    steps, (lhs, rhs, acc) = inputs // depth, mma.layouts(_OUTPUTS)
    strips = packed.scheme.bits // 4 if packed else 1
    copies = len(arrays) + strips

    def body(x: Any, experts: Any, weights: Any, mask: Any, out: Any, buffers: Any, landed: Any) -> None:
        tile, block = lax.axis_index("tiles"), lax.axis_index("outputs")
        expert, mask, output_range = experts[tile], mask[0], pl.ds(block * _OUTPUTS, _OUTPUTS)
        ring = mma.Ring(_STAGES, copies, landed)

        def fetch(step: Array) -> None:
            input_range, stage = pl.ds(step * depth, depth), lax.rem(step, _STAGES)
            x_buffer, words, *rest = (buffer.at[stage] for buffer in buffers)
            pairs = [(x.at[tile, :, input_range], x_buffer)]
            if packed:
                # `cp.async` fills swizzled memory one matrix at a time.
                groups, own = packed.runs(step, 1)[1], weights[0].at[expert]
                pairs += [(own.at[step * strips + s, output_range], words.at[s]) for s in range(strips)]
                pairs += [
                    (each.at[expert, block, groups], to) for each, to in zip(weights[1:], rest, strict=True)
                ]
            else:
                pairs.append((weights[0].at[expert, output_range, input_range], words))
            ring.fill(stage, pairs)

        def operand(staged: list[Any]) -> Array:
            if packed:
                return packed.unpack(staged, 0, mask, lhs)
            if staged[0].dtype == jnp.bfloat16:
                return plgpu.load(staged[0], layout=lhs)
            return mma.widen(plgpu.load(staged[0], layout=lhs, optimized=False)).astype(jnp.bfloat16)

        def add_step(step: Array, sums: Array) -> Array:
            future, stage = step + _STAGES - 1, lax.rem(step, _STAGES)
            pl.when(future < steps)(lambda: fetch(future))
            ring.wait(stage, jnp.minimum(future, steps - 1) - step)
            x, *staged = (buffer.at[stage] for buffer in buffers)
            return instructions.product(sums, operand(staged), plgpu.load(x.transpose((1, 0)), layout=rhs))

        @pl.when(expert >= 0)
        def _() -> None:
            pl.loop(0, min(_STAGES - 1, steps))(fetch)
            sums = lax.fori_loop(0, steps, add_step, gpu.full((_OUTPUTS, rows), 0, acc))
            plgpu.store(out.at[tile, output_range], sums.astype(out.dtype), optimized=False)

    buffers = [gpu.swizzled((_STAGES, rows, depth), jnp.bfloat16, 32)]
    if packed:
        words, *rest = packed.buffers(_STAGES, 1, _OUTPUTS)
        buffers += [gpu.swizzled(words.shape, jnp.int32, words.shape[-1]), *rest]
    else:
        buffers.append(gpu.swizzled((_STAGES, _OUTPUTS, depth), arrays[0].dtype, 32))
    return gpu.launch(
        body,
        "jkv_grouped_matmul",
        out_type=jax.ShapeDtypeStruct((count, outputs, rows), jnp.bfloat16),
        scratch_types={"buffers": buffers, "landed": instructions.barriers(_STAGES, copies)},
        grid={"tiles": count, "outputs": outputs // _OUTPUTS},
        interpret=instructions.interpret,
    )(
        x,
        jnp.where(jnp.arange(count) < tiles.live, tiles.experts, -1),
        arrays,
        packed.mask() if packed else np.zeros(1, np.int32),
    ).mT
