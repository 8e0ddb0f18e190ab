"""Turns scheduled work into one model's device commands."""

import hashlib
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jkv.cache.tables import TableUpdates
from jkv.errors import GenerationError
from jkv.runtime import commands as c
from jkv.runtime.device import Device
from jkv.runtime.layout import MASKS, neutral_controls
from jkv.scheduling.sequence import Sequence, Work
from pallas_kernels.verification.reference import GREEDY, SEEDED, UNSEEDED

T = TypeVar("T")
_GREEDY_BELOW = 1e-5  # any colder, and float32 logits would drown the noise anyway


class Drawn(NamedTuple):
    works: list[Work]
    result: c.Sampled


class Scored(NamedTuple):
    seqs: list[Sequence]  # one for each token, in order
    result: c.Logprobs


def pieces(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Feeder:
    def __init__(self, device: Device, model: int) -> None:
        self.layout = device.programs[model].layout
        self.failed: list[tuple[Sequence, GenerationError]] = []
        self._device, self._model = device, model
        # By row, and one more for padding, so that a step only gathers.
        self._controls = neutral_controls(self.layout.rows + 1)

    def _run(self, command: c.Command) -> Any:
        return self._device.run(self._model, command)

    def forward(self, works: list[Work], updates: TableUpdates) -> tuple[c.Stepped, list[int]]:
        """Starts the model. Also returns where each work's tokens end on the token axis."""
        tokens: list[int] = []
        rows, ends, lengths, skipped = [], [], [], []
        for work in works:
            lease, stop = work.lease, work.start + work.count
            if lease.fresh:
                self._welcome(work.seq, lease.row)
                lease.fresh = False
            tokens += lease.tokens[work.start : stop] or (c.ON_DEVICE,)
            tokens += work.drafts
            rows.append(lease.row)
            ends.append(len(tokens))
            lengths.append(stop + len(work.drafts) - lease.skipped)
            skipped.append(lease.skipped)
        batch, seqs = self.layout.step(len(tokens)), len(works)
        batch.tokens[: len(tokens)] = tokens
        batch.row[:seqs], batch.kv_len[:seqs], batch.skipped[:seqs] = rows, lengths, skipped
        batch.query_start[1:] = len(tokens)
        batch.query_start[1 : seqs + 1] = ends
        batch.count[...] = seqs
        self.update_tables(_fill(batch.updates, updates))
        return self._run(batch), ends

    def update_tables(self, updates: TableUpdates) -> None:
        while len(updates.row):
            command = self.layout.table_updates()
            updates = _fill(command, updates)
            self._run(command)

    def sample(self, works: list[Work], ends: list[int]) -> list[Drawn]:
        """Sequences with drafts go apart from the rest, which then pay for no empty draft positions."""
        plain = [i for i, work in enumerate(works) if work.samples and not work.drafts]
        drafted = [i for i, work in enumerate(works) if work.drafts]
        parts = filter(None, (plain, drafted))
        return [self._sample([works[i] for i in part], [ends[i] for i in part]) for part in parts]

    def _sample(self, works: list[Work], ends: list[int]) -> Drawn:
        count = len(works)
        rows = np.full(self.layout.seq_bucket(count), self.layout.rows, np.int32)
        rows[:count] = np.array([work.lease.row for work in works])
        depth = max(len(work.drafts) for work in works) if works[0].drafts else 0
        batch = self.layout.sample(count, depth, c.Controls(*(column[rows] for column in self._controls)))
        batch.row[:], batch.count[...] = rows, count
        batch.hidden[:count] = ends
        batch.position[:count] = [work.start + work.count for work in works]
        for i, work in enumerate(works if depth else ()):
            batch.drafts[i, : len(work.drafts)] = work.drafts
            batch.draft_count[i] = len(work.drafts)
        batch.hidden[:count] -= 1 + batch.draft_count[:count]
        if self._model:
            batch.draft_count[:count] = [work.start + work.count - len(work.seq.tokens) for work in works]
        else:
            self._mask(works, batch)
        return Drawn(works, self._run(batch))

    def score(self, works: list[Work], ends: list[int]) -> list[Scored]:
        """Asks for the logprobs of the prompt tokens that follow this step's."""
        wanted = []
        for work, end in zip(works, ends, strict=True):
            group = work.seq.group
            if not group.started and group.unscored:
                prompt, stop = group.request.prompt, work.start + work.count
                places = range(max(group.scored, work.start), min(stop, len(prompt) - 1))
                wanted += [(work.seq, end - stop + place, prompt[place + 1]) for place in places]
                group.scored += len(places)
        scored = []
        for piece in pieces(wanted, self.layout.score_rows):
            batch, (seqs, hidden, tokens) = self.layout.score(), zip(*piece, strict=True)
            batch.hidden[: len(piece)], batch.tokens[: len(piece)], batch.count[...] = (
                hidden,
                tokens,
                len(piece),
            )
            batch.alternatives[...] = max(seq.group.request.params.prompt_logprobs or 0 for seq in set(seqs))
            scored.append(Scored(list(seqs), self._run(batch)))
        return scored

    def _welcome(self, seq: Sequence, row: int | None) -> None:
        request, layout = seq.group.request, self.layout
        params = request.params
        greedy = params.temperature < _GREEDY_BELOW or params.beam_width > 1
        seed = secrets.randbits(64) if params.seed is None else params.seed
        controls = c.Controls(
            mode=GREEDY if greedy else UNSEEDED if params.seed is None else SEEDED,
            key=np.frombuffer(hashlib.blake2b(f"{seed} {seq.index}".encode(), digest_size=8).digest(), "<u4"),
            prompt_len=len(request.prompt),
            temperature=1 if greedy else min(params.temperature, 1e30),
            top_k=0 if greedy or params.top_k >= layout.vocab else params.top_k,
            top_p=1 if greedy else params.top_p,
            min_p=0 if greedy else params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            biased=bool(params.logit_bias),
            logprobs=c.TOP if params.beam_width > 1 else -1 if params.logprobs is None else params.logprobs,
        )
        for column, value in zip(self._controls, controls, strict=True):
            column[row] = value
        if (
            params.logit_bias
            or params.repetition_penalty != 1
            or params.presence_penalty
            or params.frequency_penalty
        ):
            command, biases = layout.set_row(), len(params.logit_bias)
            command.row[...], command.tokens[: len(seq.tokens)] = row, seq.tokens
            command.bias_ids[:biases] = list(params.logit_bias)
            command.bias_values[:biases] = list(params.logit_bias.values())
            self._run(command)

    def _mask(self, works: list[Work], batch: c.Sample) -> None:
        """Grammars and `min_tokens` are both masks. They are made while the model runs."""
        masks = []
        for i, work in enumerate(works):
            request, matcher = work.seq.group.request, work.seq.matcher
            if not (matcher or request.params.min_tokens):
                continue
            too_early = len(request.prompt) + request.params.min_tokens - work.start - work.count
            if not matcher and (too_early <= 0 or not request.stop_token_ids):
                continue
            bits = np.full((len(work.drafts) + 1, self.layout.mask_words), 2**32 - 1, np.uint32)
            if matcher:
                # An illegal draft stays: it has to be rejected, for the draw after it to be unbiased.
                try:
                    matcher.fill_masks(bits, work.drafts)
                except GenerationError as error:
                    self.failed.append((work.seq, error))
            else:
                for token in request.stop_token_ids:
                    bits[:too_early, token // 32] &= ~np.uint32(1 << token % 32)
            batch.masked[i] = 1
            masks += [(work.lease.row, depth, words) for depth, words in enumerate(bits)]
        for piece in pieces(masks, MASKS):
            command = self.layout.set_masks()
            _fill(command, tuple(zip(*piece, strict=True)))
            self._run(command)


def _fill(command: tuple[np.ndarray, ...], columns: Any) -> TableUpdates:
    """Copies as many entries as fit into a blank command, and returns the rest."""
    size = len(command[0])
    for blank, column in zip(command, columns, strict=True):
        blank[: len(column)] = column[:size]
    return TableUpdates(*(column[size:] for column in columns))
