"""What the TPU kernels share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

LANES = 128
SUBLANES = 16  # of a 16-bit tile, which also aligns 32-bit ones
VMEM_BYTES = 56 << 20  # v5p and tpu7x have 64 MiB a core; the others have more


def pad_to(x: Array, axis: int, multiple: int) -> Array:
    """Zeros after the end of an axis, up to a multiple."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, padding)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def dot(subscripts: str, a: Array, b: Array) -> Array:
    """A product that sums in float32, and does not round float32 operands to bfloat16."""
    precision = "highest" if a.dtype == jnp.float32 else "default"
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def call_options(interpret: bool, *semantics: Any, **options: Any) -> dict[str, Any]:
    """Arguments for `pallas_call`. The interpreter always looks for races."""
    return {
        "compiler_params": pltpu.CompilerParams(
            dimension_semantics=semantics, vmem_limit_bytes=VMEM_BYTES, **options
        ),
        "interpret": pltpu.InterpretParams(detect_races=True) if interpret else False,
    }
