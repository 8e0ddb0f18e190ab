"""Finds the prefixes that a step's sequences share, and decides whether reading each once would pay.

`pallas_kernels/attention/shared.py` does the reading. Layers with a window never take part: their masks
depend on each query's position, and they read little of a long prefix anyway.
"""

import bisect
import logging
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import numpy as np

from jkv.kernels.checks import check_shared_attention
from jkv.runtime import commands as c
from jkv.runtime.planes import scorings
from jkv.runtime.state import Setup
from jkv.scheduling.step import Segment
from pallas_kernels.attention.blocked import BlockedAttention
from pallas_kernels.attention.reference import ReferenceAttention
from pallas_kernels.attention.shared import most_bundles

logger = logging.getLogger(__name__)

_MOST_PREFIXES = 32
_MOST_TABLE_ENTRIES = 2**23  # a step copies the page tables, and these fit the margin of its scratch memory


class Costs(NamedTuple):
    """A platform's sizes and costs. The unit is one query head's arithmetic on one channel of one token."""

    steps: tuple[int, ...]  # tokens in the steps that can share, each of which is one more program
    queries: int  # in a bundle, at most
    rows: int  # query heads to a KV head in a bundle, at most
    read: float  # reading that channel's key and value
    call: float  # the second call of the kernel
    element: float  # taking one number through a few elementwise operations
    product: float  # one token's products in a layer, over the square of the hidden size, if it is padding


# The CPU's are measured, where the unit is 30 to 55 ps, and its call counts double so that a tie goes to the
# plain step. The others are estimated from an H100's data sheet.
CPU_COSTS = Costs((32, 64, 128), queries=8, rows=24, read=1, call=6e6, element=36, product=0)
ACCELERATOR_COSTS = Costs(
    (64, 256, 512, 1024, 2048), queries=32, rows=128, read=64, call=1e9, element=250, product=2
)


class _Prefix(NamedTuple):
    saving: float
    pages: int
    readers: list[Segment]


