"""Verification for TPU. Eight sequences share each vector, and the vocabulary streams past them twice.

The first pass finds, for every position, the softmax sums, the draft's logits and the target's own draw.
The second draws from the residual at the first rejection. Only unseeded drafts need it.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.noise import gumbel
from pallas_kernels.rounding import round_up
from pallas_kernels.tpu_common import LANES, call_options, iota, pad_to
from pallas_kernels.verification.reference import GREEDY, UNSEEDED, Drafts

_SEQS = 8
_LOWEST = float(jnp.finfo(jnp.float32).min)  # finite, so that a block of -inf makes no NaN


class _Facts(NamedTuple):
    """What a position needs beside its logits. They travel as the lanes of one int32 array."""

    token: Array
    coin: Array
    key0: Array
    key1: Array
    count: Array  # type: ignore[assignment]
    mode: Array

    @staticmethod
    def pack(drafts: Drafts) -> Int[Array, "k+1 seqs 6"]:
        tokens, coins = (jnp.pad(x, ((0, 0), (0, 1))) for x in (drafts.tokens, drafts.coins))
        keys = drafts.keys[..., 0], drafts.keys[..., 1]
        fields = jnp.broadcast_arrays(tokens, coins, *keys, drafts.count[:, None], drafts.mode[:, None])
        return pad_to(jnp.stack([x.T.view(jnp.int32) for x in fields], -1), 1, _SEQS)

    @staticmethod
    def unpack(lanes: Array) -> "_Facts":
        dtypes = jnp.int32, jnp.float32, jnp.uint32, jnp.uint32, jnp.int32, jnp.int32
        return _Facts(*(pltpu.bitcast(lanes, dtype)[:, i : i + 1] for i, dtype in enumerate(dtypes)))


class _Softmax(NamedTuple):
    """A softmax for each position, gathered block by block. Refs are [positions, seqs, 1]."""

    peak: Any
    total: Any
    drafted: Any  # the drafted token's logit

    def reset(self) -> None:
        for ref, value in zip(self, (_LOWEST, 0, -jnp.inf), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def add(self, at: Array, logits: Array, is_draft: Array) -> None:
        old, drafted = self.peak[at], jnp.where(is_draft, logits, -jnp.inf).max(1, keepdims=True)
        self.peak[at] = peak = jnp.maximum(old, logits.max(1, keepdims=True))
        self.total[at] = self.total[at] * jnp.exp(old - peak) + jnp.exp(logits - peak).sum(1, keepdims=True)
        self.drafted[at] = jnp.maximum(self.drafted[at], drafted)


class _Argmax(NamedTuple):
    """The best token for each position, and after those the residual's. Ties go to the lowest id."""

    best: Any
    token: Any

    def reset(self) -> None:
        self.best[...] = jnp.full(self.best.shape, -jnp.inf, jnp.float32)
        self.token[...] = jnp.zeros(self.token.shape, jnp.int32)

    def add(self, at: Array | int, scores: Array, ids: Array) -> None:
        old, best = self.best[at], scores.max(1, keepdims=True)
        token = jnp.where(scores == best, ids.astype(jnp.float32), jnp.inf).min(1, keepdims=True)
        self.token[at] = jnp.where(best > old, token.astype(jnp.int32), self.token[at])
        self.best[at] = jnp.maximum(old, best)


