"""One worker of the paged attention for any GPU that has `mma`: a single warpgroup.

At each step it starts the copy of a later block, waits for the present one, and multiplies. The copies run
ahead from one job into the next.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mma
from pallas_kernels.attention.gpu_schedule import Blocks, piece_rows
from pallas_kernels.attention.gpu_worker import NARROW, SLAB, Sums, Worker, slab
from pallas_kernels.attention.interface import Heads
from pallas_kernels.gpu import STRIP, full, strip_layout, swizzled

REDUCTION_BYTES = 1024  # for two values a thread
_KEYS_AT_ONCE = 32
WIDEST_COPY = 256  # columns, unless the copy is cut into tiles


class Scratch(NamedTuple):
    queries: Any  # only those of a wide head, whose output fills the registers
    ring: Any  # bfloat16 blocks: one for each stage, or a single one if pages are quantized
    codes: Any
    scales: Any
    weights: Any  # on their way from one product to the next; then the output, on its way out
    landed: Any


def heights(dim: int) -> list[int]:
    """The rows of the tiles that a job may take. It takes the lowest that holds its queries.

    In a low tile the warps split the keys, and then the head, so a block leaves shared memory only once.
    Each warp needs a multiple of 8 columns. A tall tile of a large head would not fit in the registers.
    """
    return sorted({32 if dim % 32 or dim > NARROW else 16, 32 if dim > 128 else 64})


def head_multiple(heads: Heads) -> int:
    """What the head size must be a multiple of, for a page to be one copy and a wide head whole slabs."""
    if heads.dim > NARROW:
        return SLAB // 2 if heads.latent else SLAB
    half = 32 if heads.format.bits == 4 or (heads.format.scaled and heads.row > 256) else 16
    return 2 * half if heads.latent else half


def stages_in(smem_bytes: int, heads: Heads, rows: int, keys: int) -> int:
    scaled = heads.format.scaled
    free = smem_bytes - keys * (2 * rows + 2 * heads.row * scaled)
    if heads.dim > NARROW:
        free -= rows * heads.dim * 2
    return free // (keys * (heads.row_bytes + 8 * scaled))


def scratch(heads: Heads, blocks: Blocks, instructions: mma.Instructions) -> Scratch:
    dim, scaled, units = heads.dim, heads.format.scaled, blocks.keys // blocks.unit
    codes = scales = None
    if scaled:
        # `cp.async` copies a swizzled page of 16 tokens only if it is an even number of tiles wide.
        half, dtype = heads.row_bytes // 2, heads.format.dtype
        shape = blocks.stages, blocks.keys, 2 * half
        if half % 32 and 2 * half <= WIDEST_COPY:
            codes = plgpu.SMEM(shape, dtype)
        else:
            codes = swizzled(shape, dtype, 32 if half % 32 else half)
        scales = plgpu.SMEM((blocks.stages, units, 2, blocks.unit), jnp.float32)
    return Scratch(
        queries=swizzled((blocks.rows, dim), jnp.bfloat16, slab(dim)) if dim > NARROW else None,
        ring=swizzled((1 if scaled else blocks.stages, blocks.keys, heads.row), jnp.bfloat16, heads.row // 2),
        codes=codes,
        scales=scales,
        weights=swizzled((blocks.rows, blocks.keys), jnp.bfloat16, math.gcd(dim, blocks.keys, _KEYS_AT_ONCE)),
        landed=instructions.barriers(blocks.stages, units),
    )


def _scales_layout() -> Any:
    """One scale a lane, and the same in every warp."""
    tiling = plgpu.Tiling(((2, STRIP), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=(-3, -2), vector_dim=-1)


@dataclass(frozen=True, kw_only=True)
class MmaWorker(Worker):
    instructions: mma.Instructions

    @property
    def _ring(self) -> mma.Ring:
        return mma.Ring(self.blocks.stages, self.blocks.keys // self.blocks.unit, self.smem.landed)

    def run(self) -> None:
        jobs, stages, (job, begin, end) = self.plan.jobs, self.blocks.stages, self._stretch()

        def stage_of(step: Array) -> Array:
            return lax.rem(step - begin, stages)

        def prime(step: Array, ahead: Array) -> Array:
            ahead, scales = self._fetch(ahead, step, end, stage_of(step))
            self._keep_scales(scales, stage_of(step))
            return ahead

        def piece(cursor: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """`ahead` is the job that is being copied."""
            job, first, ahead = cursor
            start, stop = jobs.start[job], jnp.minimum(jobs.end[job], end)

            def attend(rows: int) -> Array:
                add_block, layout = self._attender(job, rows), mma.layouts(rows).acc

                def block(step: Array, state: tuple[Array, Sums]) -> tuple[Array, Sums]:
                    future = step + stages - 1
                    ahead, scales = self._fetch(state[0], future, end, stage_of(future))
                    self._ring.wait(stage_of(step), jnp.minimum(future, end - 1) - step)
                    sums = add_block(stage_of(step), (step - start) * self.blocks.keys, state[1])
                    self._keep_scales(scales, stage_of(future))  # last, when they have had time to arrive
                    return ahead, sums

                nothing = Sums.empty(rows, self.heads.value_dim, layout)
                state = lax.fori_loop(first, stop, block, (ahead, nothing))
                self._store(job, *state[1].finish(layout))
                return state[0]

            tiles = heights(self.heads.dim)
            taller = (jobs.rows[job] > tiles[0]).astype(jnp.int32)
            return job + 1, stop, lax.switch(taller, [partial(attend, rows) for rows in tiles])

        @pl.when(begin < end)
        def _() -> None:
            ahead = lax.fori_loop(begin, begin + stages - 1, prime, job)
            lax.while_loop(lambda cursor: cursor[1] < end, piece, (job, begin, ahead))

    def _fetch(self, job: Array, step: Array, end: Array, stage: Array) -> tuple[Array, Array | None]:
        """Starts a step's copies, if it is before `end`. Takes the job of the step before, and gives its own.

        Scales come through registers, as a page has too few for `cp.async`.
        """
        jobs, unit, scaled = self.plan.jobs, self.blocks.unit, self.heads.format.scaled
        real = jnp.minimum(step, end - 1)
        job = jnp.where(real < jobs.end[job], job, job + 1)
        head, target = lax.rem(job, self.heads.kv_heads), self.smem.codes if scaled else self.smem.ring
        # Every stage needs the same number of copies, so page 0 fills up a job's last block.
        units = [
            (jnp.where(live, page, 0), pl.ds(offset, unit))
            for live, page, offset in self._look_up(job, (real - jobs.start[job]) * self.blocks.keys)
        ]
        pairs = [
            (self.pages.codes.at[page, head, tokens], target.at[stage, pl.ds(u * unit, unit)])
            for u, (page, tokens) in enumerate(units)
        ]
        pl.when(step < end)(lambda: self._ring.fill(stage, pairs))
        if not scaled:
            return job, None
        load = partial(plgpu.load, layout=_scales_layout(), optimized=False)
        return job, jnp.concatenate([load(self.pages.scales.at[page, head, :, at]) for page, at in units])

    def _keep_scales(self, scales: Array | None, stage: Array) -> None:
        if scales is not None:
            self.smem.scales[stage] = scales.reshape(-1, 2, self.blocks.unit)

    def _scorer(self, job: Array, rows: int) -> Callable[[Any], Array]:
        """Loads the job's queries, and gives a function from keys in shared memory to their scores."""
        dim, staged, (lhs, rhs, acc) = self.heads.dim, self.smem.queries, mma.layouts(rows)
        tile = self.queries.at[lax.rem(job, self.heads.kv_heads), pl.ds(self.plan.jobs.query_row[job], rows)]

        def score(queries: Array, keys: Any) -> Array:
            zeros = full((rows, keys.shape[0]), 0, acc)
            return self.instructions.product(zeros, queries, plgpu.load(keys.transpose((1, 0)), layout=rhs))

        if staged is None:
            return partial(score, plgpu.load(tile, layout=lhs, optimized=False))

        for strip in (pl.ds(row, STRIP) for row in range(0, rows, STRIP)):
            staged[strip] = plgpu.load(tile.at[strip], layout=strip_layout(dim), optimized=False)
        slabs = [pl.ds(column, slab(dim)) for column in range(0, dim, slab(dim))]
        return lambda keys: reduce(
            jnp.add, (score(plgpu.load(staged.at[:, each], layout=lhs), keys.at[:, each]) for each in slabs)
        )

    def _attender(self, job: Array, rows: int) -> Any:
        """A function that adds the block in a stage to the sums of the job's tile."""
        dim, product, (lhs, rhs, acc) = self.heads.dim, self.instructions.product, mma.layouts(rows)
        score, weigh = self._scorer(job, rows), self._softmax(job, 0, acc)
        # A large tile leaves the registers room for only a part of the block.
        keys = self.blocks.keys if rows * dim <= 64 * 64 else min(self.blocks.keys, _KEYS_AT_ONCE)
        staged = self.smem.weights.at[pl.ds(0, rows), pl.ds(0, keys)]

        def add_keys(slot: Any, index: Array, part: Array, sums: Sums) -> Sums:
            tokens = pl.ds(part * keys, keys)
            k, v = (self.smem.ring.at[slot, tokens, each] for each in (pl.ds(0, dim), self._value_columns))
            staged[...], sums = weigh(score(k), index + part * keys, sums)
            out = product(sums.out, plgpu.load(staged, layout=lhs), plgpu.load(v, layout=rhs))
            return sums._replace(out=out)

        def add_block(stage: Array, index: Array, sums: Sums) -> Sums:
            slot = 0 if self.heads.format.scaled else stage
            if self.heads.format.scaled:
                self._dequantize(stage, slot, jnp.float32, mma.widen)
            self._clear_unseen(job, index, slot)
            return lax.fori_loop(0, self.blocks.keys // keys, partial(add_keys, slot, index), sums)

        return add_block

    def _store(self, job: Array, out: Array, lse: Array) -> None:
        """A piece has room only for its own strips, so the tile goes out through shared memory."""
        jobs, worker, staged = self.plan.jobs, lax.axis_index("worker"), self.smem.queries
        if staged is None:
            staged = self.smem.weights.at[:, pl.ds(0, math.gcd(out.shape[1], _KEYS_AT_ONCE))]
        elif out.shape[1] < staged.shape[1]:
            staged = staged.at[:, pl.ds(0, out.shape[1])]
        columns, rows = staged.shape[1], piece_rows(jobs.rows[job])
        out_row = jobs.out_row[job] + (worker - jobs.worker[job]) * rows

        def move(column: int, row: Array) -> None:
            strip = plgpu.load(staged.at[pl.ds(row, STRIP)], layout=strip_layout(columns))
            target = self.out.at[pl.ds(out_row + row, STRIP), pl.ds(column, columns)]
            plgpu.store(target, strip, optimized=False)

        for column in range(0, out.shape[1], columns):
            staged[pl.ds(0, len(out))] = out[:, column : column + columns].astype(jnp.bfloat16)
            pl.loop(0, rows, step=STRIP)(partial(move, column))
        plgpu.store(self.lse.at[job + worker, pl.ds(0, len(lse))], lse, optimized=False)
