"""Merges a model's KV heads into fewer, on plain arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jkv.errors import InvalidConfig
from jkv.models.merging import why_heads_cannot_merge
from jkv.models.spec import AttentionSpec, ModelConfig
from jkv.uptrain.subspace import Maps, Subspaces, cheapest_groups, pair_costs

if TYPE_CHECKING:
    from jkv.uptrain.calibration import LayerStatistics

Method = Literal["fit", "mean", "first", "random"]


def with_kv_heads(config: ModelConfig, kv_heads: int) -> ModelConfig:
    if reason := why_heads_cannot_merge(config):
        raise InvalidConfig(f"{config.family} cannot be converted: {reason}")
    heads, most = config.attention[0].heads, config.num_kv_heads
    valid = [n for n in range(1, most + 1) if heads % n == 0]
    if kv_heads not in valid:
        raise InvalidConfig(
            f"kv_heads must divide the model's {heads} query heads and not exceed its "
            f"{most} KV heads: choose from {', '.join(map(str, valid))}, not {kv_heads}"
        )
    return config.with_kv_heads(kv_heads)


def merge_heads(
    config: ModelConfig,
    params: Mapping[str, Any],
    kv_heads: int,
    method: Method,
    *,
    statistics: Sequence[LayerStatistics] = (),
    regroup: bool = True,
    seed: int = 0,
) -> dict[str, Any]:
    """The parameters of `with_kv_heads(config, kv_heads)`, in their old dtypes.

    `fit` needs `statistics`; with `regroup` it merges similar heads, and otherwise neighbours.
    """
    merged, rng = dict(params), np.random.default_rng(seed)
    for index, attention in enumerate(config.attention):
        prefix = f"layers.{index}."
        names = [name + bias for name in "qkvo" for bias in ("", "_bias") if prefix + name + bias in params]
        layer = _Layer(
            attention, {name: np.asarray(params[prefix + name], np.float64) for name in names}, kv_heads
        )
        weights = layer.fit(statistics[index], regroup) if method == "fit" else layer.pool(method, rng)
        merged |= {
            prefix + name: value.astype(params[prefix + name].dtype) for name, value in weights.items()
        }
    return merged


class _Layer:
    """One layer's attention weights. KV heads are repeated until they split evenly into the new groups."""

    def __init__(self, spec: AttentionSpec, weights: dict[str, np.ndarray], kv_heads: int) -> None:
        self.spec, self.weights, self.dim = spec, weights, spec.head_dim
        self.heads = math.lcm(spec.kv_heads, kv_heads)
        self.source = np.arange(self.heads) * spec.kv_heads // self.heads
        self.neighbours = np.arange(self.heads).reshape(kv_heads, -1)

    def pool(self, method: Method, rng: np.random.Generator) -> dict[str, np.ndarray]:
        pooled = {}
        for name in sorted(self.weights.keys() & {"k", "k_bias", "v", "v_bias"}):
            old = self.weights[name]
            grouped = self._by_head(old)[self.neighbours]
            new = grouped.mean(axis=1) if method == "mean" else grouped[:, 0]
            if method == "random":
                new = rng.normal(0, 0 if name.endswith("_bias") else old.std(), new.shape)
            pooled[name] = new.reshape(-1, *old.shape[1:])
        return pooled

    def fit(self, statistics: LayerStatistics, regroup: bool) -> dict[str, np.ndarray]:
        turning, still = self._key_problems(statistics)
        values = self._value_problem(statistics)
        groups = self.neighbours
        if regroup and 1 < len(groups) < self.heads:
            keys = [problem for problem in (turning, still) if problem]
            groups = cheapest_groups(
                pair_costs(keys, self.heads) + pair_costs([values], self.heads), len(groups)
            )
        value_maps = Maps(*(maps[0] for maps in _solve(values, groups)))
        return self._fold(groups, self._key_maps(turning, still, groups), value_maps, statistics.values.mean)

    def _key_problems(self, statistics: LayerStatistics) -> tuple[Subspaces | None, Subspaces | None]:
        """One complex problem for each RoPE frequency, and one real problem for the other channels."""
        attention, queries = self.spec, statistics.queries
        energy = queries.covariance + queries.mean[:, :, None] * queries.mean[:, None, :]
        metric = energy.reshape(self.heads, -1, self.dim, self.dim).sum(axis=1)
        mean, covariance = self._by_head(statistics.keys.mean), self._by_heads(statistics.keys.covariance)
        # Softmax ignores what all keys share, unless a soft cap comes first.
        if attention.soft_cap is not None:
            mean, covariance = np.zeros_like(mean), covariance + np.multiply.outer(mean, mean)
        half = len(attention.rope.frequencies) if attention.rope else 0
        turning = still = None
        if attention.rope:
            re, im = np.arange(half), np.arange(half, 2 * half)
            moment = covariance[:, re, :, re] + covariance[:, im, :, im]
            moment = moment + 1j * (covariance[:, im, :, re] - covariance[:, re, :, im])
            # A mean key matters as far as it turns in the context: slow frequencies hold large, idle ones.
            distances = np.arange(min(statistics.context, attention.window or statistics.context))
            turned = 1 - abs(np.exp(1j * np.outer(attention.rope.frequencies, distances)).mean(axis=1)) ** 2
            centre = (mean[:, re] + 1j * mean[:, im]).T
            moment = moment + np.einsum("f,fa,fb->fab", turned, centre, centre.conj())
            weight = (metric[:, re, re] + metric[:, im, im]).T
            turning = Subspaces(moment[:, :, None, :, None], weight[:, :, None, None])
        if 2 * half < self.dim:
            rest = slice(2 * half, None)
            still = Subspaces(covariance[None, :, rest, :, rest], metric[None, :, rest, rest])
        return turning, still

    def _value_problem(self, statistics: LayerStatistics) -> Subspaces:
        out = self.weights["o"].T.reshape(self.heads, -1, self.dim, len(self.weights["o"]))
        moment = self._by_heads(statistics.values.covariance)
        if "o_bias" not in self.weights:  # Which would otherwise take the mean.
            mean = self._by_head(statistics.values.mean)
            moment = moment + np.multiply.outer(mean, mean)
        return Subspaces(moment[None], (out @ out.swapaxes(-1, -2)).sum(axis=1)[None])

    def _key_maps(self, turning: Subspaces | None, still: Subspaces | None, groups: np.ndarray) -> Maps:
        maps = np.zeros((2, self.heads, self.dim, self.dim))
        if turning:
            # A norm between the projection and RoPE lets only changes of sign through unaltered.
            factors = _solve(turning, groups, signs=bool(self.spec.qk_norm))[..., 0, 0].swapaxes(1, 2)
            re, im = np.arange(2 * factors.shape[-1]).reshape(2, -1)
            maps[..., re, re] = maps[..., im, im] = factors.real
            maps[..., im, re], maps[..., re, im] = factors.imag, -factors.imag
        if still:
            maps[..., -still.dim :, -still.dim :] = _solve(still, groups)[:, 0]
        if self.spec.qk_norm:  # The statistics are of normalized keys, so bring the heads to one scale.
            size = np.linalg.norm(self._by_head(self.weights["k"]), axis=(1, 2)) + 1e-30
            for group in groups:
                maps[0, group] *= (size[group].mean() / size[group])[:, None, None]
        return Maps(*maps)

    def _fold(
        self, groups: np.ndarray, keys: Maps, values: Maps, value_mean: np.ndarray
    ) -> dict[str, np.ndarray]:
        def encoded(maps: Maps, x: np.ndarray) -> np.ndarray:
            merged = (maps.encode @ self._by_head(x.reshape(len(x), -1)))[groups].sum(axis=1)
            return merged.reshape(-1, *x.shape[1:])

        def decoding(maps: Maps, x: np.ndarray) -> np.ndarray:
            """Rows that belong to query heads, now reading the shared head, in the groups' order."""
            rows = x.reshape(self.heads, len(x) // (self.heads * self.dim), self.dim, -1)
            return (maps.decode.swapaxes(1, 2)[:, None] @ rows)[groups].reshape(x.shape)

        old = self.weights
        new = {"o": decoding(values, old["o"].T).T}
        for weight, fold, maps in ("q", decoding, keys), ("k", encoded, keys), ("v", encoded, values):
            new |= {name: fold(maps, old[name]) for name in (weight, f"{weight}_bias") if name in old}
        if "o_bias" in old:  # Attention weights sum to one, so the mean value is a constant of the output.
            before = old["o"] @ self._for_queries(value_mean)
            new["o_bias"] = old["o_bias"] + before - new["o"] @ self._for_queries(encoded(values, value_mean))
        return new

    def _by_head(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(-1, self.dim, *x.shape[1:])[self.source]

    def _by_heads(self, square: np.ndarray) -> np.ndarray:
        return self._by_head(square).reshape(self.heads, self.dim, -1, self.dim)[:, :, self.source]

    def _for_queries(self, x: np.ndarray) -> np.ndarray:
        heads = x.reshape(-1, self.dim)
        return heads.repeat(self.spec.heads // len(heads), axis=0).ravel()


def _solve(problem: Subspaces, groups: np.ndarray, *, signs: bool = False) -> np.ndarray:
    """Every head's encode and decode maps: [2, batch, heads, dim, dim]."""
    solve = problem.solve_signs if signs else problem.solve
    return np.concatenate([solve(group) for group in groups], axis=2)[:, :, np.argsort(groups.ravel())]
