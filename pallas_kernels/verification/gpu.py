"""Speculative verification for GPUs, in Mosaic GPU.

A row of logits is split among programs, so that one sequence uses many cores. The first kernel sums up
each split. The second joins those summaries, runs the accept tests, and for an unseeded sequence streams
the one row that the next token is drawn from.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gpu
from pallas_kernels.noise import gumbel
from pallas_kernels.verification.reference import GREEDY, UNSEEDED, Drafts

_BLOCK = 1024
_BLOCKS_A_SPLIT = 8
_MOST_SPLITS = 128  # their summaries are read as one vector
_LOWEST = float(jnp.finfo(jnp.float32).min)

Pair = tuple[Array, Array]
"""A summary: the highest score and its token id, or the highest logit and the sum of exp(logit - highest)."""


def _layout(size: int) -> Any:
    # One value a load, as the rows of an odd vocabulary have no alignment.
    return plgpu.Layout.WG_STRIDED((size,), vec_size=1)


def _load(ref: Any) -> Array:
    return plgpu.load(ref, layout=_layout(ref.shape[0]))


def _iota(size: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=_layout(size))


def _start(*values: float) -> tuple[Array, ...]:
    return tuple(gpu.full((_BLOCK,), value, _layout(_BLOCK)) for value in values)


def _keep_best(best: Pair, scores: Array, ids: Array) -> Pair:
    better = scores > best[0]
    return jnp.where(better, scores, best[0]), jnp.where(better, ids.astype(jnp.float32), best[1])


def _join_best(scores: Array, ids: Array) -> Pair:
    top = scores.max()
    return top, jnp.where(scores == top, ids, jnp.inf).min()


def _join_mass(peaks: Array, totals: Array) -> Pair:
    peak = peaks.max()
    return peak, (totals * jnp.exp(peaks - peak)).sum()


def _probability(logit: Array, mass: Pair) -> Array:
    return jnp.exp(logit - mass[0]) / mass[1]


@dataclass(frozen=True)
class _Program:
    """One split of one sequence. The fields are references."""

    target: Any
    drafts: Drafts
    splits: int

    @property
    def seq(self) -> Array:
        return lax.axis_index("seq")

    @property
    def sources(self) -> list[Any]:
        return [self.target] if self.drafts.logits is None else [self.target, self.drafts.logits]

    def stream(self, position: Array, add: Callable[..., Any], state: Any) -> Any:
        """Folds `add(state, read, ids, fresh)` over the split's blocks."""
        vocab, split = self.target.shape[-1], lax.axis_index("split")
        blocks = pl.cdiv(vocab, _BLOCK)
        share = pl.cdiv(blocks, self.splits)

        def step(block: Array, state: Any) -> Any:
            first = jnp.minimum(block * _BLOCK, vocab - _BLOCK)  # the last block overlaps the one before
            ids = first + _iota(_BLOCK)

            def read(logits: Any) -> Array:
                return _load(logits.at[self.seq, position, pl.ds(first, _BLOCK)])

            return add(state, read, ids, ids >= block * _BLOCK)

        return lax.fori_loop(split * share, jnp.minimum((split + 1) * share, blocks), step, state)

    def noise(self, position: Array) -> Callable[[Array], Array]:
        return partial(gumbel, *(self.drafts.keys[self.seq, position, word] for word in range(2)))

    def summarize(self, summaries: Any) -> None:
        position, mode, count = (
            lax.axis_index("position"),
            self.drafts.mode[self.seq],
            self.drafts.count[self.seq],
        )

        def save(source: int, pair: Pair) -> None:
            for field, value in enumerate(pair):
                summaries[self.seq, position, source, field, lax.axis_index("split")] = value

        def choose(noise: Callable[[Array], Any]) -> None:
            def add(best: Pair, read: Any, ids: Array, _: Array) -> Pair:
                return _keep_best(best, read(self.target) + noise(ids), ids)

            save(0, _join_best(*self.stream(position, add, _start(-jnp.inf, 0))))

        def weigh(logits: Any, mass: Pair, read: Any, _: Array, fresh: Array) -> Pair:
            block = jnp.where(fresh, read(logits), -jnp.inf)
            peak = jnp.maximum(mass[0], block)
            return peak, mass[1] * jnp.exp(mass[0] - peak) + jnp.exp(block - peak)

        @pl.when((mode != UNSEEDED) & (position <= count))
        def _() -> None:
            lax.cond(mode == GREEDY, lambda: choose(lambda _: 0), lambda: choose(self.noise(position)))

        @pl.when((mode == UNSEEDED) & (position < count))
        def _() -> None:
            for source, logits in enumerate(self.sources):
                save(source, _join_mass(*self.stream(position, partial(weigh, logits), _start(_LOWEST, 0))))

    def _summaries(
        self, summaries: Any, position: Array, source: int, empty: tuple[float, float]
    ) -> list[Array]:
        written = _iota(_MOST_SPLITS) < self.splits
        fields = summaries.at[self.seq, position, source]
        return [jnp.where(written, _load(fields.at[field]), empty[field]) for field in range(2)]

    def decide(self, summaries: Any, accepted_out: Any, draws: Any) -> None:
        """`draws` gets this split's best token from the target, then from the residual."""
        seq, split, drafts = self.seq, lax.axis_index("split"), self.drafts
        count = drafts.count[seq]

        def own(position: Array) -> Pair:
            return _join_best(*self._summaries(summaries, position, 0, (-jnp.inf, jnp.inf)))

        def masses(position: Array) -> list[Pair]:
            sources = range(len(self.sources))
            return [_join_mass(*self._summaries(summaries, position, s, (_LOWEST, 0))) for s in sources]

        def likely_enough(position: Array) -> Array:
            token = drafts.tokens[seq, position]
            logits = [source[seq, position, token] for source in self.sources]
            p, *q = map(_probability, logits, masses(position))
            return drafts.coins[seq, position] * (q[0] if q else 1) < p

        def leading(stands: Callable[[Array], Array]) -> Array:
            def test(state: Pair) -> Pair:
                passed = stands(state[0])
                return state[0] + passed.astype(jnp.int32), jnp.where(passed, state[1], 0)

            return lax.while_loop(lambda state: state[0] < state[1], test, (jnp.int32(0), count))[0]

        def save(accepted: Array, *pairs: Any) -> None:
            accepted_out[seq, split] = accepted
            for kind, pair in enumerate(pairs):
                for field, value in enumerate(pair):
                    draws[field, kind, seq, split] = jnp.float32(value)

        def match() -> None:
            accepted = leading(lambda at: own(at)[1] == drafts.tokens[seq, at].astype(jnp.float32))
            save(accepted, own(accepted), (-jnp.inf, 0))

        def sample() -> None:
            accepted = leading(likely_enough)
            noise = self.noise(accepted)

            def bonus() -> None:
                def add(best: Pair, read: Any, ids: Array, _: Array) -> Pair:
                    return _keep_best(best, read(self.target) + noise(ids), ids)

                save(accepted, _join_best(*self.stream(accepted, add, _start(-jnp.inf, 0))), (-jnp.inf, 0))

            def redraw() -> None:
                mass, rejected = masses(accepted), drafts.tokens[seq, accepted]

                def add(best: tuple[Pair, Pair], read: Any, ids: Array, _: Array) -> tuple[Pair, Pair]:
                    logits, luck = list(map(read, self.sources)), noise(ids)
                    p, *q = map(_probability, logits, mass)
                    residual = jnp.maximum(p - q[0], 0) if q else jnp.where(ids == rejected, 0, p)
                    scores = logits[0] + luck, jnp.log(residual) + luck
                    return _keep_best(best[0], scores[0], ids), _keep_best(best[1], scores[1], ids)

                bests = self.stream(accepted, add, (_start(-jnp.inf, 0),) * 2)
                save(accepted, *(_join_best(*best) for best in bests))

            lax.cond(accepted < count, redraw, bonus)

        lax.cond(drafts.mode[seq] == UNSEEDED, sample, match)


