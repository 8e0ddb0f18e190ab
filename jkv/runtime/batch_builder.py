"""Writes scheduled segments as one model's commands. It only reads sequences, and touches no device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jkv.cache.tables import TableUpdates
from jkv.runtime import commands as c
from jkv.runtime.buckets import Buckets, pieces
from jkv.runtime.sampling.controls import RowControls
from jkv.runtime.sampling.masks import Masks
from jkv.runtime.sharing import Sharing
from jkv.scheduling.step import DraftPlan, Segment


class BatchBuilder:
    def __init__(self, buckets: Buckets, controls: RowControls, sharing: Sharing | None = None) -> None:
        self.buckets, self._controls, self._sharing = buckets, controls, sharing

    def forward(self, segments: list[Segment], updates: TableUpdates, drafts: int = 0) -> Iterator[c.Command]:
        """The step, with room for `drafts` more tokens, after any table updates that do not fit in it."""
        tokens: list[int] = []
        ends = []
        for segment in segments:
            known = segment.seq.tokens[segment.start : segment.start + segment.count]
            tokens += known
            if len(known) < segment.count:
                tokens += (c.ON_DEVICE,) * (segment.count - len(known))
            ends.append(len(tokens))
        size, seqs = len(tokens) + drafts, len(segments)
        shared = self._sharing.forward(segments, size) if self._sharing else None
        batch = shared or self.buckets.forward(size)
        batch.tokens[: len(tokens)] = tokens
        batch.row[:seqs] = [each.row for each in segments]
        batch.kv_len[:seqs] = [each.start + each.count - each.skipped for each in segments]
        batch.skipped[:seqs] = [each.skipped for each in segments]
        batch.provisional[:seqs] = [each.provisional for each in segments]
        batch.query_start[1:] = len(tokens)
        batch.query_start[1 : seqs + 1] = ends
        batch.count[...] = seqs
        yield from self.table_updates(TableUpdates(*_fill(batch.updates, updates)))
        yield batch

    def table_updates(self, updates: TableUpdates) -> Iterator[TableUpdates]:
        while len(updates.row):
            command = self.buckets.table_updates()
            updates = TableUpdates(*_fill(command, updates))
            yield command

    def set_row(self, segment: Segment) -> c.SetRow:
        tokens, biases = segment.seq.tokens, segment.seq.parent.request.params.logit_bias
        command = self.buckets.set_row()
        command.row[...], command.tokens[: len(tokens)] = segment.row, tokens
        command.bias_ids[: len(biases)], command.bias_values[: len(biases)] = (
            list(biases),
            list(biases.values()),
        )
        return command

    def set_masks(self, masks: Masks) -> Iterator[c.SetMasks]:
        left: Sequence[Any] = masks.rows, masks.depths, masks.bits
        while len(left[0]):
            command = self.buckets.set_masks(len(left[0]))
            left = _fill(command, left)
            yield command

    def sample(self, segments: list[Segment], ends: list[int], masked: Sequence[int] = ()) -> c.Sample:
        """`ends` say where the segments end on the token axis. Either all have drafts or none has."""
        count = len(segments)
        rows = np.full(self.buckets.seq_bucket(count), self.buckets.rows, np.int32)
        rows[:count] = [each.row for each in segments]
        depth = max(len(each.drafts) for each in segments) if segments[0].drafts else 0
        batch = self.buckets.sample(count, depth, self._controls.gather(rows))
        batch.row[:], batch.count[...] = rows, count
        batch.position[:count] = [each.start + each.count for each in segments]
        if depth:
            batch.draft_count[:count] = [len(each.drafts) for each in segments]
            used = np.arange(batch.drafts.shape[1]) < batch.draft_count[:, None]
            batch.drafts[used] = [token for each in segments for token in each.drafts]
        batch.hidden[:count] = ends
        batch.hidden[:count] -= 1 + batch.draft_count[:count]
        if masked:
            batch.masked[:] = np.isin(rows, masked)
        return batch

    def draft_sample(self, segments: list[Segment], ends: list[int], drafted: list[int]) -> c.Sample:
        """A draft model's draws. Each follows the `drafted` tokens that it has already proposed."""
        batch = self.sample(segments, ends)
        batch.draft_count[: len(segments)] = drafted
        batch.provisional[: len(segments)] = [each.provisional for each in segments]
        return batch

    def scores(self, ends: dict[Segment, int]) -> Iterator[tuple[list[Segment], c.Score]]:
        """The commands for the logprobs of prompt tokens, each with the segment of every token."""
        wanted = [
            (
                segment,
                end - segment.start - segment.count + place - 1,
                segment.seq.parent.request.prompt[place],
            )
            for segment, end in ends.items()
            for place in segment.scores or ()
        ]
        for piece in pieces(wanted, self.buckets.score_rows):
            batch, (segments, hidden, tokens) = self.buckets.score(), zip(*piece, strict=True)
            batch.hidden[: len(piece)], batch.tokens[: len(piece)] = hidden, tokens
            batch.alternatives[...] = max(
                each.seq.parent.request.params.prompt_logprobs or 0 for each in set(segments)
            )
            batch.count[...] = len(piece)
            yield list(segments), batch

    def find_ngrams(self, plan: DraftPlan) -> c.FindNgrams:
        segments, lengths = plan.segments, [each.start + each.count for each in plan.segments]
        command, count = self.buckets.find_ngrams(len(segments), max(lengths)), len(segments)
        command.row[:count], command.length[:count] = [each.row for each in segments], lengths
        command.provisional[:count] = [each.provisional for each in segments]
        command.slots[:count] = [each.draft_slots for each in segments]
        command.lengths[:], command.room[...] = plan.lengths, plan.room
        return command


def _fill(command: Sequence[np.ndarray], columns: Sequence[Any]) -> list[Any]:
    """Copies as many entries as fit into a blank command, and returns the rest."""
    size = len(command[0])
    for blank, column in zip(command, columns, strict=True):
        blank[: len(column)] = column[:size]
    return [column[size:] for column in columns]