def verify(
    target: Float[Array, "seqs k+1 vocab"], drafts: Drafts, *, interpret: bool = False, block: int = 8192
) -> tuple[Int[Array, " seqs"], Int[Array, " seqs"]]:
    """`reference.verify`, reading `block` tokens of the vocabulary at a time."""
    seqs, positions, vocab = target.shape
    block = round_up(min(block, vocab), LANES)
    blocks, groups = pl.cdiv(vocab, block), pl.cdiv(seqs, _SEQS)
    may_redraw = pad_to((drafts.mode == UNSEEDED) & (drafts.count > 0), 0, _SEQS).reshape(groups, -1).any(1)

    def stream(x: Array) -> pl.BlockSpec:
        def index(group: Array, second: Array, column: Array, may_redraw: Any) -> tuple[Any, ...]:
            # Staying on the last block copies nothing.
            return 0, group, jnp.where(second > may_redraw[group], blocks - 1, column)

        return pl.BlockSpec((len(x), _SEQS, block), index)

    def column(dtype: Any) -> Any:
        return pltpu.VMEM((positions + 1, _SEQS, 1), dtype)

    logits = jax.tree.map(lambda x: x.swapaxes(0, 1), (target, drafts.logits))
    softmax = _Softmax(*[column(jnp.float32)] * 3)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(groups, 2, blocks),
        in_specs=[
            pl.BlockSpec((positions, _SEQS, len(_Facts._fields)), lambda group, *_: (0, group, 0)),
            *jax.tree.map(stream, logits),
        ],
        out_specs=[pl.BlockSpec((_SEQS, 1), lambda group, *_: (group, 0))] * 2,
        scratch_shapes=[softmax, softmax, _Argmax(column(jnp.float32), column(jnp.int32))],
    )
    accepted, token = pl.pallas_call(
        partial(_kernel, vocab),
        out_shape=[jax.ShapeDtypeStruct((groups * _SEQS, 1), jnp.int32)] * 2,
        grid_spec=grid,
        name="jkv_verify",
        **call_options(interpret, "parallel", "arbitrary", "arbitrary"),
    )(may_redraw.astype(jnp.int32), _Facts.pack(drafts), *logits)
    return accepted[:seqs, 0], token[:seqs, 0]


def _kernel(vocab: int, may_redraw: Any, facts: Any, target: Any, draft: Any, *refs: Any) -> None:
    accepted, token, p, q, draws = refs
    group, second, column = (pl.program_id(axis) for axis in range(3))
    positions, block = target.shape[::2]
    last, k = column == pl.num_programs(2) - 1, positions - 1
    ids = column * block + iota((_SEQS, block), 1)

    def in_vocab(logits: Array) -> Array:
        return jnp.where(ids < vocab, logits, -jnp.inf)

    def at_rejection(ref: Any) -> Array:
        rows, at = ref[:k], accepted[...]
        return reduce(lambda chosen, j: jnp.where(at == j, rows[j], chosen), range(1, k), rows[0])

    @pl.when((second == 0) & (column == 0))
    def _() -> None:
        for state in p, q, draws:
            state.reset()

    @pl.when(second == 0)
    def _() -> None:
        @pl.loop(0, positions)
        def _(at: Array) -> None:
            here, logits = _Facts.unpack(facts[at]), in_vocab(target[at])
            noise = jnp.where(here.mode == GREEDY, 0, gumbel(here.key0, here.key1, ids))
            draws.add(at, logits + noise, ids)

            @pl.when((at < k) & (may_redraw[group] > 0))
            def _() -> None:
                p.add(at, logits, ids == here.token)
                if draft is not None:
                    q.add(at, in_vocab(draft[at]), ids == here.token)

    @pl.when((second == 0) & last)
    def _() -> None:
        def test(at: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            count, following = so_far
            here = _Facts.unpack(facts[at])
            p_draft, q_draft = (jnp.exp(x.drafted[at] - x.peak[at]) / x.total[at] for x in (p, q))
            lucky = here.coin * (1 if draft is None else q_draft) < p_draft
            unseeded = here.mode == UNSEEDED
            stands = (unseeded & lucky) | (~unseeded & (draws.token[at] == here.token))
            stands &= (count == at) & (at < here.count)
            return jnp.where(stands, at + 1, count), jnp.where(stands, draws.token[at + 1], following)

        start = jnp.zeros((_SEQS, 1), jnp.int32), draws.token[0]
        accepted[...], token[...] = jax.lax.fori_loop(0, k, test, start)

    @pl.when((second == 1) & (may_redraw[group] > 0))
    def _() -> None:
        def chances(logits: Any, softmax: _Softmax) -> Array:
            shifted = in_vocab(at_rejection(logits)) - at_rejection(softmax.peak)
            return jnp.exp(shifted) / at_rejection(softmax.total)

        here = _Facts.unpack(at_rejection(facts))
        proposed = jnp.where(ids == here.token, 1.0, 0.0) if draft is None else chances(draft, q)
        residual = jnp.maximum(chances(target, p) - proposed, 0)
        draws.add(positions, jnp.log(residual) + gumbel(here.key0, here.key1, ids), ids)

        @pl.when(last)
        def _() -> None:
            # Rounding can reject a draft although p equals q, which leaves no residual.
            redraw = (here.mode == UNSEEDED) & (accepted[...] < here.count)
            redraw &= draws.best[positions] > -jnp.inf
            token[...] = jnp.where(redraw, draws.token[positions], token[...])
