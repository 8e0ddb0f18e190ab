"""The programs that run the model's layers, as pure functions of one device's share of the state."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jkv.cache.tables import TableUpdates
from jkv.models.decoder import Decoder
from jkv.models.spec import RecurrentSpec
from jkv.runtime import commands as c
from jkv.runtime.paged_ops import LayerCache, PagedOps, Plane
from jkv.runtime.recurrent_states import step_spans
from jkv.runtime.state import Cache, DraftCounts, Setup, State
from pallas_kernels.attention.interface import Ragged
from pallas_kernels.attention.reference import locate
from pallas_kernels.attention.shared import split_batch


def forward(setup: Setup, decoder: Decoder, state: State, batch: c.Forward) -> tuple[State, c.Forwarded]:
    buckets, tables, counts = setup.buckets, state.tables.updated(batch.updates), state.draft_counts
    if counts is not None:
        batch = batch._replace(kv_len=batch.kv_len - batch.provisional * counts.rejected[batch.row])
        if setup.role == "target":
            batch = _with_drafts(batch, counts.proposed)
            counts = DraftCounts(jnp.zeros_like(counts.proposed), counts.rejected)
    ragged = Ragged(tables.blocks, batch.row, batch.query_start, batch.kv_len, batch.count)
    seq, place = locate(ragged, len(batch.tokens))
    live, place = place >= 0, place.clip(0)
    rows, positions = jnp.where(live, batch.row[seq], buckets.rows), place + batch.skipped[seq]
    tokens = jnp.where(batch.tokens == c.ON_DEVICE, state.history[rows, positions], batch.tokens)

    def addresses(table: int) -> Plane:
        """What the planes of one table have in common."""
        blocks = tables.blocks[table * buckets.rows + rows, place // buckets.page_size]
        slots = jnp.where(live, blocks * buckets.page_size + place % buckets.page_size, -1)
        plane = Plane(table * buckets.rows + batch.row, slots)
        if not batch.shared:
            return plane
        # The compiler drops the split of a table that only windows read.
        split = split_batch(
            ragged._replace(row=plane.table_rows), batch.shared, len(slots), buckets.page_size
        )
        return plane._replace(split=split)

    # Positions beyond the trained length need exact angles. Otherwise they are rounded as in training.
    exact = setup.options.sink_tokens > 0 or buckets.max_len > setup.config.max_positions
    # Without the barrier, XLA computes the cosines again in every layer.
    angles = jax.lax.optimization_barrier([rope.angles(positions, exact) for rope in setup.ropes])
    cache, spans = state.cache, None
    if setup.state_shape and cache.settled is not None:
        spans, settled = step_spans(setup.state_shape, cache.settled, ragged, batch.skipped)
        cache = cache._replace(settled=settled)
    ops = PagedOps(setup, batch.query_start[-1], positions, rows, ragged, angles, spans)
    hidden, cache, scores = _run_layers(
        decoder, ops, tokens, cache, list(map(addresses, range(buckets.tables)))
    )

    state = state._replace(
        cache=cache,
        tables=tables,
        hidden=_overwrite_start(state.hidden, hidden, setup.platform),
        history=state.history.at[rows, positions].set(tokens, mode="drop"),
        draft_counts=counts,
    )
    # A token attends to itself, so a key or value that is not finite shows in its own hidden state.
    return state, c.Forwarded(jnp.isfinite(hidden.astype(jnp.float32).sum(-1)) | ~live, scores)


def _overwrite_start(buffer: Array, rows: Array, platform: str) -> Array:
    if platform == "gpu":  # XLA would make the slice a copy on another stream, outside the CUDA graph
        return buffer.at[jnp.arange(len(rows))].set(rows, unique_indices=True)
    return jax.lax.dynamic_update_slice(buffer, rows, (0, 0))


def _with_drafts(batch: c.Forward, proposed: Array) -> c.Forward:
    """Opens a gap on the token axis after each sequence, for the drafts that wait in its history."""
    drafts = jnp.where(jnp.arange(len(batch.row)) < batch.count, proposed[batch.row], 0)
    starts = batch.query_start.at[1:].add(jnp.cumsum(drafts))
    index = jnp.arange(len(batch.tokens))
    seq = jnp.minimum((index[:, None] >= starts[1:]).sum(1), len(drafts) - 1)
    source = batch.query_start[seq] + index - starts[seq]
    tokens = jnp.where(source < batch.query_start[seq + 1], batch.tokens[source], c.ON_DEVICE)
    return batch._replace(tokens=tokens, query_start=starts, kv_len=batch.kv_len + drafts)


def _run_layers(
    decoder: Decoder, ops: PagedOps, tokens: Array, cache: Cache, addresses: list[Plane]
) -> tuple[Array, Cache, Array | None]:
    """Hands each layer its state, or its planes and the arrays that hold them, which others may share."""
    grouping, pool = ops.setup.planes.grouping, list(cache.pool)
    tables, arrays = zip(*map(grouping.locate, range(grouping.planes)), strict=True)
    planes = [
        addresses[table]._replace(basis=basis, sketch=sketch)
        for table, basis, sketch in zip(tables, cache.bases, cache.sketches, strict=True)
    ]
    x = decoder.embed(tokens, ops)
    of_layer, states = iter(ops.setup.planes.of_layer), list[Any]()
    for layer, spec in enumerate(ops.setup.config.layers):
        if isinstance(spec.mixer, RecurrentSpec):
            x, new = decoder.layer(layer, x, ops, cache.states[len(states)])
            states.append(new)
            continue
        own = next(of_layer)
        mine = slice(own.start, own.stop)
        used = list(dict.fromkeys(arrays[mine]))
        x, new = decoder.layer(layer, x, ops, LayerCache([pool[array] for array in used], planes[mine]))
        planes[mine] = new.planes
        for array, pages in zip(used, new.arrays, strict=True):
            pool[array] = pages
    scores = [plane.page_scores for plane in planes if plane.page_scores is not None]
    cache = cache._replace(pool=pool, sketches=[plane.sketch for plane in planes], states=states)
    return decoder.finish(x), cache, jnp.stack(scores) if scores else None


def update_tables(setup: Setup, decoder: Decoder, state: State, updates: TableUpdates) -> tuple[State, None]:
    return state._replace(tables=state.tables.updated(updates)), None
