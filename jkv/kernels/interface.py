"""What a kernel for weight matrices offers."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

WeightFormat = Literal["float32", "bfloat16", "int8", "int4"]
Packed = Any
"""One device's share of a matrix: a pytree of arrays in the kernel's own layout."""


class LinearKernel(Protocol):
    """A weight layout with its products. Instances are hashable, to be static under `jit`."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    def pack(self, matrix: Float[np.ndarray, "out in"], weight_format: WeightFormat) -> Packed:
        """Quantizes and lays out a matrix of any float dtype, on the host. The leaves are NumPy arrays."""

    def shapes(self, shape: tuple[int, int], weight_format: WeightFormat) -> Packed:
        """What `pack` would return, with `jax.ShapeDtypeStruct` leaves."""

    def apply(
        self, x: Float[Array, "tokens in"], weights: Sequence[Packed], live: Int[Array, ""]
    ) -> list[Float[Array, "tokens out"]]:
        """`x @ matrix.T` for each matrix, in x's dtype. Rows from `live` on get any finite value."""

    def logits(
        self, x: Float[Array, "tokens in"], weight: Packed, live: Int[Array, ""]
    ) -> Float[Array, "tokens out"]:
        """`apply` for one matrix, with the result in float32."""

    def rows(self, weight: Packed, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        """Rows of the matrix, so that a tied embedding is stored once."""
