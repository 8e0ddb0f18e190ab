"""Rotary position embeddings and their scalings."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class Rope:
    """Turns channel i with channel i + dim / 2, by `frequencies[i]` radians a position."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    """Multiplies the turned channels (YaRN), so rotating twice is not one longer rotation."""

    @property
    def dim(self) -> int:
        """How many of a head's first channels turn; the rest pass through."""
        return 2 * len(self.frequencies)

    def rotate(
        self, x: Float[Array, "*tokens heads dim"], positions: Int[Array, "*tokens"]
    ) -> Float[Array, "*tokens heads dim"]:
        return self.turn(x, *self.angles(positions))

    def angles(self, positions: Int[Array, "*tokens"], exact: bool = False) -> tuple[Array, Array]:
        """The cosines and sines, which all layers can share.

        Models are trained on a float32 product, which is most of a radian out at position 16 million. For
        `exact` angles, a frequency is a 64-bit fraction of a turn, and integer overflow drops whole turns.
        """
        frequencies, at = np.array(self.frequencies, np.float32), positions[..., None, None]
        if not exact:
            return self.waves(at.astype(np.float32) * frequencies)
        low, high = np.modf(frequencies.astype(np.float64) / (2 * math.pi) % 1 * 2**32)
        phase = at.astype(np.int32) * high.astype(np.uint32).view(np.int32)
        phase = phase.astype(np.float32) + at.astype(np.float32) * low.astype(np.float32)
        return self.waves(phase * np.float32(2 * math.pi / 2**32))

    def waves(self, radians: Array) -> tuple[Array, Array]:
        import jax.numpy as jnp  # Reading a config needs no JAX.

        return jnp.cos(radians) * self.gain, jnp.sin(radians) * self.gain

    def turn(self, x: Array, cos: Array, sin: Array) -> Array:
        import jax.numpy as jnp

        a, b, rest = jnp.split(x.astype(jnp.float32), [self.dim // 2, self.dim], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def base_frequencies(dim: int, theta: float) -> np.ndarray:
    # Rounded to float32 at the steps where training rounded: far positions magnify the last bit.
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)


def llama3_share(frequencies: np.ndarray, context: int, low: float, high: float) -> np.ndarray:
    """How far each frequency is slowed, from 0 to 1, by the turns it makes in the original context."""
    turns = context * frequencies / (2 * math.pi)
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1)


def yarn_share(dim: int, theta: float, context: int, fast: float, slow: float, truncate: bool) -> np.ndarray:
    """The same for YaRN, whose ramp is linear in the channel's index."""
    first, last = (dim / 2 * math.log(context / (2 * math.pi * turns), theta) for turns in (fast, slow))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return np.clip((np.arange(dim // 2) - first) / (last - first or 1e-3), 0, 1)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
