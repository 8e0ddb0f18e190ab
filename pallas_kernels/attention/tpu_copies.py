"""The TPU kernel's walk over the cache, and the copies that run ahead of it.

An item is one sequence's share of a block of queries. A step is one block of an item's pages. While step n
is computed, the pages of step n + 1 and the table entries of step n + 2 are on their way, across the
borders of sequences and of query blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from pallas_kernels.attention.interface import Ragged, Scoring
from pallas_kernels.attention.tpu_layout import TpuPages
from pallas_kernels.tpu_common import LANES

Step = tuple[Array, Array]
"""An item, and the number of a block of keys."""


def div(a: Array, b: int) -> Array:
    """Division of what is not negative, without the sign corrections of `//`."""
    return jax.lax.div(a, jnp.int32(b))


class Span(NamedTuple):
    """A run of queries sees keys from `low` up to `high`; before `near`, only those on the stride."""

    low: Array
    near: Array
    high: Array
    stride: int | None

    @staticmethod
    def of(scoring: Scoring, first: Array, stop: Array) -> "Span":
        """For the queries at positions `first:stop`."""
        start = jnp.int32(scoring.start)
        near = start if scoring.window is None else jnp.maximum(start, first - scoring.window + 1)
        high = stop if scoring.stop is None else jnp.minimum(stop, scoring.stop)
        stride = None if scoring.window is None else scoring.stride
        return Span(start if stride else near, near, high, stride)

    def meets(self, first: Array, size: int) -> Array:
        """Whether any of the keys `first:first + size` is seen."""
        first, stop = jnp.maximum(first, self.low), jnp.minimum(first + size, self.high)
        if self.stride is None:
            return first < stop
        on_stride = div(first + self.stride - 1, self.stride) * self.stride
        return jnp.minimum(on_stride, jnp.maximum(first, self.near)) < stop

    def blocks(self, size: int) -> tuple[Array, Array]:
        """The range of aligned blocks of keys that covers the span."""
        first = div(self.low, size)
        return first, jnp.where(self.low < self.high, div(self.high + size - 1, size), first)


class Items(NamedTuple):
    """The work list, which is prefetched into scalar memory. It has room to look past its end."""

    of_block: Int[Array, " query_blocks+1"]  # each query block's first item
    row: Int[Array, " items"]
    token: Int[Array, " items"]  # the first query's, within its block
    first: Int[Array, " items"]  # the queries are at positions first:stop
    stop: Int[Array, " items"]
    first_block: Int[Array, " items"]
    stop_block: Int[Array, " items"]
    step: Int[Array, " items"]  # steps before the item's, less `first_block`

    def span(self, scoring: Scoring, item: Array) -> Span:
        return Span.of(scoring, self.first[item], self.stop[item])

    def after(self, step: Step) -> Step:
        item, block = step
        more = block + 1 < self.stop_block[item]
        return jnp.where(more, item, item + 1), jnp.where(more, block + 1, self.first_block[item + 1])

    def has(self, step: Step) -> Array:
        return step[0] < self.of_block[self.of_block.shape[0] - 1]

    def slot(self, step: Step) -> Array:
        """Which of the two buffers a step uses."""
        return (self.step[step[0]] + step[1]) & 1


def list_items(scoring: Scoring, batch: Ragged, query_blocks: int, queries: int, keys: int) -> Items:
    """Cuts the sequences at the borders of blocks of `queries` tokens; a step has `keys` keys."""
    starts, ends = batch.query_start[:-1], batch.query_start[1:]
    counts = jnp.where(starts < ends, (ends - 1) // queries - starts // queries + 1, 0)
    totals = jnp.cumsum(counts)
    item = jnp.arange(len(starts) + query_blocks + 1)
    seq = jnp.minimum((item[:, None] >= totals).sum(1), len(starts) - 1)
    block = (starts // queries - totals + counts)[seq] + item
    token = jnp.maximum(starts[seq], block * queries)
    shift = (batch.kv_len - ends)[seq]
    first, stop = token + shift, jnp.minimum(ends[seq], (block + 1) * queries) + shift
    low, high = Span.of(scoring, first, stop).blocks(keys)
    # An item that sees nothing still takes a step, which copies no page, so the walk needs no search.
    low, high = jnp.where(low < high, low, 0), jnp.where(low < high, high, 1)
    of_block = ((block < jnp.arange(query_blocks + 1)[:, None]) & (item < totals[-1])).sum(1)
    step = jnp.cumsum(high - low) - high
    return Items(of_block, batch.row[seq], token % queries, first, stop, low, high, step)


@dataclass(frozen=True)
class Copies:
    """Inside the kernel: moves each step's table entries and live pages out of HBM."""

    scoring: Scoring
    items: Items
    share: Array  # which run of heads to copy
    table: Any
    pool: TpuPages
    ids: Any  # [2, 1, LANES], in scalar memory
    buffers: TpuPages  # [2, pages, ...]
    ids_arrived: Any
    pages_arrived: Any

    def prime(self) -> None:
        """Starts the first step's copies."""
        step = jnp.int32(0), self.items.first_block[0]
        self._ids(step).start()
        self._start(step)

    def advance(self, step: Step) -> TpuPages:
        """Starts the next step's copies, then waits for this step's and gives its buffers."""
        following = self.items.after(step)
        pl.when(self.items.has(following))(lambda: self._start(following))
        slot = self.items.slot(step)

        def wait(*index: Array) -> None:
            for buffer in jax.tree.leaves(self.buffers):
                part = buffer.at[slot, *index]  # a wait only counts bytes
                pltpu.make_async_copy(part, part, self.pages_arrived.at[slot]).wait()

        self._for_live_pages(step, wait, wait)
        return jax.tree.map(lambda buffer: buffer.at[slot], self.buffers)

    def _start(self, step: Step) -> None:
        self._ids(step).wait()
        following = self.items.after(step)
        pl.when(self.items.has(following))(lambda: self._ids(following).start())
        slot, column = self.items.slot(step), self._column(step) & (LANES - 1)

        def start_page(index: Array) -> None:
            page = self.ids[slot, 0, column + index]
            for pool, buffer in zip(jax.tree.leaves(self.pool), jax.tree.leaves(self.buffers), strict=True):
                width = buffer.shape[-1]
                first = 0 if width == pool.shape[-1] else pl.multiple_of(self.share * width, LANES)
                rows = (page, slice(None)) if pool.ndim == 3 else (pl.ds(page, 1),)
                source = pool.at[*rows, pl.ds(first, width)]
                pltpu.make_async_copy(source, buffer.at[slot, index], self.pages_arrived.at[slot]).start()

        def start_all() -> None:
            pl.loop(0, self.buffers.codes.shape[1], unroll=True)(start_page)

        self._for_live_pages(step, start_page, start_all)

    def _column(self, step: Step) -> Array:
        return step[1] * self.buffers.codes.shape[1]

    def _ids(self, step: Step) -> Any:
        slot, columns = self.items.slot(step), pl.multiple_of(self._column(step) & -LANES, LANES)
        source = self.table.at[pl.ds(self.items.row[step[0]], 1), pl.ds(columns, LANES)]
        return pltpu.make_async_copy(source, self.ids.at[slot], self.ids_arrived.at[slot])

    def _for_live_pages(self, step: Step, each: Callable[[Array], Any], whole: Callable[[], Any]) -> None:
        """`whole` does the same as `each` for a full block, in fewer instructions."""
        pages, size = self.buffers.codes.shape[1:3]
        span, column = self.items.span(self.scoring, step[0]), self._column(step)
        low, high = span.blocks(size)
        full = (div(span.near, size) <= column) & (column + pages <= high)
        pl.when(full)(whole)

        @pl.loop(jnp.maximum(low - column, 0), jnp.where(full, 0, jnp.minimum(high - column, pages)))
        def _(index: Array) -> None:
            pl.when(span.stride is None or span.meets((column + index) * size, size))(lambda: each(index))
