"""From logits to tokens. Each stage runs only in a step where some sequence asked for it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jkv.runtime.commands import NOT_FINITE, TOP, Controls, Logprobs, Sample, Sampled
from jkv.runtime.filters import apply_filters
from jkv.runtime.state import Setup, Shaping, State
from pallas_kernels import noise
from pallas_kernels.verification.reference import GREEDY, UNSEEDED, Drafts

_HISTORY_BLOCK = 256
_COIN, _DRAFT = 1, 2  # streams of randomness that must not depend on the target's draw


def sample(
    setup: Setup, raw: Float[Array, "rows width"], state: State, batch: Sample
) -> tuple[State, Sampled]:
    """`raw` has k + 1 rows for each sequence: one to score each draft, and one for the token after all."""
    buffers, (seqs, k) = state.buffers, batch.drafts.shape
    each = jax.tree.map(lambda x: jnp.repeat(x, k + 1, 0), batch.controls)
    row, depth = jnp.repeat(batch.row, k + 1), jnp.tile(jnp.arange(k + 1), seqs)
    position = jnp.repeat(batch.position, k + 1) + depth
    masked = jnp.repeat(batch.masked, k + 1) > 0
    keys = noise.fold(each.key, position - each.prompt_len)
    if setup.drafting:
        # A seeded draft shares the target's noise, so that the two agree as often as they can.
        keys = jnp.where(each.mode[:, None] == UNSEEDED, noise.fold(keys, _DRAFT), keys)
    logits = raw[:, : setup.layout.vocab]

    def shaped() -> Array:
        penalized = (
            (each.repetition_penalty != 1) | (each.presence_penalty != 0) | (each.frequency_penalty != 0)
        )
        x = _when(penalized, lambda x: _penalize(x, buffers.history, row, position * penalized, each), logits)
        x = _when(each.biased > 0, lambda x: _bias(x, state.shaping, row, each.biased), x)
        x = _when(masked, lambda x: _mask(x, state.shaping.masks[row, depth], masked), x)
        x /= each.temperature[:, None]
        filtered = (each.top_k > 0) | (each.top_p < 1) | (each.min_p > 0)
        shortlist = setup.platform != "tpu"
        return _when(filtered, lambda x: apply_filters(x, each.top_k, each.top_p, each.min_p, shortlist), x)

    def greedily(x: Array) -> tuple[Array, Array]:
        own = _argmax(x).reshape(seqs, k + 1)
        stands = (own[:, :k] == batch.drafts) & (jnp.arange(k) < batch.draft_count[:, None])
        accepted = jnp.cumprod(stands, 1).sum(1)
        return accepted, own[jnp.arange(seqs), accepted]

    def draw(x: Array) -> tuple[Array, Array]:
        if not k:
            gumbel = noise.gumbel(keys[:, :1], keys[:, 1:], jnp.arange(x.shape[1]))
            return greedily(x + jnp.where(each.mode[:, None] == GREEDY, 0, gumbel))
        grid = keys.reshape(seqs, k + 1, 2)
        coin = noise.fold(grid[:, :k], _COIN)
        coins = noise.uniform(coin[..., 0], coin[..., 1], jnp.zeros((), jnp.uint32))
        drawn_from = None if state.draft_logits is None else state.draft_logits[batch.row, :k]
        drafts = Drafts(batch.drafts, batch.draft_count, batch.controls.mode, grid, coins, drawn_from)
        return setup.kernels.verify(x.reshape(seqs, k + 1, -1), drafts)

    random = (each.mode != GREEDY).any()
    if setup.drafting:
        assert state.draft_logits is not None
        x = shaped()
        accepted, token = jax.lax.cond(random, draw, greedily, x)
        state = state._replace(draft_logits=state.draft_logits.at[row, batch.draft_count].set(x, mode="drop"))
    else:
        plain = ~random & ~masked.any() & _all_neutral(each)
        accepted, token = jax.lax.cond(
            plain, lambda: greedily(logits), lambda: jax.lax.cond(random, draw, greedily, shaped())
        )
    finite = jnp.isfinite(raw.sum(-1)).reshape(seqs, k + 1) | (jnp.arange(k + 1) > accepted[:, None])
    token = token.clip(0, setup.layout.vocab - 1)
    history = buffers.history.at[batch.row, batch.position + accepted].set(token, mode="drop")
    chosen = jnp.where(
        jnp.arange(k + 1) < accepted[:, None], jnp.pad(batch.drafts, ((0, 0), (0, 1))), token[:, None]
    )
    outcome = jnp.stack([accepted, jnp.where(finite.all(1), token, NOT_FINITE)], 1)
    result = Sampled(outcome, logprobs(raw, setup.layout.vocab, chosen.ravel(), each.logprobs.max()))
    return state._replace(buffers=buffers._replace(history=history)), result


def logprobs(
    raw: Float[Array, "rows width"], vocab: int, tokens: Int[Array, " rows"], alternatives: Array
) -> Logprobs:
    """Zeros if `alternatives` is negative; no alternatives if it is zero."""
    shape = len(raw), min(TOP, vocab)
    nothing = Logprobs(jnp.zeros(len(raw)), jnp.zeros(shape, jnp.int32), jnp.zeros(shape))

    def compute() -> Logprobs:
        total = jax.nn.logsumexp(raw, -1)
        top, ids = jax.lax.cond(
            alternatives > 0,
            lambda: tuple(jax.lax.top_k(raw[:, :vocab], shape[1])),
            lambda: (nothing.top, nothing.top_ids),
        )
        return Logprobs(raw[jnp.arange(len(raw)), tokens] - total, ids, top - total[:, None])

    return jax.lax.cond(alternatives >= 0, compute, lambda: nothing)


def _all_neutral(each: Controls) -> Array:
    additive = (each.presence_penalty == 0) & (each.frequency_penalty == 0) & (each.biased == 0)
    return (additive & (each.repetition_penalty == 1)).all()


def _when(wanted: Array, stage: Callable[[Array], Array], logits: Array) -> Array:
    return jax.lax.cond(wanted.any(), stage, lambda x: x, logits)


def _argmax(x: Array) -> Array:
    # Two plain reductions vectorize on a CPU; argmax's paired one does not.
    ids = jnp.arange(x.shape[-1], dtype=jnp.float32)
    return jnp.where(x == x.max(-1, keepdims=True), ids, x.shape[-1] - 1).min(-1).astype(jnp.int32)


def _penalize(logits: Array, history: Array, row: Array, length: Array, each: Controls) -> Array:
    """Counts tokens afresh from the history, so that rejected drafts and preemption leave nothing to undo."""

    def count_block(block: Array, counts: Array) -> Array:
        position = block * _HISTORY_BLOCK + jnp.arange(_HISTORY_BLOCK)
        tokens = history.at[row[:, None], position].get(mode="clip")
        in_output = (position >= each.prompt_len[:, None]).astype(jnp.int32)
        return counts.at[in_output, jnp.arange(len(row))[:, None], tokens].add(position < length[:, None])

    blocks = -(-length.max() // _HISTORY_BLOCK)
    in_prompt, in_output = jax.lax.fori_loop(0, blocks, count_block, jnp.zeros((2, *logits.shape), jnp.int32))
    factor = jnp.where(in_prompt + in_output > 0, each.repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    return (
        logits
        - each.frequency_penalty[:, None] * in_output
        - each.presence_penalty[:, None] * (in_output > 0)
    )


def _bias(logits: Array, shaping: Shaping, row: Array, biased: Array) -> Array:
    values = jnp.where(biased[:, None] > 0, shaping.bias_values[row], 0)
    return logits.at[jnp.arange(len(row))[:, None], shaping.bias_ids[row]].add(values)


def _mask(logits: Array, words: Array, masked: Array) -> Array:
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    allowed = bits.reshape(len(words), -1)[:, : logits.shape[1]] == 1
    return jnp.where(allowed | ~masked[:, None], logits, -jnp.inf)
