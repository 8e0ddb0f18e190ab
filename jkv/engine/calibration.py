"""The text from which quantized pages learn the keys' centre and spread, at start."""

from collections.abc import Iterator
from importlib import resources

import numpy as np

from jkv.errors import InvalidConfig
from jkv.options import EngineOptions
from jkv.runtime.commands import Calibrate
from jkv.text.tokenizer import Tokenizer
from jkv.userfiles import iter_text

_LENGTH = 256
_MOST_TOKENS = 16 * _LENGTH


def read_tokens(options: EngineOptions, tokenizer: Tokenizer, vocab: int) -> list[int]:
    """Empty unless keys are quantized or sketched."""
    if options.kv_cache_dtype == "auto" and not options.sparse_pages:
        return []
    if file := options.kv_calibration:
        tokens = tokenizer.encode(next(iter_text(file), ""))[:_MOST_TOKENS]
        if len(tokens) < _LENGTH:
            raise InvalidConfig(f"kv_calibration: {file} has {len(tokens)} tokens; it needs {_LENGTH}")
    elif tokenizer.has_text:
        text = resources.files(__package__).joinpath("calibration.txt").read_text("utf-8")
        tokens = tokenizer.encode(text)[: 2 * _LENGTH]
    else:
        tokens = [index * 7919 for index in range(2 * _LENGTH)]
    return [token % vocab for token in tokens]


def commands(tokens: list[int], max_positions: int, learned_positions: bool) -> Iterator[Calibrate]:
    if not tokens:
        return
    length = min(_LENGTH, max_positions)
    # Learned positions shape the keys, so the stretches of text must visit them all.
    places = max_positions // length if learned_positions else 1
    rounds = max(round(len(tokens) / length), places)
    for done, stretch in enumerate(np.resize(np.array(tokens, np.int32), (rounds, length))):
        positions = np.arange(length, dtype=np.int32) + done % places * length
        stretch[0], positions[0] = tokens[0], 0
        yield Calibrate(stretch, positions, np.array(1 / (done + 1), np.float32))
