"""Products and copies for every GPU from the A100 on.

The interpreter has neither `mma` nor `cp.async`, so kernels reach both through this module.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import HOPPER, Capability


class Layouts(NamedTuple):
    lhs: Any
    rhs: Any
    acc: Any


def layouts(rows: int) -> Layouts:
    """Registers for a product. Each of the four warps takes 16 rows, and spare warps split the columns."""
    kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
    return Layouts(*(kind(jnp.bfloat16, m_warps=min(rows // 16, 4)) for kind in kinds))


@dataclass(frozen=True)
class Instructions:
    capability: Capability
    interpret: bool

    def product(self, acc: Array, a: Array, b: Array) -> Array:
        """`acc + a @ b`, in `layouts`."""
        if self.interpret:
            return acc + jnp.dot(a, b, preferred_element_type=jnp.float32)
        return plgpu.mma(acc, a, b)

    def barriers(self, stages: int, copies: int) -> Any:
        """The scratch that a `Ring` needs."""
        tma = self.interpret or self.capability >= HOPPER
        return plgpu.Barrier(num_arrivals=copies, num_barriers=stages) if tma else None


@dataclass(frozen=True)
class Ring:
    """Fills the stages of a ring in shared memory in turn, each with the same number of copies.

    From Hopper on, the TMA unit copies and signals a barrier. Before it, threads copy with `cp.async`, and
    can only wait until a given number of the newest copies are left.
    """

    stages: int
    copies: int
    landed: Any  # from `Instructions.barriers`

    def fill(self, stage: Array, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Starts copying each source, which must be in bounds, to its destination."""
        assert len(pairs) == self.copies
        if self.landed is not None:
            plgpu.commit_smem()  # orders the stage's last use before the copies that overwrite it
        barrier = None if self.landed is None else self.landed.at[stage]
        for pair in pairs:
            plgpu.copy_gmem_to_smem(*pair, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def wait(self, stage: Array, later: Array) -> None:
        """Waits for a stage, after which `later` others were filled."""
        if self.landed is None:
            lax.switch(later, [partial(plgpu.wait_gmem_to_smem, n * self.copies) for n in range(self.stages)])
        else:
            plgpu.barrier_wait(self.landed.at[stage])


def widen(codes: Array) -> Array:
    """Codes as float32, by way of their bits: an A100 converts integers slowly, and fp8 not at all."""
    if codes.dtype == jnp.int8:
        # The last bits of 1.5 * 2**23 count in ones.
        return lax.bitcast_convert_type(codes.astype(jnp.int32) + 0x4B400000, jnp.float32) - 1.5 * 2**23
    # In a float16, the same exponent and mantissa stand for 1/256 of the value.
    bits = (lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256
