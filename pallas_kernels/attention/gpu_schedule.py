"""Shares a step's attention evenly among a GPU's cores, whatever the sequences' number and lengths.

A KV head's queries form rows, `group` a token. A job is one tile of one sequence's rows against all the
keys that they see, a block a step. The steps of all jobs lie on one line, and each worker takes an equal
stretch of it. A job that a cut divides is computed in pieces, which are merged afterwards.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.interface import Heads, Ragged, Scoring
from pallas_kernels.gpu import MMA_ROWS, STRIP

_FEWEST_STEPS = 2  # a shorter stretch costs more to merge than it saves
_L2_BYTES = 24 << 20  # about half of an H100's L2 cache; other GPUs use the same


@dataclass(frozen=True)
class Blocks:
    rows: int  # of a tile
    keys: int  # of a block
    unit: int  # keys in one copy: a page, or a part of one
    stages: int  # blocks being copied or held
    workers: int

    @property
    def consumers(self) -> int:
        return self.rows // MMA_ROWS

    def out_rows(self, heads: Heads, tokens: int, seqs: int) -> int:
        """Room for all pieces: rounding adds at most two strips to a sequence, and each cut adds a piece."""
        strips = tokens * heads.group // STRIP + 2 * min(seqs, tokens)
        return heads.kv_heads * strips * STRIP + self.workers * self.rows


class Jobs(NamedTuple):
    """One entry a job, as arrays or as a kernel's references. The entries after the last have no steps."""

    start: Any  # its first step on the line
    end: Any
    table_row: Any
    query_row: Any  # a multiple of 8, as copies need, so the first rows may be another sequence's
    rows: Any
    origin: Any  # row r is the query at position (origin + r) // group
    first: Any  # the positions of its first and last queries
    last: Any
    units: Any  # how many it reads
    far: Any  # how many of them lie behind the window, for a stride
    near: Any  # the position where the others begin
    worker: Any  # the first that has a piece of it
    pieces: Any
    out_row: Any  # its pieces' outputs follow each other from here


class Schedule(NamedTuple):
    jobs: Jobs
    cuts: Any  # worker w takes steps cuts[w]:cuts[w + 1]
    cut_job: Any  # the job of the step at each cut


def piece_rows(rows: Any) -> Any:
    """The rows that a piece's output takes."""
    return (rows + STRIP - 1) & -STRIP


def _first_multiple(scoring: Scoring, stride: int) -> int:
    return pl.cdiv(scoring.start, stride) * stride


def key_position(scoring: Scoring, unit: int, far: Any, near: Any, index: Array) -> Array:
    """The position of a job's `index`-th key, counting through the units that it reads."""
    if scoring.window is None or scoring.stride is None:
        return near + index
    multiple = _first_multiple(scoring, scoring.stride) + lax.div(index, unit) * max(scoring.stride, unit)
    behind = (multiple & -unit) + (index & (unit - 1))
    return jnp.where(index < far * unit, behind, near + index - far * unit)


def reach(scoring: Scoring, window_of: Array, up_to: Array) -> tuple[Array, Array]:
    """The positions from the start of one query's window to just after another query."""
    low = 0 * window_of if scoring.window is None else window_of - scoring.window + 1
    high = up_to + 1 if scoring.stop is None else jnp.minimum(up_to + 1, scoring.stop)
    return jnp.maximum(low, scoring.start), high


def _units(scoring: Scoring, unit: int, first: Array, last: Array) -> tuple[Array, Array, Array]:
    """`units`, `far` and `near`: exactly the units in which these queries see a key."""
    low, high = reach(scoring, first, last)
    end = pl.cdiv(high, unit)
    near = jnp.where(low < high, low // unit, end)
    far = jnp.zeros_like(near)
    if scoring.window is not None and (stride := scoring.stride) is not None:
        earliest, hop = _first_multiple(scoring, stride), max(stride, unit)
        latest = (jnp.minimum(near * unit, high) - 1) // stride * stride
        far = jnp.where(latest < earliest, 0, latest // hop - earliest // hop + 1)
    return far + end - near, far, near * unit


def _owner(ends: Array, index: Array) -> Array:
    """Which of some consecutive ranges holds each index; the last one for an index beyond them."""
    return (index[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32)


def schedule(
    heads: Heads, scoring: Scoring, blocks: Blocks, batch: Ragged, tokens: int
) -> tuple[Schedule, Array, Array]:
    """The schedule, then the job and the row in it of every query, as [tokens, kv_heads, group]."""
    group, seqs = heads.group, len(batch.kv_len)
    begin, end = batch.query_start[:-1] * group, batch.query_start[1:] * group
    base = begin & -8
    tiles = jnp.where(end > begin, pl.cdiv(end - base, blocks.rows), 0)
    tile_end = jnp.cumsum(tiles)
    most_tiles = min(seqs, tokens) + (tokens * group + 7 * seqs) // blocks.rows

    tile = jnp.arange(most_tiles * heads.kv_heads) // heads.kv_heads
    seq, live = _owner(tile_end, tile), tile < tile_end[-1]
    query_row = base[seq] + (tile - (tile_end - tiles)[seq]) * blocks.rows
    rows = jnp.where(live, jnp.minimum(end[seq] - query_row, blocks.rows), 0)
    origin = batch.kv_len[seq] * group - end[seq] + query_row
    first = (origin + jnp.maximum(begin[seq] - query_row, 0)) // group
    last = (origin + rows - 1) // group
    units, far, near = _units(scoring, blocks.unit, first, last)
    # A job that sees no key still takes a step, to write its zeros.
    steps = jnp.where(live, jnp.maximum(pl.cdiv(units, blocks.keys // blocks.unit), 1), 0)
    job_end = jnp.cumsum(steps)
    job_start = job_end - steps

    share = jnp.maximum(pl.cdiv(job_end[-1], blocks.workers), _FEWEST_STEPS)
    cuts = jnp.minimum(jnp.arange(blocks.workers + 1) * share, job_end[-1])
    cut_job = _owner(job_end, cuts)
    # A long prompt's tiles share keys through the L2 cache only if they run in step: keep them whole.
    cached_steps = _L2_BYTES // (blocks.keys * heads.kv_heads * heads.row_bytes)
    whole = (tiles[seq] > 1) & (steps > cached_steps) & (steps <= share)
    cuts = jnp.where(whole[cut_job] & (cuts < job_end[-1]), job_start[cut_job], cuts)

    worker = _owner(cuts[1:], job_start)
    pieces = _owner(cuts[1:], job_end - 1) - worker + 1
    size = piece_rows(rows) * pieces
    jobs = Jobs(
        *(job_start, job_end, batch.row[seq], query_row, rows, origin, first, last, units, far, near),
        *(worker, pieces, jnp.cumsum(size) - size),
    )

    owner = _owner(batch.query_start[1:], jnp.arange(tokens))[:, None, None]
    row = jnp.arange(tokens * group).reshape(tokens, 1, group) - base[owner]
    job = ((tile_end - tiles)[owner] + row // blocks.rows) * heads.kv_heads
    return Schedule(jobs, cuts, cut_job), job + jnp.arange(heads.kv_heads)[:, None], row % blocks.rows
