"""The programs that copy blocks within the pool, out of it and into it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jkv.models.decoder import Decoder
from jkv.runtime import commands as c
from jkv.runtime.mesh import MODEL
from jkv.runtime.state import Setup, State


def copy_blocks(setup: Setup, decoder: Decoder, state: State, copies: c.CopyBlocks) -> tuple[State, None]:
    def copy(i: Array, pool: list[Any]) -> list[Any]:
        source, target = copies.source[i], copies.target[i]
        return jax.tree.map(
            lambda x: jax.lax.dynamic_update_index_in_dim(x, _block(x, source), target, 0), pool
        )

    return _edit_pool(state, copies.count, copy), None


def read_blocks(setup: Setup, decoder: Decoder, state: State, wanted: c.ReadBlocks) -> tuple[State, Any]:
    """Each leaf of the result is [blocks, arrays, shards, ...]."""

    def read(*arrays: Array) -> Array:
        blocks = jax.lax.map(lambda block: jnp.stack([_block(x, block) for x in arrays]), wanted.blocks)
        return jax.lax.all_gather(blocks, MODEL, axis=2)

    return state, jax.tree.map(read, *state.cache.pool)


def write_blocks(
    setup: Setup, decoder: Decoder, state: State, where: c.WriteBlocks, payload: Any
) -> tuple[State, None]:
    def write(i: Array, pool: list[Any]) -> list[Any]:
        def into(array: int) -> Callable[[Array, Array], Array]:
            block, at = where.blocks[i, array], where.blocks[i, array].clip(0)
            return lambda x, data: jax.lax.dynamic_update_index_in_dim(
                x, jnp.where(block < 0, _block(x, at), data[i, array, 0]), at, 0
            )

        return [jax.tree.map(into(array), pages, payload) for array, pages in enumerate(pool)]

    return _edit_pool(state, where.count, write), None


def _edit_pool(state: State, count: Array, edit: Callable[[Array, list[Any]], list[Any]]) -> State:
    """One block after another: a slice updates in place on every device, and a copy may read the last one."""
    return state._replace(
        cache=state.cache._replace(pool=jax.lax.fori_loop(0, count, edit, state.cache.pool))
    )


def _block(array: Array, block: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(array, block, keepdims=False)
