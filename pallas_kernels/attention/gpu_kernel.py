"""One worker of the GPU's paged attention: a producer warpgroup, and one or two consumers.

The producer copies pages and hands over blocks of bfloat16 keys and values, whatever the page format.
Each consumer runs the online softmax for 64 rows of the tile. A ring of blocks joins them, and keeps
turning from one job into the next.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.gpu_schedule import Blocks, Schedule, key_position, piece_rows, reach
from pallas_kernels.attention.interface import Heads, Scoring
from pallas_kernels.gpu import MMA_ROWS, STRIP, full, per_row, strip_layout, swizzled

LOWEST = -1e30  # a running maximum starts here, as -inf would give NaN for a row that sees nothing
_MMA = plgpu.Layout.WGMMA


class Scratch(NamedTuple):
    queries: Any  # then the output, on its way out
    ring: Any  # a row is a key, then its value
    codes: Any  # where quantized pages land; bfloat16 pages land in the ring
    scales: Any
    queries_landed: Any
    landed: Any
    ready: Any
    consumed: Any
    turn: Any


def ring_size(heads: Heads, stages: int) -> int:
    return 2 if heads.format.scaled else stages


def scratch(heads: Heads, blocks: Blocks) -> Scratch:
    dim, scaled, units = heads.dim, heads.format.scaled, blocks.keys // blocks.unit
    ring, columns = ring_size(heads, blocks.stages), math.gcd(dim, blocks.keys)
    codes = (blocks.stages, blocks.keys, dim * heads.format.bits // 4)
    return Scratch(
        queries=swizzled((blocks.consumers, MMA_ROWS, dim), jnp.bfloat16, columns),
        ring=swizzled((ring, blocks.keys, 2 * dim), jnp.bfloat16, columns),
        codes=swizzled(codes, heads.format.dtype, dim) if scaled else None,
        scales=plgpu.SMEM((blocks.stages, units, 2, blocks.unit), jnp.float32) if scaled else None,
        queries_landed=plgpu.Barrier(num_barriers=blocks.consumers),
        landed=plgpu.Barrier(num_arrivals=units * (1 + scaled), num_barriers=blocks.stages),
        ready=plgpu.Barrier(num_barriers=ring),
        consumed=plgpu.Barrier(num_arrivals=blocks.consumers, num_barriers=ring),
        turn=plgpu.Barrier(num_arrivals=blocks.consumers),
    )


@dataclass(frozen=True)
class Worker:
    heads: Heads
    scoring: Scoring
    blocks: Blocks
    smem: Scratch
    plan: Schedule
    table: Any
    pages: Any
    queries: Any
    out: Any
    lse: Any

    def run(self) -> None:
        worker, role = lax.axis_index("worker"), lax.axis_index("role")
        stretch = self.plan.cut_job[worker], self.plan.cuts[worker], self.plan.cuts[worker + 1]
        # Three warpgroups start with 168 registers a thread; two have all that they can use.
        shift_registers = self.blocks.consumers == 2

        def producer() -> None:
            if shift_registers:
                plgpu.set_max_registers(56, action="decrease")
            self._produce(*stretch)

        def consumer() -> None:
            if shift_registers:
                plgpu.set_max_registers(224, action="increase")
            self._consume(*stretch)

        lax.cond(role == self.blocks.consumers, producer, consumer)

    def _positions(self, job: Array) -> Callable[[Array], Array]:
        """From the index of a key among the job's, to its position."""
        jobs = self.plan.jobs
        return partial(key_position, self.scoring, self.blocks.unit, jobs.far[job], jobs.near[job])

    def _produce(self, job: Array, begin: Array, end: Array) -> None:
        jobs, smem, stages = self.plan.jobs, self.smem, self.blocks.stages
        ring, scaled = ring_size(self.heads, stages), self.heads.format.scaled
        # A stage is free once it is dequantized, but in the ring only once it is consumed, a step later.
        lead = stages if scaled else stages - 1

        def at(n: Array, job: Array) -> tuple[Array, Array]:
            """The index of the first key of this worker's step n, and the job of the next step."""
            step = begin + n
            return (step - jobs.start[job]) * self.blocks.keys, jnp.where(
                step + 1 < jobs.end[job], job, job + 1
            )

        def await_slot(n: Array) -> None:
            pl.when(n >= ring)(lambda: plgpu.barrier_wait(smem.consumed.at[lax.rem(n, ring)]))

        def hand_over(n: Array, job: Array) -> Array:
            index, following = at(n, job)
            stage, slot = lax.rem(n, stages), lax.rem(n, ring)
            plgpu.barrier_wait(smem.landed.at[stage])
            if scaled:
                await_slot(n)
                self._dequantize(stage, slot)
            self._clear_unseen(job, index, slot)
            plgpu.commit_smem()
            plgpu.barrier_arrive(smem.ready.at[slot])
            return following

        def fetch(n: Array, job: Array) -> Array:
            index, following = at(n, job)
            pages = self._look_up(job, index)
            if not scaled:
                await_slot(n)
            self._copy(job, pages, lax.rem(n, stages))
            return following

        def advance(n: Array, cursors: tuple[Array, Array]) -> tuple[Array, Array]:
            behind, ahead = cursors
            behind = lax.cond(n >= lead, lambda: hand_over(n - lead, behind), lambda: behind)
            return behind, lax.cond(n < end - begin, lambda: fetch(n, ahead), lambda: ahead)

        lax.fori_loop(0, end - begin + lead, advance, (job, job))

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

    def _copy(self, job: Array, pages: list[tuple[Array, Array, Array]], stage: Array) -> None:
        smem, unit, scaled = self.smem, self.blocks.unit, self.heads.format.scaled
        head, landed = lax.rem(job, self.heads.kv_heads), smem.landed.at[stage]

        def copy(u: int, page: Array, offset: Array) -> None:
            tokens, target = pl.ds(offset, unit), smem.codes if scaled else smem.ring
            source = self.pages.codes.at[page, head, tokens]
            plgpu.copy_gmem_to_smem(source, target.at[stage, pl.ds(u * unit, unit)], landed)
            if scaled:
                source = self.pages.scales.at[page, head, :, tokens]
                plgpu.copy_gmem_to_smem(source, smem.scales.at[stage, u], landed)

        def skip() -> None:
            for _ in range(1 + scaled):
                plgpu.barrier_arrive(landed)

        for u, (live, page, offset) in enumerate(pages):
            lax.cond(live, partial(copy, u, page, offset), skip)

    def _clear_unseen(self, job: Array, index: Array, slot: Array) -> None:
        """Zeroes the values that no query of the job sees: they may be NaN, which no weight would hide."""
        dim, keys, layout = self.heads.dim, self.blocks.keys, strip_layout(self.heads.dim)
        position, first, last = self._positions(job), self.plan.jobs.first[job], self.plan.jobs.last[job]
        low, high = reach(self.scoring, first, last)

        def doubtful(row: Any, count: int) -> Array:
            return (position(index + row) < low) | (position(index + row) + count > high)

        def clear(row: Array) -> None:
            key = position(
                index + row + plgpu.broadcasted_iota(jnp.int32, (STRIP,), 0, layout=layout.reduce(1))
            )
            seen = self.scoring.visible(jnp.minimum(jnp.maximum(key, first), last), key)
            values = self.smem.ring.at[slot, pl.ds(row, STRIP), pl.ds(dim, dim)]
            values[...] = jnp.where(per_row(seen, dim, layout), plgpu.load(values, layout=layout), 0)

        @pl.when(doubtful(0, keys))
        def _() -> None:
            pl.loop(0, keys, step=STRIP)(lambda row: pl.when(doubtful(row, STRIP))(lambda: clear(row)))

    def _dequantize(self, stage: Array, slot: Array) -> None:
        smem, dim, unit, page_format = self.smem, self.heads.dim, self.blocks.unit, self.heads.format
        layout = strip_layout(dim)
        wide = jnp.bfloat16 if page_format.dtype == jnp.int8 else jnp.float32  # the cheapest to convert to
        fitting = 16384 // (
            pl.next_power_of_2(dim) * jnp.dtype(wide).itemsize
        )  # rows in 32 registers a thread
        count = min(self.blocks.keys, fitting)
        run = min(unit, count)

        def scales(row: Array, half: int) -> Array:
            places = [(lax.div(row + r, unit), lax.rem(row + r, unit)) for r in range(0, count, run)]
            runs = [smem.scales.at[stage, u, half, pl.ds(offset, run)] for u, offset in places]
            return jnp.concatenate([plgpu.load(r, layout=layout.reduce(1), optimized=False) for r in runs])

        @pl.loop(0, self.blocks.keys, step=count)
        def _(row: Array) -> None:
            for half in range(2):
                columns = pl.ds(0 if page_format.bits == 4 else half * dim, dim)
                codes = plgpu.load(smem.codes.at[stage, pl.ds(row, count), columns], layout=layout)
                scale = scales(row, half)
                if page_format.bits == 4 and half:  # masks work on four bytes at once, and shifts do not
                    x, scale = (codes & -16).astype(wide), scale * (1 / 16)
                elif page_format.bits == 4:
                    x = ((codes & 15) ^ 8).astype(wide) - 8
                else:
                    x = codes.astype(wide)
                x = (x * per_row(scale.astype(wide), dim, layout)).astype(jnp.bfloat16)
                smem.ring[slot, pl.ds(row, count), pl.ds(half * dim, dim)] = x

    def _take_turn(self) -> None:
        """Keeps two consumers half a step apart, so that one's softmax runs beside the other's products."""
        if self.blocks.consumers == 2:
            plgpu.barrier_arrive(self.smem.turn)
            plgpu.barrier_wait(self.smem.turn)

    def _consume(self, job: Array, begin: Array, end: Array) -> None:
        jobs, smem, role = self.plan.jobs, self.smem, lax.axis_index("role")
        ring = ring_size(self.heads, self.blocks.stages)

        def piece(cursor: tuple[Array, Array]) -> tuple[Array, Array]:
            job, step = cursor
            stop, start = jnp.minimum(jobs.end[job], end), jobs.start[job]

            def each_block(use: Any, state: Any) -> Any:
                def block(step: Array, state: Any) -> Any:
                    slot = lax.rem(step - begin, ring)
                    plgpu.barrier_wait(smem.ready.at[slot])
                    state = use(smem.ring.at[slot], (step - start) * self.blocks.keys, state)
                    plgpu.barrier_arrive(smem.consumed.at[slot])
                    return state

                pl.when(role == 1)(self._take_turn)
                state = lax.fori_loop(step, stop, block, state)
                pl.when(role == 0)(self._take_turn)
                return state

            def idle(*_: Any) -> None:
                self._take_turn()
                self._take_turn()

            has_rows = role * MMA_ROWS < jobs.rows[job]
            lax.cond(has_rows, lambda: self._attend(job, each_block), lambda: each_block(idle, None))
            return job + 1, stop

        lax.while_loop(lambda cursor: cursor[1] < end, piece, (job, begin))
        plgpu.wait_smem_to_gmem(0)

    def _attend(self, job: Array, each_block: Any) -> None:
        jobs, scoring, dim, keys = self.plan.jobs, self.scoring, self.heads.dim, self.blocks.keys
        role = lax.axis_index("role")
        queries, landed = self.smem.queries.at[role], self.smem.queries_landed.at[role]
        rows = pl.ds(jobs.query_row[job] + role * MMA_ROWS, MMA_ROWS)
        plgpu.copy_gmem_to_smem(self.queries.at[lax.rem(job, self.heads.kv_heads), rows], queries, landed)
        position, origin = self._positions(job), jobs.origin[job] + role * MMA_ROWS
        low, high = reach(scoring, jobs.last[job], jobs.first[job])  # what every query sees
        plgpu.barrier_wait(landed)
        to_log2 = (scoring.soft_cap or scoring.scale) * math.log2(math.e)

        def mask(scores: Array, index: Array) -> Array:
            row, column = (plgpu.broadcasted_iota(jnp.int32, scores.shape, d, layout=_MMA) for d in (0, 1))
            seen = scoring.visible(lax.div(origin + row, self.heads.group), position(index + column))
            return jnp.where(seen, scores, -jnp.inf)

        def add_block(block: Any, index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            out, peak, total = state

            def score(acc: Any) -> Array:
                plgpu.wgmma(acc, queries, block.at[:, pl.ds(0, dim)].transpose((1, 0)))
                self._take_turn()
                return acc[...]

            scores = pl.run_scoped(score, plgpu.ACC((MMA_ROWS, keys), jnp.float32))
            if scoring.soft_cap is not None:
                scores = jnp.tanh(scores * (scoring.scale / scoring.soft_cap))
            all_seen = (position(index) >= low) & (position(index) + keys <= high)
            scores = lax.cond(all_seen, lambda: scores, lambda: mask(scores, index))
            new_peak = jnp.maximum(peak, scores.max(1) * to_log2)
            decay = jnp.exp2(peak - new_peak)
            weights = jnp.exp2(scores * to_log2 - per_row(new_peak, keys, _MMA))
            out, total = out * per_row(decay, dim, _MMA), total * decay + weights.sum(1)
            # Or the compiler would move the softmax into the other consumer's turn.
            out, total, weights = lax.optimization_barrier((out, total, weights.astype(jnp.bfloat16)))
            self._take_turn()
            add_values = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, block.at[:, pl.ds(dim, dim)]))
            return add_values(plgpu.ACC.init(out)), new_peak, total

        nothing = full((MMA_ROWS, dim), 0, _MMA), *(full((MMA_ROWS,), x, _MMA.reduce(1)) for x in (LOWEST, 0))
        out, peak, total = each_block(add_block, nothing)
        out *= per_row(jnp.where(total == 0, 0, 1 / total), dim, _MMA)
        self._store(job, out, (peak + jnp.log2(total)) * math.log(2))

    def _store(self, job: Array, out: Array, lse: Array) -> None:
        jobs, worker, role = self.plan.jobs, lax.axis_index("worker"), lax.axis_index("role")
        staged, rows = self.smem.queries.at[role], piece_rows(jobs.rows[job])
        out_row = jobs.out_row[job] + (worker - jobs.worker[job]) * rows + role * MMA_ROWS
        staged[...] = out.astype(jnp.bfloat16)
        plgpu.commit_smem()

        @pl.loop(0, jnp.minimum(rows - role * MMA_ROWS, MMA_ROWS), step=STRIP)
        def _(row: Array) -> None:
            plgpu.copy_smem_to_gmem(staged.at[pl.ds(row, STRIP)], self.out.at[pl.ds(out_row + row, STRIP)])

        self.lse[job + worker, pl.ds(role * MMA_ROWS, MMA_ROWS)] = lse
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
