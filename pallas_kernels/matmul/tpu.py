"""Products with quantized weights on TPU. Codes widen in vector memory, just before the product."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.quantized import Quantized, nibble_pairs
from pallas_kernels.rounding import round_up
from pallas_kernels.schemes import Scheme, scale_values
from pallas_kernels.tpu_common import LANES, SUBLANES, call_options, dot, pad_to

_GROUPS = 128, 64, 32
_TILE_GROUPS = 8  # a block takes whole tiles of scales
_INPUTS = _TILE_GROUPS * _GROUPS[-1]
_DTYPES = {"int8": jnp.int8, "int4": jnp.int4, "fp8": jnp.float8_e4m3fn, "fp4": jnp.int4}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TpuWeights:
    """Padded to whole tiles, or XLA may store them transposed and copy them for each product."""

    words: Any  # int32 [in * bits / 32, out]: neighbouring inputs' codes, the first in the lowest bits
    scales: Any  # [groups, out]: float32, or bfloat16 where that holds them
    zeros: Any  # bfloat16 [groups, out], or None
    shape: tuple[int, int] = field(metadata={"static": True})  # (out, in), without padding
    scheme: Scheme = field(metadata={"static": True})  # with the group of this layout

    @property
    def arrays(self) -> tuple[Any, Any, Any]:
        return self.words, self.scales, self.zeros

    @property
    def inputs(self) -> int:
        return self.words.shape[-2] * 32 // self.scheme.bits

    @property
    def depth_unit(self) -> int:
        """A block's inputs are a multiple of this."""
        return _TILE_GROUPS * self.inputs // self.scales.shape[-2]


@dataclass(frozen=True)
class TpuPacked:
    interpret: bool = False

    def lacks(self, scheme: Scheme) -> str | None:
        return "the kernel needs groups that are multiples of 32" if (scheme.group or 0) % 32 else None

    def shapes(self, shape: tuple[int, int], scheme: Scheme) -> TpuWeights:
        outputs, inputs = round_up(shape[0], LANES), round_up(shape[1], _INPUTS)
        # Repeating scales for smaller groups takes less memory than padding the inputs for larger ones.
        group = next(g for g in _GROUPS if not ((scheme.group or g) % g or inputs % (_TILE_GROUPS * g)))
        words = jax.ShapeDtypeStruct((inputs * scheme.bits // 32, outputs), jnp.int32)
        narrow, wide = (
            jax.ShapeDtypeStruct((inputs // group, outputs), t) for t in (jnp.bfloat16, jnp.float32)
        )
        scales, zeros = wide if scheme.scales == "float32" else narrow, narrow if scheme.zero_points else None
        return TpuWeights(words, scales, zeros, shape, replace(scheme, group=group))

    def pack(self, matrix: Quantized) -> TpuWeights:
        """On the host."""
        shapes = self.shapes((len(matrix), matrix.shape[1]), matrix.scheme)
        matrix = matrix.regrouped(shapes.depth_unit // _TILE_GROUPS)
        codes = nibble_pairs(matrix.codes) if matrix.scheme.bits == 4 else np.ascontiguousarray(matrix.codes)
        packed = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        contents = jax.tree.leaves([codes.view("<i4"), scale_values(matrix.scales), matrix.zeros])
        for leaf, content in zip(jax.tree.leaves(packed), contents, strict=True):
            leaf.T[: len(content), : content.shape[1]] = content
        return packed

    def rows(self, packed: TpuWeights, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        """Rows of the matrix, in float32."""
        # Slices in a loop, since a gather along lanes makes XLA transpose the whole matrix.
        words, *rest = jax.lax.map(lambda row: [leaf[:, row] for leaf in jax.tree.leaves(packed)], ids)
        bits = packed.scheme.bits
        codes = (words[..., None] << jnp.arange(32 - bits, -bits, -bits)) >> (32 - bits)
        return packed.scheme.dequantize(codes, *rest)[:, : packed.shape[1]]

    def apply(
        self, x: Float[Array, "tokens in"], packed: TpuWeights, out_dtype: Any
    ) -> Float[Array, "tokens out"]:
        """`x @ matrix.T`, summed in float32."""
        padded, arrays = pad_to(pad_to(x, 0, SUBLANES), 1, _INPUTS), packed.arrays
        (tokens, inputs), outputs = padded.shape, packed.words.shape[1]
        # A block is about two million weights, so that its copy outweighs the cost of a grid step.
        rows = round_up(pl.cdiv(tokens, pl.cdiv(tokens, 512)), SUBLANES)
        depth = largest_divisor(inputs, packed.depth_unit, 2048)
        columns = min(1024 if depth > 1024 else 2048, outputs)

        def block(array: Array) -> pl.BlockSpec:
            return pl.BlockSpec((depth * len(array) // inputs, columns), lambda i, j, k: (k, j))

        out = pl.pallas_call(
            functools.partial(packed_kernel, packed.scheme),
            out_shape=jax.ShapeDtypeStruct((tokens, outputs), out_dtype),
            grid=(pl.cdiv(tokens, rows), pl.cdiv(outputs, columns), inputs // depth),
            in_specs=[
                pl.BlockSpec((rows, depth), lambda i, j, k: (i, k)),
                *jax.tree.map(block, arrays),
            ],
            out_specs=pl.BlockSpec((rows, columns), lambda i, j, k: (i, j)),
            scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32)],
            name=f"jkv_{packed.scheme.codes}_matmul",
            **call_options(self.interpret, "parallel", "parallel", "arbitrary"),
        )(padded, *arrays)
        return out[: len(x), : packed.shape[0]]


def largest_divisor(n: int, unit: int, limit: int) -> int:
    return max(size for size in range(unit, limit + 1, unit) if n % size == 0)


def packed_kernel(scheme: Scheme, x: Any, words: Any, scales: Any, zeros: Any, out: Any, total: Any) -> None:
    width = largest_divisor(out.shape[1], LANES, 512)
    dtype = jnp.promote_types(x.dtype, scales.dtype)  # it holds codes and scales exactly

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    @pl.loop(0, out.shape[1] // width)  # a loop keeps the program small
    def _(index: Array) -> None:
        columns = pl.ds(pl.multiple_of(index * width, LANES), width)
        codes = pltpu.bitcast(words[:, columns], _DTYPES[scheme.codes])
        codes = (scheme.values(codes) if scheme.codes == "fp4" else codes).astype(dtype)
        codes = codes.reshape(-1, scheme.group, width)
        scale, *zero = (
            jnp.broadcast_to(each[:, columns].astype(jnp.float32)[:, None], codes.shape)
            for each in (scales, zeros)
            if each is not None
        )
        if zero:
            codes -= zero[0].astype(dtype)
        total[:, columns] += dot(
            "ti,io->to", x[...], (codes * scale.astype(dtype)).astype(x.dtype).reshape(-1, width)
        )

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _() -> None:
        out[...] = total[...].astype(out.dtype)
