"""A running estimate of how long a step takes, by its number of tokens."""

import math

import numpy as np


def smoothed(estimate: float, sample: float) -> float:
    """A running mean. A stall says nothing about the next step, so one sample can raise it only so far."""
    return 0.75 * estimate + 0.25 * min(sample, 2 * estimate)


class StepTimes:
    def __init__(self) -> None:
        self._points: dict[int, tuple[float, float]] = {}
        self._curve: tuple[np.ndarray, np.ndarray] | None = None  # the points, sorted

    def record(self, tokens: int, seconds: float) -> None:
        size_class = round(2 * math.log2(tokens))
        old_tokens, old_seconds = self._points.get(size_class, (tokens, seconds))
        self._points[size_class] = smoothed(old_tokens, tokens), smoothed(old_seconds, seconds)
        self._curve = None

    def __bool__(self) -> bool:
        return bool(self._points)

    def estimate(self, tokens: np.ndarray | int) -> np.ndarray:
        """Seconds, or zero before any record. Beyond the largest step, tokens cost half its average."""
        if not self._points:
            return np.zeros_like(tokens, float)
        if self._curve is None:
            sizes, seconds = np.array(sorted(self._points.values())).T
            self._curve = sizes, np.minimum.accumulate(seconds[::-1])[::-1]
        sizes, seconds = self._curve
        return (
            np.interp(tokens, sizes, seconds)
            + np.maximum(tokens - sizes[-1], 0) * seconds[-1] / sizes[-1] / 2
        )
