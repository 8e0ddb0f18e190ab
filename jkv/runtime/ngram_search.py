"""The program that drafts from a sequence's own history. It runs where the newest tokens already are."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jkv.models.decoder import Decoder
from jkv.runtime import commands as c
from jkv.runtime.defaults import most_drafts
from jkv.runtime.state import Setup, State


def find_ngrams(
    setup: Setup, decoder: Decoder, state: State, wanted: c.FindNgrams
) -> tuple[State, Int[Array, "seqs 2+most"]]:
    """Drafts what followed the latest earlier occurrence of each sequence's longest repeated ending.

    A row of the result has the length of that match, the number of drafts, and the drafts.
    """
    counts, span, row = state.draft_counts, wanted.span.shape[1], wanted.row[:, None]
    assert counts is not None
    length = (wanted.length - wanted.provisional * counts.rejected[wanted.row])[:, None]
    text = jnp.pad(state.history[wanted.row, :span], ((0, 0), (c.LONGEST_MATCH, 0)), constant_values=-1)
    ends = jnp.arange(span)
    alike, matched = ends < length - 1, jnp.zeros((len(row), span), jnp.int32)
    for back in range(c.LONGEST_MATCH):
        first = c.LONGEST_MATCH - back
        alike &= text[:, first : first + span] == jnp.take_along_axis(text, first + length - 1, 1)
        matched += alike
    match, end = jnp.divmod((matched * span + ends).max(1), span)

    most = jnp.minimum(wanted.slots, wanted.lengths[match])
    count = (wanted.room - jnp.cumsum(most) + most).clip(0, most)
    depth, source = jnp.arange(most_drafts(setup.options)), end[:, None] + 1
    # A match close to the end is a loop, so it is repeated.
    drafts = state.history[row, source + depth % jnp.maximum(length - source, 1)]
    places = jnp.where(depth < count[:, None], length + depth, setup.buckets.max_len)
    state = state._replace(
        history=state.history.at[row, places].set(drafts, mode="drop"),
        draft_counts=counts._replace(proposed=counts.proposed.at[wanted.row].set(count, mode="drop")),
    )
    return state, jnp.concatenate([match[:, None], count[:, None], drafts], 1)
