"""What the workers of both GPU attention kernels do alike: find pages, prepare blocks, and the softmax."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.gpu_schedule import Blocks, Schedule, key_position, reach
from pallas_kernels.attention.interface import Heads, Scoring
from pallas_kernels.gpu import STRIP, full, per_row, strip_layout

LOWEST = -1e30  # a running maximum starts here, as -inf would give NaN for a row that sees nothing
NARROW, SLAB = 256, 128  # a head wider than NARROW passes through the registers SLAB columns at a time


def slab(width: int) -> int:
    """The columns that pass through the registers at once."""
    return math.gcd(width, SLAB) if width > NARROW else width


class Sums(NamedTuple):
    """The online softmax of some rows, in base 2."""

    out: Array  # the weighted values
    peak: Array
    total: Array

    @classmethod
    def empty(cls, rows: int, dim: int, layout: Any) -> "Sums":
        return cls(full((rows, dim), 0, layout), *(full((rows,), x, layout.reduce(1)) for x in (LOWEST, 0)))

    def finish(self, layout: Any) -> tuple[Array, Array]:
        """The output and the log-sum-exp."""
        out = self.out * per_row(jnp.where(self.total == 0, 0, 1 / self.total), self.out.shape[1], layout)
        return out, (self.peak + jnp.log2(self.total)) * math.log(2)


@dataclass(frozen=True)
class Worker:
    """The fields from `smem` on are references.

    Blocks of bfloat16 keys and values are in `smem.ring`, where a row is laid out as in a page.
    Quantized ones wait in `smem.codes` and `smem.scales`.
    """

    heads: Heads
    scoring: Scoring
    blocks: Blocks
    smem: Any
    plan: Schedule
    table: Any
    pages: Any
    queries: Any
    out: Any
    lse: Any

    def _stretch(self) -> tuple[Array, Array, Array]:
        """This worker's first job, its first step, and the step after its last."""
        worker = lax.axis_index("worker")
        return self.plan.cut_job[worker], self.plan.cuts[worker], self.plan.cuts[worker + 1]

    @property
    def _value_columns(self) -> Any:
        return pl.ds(0 if self.heads.latent else self.heads.dim, self.heads.value_dim)

    def _positions(self, job: Array) -> Callable[[Array], Array]:
        """From the index of a key among the job's, to its position."""
        jobs = self.plan.jobs
        return partial(key_position, self.scoring, self.blocks.unit, jobs.far[job], jobs.near[job])

    def _look_up(self, job: Array, index: Array) -> list[tuple[Array, Array, Array]]:
        """Whether each unit of a block is live, its page and its offset. The table reads overlap."""
        jobs, unit, page_size = self.plan.jobs, self.blocks.unit, self.heads.page_size
        row, keys, positions = jobs.table_row[job], jobs.units[job] * unit, self._positions(job)
        found = []
        for key in range(0, self.blocks.keys, unit):
            live = index + key < keys
            position = jnp.where(live, positions(index + key), 0)
            found.append((live, self.table[row, lax.div(position, page_size)], lax.rem(position, page_size)))
        return found

    def _clear_unseen(self, job: Array, index: Array, slot: Any) -> None:
        """Zeroes the values that no query of the job sees: they may be NaN, which no weight would hide."""
        dim, keys, layout = self.heads.value_dim, self.blocks.keys, strip_layout(self.heads.value_dim)
        position, first, last = self._positions(job), self.plan.jobs.first[job], self.plan.jobs.last[job]
        low, high = reach(self.scoring, first, last)

        def doubtful(row: Any, count: int) -> Array:
            return (position(index + row) < low) | (position(index + row) + count > high)

        def clear(row: Array) -> None:
            key = position(
                index + row + plgpu.broadcasted_iota(jnp.int32, (STRIP,), 0, layout=layout.reduce(1))
            )
            seen = self.scoring.visible(jnp.minimum(jnp.maximum(key, first), last), key)
            values = self.smem.ring.at[slot, pl.ds(row, STRIP), self._value_columns]
            values[...] = jnp.where(per_row(seen, dim, layout), plgpu.load(values, layout=layout), 0)

        @pl.when(doubtful(0, keys))
        def _() -> None:
            pl.loop(0, keys, step=STRIP)(lambda row: pl.when(doubtful(row, STRIP))(lambda: clear(row)))

    def _dequantize(self, stage: Array, slot: Any, wide: Any, widen: Callable[[Array], Array]) -> None:
        """`widen` converts codes to the dtype `wide`, in which they are scaled."""
        smem, dim, unit, page_format = self.smem, self.heads.row // 2, self.blocks.unit, self.heads.format
        width = slab(dim)
        layout = strip_layout(width)
        fitting = 16384 // (pl.next_power_of_2(width) * jnp.dtype(wide).itemsize)  # in 32 registers a thread
        count = min(self.blocks.keys, fitting)
        run = min(unit, count)

        def scales(row: Array, half: int) -> Array:
            places = [(lax.div(row + r, unit), lax.rem(row + r, unit)) for r in range(0, count, run)]
            runs = [smem.scales.at[stage, u, half, pl.ds(offset, run)] for u, offset in places]
            return jnp.concatenate([plgpu.load(r, layout=layout.reduce(1), optimized=False) for r in runs])

        @pl.loop(0, self.blocks.keys, step=count)
        def _(row: Array) -> None:
            for half, column in itertools.product(range(2), range(0, dim, width)):
                columns = pl.ds(column if page_format.bits == 4 else half * dim + column, width)
                source = smem.codes.at[stage, pl.ds(row, count), columns]
                codes, scale = plgpu.load(source, layout=layout, optimized=False), scales(row, half)
                if page_format.bits == 4 and half:  # masks work on four bytes at once, and shifts do not
                    x, scale = widen(codes & -16), scale * (1 / 16)
                elif page_format.bits == 4:
                    x = widen((codes & 15) ^ 8) - 8
                else:
                    x = widen(codes)
                x = (x * per_row(scale.astype(wide), width, layout)).astype(jnp.bfloat16)
                smem.ring[slot, pl.ds(row, count), pl.ds(half * dim + column, width)] = x

    def _softmax(self, job: Array, first_row: Any, layout: Any) -> Callable[..., tuple[Array, Sums]]:
        """For the job's rows from `first_row`: turns the scores of the keys from `index` into weights.

        The sums that it gives back lack only those keys' weighted values.
        """
        jobs, scoring, dim = self.plan.jobs, self.scoring, self.heads.value_dim
        position, origin = self._positions(job), jobs.origin[job] + first_row
        low, high = reach(scoring, jobs.last[job], jobs.first[job])  # what every query sees
        to_log2 = (scoring.soft_cap or scoring.scale) * math.log2(math.e)

        def mask(scores: Array, index: Array) -> Array:
            row, column = (plgpu.broadcasted_iota(jnp.int32, scores.shape, d, layout=layout) for d in (0, 1))
            seen = scoring.visible(lax.div(origin + row, self.heads.group), position(index + column))
            return jnp.where(seen, scores, -jnp.inf)

        def weigh(scores: Array, index: Array, sums: Sums) -> tuple[Array, Sums]:
            keys = scores.shape[1]
            if scoring.soft_cap is not None:
                scores = jnp.tanh(scores * (scoring.scale / scoring.soft_cap))
            all_seen = (position(index) >= low) & (position(index) + keys <= high)
            scores = lax.cond(all_seen, lambda: scores, lambda: mask(scores, index))
            peak = jnp.maximum(sums.peak, scores.max(1) * to_log2)
            decay = jnp.exp2(sums.peak - peak)
            weights = jnp.exp2(scores * to_log2 - per_row(peak, keys, layout))
            sums = Sums(sums.out * per_row(decay, dim, layout), peak, sums.total * decay + weights.sum(1))
            return weights.astype(jnp.bfloat16), sums

        return weigh
