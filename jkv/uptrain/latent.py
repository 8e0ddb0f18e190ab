"""Turns a layer's keys and values into a rotary key and a latent, on plain arrays.

RoPE keeps most maps from folding into the queries: only one complex factor for each head and frequency passes
through it. So the keys' principal components at each frequency compete for a place in one shared rotary key.
The rest of the keys stop turning. They and the values can then be mixed freely, and their principal
components are the latent. Every error is weighted by what it would do to the layer's output.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.linalg import eigh

from jkv.models.families import config_from_dict, config_to_dict
from jkv.models.families.latent import marked
from jkv.models.spec import AttentionSpec, ModelConfig
from jkv.uptrain.calibration import LatentStatistics, outer
from jkv.uptrain.subspace import RIDGE, Maps, ridged

# Added to each channel's variance, as a share of it. Directions that the text never took then still count.
_NOISE = 1e-4


def to_latent(
    config: ModelConfig,
    params: Mapping[str, Any],
    statistics: Sequence[LatentStatistics],
    size: int,
    rotary: int,
) -> tuple[ModelConfig, dict[str, Any]]:
    """The model that caches `size` numbers a token a layer, of which up to `rotary` are the rotary key."""
    new, frequencies = dict(params), []
    for index, (spec, seen) in enumerate(zip(config.attention, statistics, strict=True)):
        prefix = f"layers.{index}."
        names = [name + bias for name in "kvo" for bias in ("", "_bias") if prefix + name + bias in params]
        old = {name: np.asarray(new.pop(prefix + name), np.float64) for name in names}
        chosen, weights = _Layer(spec, old, seen).converted(size, rotary)
        dtype = params[prefix + "o"].dtype
        new |= {prefix + name: value.astype(dtype) for name, value in weights.items()}
        new[prefix + "o"] = params[prefix + "o"]
        frequencies.append(chosen)
    return config_from_dict(marked(config_to_dict(config), size, frequencies)), new


def most_rotary(config: ModelConfig) -> int:
    """The rotary key that holds every turning channel."""
    return max(spec.kv_heads * spec.rope.dim if spec.rope else 0 for spec in config.attention)


class _Layer:
    """x is a token's keys and then its values, of all KV heads."""

    def __init__(self, spec: AttentionSpec, weights: dict[str, np.ndarray], seen: LatentStatistics) -> None:
        self.spec, self.weights, self.seen = spec, weights, seen
        self.width = spec.kv_heads * spec.head_dim  # of the keys, and of the values
        self.covariance = ridged(seen.stacked.covariance * (1 + _NOISE * np.eye(2 * self.width)))
        self.frequencies = np.array(spec.rope.frequencies if spec.rope else ())
        # What an error in a key does to the output: [heads, dim, dim].
        energy = seen.queries.covariance + outer(seen.queries.mean)
        self.key_metric = energy * (spec.scale**2 * seen.sensitivity)[:, None, None]

    def converted(self, size: int, rotary: int) -> tuple[list[int], dict[str, np.ndarray]]:
        """The rotary key's frequencies, by their index, and the new weights."""
        spec, old, width, mean = self.spec, self.weights, self.width, self.seen.stacked.mean
        chosen, turning = self._rotary_key(rotary // 2)
        latent = self._latent(turning, size - len(turning.encode))

        encode = np.concatenate([latent.encode, np.pad(turning.encode, ((0, 0), (0, width)))])
        bias = encode @ np.concatenate([old.get(f"{name}_bias", np.zeros(width)) for name in "kv"])
        bias[: len(latent.encode)] -= latent.encode @ mean
        key_up, value_up = map(self._for_queries, np.split(latent.decode, 2))
        weights = {
            "kv_down": encode @ np.concatenate([old["k"], old["v"]]),
            "kv_down_bias": bias,
            "kv_up": np.concatenate([key_up, value_up], 1).reshape(-1, len(latent.encode)),
            # Softmax ignores the mean key. Its weights sum to one, so the mean value is a constant.
            "o_bias": old.get("o_bias", 0) + old["o"] @ self._for_queries(mean[width:]).ravel(),
        }
        if chosen:
            weights["rotary_up"] = self._for_queries(turning.decode).reshape(spec.heads * spec.head_dim, -1)
        return chosen, weights

    def _rotary_key(self, pairs: int) -> tuple[list[int], Maps]:
        """The components that would lose most if they stopped turning. The maps act on the keys."""
        spec, half, heads = self.spec, len(self.frequencies), self.spec.kv_heads
        pair = np.arange(half)
        re = pair[:, None] + spec.head_dim * np.arange(heads)  # each frequency's channel in each head
        im, moment = re + half, self.covariance + outer(self.seen.stacked.mean)

        def between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return moment[a[:, :, None], b[:, None]]

        moments = between(re, re) + between(im, im) + 1j * (between(im, re) - between(re, im))
        metric = self.key_metric[:, pair, pair] + self.key_metric[:, pair + half, pair + half]
        root = np.sqrt(self._by_kv_head(metric).T + RIDGE * metric.max(initial=0) + 1e-30)
        energy, vectors = np.linalg.eigh(outer(root) * moments)
        distances = np.arange(min(self.seen.context, spec.window or self.seen.context))
        turn = np.average(
            np.exp(1j * np.outer(self.frequencies, distances)), 1, weights=len(distances) - distances
        )
        score = energy * (1 - abs(turn) ** 2)[:, None]
        frequency, component = np.divmod(np.sort(np.argsort(-score.ravel())[:pairs]), heads)

        encode = vectors[frequency, :, component].conj() * root[frequency]
        decode = vectors[frequency, :, component] / root[frequency]
        size = np.linalg.norm(encode, axis=1, keepdims=True)  # Weights keep their usual scale.

        def real(factors: np.ndarray) -> np.ndarray:
            matrix = np.zeros((2, len(frequency), self.width))
            rows = np.arange(len(frequency))[:, None]
            matrix[:, rows, re[frequency]] = factors.real, factors.imag
            matrix[:, rows, im[frequency]] = -factors.imag, factors.real
            return matrix.reshape(-1, self.width)

        return frequency.tolist(), Maps(real(encode / size), real(decode.conj() * size).T)

    def _latent(self, turning: Maps, size: int) -> Maps:
        """Encodes x less its mean, and decodes all of it that does not turn."""
        out = self.weights["o"].T.reshape(self.spec.heads, self.spec.head_dim, -1)
        metrics = np.concatenate([self._by_kv_head(x) for x in (self.key_metric, out @ out.mT)])
        values, vectors = np.linalg.eigh(metrics)
        roots = (vectors * np.sqrt(np.maximum(values, RIDGE * values.max() + 1e-30))[:, None]).mT
        full = 2 * self.width

        def weighted(x: np.ndarray) -> np.ndarray:
            return (roots @ self._still(turning, x).reshape(*roots.shape[:2], -1)).reshape(x.shape)

        energy, top = eigh(weighted(weighted(self.covariance).T), subset_by_index=(full - size, full - 1))
        # One factor for all, so that an error of one size costs the same in every channel of the latent.
        encode = top.T @ weighted(np.eye(full))
        factor = np.sqrt(size) / np.linalg.norm(encode)
        return Maps(factor * encode, self._still(turning, self.covariance @ encode.T) / (factor * energy))

    def _still(self, turning: Maps, x: np.ndarray) -> np.ndarray:
        """Each column without what the rotary key holds of it."""
        keys, values = np.split(x, 2)
        keys = keys - turning.decode @ (turning.encode @ keys)
        if rope := self.spec.rope:  # YaRN's gain goes with the rotation, which these keys lose.
            keys[np.arange(self.width) % self.spec.head_dim < rope.dim] *= rope.gain**2
        return np.concatenate([keys, values])

    def _by_kv_head(self, x: np.ndarray) -> np.ndarray:
        """Sums over each one's query heads."""
        return x.reshape(self.spec.kv_heads, self.spec.heads // self.spec.kv_heads, *x.shape[1:]).sum(1)

    def _for_queries(self, x: np.ndarray) -> np.ndarray:
        """From rows for the KV heads' channels to [heads, dim, ...]."""
        heads = x.reshape(self.spec.kv_heads, self.spec.head_dim, *x.shape[1:])
        return heads.repeat(self.spec.heads // self.spec.kv_heads, 0)