class Sharing:
    """For one model, with at least one layer that has no window."""

    def __init__(self, setup: Setup, costs: Costs) -> None:
        self._setup, self._costs, planes = setup, costs, setup.planes
        full = [spec for spec in setup.config.attention if not scorings(spec, setup.options)[0].window]
        uses = ((planes.packings[spec].heads, scorings(spec, setup.options)[0]) for spec in full)
        self.uses = list(dict.fromkeys(uses))
        self._planes = sum(planes.packings[spec].planes for spec in full)
        self._group = max(heads.group for heads, _ in self.uses)
        self._channels = planes.shape.kv_heads * planes.shape.dim
        self._cache_group = _lasting_group(setup)
        # A power of two, so that bundles start on the borders of the kernels' tiles.
        self.bundle_size = min(costs.queries, 1 << max(costs.rows // self._group, 1).bit_length() - 1)
        buckets = setup.buckets
        self._fewest = next((n for n in range(2, buckets.rows + 1) if self._saving(n, n) > 0), buckets.rows)
        sizes = sorted({buckets.token_bucket(min(size, buckets.tokens)) for size in costs.steps})
        self.steps = [size for size in sizes if self._best_saving(size) > self._cost(size, size)]

    def blank(self, tokens: int) -> c.Forward:
        """The smallest step with room for prefixes that holds this many tokens."""
        batch = self._setup.buckets.forward(self.steps[bisect.bisect_left(self.steps, tokens)])
        prefixes, bundles = self._room(len(batch.tokens))
        holder, pages = np.zeros((2, prefixes), np.int32)
        room = np.zeros((0, bundles, self.bundle_size), np.int32)
        return batch._replace(shared=c.SharedPrefixes(np.full_like(batch.row, -1), holder, pages, room))

    def forward(self, segments: list[Segment], tokens: int) -> c.Forward | None:
        """A blank step with the segments' shared prefixes, if they save more than that step costs."""
        if tokens > self.steps[-1]:
            return None
        # A chunk of a prompt already reads its pages once for many queries.
        if not (prefixes := self._prefixes([each for each in segments if each.count == 1], 1)):
            return None
        batch = self.blank(tokens)
        assert batch.shared
        prefixes = sorted(prefixes, key=lambda each: -each.saving)[: len(batch.shared.pages)]
        if sum(each.saving for each in prefixes) <= self._cost(len(batch.tokens), tokens):
            return None
        places = {each: place for place, each in enumerate(segments)}
        for index, (_, pages, readers) in enumerate(prefixes):
            batch.shared.of_seq[[places[each] for each in readers]] = index
            batch.shared.holder[index], batch.shared.pages[index] = places[readers[0]], pages
        return batch

    def _prefixes(self, segments: list[Segment], least: int) -> list[_Prefix]:
        """Those of at least `least` pages that save most, when each segment can have one.

        Two sequences hold the same page only if their tokens agree up to its end, so one column tells.
        """
        by_page, group, tokens = defaultdict(list), self._cache_group, least * self._setup.buckets.page_size
        for each in segments:
            if (lease := each.seq.lease).written >= tokens:
                by_page[lease.pages[group][least - 1]].append(each)
        found = []
        for readers in by_page.values():
            if len(readers) >= self._fewest:
                pages = self._common_pages(readers, least)
                saving = pages * self._saving(len(readers), sum(1 + each.draft_slots for each in readers))
                # Some may share more, as with a document after an instruction. Each look goes a quarter
                # further, which bounds the host's time.
                longer = self._prefixes(readers, pages + pages // 4 + 1)
                whole = saving > sum(each.saving for each in longer)
                found += [_Prefix(saving, pages, readers)] if whole else longer
        return found

    def _common_pages(self, readers: list[Segment], known: int) -> int:
        """Only written pages count, since drafts in flight may yet be rejected."""
        count = min(each.seq.lease.written for each in readers) // self._setup.buckets.page_size
        first, *others = (each.seq.lease.pages[self._cache_group] for each in readers)
        for other in others:
            if other[count - 1] != first[count - 1]:
                count = _first_difference(first, other, known, count)
        return count

    def _saving(self, seqs: int, queries: int) -> float:
        """For each page that these sequences share. A bundle costs the same, full or not."""
        read, size = self._costs.read, self.bundle_size
        apart, together = (
            seqs * read + queries * self._group,
            -(-queries // size) * (read + size * self._group),
        )
        return (apart - together) * self._planes * self._channels * self._setup.buckets.page_size

    def _best_saving(self, step: int) -> float:
        seqs = min(step, self._setup.buckets.rows)
        return max(self._saving(n, n) for n in range(seqs + 1)) * self._setup.buckets.columns

    def _cost(self, step: int, tokens: int) -> float:
        """Of seating and merging, and of padding the tokens to this step instead of their own bucket."""
        setup, costs, hidden = self._setup, self._costs, self._setup.config.hidden_size
        moved = (step + self._room(step)[1] * self.bundle_size) * self._group * self._channels
        padding = (step - setup.buckets.token_bucket(tokens)) * len(setup.config.layers)
        token = hidden * (10 * costs.element + costs.product * hidden / setup.shards)
        return self._planes * (costs.call + moved * costs.element) + padding * token

    def _room(self, step: int) -> tuple[int, int]:
        """The most prefixes and bundles in a step of this size."""
        buckets = self._setup.buckets
        prefixes = min(max(min(step, buckets.rows) // 8, 2), _MOST_PREFIXES)
        queries = min(step, buckets.rows * (1 + buckets.depths[-1]))
        return prefixes, most_bundles(queries, prefixes, self.bundle_size)


def _first_difference(a: list[int], b: list[int], start: int, stop: int) -> int:
    return bisect.bisect(range(stop), False, start, key=lambda column: a[column] != b[column])


def _lasting_group(setup: Setup) -> int:
    """The cache group that keeps every page, which is the one that layers with no window read."""
    return [group.retention.window for group in setup.planes.grouping.groups].index(None)


def costs_of(setup: Setup) -> Costs | None:
    if isinstance(setup.kernels.attention, BlockedAttention | ReferenceAttention):
        return None  # XLA's kernels are the way round any trouble, so they stay simple
    return CPU_COSTS if setup.platform == "cpu" else ACCELERATOR_COSTS


def choose_sharing(setup: Setup, device: Any, check: bool) -> Sharing | None:
    """None where it can never pay. With `check`, an accelerator first tries the kernel on bundles."""
    costs, options, buckets = costs_of(setup), setup.options, setup.buckets
    if not costs or setup.role != "target" or options.sparse_pages:
        return None
    if all(scorings(spec, options)[0].window for spec in setup.config.attention):
        return None
    tables = setup.planes.grouping.groups[_lasting_group(setup)].tables
    if len(tables) * buckets.rows * buckets.columns > _MOST_TABLE_ENTRIES:
        return None
    sharing, kernel, dtype = Sharing(setup, costs), setup.kernels.attention, setup.kernels.activation_dtype
    if sharing.steps and check and setup.platform != "cpu":
        try:
            with jax.default_device(device):
                for heads, scoring in sharing.uses:
                    check_shared_attention(kernel, heads, scoring, sharing.bundle_size, dtype)
        except Exception as error:  # compilers fail in many ways, and the plain step serves every batch
            warn_not_shared("failed its check", error)
            return None
    return sharing if sharing.steps else None


def warn_not_shared(cause: str, error: BaseException) -> None:
    logger.warning(
        "Shared attention %s, so each sequence reads a shared prefix for itself. "
        "Please report this, with JAX's version (%s). %s: %.2000s",
        *(cause, jax.__version__, type(error).__name__, error),
    )
