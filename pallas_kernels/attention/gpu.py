"""Paged attention in Mosaic GPU: one kernel for Hopper, and one for every GPU from the A100 on."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import gpu, mma
from pallas_kernels.attention import gpu_kernel, gpu_mma
from pallas_kernels.attention.blocked import BlockedAttention
from pallas_kernels.attention.gpu_merge import merge_pieces
from pallas_kernels.attention.gpu_schedule import Blocks, schedule
from pallas_kernels.attention.gpu_worker import NARROW, SLAB
from pallas_kernels.attention.interface import Heads, Ragged, Scoring
from pallas_kernels.attention.plain_layout import PlainLayout, PlainPages
from pallas_kernels.rounding import round_up

_NAME = "jkv_paged_attention"


def _padded(heads: Heads) -> Heads:
    """Shared memory is swizzled in runs of at least 32 bytes."""
    run = 32 if heads.format.scaled else 16
    return replace(heads, dim=round_up(heads.dim, 2 * run if heads.latent else run))


def _with_whole_values(heads: Heads) -> Heads:
    """A latent is read up to the end of a slab, and the rotary channels that come along are dropped later."""
    if not heads.latent:
        return heads
    return replace(
        heads, latent=min(round_up(heads.latent, SLAB), heads.dim) if heads.dim > NARROW else heads.dim
    )


def _lacks(heads: Heads, widest: int, blocks: Callable[[Heads], Blocks | None]) -> str | None:
    if heads.format.bits > 16:
        return f"the tensor cores do not take {heads.format.name} pages"
    if heads.page_size % gpu.STRIP:
        return f"the page size, {heads.page_size}, is not a multiple of {gpu.STRIP}"
    if (size := _with_whole_values(heads).value_dim) > widest:
        return f"the head size, {size}, is over {widest}"
    if blocks(heads) is None:
        return "shared memory holds too few blocks of these pages"
    return None


@dataclass(frozen=True)
class GpuAttention(PlainLayout):
    """Hopper's kernel. The fields after `interpret` override the rule in `blocks`."""

    interpret: bool = False
    block_rows: int = 128  # query rows that share a read of the keys: 64 or 128
    block_keys: int | None = None  # 32, 64 or 128
    stages: int | None = None
    workers: int | None = None

    name = "gpu"

    def __post_init__(self) -> None:
        if self.block_rows not in (64, 128) or self.block_keys not in (None, 32, 64, 128):
            raise ValueError("block_rows must be 64 or 128, and block_keys 32, 64 or 128")

    def blocks(self, heads: Heads, *, strided: bool = False) -> Blocks | None:
        """The largest block of keys with enough stages in shared memory, and as many as fit, up to 6."""
        heads, scaled = _padded(heads), heads.format.scaled
        sizes = [64, 32] if strided else [128, 64, 32]  # a stride's mask takes registers
        for keys in [self.block_keys] if self.block_keys else sizes:
            free = gpu.smem_bytes(gpu.HOPPER) - self.block_rows * heads.dim * 2
            if scaled:
                free -= gpu_kernel.ring_size(heads, 0) * keys * heads.row * 2
            fit = free // (keys * (heads.row_bytes + 8 * scaled))
            stages = self.stages or min(fit, 6)
            # With fewer, a block's copy would not start until the block before it is being used.
            if (2 if scaled else 3) <= stages <= fit:
                workers = self.workers or gpu.cores(self.interpret)
                return Blocks(self.block_rows, keys, math.gcd(keys, heads.page_size), stages, workers)
        return None

    def lacks(self, heads: Heads) -> str | None:
        if heads.latent and heads.dim > NARROW:
            return f"the latent and the rotary key, {heads.dim} together, are over {NARROW}"
        return _lacks(heads, NARROW, self.blocks) or gpu.lacks_jax(self.interpret)

    def allocate(self, heads: Heads, num_pages: int) -> PlainPages:
        return super().allocate(_padded(heads), num_pages)

    def write(self, heads: Heads, pages: PlainPages, keys: Array, values: Array, slots: Array) -> PlainPages:
        heads = _padded(heads)
        return super().write(heads, pages, gpu.pad_to(keys, heads.dim), gpu.pad_to(values, heads.dim), slots)

    def attend(
        self, heads: Heads, scoring: Scoring, pages: PlainPages, queries: Array, batch: Ragged
    ) -> tuple[Array, Array]:
        if reason := self.lacks(heads):
            raise ValueError(reason)
        blocks = self.blocks(heads, strided=scoring.stride is not None)
        return _attend(self, _padded(heads), scoring, blocks, pages, queries, batch)

    def launch(self, heads: Heads, scoring: Scoring, blocks: Blocks, **options: Any) -> Callable[..., Any]:
        def body(*refs: Any, **smem: Any) -> None:
            gpu_kernel.HopperWorker(heads, scoring, blocks, gpu_kernel.Scratch(**smem), *refs).run()

        options["scratch_types"] = gpu_kernel.scratch(heads, blocks)._asdict()
        return gpu.launch(body, _NAME, num_threads=blocks.consumers + 1, thread_name="role", **options)

    def query_rows(self, rows: int) -> int:
        """Copies read zeros beyond the queries' end."""
        return round_up(rows, gpu.MMA_ROWS)


