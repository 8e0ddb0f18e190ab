"""Weight quantizers, on the host, shared by every device's kernels. A weight is `code * scale`."""

from collections.abc import Iterator

import numpy as np
from jax.numpy import bfloat16
from jaxtyping import Float, Float32, Int8

GROUP = 32
"""Inputs that share one int4 scale."""

# Where a group's largest magnitude may land. Beyond -8 it is clipped, and the others get finer steps.
_PEAKS = (-8.0, -7.0, -7.5, -8.4, -8.9)
_CHUNK = 1 << 16  # weights handled at a time, so that temporaries stay in the cache


def quantize_int8(
    matrix: Float[np.ndarray, "out in"],
) -> tuple[Int8[np.ndarray, "out in"], Float32[np.ndarray, " out"]]:
    """Codes in -127..127 and a float32 scale for each output row."""
    codes = np.empty(matrix.shape, np.int8)
    scales = np.empty(len(matrix), np.float32)
    for rows, chunk in _chunks(matrix):
        scales[rows] = np.maximum(chunk.max(1), -chunk.min(1)) / 127
        chunk *= _inverse(scales[rows])[:, None]
        codes[rows] = np.rint(chunk, out=chunk)
    return codes, scales


def quantize_int4(
    matrix: Float[np.ndarray, "out in"],
) -> tuple[Int8[np.ndarray, "out padded_in"], Float[np.ndarray, "out groups"]]:
    """Codes in -8..7, one to a byte, and a signed bfloat16 scale for each group. Padding has code 0."""
    groups = -(-matrix.shape[1] // GROUP)
    codes = np.empty((len(matrix), groups * GROUP), np.int8)
    scales = np.empty((len(matrix), groups), bfloat16)
    for rows, chunk in _chunks(matrix):
        if padding := -chunk.shape[1] % GROUP:
            chunk = np.pad(chunk, ((0, 0), (0, padding)))
        columns = np.ascontiguousarray(chunk.reshape(-1, GROUP).T)  # NumPy reduces short rows slowly
        scale = _best_scale(columns).astype(bfloat16)
        codes[rows] = _int4_codes(columns, scale.astype(np.float32)).T.reshape(chunk.shape)
        scales[rows] = scale.reshape(-1, groups)
    return codes, scales


def _best_scale(columns: np.ndarray) -> np.ndarray:
    """For each column, the least-squares scale of whichever candidate rounding leaves the least error.

    Errors count by the weight's magnitude. Plain least squares clips large weights, which hurts a model more.
    """
    sizes = np.abs(columns)
    low, high = columns.min(0), columns.max(0)
    largest = np.where(-low > high, low, high)
    best, best_gain = largest / -8, np.zeros_like(largest)
    for peak in _PEAKS:
        codes = _int4_codes(columns, largest / peak)
        weighted = codes * sizes
        overlap = np.einsum("ij,ij->j", weighted, columns)
        scale = overlap * _inverse(np.einsum("ij,ij->j", weighted, codes))
        gain = scale * overlap
        best, best_gain = np.where(gain > best_gain, scale, best), np.maximum(gain, best_gain)
    return best


def _int4_codes(columns: np.ndarray, scale: np.ndarray) -> np.ndarray:
    codes = columns * _inverse(scale)
    return np.rint(codes, out=codes).clip(-8, 7, out=codes)


def _inverse(x: np.ndarray) -> np.ndarray:
    return 1 / np.where(np.abs(x) < np.finfo(np.float32).tiny, np.float32(1), x)


def _chunks(matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Float32 copies of a few rows at a time."""
    step = max(1, _CHUNK // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        yield rows, matrix[rows].astype(np.float32)
