"""What each command does, as a pure function of one device's share of the state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jkv.cache.tables import TableUpdates
from jkv.models.decoder import Decoder
from jkv.runtime import commands as c
from jkv.runtime import sampling
from jkv.runtime.mesh import MODEL
from jkv.runtime.serving_ops import CalibrationOps, PagedOps, WeightOps
from jkv.runtime.state import Setup, State
from pallas_kernels.attention.interface import Ragged
from pallas_kernels.attention.reference import locate

Outcome = tuple[State, Any]


def step(setup: Setup, decoder: Decoder, state: State, batch: c.StepBatch) -> Outcome:
    buffers, page_size = state.buffers, setup.layout.page_size
    tables = buffers.tables.updated(batch.updates)
    ragged = Ragged(tables.pages, batch.row, batch.query_start, batch.kv_len, batch.count)
    seq, place = locate(ragged, len(batch.tokens))
    live, place = place >= 0, place.clip(0)
    rows, positions = jnp.where(live, batch.row[seq], setup.layout.rows), place + batch.skipped[seq]
    slots = jnp.where(live, tables.pages[rows, place // page_size] * page_size + place % page_size, -1)
    tokens = jnp.where(batch.tokens == c.ON_DEVICE, buffers.history[rows, positions], batch.tokens)

    # A stream that can outrun training needs exact angles. Any other should round as training did.
    exact = setup.options.sink_tokens > 0 or setup.layout.max_len > setup.config.max_positions
    # Without the barrier, XLA computes the cosines again in every layer.
    angles = jax.lax.optimization_barrier([rope.angles(positions, exact) for rope in setup.ropes])
    ops = PagedOps(setup, batch.query_start[-1], positions, rows, slots, ragged, angles)
    hidden, layers = decoder(tokens, ops, state.layers)

    buffers = buffers._replace(
        tables=tables,
        history=buffers.history.at[rows, positions].set(tokens, mode="drop"),
        hidden=jax.lax.dynamic_update_slice(buffers.hidden, hidden, (0, 0)),
    )
    # A token attends to itself, so a key or value that is not finite shows in its own hidden state.
    finite = jnp.isfinite(hidden.astype(jnp.float32).sum(-1)) | ~live
    scores = jnp.stack([layer.page_scores for layer in layers]) if setup.options.sparse_pages else None
    layers = [layer._replace(page_scores=None) for layer in layers]
    return state._replace(layers=layers, buffers=buffers), c.Stepped(finite, scores)


def _logits(setup: Setup, decoder: Decoder, state: State, at: jax.Array, live: jax.Array) -> jax.Array:
    ops: Any = WeightOps(setup, live)
    return decoder.logits(state.buffers.hidden[at], ops)


def sample(setup: Setup, decoder: Decoder, state: State, batch: c.Sample) -> Outcome:
    width = batch.drafts.shape[1] + 1
    at = batch.hidden[:, None] + jnp.minimum(jnp.arange(width), batch.draft_count[:, None])
    return sampling.sample(
        setup, _logits(setup, decoder, state, at.ravel(), batch.count * width), state, batch
    )


def score(setup: Setup, decoder: Decoder, state: State, batch: c.Score) -> Outcome:
    logits = _logits(setup, decoder, state, batch.hidden, batch.count)
    return state, sampling.logprobs(logits, setup.layout.vocab, batch.tokens, batch.alternatives)


def calibrate(setup: Setup, decoder: Decoder, state: State, text: c.Calibrate) -> Outcome:
    ops = CalibrationOps(setup, jnp.int32(len(text.tokens)), text.positions, text.weight)
    return state._replace(layers=decoder(text.tokens, ops, state.layers)[1]), None


def update_tables(setup: Setup, decoder: Decoder, state: State, updates: TableUpdates) -> Outcome:
    return state._replace(buffers=state.buffers._replace(tables=state.buffers.tables.updated(updates))), None


def set_row(setup: Setup, decoder: Decoder, state: State, new: c.SetRow) -> Outcome:
    history = state.buffers.history.at[new.row].set(new.tokens, mode="drop")
    shaping = state.shaping._replace(
        bias_ids=state.shaping.bias_ids.at[new.row].set(new.bias_ids, mode="drop"),
        bias_values=state.shaping.bias_values.at[new.row].set(new.bias_values, mode="drop"),
    )
    return state._replace(buffers=state.buffers._replace(history=history), shaping=shaping), None


def set_masks(setup: Setup, decoder: Decoder, state: State, new: c.SetMasks) -> Outcome:
    masks = state.shaping.masks.at[new.row, new.depth].set(new.bits, mode="drop")
    return state._replace(shaping=state.shaping._replace(masks=masks)), None


def _edit_pools(state: State, count: jax.Array, edit: Callable[[jax.Array, list[Any]], list[Any]]) -> Outcome:
    """One page after another: a slice updates in place on every device, and a copy may read the last one."""
    pools = jax.lax.fori_loop(0, count, edit, [layer.pages for layer in state.layers])
    layers = [layer._replace(pages=pool) for layer, pool in zip(state.layers, pools, strict=True)]
    return state._replace(layers=layers), None


def _page(pool: jax.Array, page: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(pool, page, keepdims=False)


def copy_pages(setup: Setup, decoder: Decoder, state: State, copies: c.CopyPages) -> Outcome:
    def copy(i: jax.Array, pools: list[Any]) -> list[Any]:
        source, target = copies.source[i], copies.target[i]
        return jax.tree.map(
            lambda x: jax.lax.dynamic_update_index_in_dim(x, _page(x, source), target, 0), pools
        )

    return _edit_pools(state, copies.count, copy)


def read_pages(setup: Setup, decoder: Decoder, state: State, wanted: c.ReadPages) -> Outcome:
    """Each leaf of the result is [pages, layers, shards, ...]."""

    def read(*pools: jax.Array) -> jax.Array:
        pages = jax.lax.map(lambda page: jnp.stack([_page(pool, page) for pool in pools]), wanted.pages)
        return jax.lax.all_gather(pages, MODEL, axis=2)

    return state, jax.tree.map(read, *(layer.pages for layer in state.layers))


def write_pages(setup: Setup, decoder: Decoder, state: State, where: c.WritePages, payload: Any) -> Outcome:
    def write(i: jax.Array, pools: list[Any]) -> list[Any]:
        def into(layer: int) -> Callable[[jax.Array, jax.Array], jax.Array]:
            page, at = where.pages[i, layer], where.pages[i, layer].clip(0)
            return lambda pool, data: jax.lax.dynamic_update_index_in_dim(
                pool, jnp.where(page < 0, _page(pool, at), data[i, layer, 0]), at, 0
            )

        return [jax.tree.map(into(layer), pool, payload) for layer, pool in enumerate(pools)]

    return _edit_pools(state, where.count, write)


ACTIONS: dict[type, Callable[..., Outcome]] = {
    c.StepBatch: step,
    c.Sample: sample,
    c.Score: score,
    c.Calibrate: calibrate,
    TableUpdates: update_tables,
    c.SetRow: set_row,
    c.SetMasks: set_masks,
    c.CopyPages: copy_pages,
    c.ReadPages: read_pages,
    c.WritePages: write_pages,
}

RUNS_LAYERS = c.StepBatch, c.Calibrate


def narrowed(state: State, command: c.Command) -> State:
    """Dispatch costs time for every array passed, so the parts that a command leaves alone become None."""
    moves_pages = isinstance(command, (*RUNS_LAYERS, c.CopyPages, c.ReadPages, c.WritePages))
    unused: dict[str, Any] = dict.fromkeys(("shaping", "draft_logits") if moves_pages else ("layers",))
    return state._replace(**unused)
