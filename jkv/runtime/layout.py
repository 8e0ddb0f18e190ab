"""The static shapes of an engine, and a blank command for each."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jkv.cache.tables import TableUpdates
from jkv.params import MAX_LOGIT_BIAS
from jkv.runtime import commands as c

COPIES = 16
TRANSFERS = 8
MASKS = 16
_TABLE_UPDATES = 1024


def _buckets(smallest: int, most: int) -> list[int]:
    return [size for power in range(17) if smallest <= (size := 2**power) < most and size != 2] + [most]


def _full(shape: int | tuple[int, ...], value: int = 0) -> np.ndarray:
    return np.full(shape, value, np.int32)


def neutral_controls(seqs: int) -> c.Controls:
    """Greedy, with everything off."""
    ones = [np.ones(seqs, np.float32) for _ in range(3)]
    zeros = [np.zeros(seqs, np.float32) for _ in range(3)]
    return c.Controls(
        mode=_full(seqs),
        key=np.zeros((seqs, 2), np.uint32),
        prompt_len=_full(seqs),
        temperature=ones[0],
        top_k=_full(seqs),
        top_p=ones[1],
        min_p=zeros[0],
        repetition_penalty=ones[2],
        presence_penalty=zeros[1],
        frequency_penalty=zeros[2],
        biased=_full(seqs),
        logprobs=_full(seqs, -1),
    )


@dataclass(frozen=True)
class Layout:
    rows: int
    tokens: int
    max_len: int
    page_size: int
    vocab: int  # tokens that can be drawn
    layers: int
    smallest_bucket: int
    depths: tuple[int, ...] = (0,)  # the buckets of drafts a sequence

    @property
    def columns(self) -> int:
        return -(-self.max_len // self.page_size)

    @property
    def mask_words(self) -> int:
        return -(-self.vocab // 32)

    @property
    def score_rows(self) -> int:
        return min(self.tokens, max(self.rows, 64))

    @cached_property
    def token_buckets(self) -> list[int]:
        return _buckets(self.smallest_bucket, self.tokens)

    @cached_property
    def seq_buckets(self) -> list[int]:
        return _buckets(self.smallest_bucket, min(self.rows, self.tokens))

    def step(self, tokens: int) -> c.StepBatch:
        tokens = self.token_buckets[bisect.bisect_left(self.token_buckets, tokens)]
        seqs = min(tokens, self.rows)
        updates = self.table_updates(2 * seqs + tokens // self.page_size + 8)
        row = _full(seqs)
        return c.StepBatch(_full(tokens), row, _full(seqs + 1), _full(seqs), _full(seqs), _full(()), updates)

    def table_updates(self, size: int = _TABLE_UPDATES) -> TableUpdates:
        return TableUpdates(_full(size, self.rows), _full(size), _full(size))

    def sample(self, seqs: int, depth: int = 0, controls: c.Controls | None = None) -> c.Sample:
        seqs = self.seq_bucket(seqs)
        drafts = _full((seqs, self.depths[bisect.bisect_left(self.depths, depth)]))
        row, controls = _full(seqs, self.rows), controls or neutral_controls(seqs)
        return c.Sample(row, _full(seqs), _full(seqs), drafts, _full(seqs), _full(seqs), _full(()), controls)

    def seq_bucket(self, seqs: int) -> int:
        return self.seq_buckets[bisect.bisect_left(self.seq_buckets, seqs)]

    def score(self) -> c.Score:
        return c.Score(_full(self.score_rows), _full(self.score_rows), _full(()), _full(()))

    def set_row(self) -> c.SetRow:
        ids, values = _full(MAX_LOGIT_BIAS), np.zeros(MAX_LOGIT_BIAS, np.float32)
        return c.SetRow(_full((), self.rows), _full(self.max_len), ids, values)

    def set_masks(self) -> c.SetMasks:
        return c.SetMasks(
            _full(MASKS, self.rows), _full(MASKS), np.zeros((MASKS, self.mask_words), np.uint32)
        )

    def copy_pages(self) -> c.CopyPages:
        return c.CopyPages(_full(COPIES), _full(COPIES), _full(()))

    def read_pages(self) -> c.ReadPages:
        return c.ReadPages(_full(TRANSFERS))

    def write_pages(self) -> c.WritePages:
        return c.WritePages(_full((TRANSFERS, self.layers), -1), _full(()))

    def drafting_commands(self) -> Iterator[c.Command]:
        """One of each shape that any model needs. Blank, they change nothing."""
        yield from map(self.step, self.token_buckets)
        yield from (self.sample(seqs, depth) for seqs in self.seq_buckets for depth in self.depths)
        yield from (self.table_updates(), self.set_row())

    def serving_commands(self) -> Iterator[c.Command]:
        yield from self.drafting_commands()
        yield from (self.score(), self.set_masks(), self.copy_pages())
