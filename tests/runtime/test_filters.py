import jax
import numpy as np
import pytest

from jkv.runtime.sampling.filters import apply_filters


def kept_by_sorting(logits, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    p = np.exp(logits[order].astype(np.float64))
    p /= p.sum()
    return set(order[(np.cumsum(p) - p < top_p) & (p >= min_p * p[0]) & (p > 0)].tolist())


@pytest.mark.parametrize("shortlist", [True, False])
def test_filters_keep_what_a_sort_would(shortlist):
    rng, run = np.random.default_rng(0), jax.jit(apply_filters, static_argnums=4)
    for _ in range(40):
        logits = (rng.normal(size=(2, 600)) * rng.choice([0.5, 4]) + rng.choice([-30, 0, 30])).astype(
            np.float32
        )
        logits[:, rng.choice([5, 580, 600]) :] = -np.inf
        top_k = rng.choice([0, 1, 10, 128, 300], 2)
        top_p, min_p = rng.choice([1, 0.9, 0.3, 1e-9], 2), rng.choice([0, 0, 0.05], 2)
        filtered = np.asarray(run(logits, top_k, top_p, min_p, shortlist))
        for row, *settings in zip(filtered, logits, top_k, top_p, min_p, strict=True):
            assert set(np.flatnonzero(row > -np.inf).tolist()) == kept_by_sorting(*settings)
