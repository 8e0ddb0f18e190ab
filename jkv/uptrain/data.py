"""Streams text and JSONL files as tokens, and packs them into shuffled sequences."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jkv.errors import InvalidConfig, InvalidRequest
from jkv.text.tokenizer import Tokenizer, check_text
from jkv.userfiles import File, iter_text, read_jsonl

SHUFFLE_TOKENS = 2**20
_JSONL = (".jsonl", ".ndjson")


class Position(NamedTuple):
    """Where a shuffle buffer starts, and how many of its sequences are used."""

    epoch: int = 0
    file: int = 0
    piece: int = 0
    taken: int = 0


class Corpus:
    """A text file is one document, and so is each record of a JSONL file. EOS follows every document."""

    def __init__(self, files: Sequence[File], tokenizer: Tokenizer, field: str = "text") -> None:
        tokenizer.require_text()
        self.files, self._tokenizer, self._field = files, tokenizer, field

    def pieces(self, file: int = 0, piece: int = 0) -> Iterator[tuple[int, int, list[int]]]:
        """Tokens from this place to the end, each piece with its own place."""
        tokenizer = self._tokenizer
        for index in range(file, len(self.files)):
            texts = itertools.islice(enumerate(self._texts(self.files[index])), piece * (index == file), None)
            for number, (text, starts, ends) in texts:
                ids = (
                    tokenizer.encode(text) if starts else tokenizer.encode_continuation(text) if text else []
                )
                yield index, number, [*ids, *tokenizer.eos_token_ids[:ends]]

    def head(self, count: int) -> list[int]:
        """The first `count` tokens, or all there are."""
        return list(itertools.islice((token for *_, ids in self.pieces() for token in ids), count))

    def _texts(self, path: File) -> Iterator[tuple[str, bool, bool]]:
        """Pieces of text, and whether each starts and ends a document."""
        if Path(path).suffix.lower() not in _JSONL:
            started = False
            for text in iter_text(path):
                yield text, not started, False
                started = True
            if started:
                yield "", False, True
            return
        for number, record in read_jsonl(path):
            value = record.get(self._field) if isinstance(record, dict) else None
            if not isinstance(value, str):
                raise InvalidConfig(
                    f"{path}, line {number}: expected an object with text under {self._field!r}"
                )
            try:
                check_text(value, "the text")
            except InvalidRequest as error:
                raise InvalidConfig(f"{path}, line {number}: {error}") from None
            if value:
                yield value, True, True


class Sequences:
    """Endless packed sequences of `length` tokens. The same seed and `position` give the same ones."""

    def __init__(self, corpus: Corpus, length: int, seed: int, position: Position) -> None:
        self.position = position
        self._corpus, self._length, self._seed = corpus, length, seed
        self._rows = self._shuffled()

    def take(self, count: int) -> np.ndarray:
        return np.stack(list(itertools.islice(self._rows, count)))

    def _shuffled(self) -> Iterator[np.ndarray]:
        for start, tokens in self._buffers(self.position):
            # The last sequence overlaps the one before it, so that no text is dropped.
            offsets = np.minimum(np.arange(0, len(tokens), self._length), len(tokens) - self._length)
            np.random.default_rng([self._seed, *start[:3]]).shuffle(offsets)
            for index in range(start.taken, len(offsets)):
                self.position = start._replace(taken=index + 1)
                yield tokens[offsets[index] :][: self._length]

    def _buffers(self, start: Position) -> Iterator[tuple[Position, np.ndarray]]:
        while True:
            held: list[int] = []
            for file, piece, ids in self._corpus.pieces(start.file, start.piece):
                held += ids
                if len(held) >= max(SHUFFLE_TOKENS, self._length):
                    yield start, np.array(held, np.int32)
                    start, held = Position(start.epoch, file, piece + 1), []
            if len(held) >= self._length:
                yield start, np.array(held, np.int32)
            elif start.file == start.piece == 0:
                names = ", ".join(map(str, self._corpus.files[:3]))
                raise InvalidConfig(
                    f"the data ({names}) has {len(held)} tokens; a sequence needs {self._length}"
                )
            start = Position(start.epoch + 1)
