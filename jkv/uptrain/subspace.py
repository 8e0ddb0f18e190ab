"""The linear algebra of `fit`: which heads to merge, and the shared head that loses least.

Head j holds a vector x_j (its key or its value). A group stores only s = sum_j encode_j x_j, and head j reads
decode_j s in place of x_j. The loss is sum_j E[e_j^H metric_j e_j] for the errors e_j. It is least when s
spans the top principal components of the stacked metric_j^(1/2) x_j.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RIDGE = 1e-7  # relative; about the noise of statistics taken in float32


class Maps(NamedTuple):
    """The cache holds `encode @ x`, and `decode` times that stands for x. Merged heads have a pair each."""

    encode: np.ndarray
    decode: np.ndarray


def _adjoint(x: np.ndarray) -> np.ndarray:
    return x.conj().swapaxes(-1, -2)


def ridged(x: np.ndarray) -> np.ndarray:
    size = x.shape[-1]
    mean = np.trace(x, axis1=-2, axis2=-1).real[..., None, None] / size
    return x + (RIDGE * mean + 1e-30) * np.eye(size)


class Subspaces:
    """A batch of independent problems over the same heads, real or complex.

    `moment` is E[x x^H] as [batch, heads, dim, heads, dim], and `metric` is [batch, heads, dim, dim].
    """

    def __init__(self, moment: np.ndarray, metric: np.ndarray) -> None:
        self.moment = moment
        self.metric = metric
        self.dim = metric.shape[-1]
        values, vectors = np.linalg.eigh(metric)
        floor = RIDGE * values.max(axis=(1, 2), keepdims=True) + 1e-30
        self._root = vectors * np.sqrt(np.maximum(values, floor))[..., None, :] @ _adjoint(vectors)

    def energy(self) -> float:
        """The loss if nothing were kept."""
        return float(np.einsum("bhihj,bhji->", self.moment, self.metric).real)

    def loss(self, group: Sequence[int]) -> float:
        """The least loss when these heads share one."""
        moment, root = self._stack(group)
        return float(np.linalg.eigvalsh(root @ moment @ root)[:, : -self.dim].sum())

    def solve(self, group: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The best encode and decode maps, each [batch, len(group), dim, dim]."""
        moment, root = self._stack(group)
        top = np.linalg.eigh(root @ moment @ root)[1][..., -self.dim :]
        # Any basis of the subspace would do. The orthogonal one nearest to mean pooling keeps the weights at
        # their usual scale, which rounding, quantized pages and the optimizer all rely on.
        basis = _adjoint(np.linalg.qr(root @ top)[0])
        blocks = (len(moment), self.dim, len(group), self.dim)
        left, _, right = np.linalg.svd(basis.reshape(blocks).sum(axis=2))
        encode = _adjoint(left @ right) @ basis / np.sqrt(len(group))
        decode = _adjoint(np.linalg.solve(encode @ moment @ _adjoint(encode), encode @ moment))
        return encode.reshape(blocks).swapaxes(1, 2), decode.reshape(len(moment), -1, self.dim, self.dim)

    def solve_signs(self, group: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Like `solve` at dim 1, but a head may only read the shared one or its negative."""
        moment, root = self._stack(group)
        top = np.linalg.eigh((root @ moment @ root).real)[1][..., -1]
        signs = np.where(top * top.sum(axis=-1, keepdims=True) < 0, -1.0, 1.0)
        weights = np.diagonal(root, axis1=1, axis2=2).real ** 2
        encode = signs * weights / weights.sum(axis=-1, keepdims=True)
        return encode[..., None, None], signs[..., None, None]

    def _stack(self, group: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        shape = (len(self.moment), len(group) * self.dim, -1)
        moment = self.moment[:, group][:, :, :, group].reshape(shape)
        root = np.einsum("bhij,hg->bhigj", self._root[:, group], np.eye(len(group))).reshape(shape)
        return ridged(moment), root


def pair_costs(problems: Sequence[Subspaces], heads: int) -> np.ndarray:
    """For each two heads, the share of the problems' energy that merging them loses."""
    costs = np.zeros((heads, heads))
    for a, b in itertools.combinations(range(heads), 2):
        costs[a, b] = costs[b, a] = sum(problem.loss([a, b]) for problem in problems)
    return costs / max(sum(problem.energy() for problem in problems), 1e-30)


def cheapest_groups(costs: np.ndarray, count: int) -> np.ndarray:
    """Equal groups, as [count, size], with a low sum of costs inside them: the best of 32 local searches."""
    heads = len(costs)
    neighbours = np.arange(heads) // (heads // count)
    rng = np.random.default_rng(0)
    found = [
        _descend(costs, start) for start in [neighbours, *(rng.permutation(neighbours) for _ in range(31))]
    ]
    labels = min(found, key=lambda labels: costs[labels[:, None] == labels].sum())
    return np.array(sorted(np.argsort(labels, kind="stable").reshape(count, -1).tolist()))


def _descend(costs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Swaps two heads between groups for as long as that helps."""
    labels = labels.copy()
    while True:
        same = labels[:, None] == labels
        joined = costs @ same  # [a, b]: the cost of a in b's group
        moved = joined - costs - np.diagonal(joined)[:, None]
        change = np.where(same, 0, moved + moved.T)
        a, b = np.unravel_index(change.argmin(), change.shape)
        if change[a, b] > -1e-12:
            return labels
        labels[[a, b]] = labels[[b, a]]