def verify(target: Array, drafts: Drafts, *, interpret: bool = False) -> tuple[Array, Array]:
    """See `reference.verify`. Token ids travel as float32, which is exact for up to 2**24 of them."""
    seqs, positions, vocab = target.shape
    if vocab < _BLOCK:
        widen = partial(jnp.pad, pad_width=((0, 0), (0, 0), (0, _BLOCK - vocab)), constant_values=-jnp.inf)
        target, drafts = widen(target), drafts._replace(logits=jax.tree.map(widen, drafts.logits))
    splits = min(pl.cdiv(vocab, _BLOCK * _BLOCKS_A_SPLIT), _MOST_SPLITS)
    launch = partial(gpu.launch, interpret=interpret, reduction_bytes=2048)

    summaries = launch(
        lambda target, drafts, *refs: _Program(target, drafts, splits).summarize(*refs),
        "jkv_verify_scan",
        out_type=jax.ShapeDtypeStruct((seqs, positions, 2, 2, _MOST_SPLITS), jnp.float32),
        grid={"seq": seqs, "position": positions, "split": splits},
    )(target, drafts)
    accepted, (scores, ids) = launch(
        lambda target, drafts, *refs: _Program(target, drafts, splits).decide(*refs),
        "jkv_verify",
        out_type=(
            jax.ShapeDtypeStruct((seqs, splits), jnp.int32),
            jax.ShapeDtypeStruct((2, 2, seqs, splits), jnp.float32),
        ),
        grid={"seq": seqs, "split": splits},
    )(target, drafts, summaries)

    own, redrawn = jnp.take_along_axis(ids, scores.argmax(-1, keepdims=True), -1)[..., 0]
    # Rounding can reject a draft although p equals q, which leaves no residual.
    return accepted[:, 0], jnp.where(scores[1].max(-1) > -jnp.inf, redrawn, own).astype(jnp.int32)
