"""Verification in plain JAX. The TPU and GPU kernels have the same signature and results."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels.noise import gumbel

GREEDY, SEEDED, UNSEEDED = 0, 1, 2


class Drafts(NamedTuple):
    """Position j of the target scores drafted token j; the position after the last draft is the bonus."""

    tokens: Int[Array, "seqs k"]
    # 0 to k; tokens and logits after it hold anything, NaN included.
    count: Int[Array, " seqs"]  # type: ignore[assignment]
    mode: Int[Array, " seqs"]
    keys: UInt32[Array, "seqs k+1 2"]  # for the target's draw at each position
    coins: Float[Array, "seqs k"]  # uniform, for the accept test
    logits: Float[Array, "seqs k vocab"] | None  # what the drafts were drawn from; None if one-hot


def verify(
    target: Float[Array, "seqs k+1 vocab"], drafts: Drafts
) -> tuple[Int[Array, " seqs"], Int[Array, " seqs"]]:
    """How many drafts each sequence accepts, and the next token.

    Logits are float32 and unnormalized, with temperature applied and filtered tokens at -inf. Greedy and
    seeded rows accept a draft that equals the target's own choice. Unseeded rows accept with probability
    p / q, and after a rejection draw from max(p - q, 0). Ties go to the lowest id.
    """
    k, vocab = drafts.tokens.shape[1], target.shape[-1]
    noise = gumbel(drafts.keys[..., :1], drafts.keys[..., 1:], jnp.arange(vocab))
    own = jnp.argmax(target + jnp.where(drafts.mode[:, None, None] == GREEDY, 0, noise), -1)

    p = jax.nn.softmax(target[:, :k])
    q = jax.nn.one_hot(drafts.tokens, vocab) if drafts.logits is None else jax.nn.softmax(drafts.logits)
    p_draft, q_draft = (jnp.take_along_axis(x, drafts.tokens[..., None], -1)[..., 0] for x in (p, q))
    unseeded = drafts.mode == UNSEEDED
    stands = jnp.where(unseeded[:, None], drafts.coins * q_draft < p_draft, own[:, :k] == drafts.tokens)
    accepted = jnp.cumprod(stands & (jnp.arange(k) < drafts.count[:, None]), 1).sum(1)

    at = jnp.arange(len(target)), jnp.minimum(accepted, k - 1)
    residual = _residual(p[at], q[at])
    # Rounding can reject a draft although p equals q, which leaves no residual.
    redraw = unseeded & (accepted < drafts.count) & (residual.max(-1) > 0)
    token = jnp.where(redraw, jnp.argmax(jnp.log(residual) + noise[at], -1), own[at[0], accepted])
    return accepted.astype(jnp.int32), token.astype(jnp.int32)


def _residual(p: Array, q: Array) -> Array:
    return jnp.maximum(p - q, 0)
