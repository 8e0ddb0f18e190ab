"""Products with weights in plain XLA, which fuses int8's conversion into the product but not int4's."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

from jkv.kernels.interface import Packed, WeightFormat
from jkv.kernels.weight_formats import GROUP, quantize_int4, quantize_int8


class Int4Kernel(Protocol):
    """A layout for the codes and scales of `quantize_int4`, with its product."""

    def lacks(self, shape: tuple[int, int]) -> str | None: ...

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> Packed: ...

    def shapes(self, shape: tuple[int, int]) -> Packed: ...

    def apply(self, x: Array, packed: Packed, out_dtype: Any) -> Array: ...

    def rows(self, packed: Packed, ids: Array) -> Array: ...


class _Int8(NamedTuple):
    codes: Int8[Array, "out in"]
    scales: Float[Array, " out"]


class _Int4(NamedTuple):
    """Byte j of a group holds its codes j (low half) and j + 16."""

    codes: Int8[Array, "out half_in"]
    scales: Float[Array, "out groups"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Width:
    """A matrix's inputs, which int4 pads."""

    value: int


class _Grouped(NamedTuple):
    packed: Packed  # `_Int4`, or the int4 kernel's own
    width: _Width


def _dequantize(codes: Array, scales: Array) -> Array:
    codes = codes.reshape(*scales.shape, GROUP // 2)
    codes = jnp.concatenate([(codes << 4) >> 4, codes >> 4], -1)
    return (codes * scales[..., None].astype(jnp.float32)).reshape(len(codes), -1)


def _dot(x: Array, matrix: Array, dtype: Any) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(
        "ti,oi->to", x, matrix.astype(x.dtype), precision=precision, preferred_element_type=dtype
    )


@dataclass(frozen=True)
class XlaLinear:
    int4: Int4Kernel | None = None
    widen: bool = False  # store bfloat16 values as float32: on a CPU, XLA would convert them at every step

    @property
    def name(self) -> str:
        return "XLA" if self.int4 is None else "Pallas int4"

    def pack(self, matrix: np.ndarray, weight_format: WeightFormat) -> Packed:
        if weight_format == "int8":
            return _Int8(*quantize_int8(matrix))  # type: ignore[arg-type]
        if weight_format != "int4":
            return np.ascontiguousarray(matrix.astype(jnp.dtype(weight_format)), self._stored(weight_format))
        codes, scales = quantize_int4(matrix)
        if kernel := self._int4_for(codes.shape):
            return _Grouped(kernel.pack(codes, scales), _Width(matrix.shape[1]))
        low, high = np.split(codes.reshape(*scales.shape, GROUP), 2, -1)
        codes = ((low & 15) | (high << 4)).reshape(len(codes), -1)
        return _Grouped(_Int4(codes, scales), _Width(matrix.shape[1]))  # type: ignore[arg-type]

    def shapes(self, shape: tuple[int, int], weight_format: WeightFormat) -> Packed:
        spec: Any = jax.ShapeDtypeStruct
        if weight_format == "int8":
            return _Int8(spec(shape, jnp.int8), spec(shape[:1], jnp.float32))
        if weight_format != "int4":
            return spec(shape, self._stored(weight_format))
        outputs, groups = shape[0], -(-shape[1] // GROUP)
        if kernel := self._int4_for((outputs, groups * GROUP)):
            return _Grouped(kernel.shapes((outputs, groups * GROUP)), _Width(shape[1]))
        plain = _Int4(spec((outputs, groups * GROUP // 2), jnp.int8), spec((outputs, groups), jnp.bfloat16))
        return _Grouped(plain, _Width(shape[1]))

    def apply(self, x: Array, weights: Sequence[Packed], live: Array) -> list[Array]:
        return [self._product(x, weight, x.dtype) for weight in weights]

    def logits(self, x: Array, weight: Packed, live: Array) -> Array:
        return self._product(x, weight, jnp.float32)

    def rows(self, weight: Packed, ids: Array) -> Array:
        if isinstance(weight, _Int8):
            return weight.codes[ids] * weight.scales[ids, None]
        if not isinstance(weight, _Grouped):
            return weight[ids].astype(jnp.float32)
        if isinstance(weight.packed, _Int4):
            return _dequantize(*(leaf[ids] for leaf in weight.packed))[:, : weight.width.value]
        assert self.int4
        return self.int4.rows(weight.packed, ids)[:, : weight.width.value]

    def _product(self, x: Array, weight: Packed, dtype: Any) -> Array:
        if isinstance(weight, _Int8):
            return (_dot(x, weight.codes, jnp.float32) * weight.scales).astype(dtype)
        if not isinstance(weight, _Grouped):
            return _dot(x, weight, dtype)
        x = jnp.pad(x, ((0, 0), (0, -weight.width.value % GROUP)))
        if isinstance(weight.packed, _Int4):
            return _dot(x, _dequantize(*weight.packed), dtype)
        assert self.int4
        return self.int4.apply(x, weight.packed, dtype)

    def _stored(self, weight_format: WeightFormat) -> Any:
        return jnp.dtype("float32" if self.widen else weight_format)

    def _int4_for(self, shape: Any) -> Int4Kernel | None:
        if self.int4 and (lack := self.int4.lacks(shape)):
            warn_once(f"int4 matrices of shape {shape} run in XLA, which unpacks them at every step: {lack}")
            return None
        return self.int4


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