@dataclass(frozen=True)
class MmaAttention(PlainLayout):
    """The kernel for any GPU that has `mma`. The fields after `interpret` override the rule in `blocks`."""

    capability: gpu.Capability
    interpret: bool = False
    block_keys: int | None = None  # 32, 64 or 128
    stages: int | None = None
    workers: int | None = None

    name = "gpu mma"
    # It stores the very bytes that the blocked kernel does, so each can read the other's pages on disk.
    layout_name = BlockedAttention.name

    def __post_init__(self) -> None:
        if self.block_keys not in (None, 32, 64, 128):
            raise ValueError("block_keys must be 32, 64 or 128")

    def blocks(self, heads: Heads) -> Blocks | None:
        """Two workers a core if they fit, so that one computes while the other waits; then larger blocks."""
        rows = gpu_mma.heights(heads.dim)[-1]
        usual = [(16, 2)] if heads.dim > NARROW else [(64, 3), (32, 2)]
        sizes = [(self.block_keys, 2)] if self.block_keys else usual
        for per_core, (keys, fewest) in itertools.product((2, 1), sizes):
            fit = gpu_mma.stages_in(gpu.smem_bytes(self.capability, per_core), heads, rows, keys)
            stages = self.stages or min(fit, 6)
            if fewest <= stages <= fit:
                workers = self.workers or per_core * gpu.cores(self.interpret)
                return Blocks(rows, keys, math.gcd(keys, heads.page_size), stages, workers)
        return None

    def lacks(self, heads: Heads) -> str | None:
        if heads.dim % (multiple := gpu_mma.head_multiple(heads)):
            return f"the head size, {heads.dim}, is not a multiple of {multiple}"
        if self.capability < gpu.HOPPER and heads.row_bytes > gpu_mma.WIDEST_COPY and heads.row_bytes % 64:
            return f"cp.async cannot copy rows of {heads.row_bytes} bytes"
        return _lacks(heads, 2 * NARROW, self.blocks) or gpu.lacks_jax(self.interpret, mma=True)

    def attend(
        self, heads: Heads, scoring: Scoring, pages: PlainPages, queries: Array, batch: Ragged
    ) -> tuple[Array, Array]:
        if reason := self.lacks(heads):
            raise ValueError(reason)
        return _attend(self, heads, scoring, self.blocks(heads), pages, queries, batch)

    def launch(self, heads: Heads, scoring: Scoring, blocks: Blocks, **options: Any) -> Callable[..., Any]:
        instructions = mma.Instructions(self.capability, self.interpret)

        def body(*refs: Any, **smem: Any) -> None:
            gpu_mma.MmaWorker(
                heads, scoring, blocks, gpu_mma.Scratch(**smem), *refs, instructions=instructions
            ).run()

        options["scratch_types"] = gpu_mma.scratch(heads, blocks, instructions)._asdict()
        return gpu.launch(body, _NAME, reduction_bytes=gpu_mma.REDUCTION_BYTES, **options)

    def query_rows(self, rows: int) -> int:
        """A tile is loaded whole, even if it starts at the last query."""
        return rows + gpu.MMA_ROWS


# Under its own jit, the kernel is traced and lowered once for all layers.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(
    kernel: GpuAttention | MmaAttention,
    heads: Heads,
    scoring: Scoring,
    blocks: Blocks,
    pages: PlainPages,
    queries: Array,
    batch: Ragged,
) -> tuple[Array, Array]:
    tokens, _, dim = queries.shape
    value_dim, heads = heads.latent or dim, _with_whole_values(heads)
    plan, job, row = schedule(heads, scoring, blocks, batch, tokens)
    jobs, rows = plan.jobs, tokens * heads.group
    by_head = queries.astype(jnp.bfloat16).reshape(tokens, heads.kv_heads, heads.group, dim).swapaxes(0, 1)
    by_head = gpu.pad_to(by_head.reshape(-1, rows, dim), kernel.query_rows(rows), heads.dim)

    out, lse = kernel.launch(
        heads,
        scoring,
        blocks,
        out_type=(
            jax.ShapeDtypeStruct(
                (blocks.out_rows(heads, tokens, len(batch.row)), heads.value_dim), jnp.bfloat16
            ),
            jax.ShapeDtypeStruct((len(jobs.rows) + blocks.workers, blocks.rows), jnp.float32),
        ),
        grid={"worker": blocks.workers},
        interpret=kernel.interpret,
        approx_math=True,
    )(plan, batch.table, pages, by_head)
    merged_out, merged_lse = merge_pieces(blocks, plan, out, lse, interpret=kernel.interpret)

    divided, worker = jobs.pieces[job] > 1, jobs.worker[job]
    out = jnp.where(divided[..., None], merged_out[worker, row], out[jobs.out_row[job] + row])
    lse = jnp.where(divided, merged_lse[worker, row], lse[job + worker, row])
    return out[..., :value_dim].reshape(tokens, -1, value_dim).astype(queries.dtype), lse.reshape(tokens, -1)
