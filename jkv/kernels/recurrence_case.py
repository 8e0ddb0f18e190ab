"""A few steps of a recurrent layer, with what NumPy computes for them in float64 and with no stored state."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.interface import EPSILON, Inputs, RecurrenceKernel, Spans, StateShape

_ROWS = 3, 0, 4, 1  # row 2 belongs to nobody


def exact_outputs(shape: StateShape, inputs: Inputs) -> np.ndarray:
    """For one sequence from its start."""
    mixed, decays, rates, filters = (np.asarray(each, np.float64) for each in inputs)
    padded, width = np.pad(mixed, ((shape.taps - 1, 0), (0, 0))), shape.key_heads * shape.key_dim
    state, outputs = np.zeros((shape.heads, shape.key_dim, shape.value_dim)), []
    for token in range(len(mixed)):
        x = (padded[token : token + shape.taps] * filters).sum(0)
        query, key, value = np.split(x / (1 + np.exp(-x)), [width, 2 * width])
        query, key = (each.reshape(-1, 1, shape.key_dim).repeat(shape.group, 0) for each in (query, key))
        query, key = (each / np.sqrt((each**2).sum(-1, keepdims=True) + EPSILON) for each in (query, key))
        state *= np.exp(decays[token])[:, None, None]
        state += key.mT * rates[token, :, None, None] * (value.reshape(shape.heads, 1, -1) - key @ state)
        outputs.append((query @ state)[:, 0] / np.sqrt(shape.key_dim))
    return np.array(outputs)


def run_case(
    kernel: RecurrenceKernel, shape: StateShape, dtype: Any, prompt: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each sequence's outputs, and the exact ones. All memory starts as NaN, as do some drafts."""
    rng, lag, drafts = np.random.default_rng(0), shape.lag, shape.decode_tokens - 1
    # For each sequence in each step: its new tokens, and how many of them are then taken back.
    steps = [
        [(prompt, 0), (1, 0), (lag + 1, lag), (0, 0)],
        [(1 + drafts, drafts), (2 + drafts, 0), (lag + 3, 1), (1 + drafts, 0)],
        [(1, 0), (lag, 0), (1 + drafts, 0), (1, 0)],
        [(2 + drafts, 0), (1, 0), (1, 0), (0, 0)],
    ]
    size = 1 << max(sum(count for count, _ in step) for step in steps).bit_length()
    filters = rng.standard_normal((shape.taps, shape.channels), np.float32) * 0.6

    def tokens(count: int) -> list[np.ndarray]:
        """Some heads remember for long, and others hardly at all."""
        decays = -rng.random((count, shape.heads)) * np.geomspace(0.01, 30, shape.heads)
        mixed, rates = rng.standard_normal((count, shape.channels)), rng.random((count, shape.heads))
        return [mixed.astype(dtype), decays.astype(np.float32), rates.astype(np.float32)]

    empty = jax.eval_shape(lambda: kernel.allocate(shape, max(_ROWS) + 1, dtype))
    states = jax.tree.map(lambda leaf: jnp.asarray(np.full(leaf.shape, np.nan, leaf.dtype)), empty)
    advance = jax.jit(functools.partial(kernel.advance, shape), donate_argnums=0)
    kept: list[list[tuple]] = [[] for _ in _ROWS]  # each token's inputs and output
    settled = np.zeros(len(_ROWS), np.int32)
    for step in steps:
        counts, taken_back = np.array(step, np.int32).T
        start, ends, new = np.array(list(map(len, kept)), np.int32), counts.cumsum(), tokens(size)
        settling = np.maximum(settled, start + counts - lag)
        for end in [*ends[taken_back > 0] - 1, *range(ends[-1], size)]:
            new[0][end] = np.nan
        live = np.flatnonzero(counts)
        row, start, before, after = (
            np.pad(np.take(each, live), (0, 6 - len(live))) for each in (_ROWS, start, settled, settling)
        )
        query_start = np.pad([0, *ends[live]], (0, 6 - len(live)), "edge")
        spans = Spans(*map(jnp.int32, (row, query_start, start, before, after, len(live))))
        out, states = advance(states, Inputs(*map(jnp.asarray, (*new, filters))), spans)
        settled, each_token = settling, list(zip(*new, np.asarray(out), strict=True))
        for own, count, back, end in zip(kept, counts, taken_back, ends, strict=True):
            own += each_token[end - count : end - back]
    for own in kept:
        mixed, decays, rates, out = map(np.array, zip(*own, strict=True))
        yield out, exact_outputs(shape, Inputs(mixed, decays, rates, filters))  # type: ignore[arg-type]
