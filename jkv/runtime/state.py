"""What stays on the device between commands. It is allocated once and donated to each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jkv.cache.tables import PageTables
from jkv.models.config import LayerAttention, ModelConfig, Rope
from jkv.ops.selection import Kernels
from jkv.options import EngineOptions
from jkv.params import MAX_LOGIT_BIAS
from jkv.runtime.conditioning import KeyStats
from jkv.runtime.key_sketch import KeySketch
from jkv.runtime.layout import Layout
from pallas_kernels.attention.interface import Heads, Pages, Scoring


def scorings(layer: LayerAttention, options: EngineOptions) -> list[Scoring]:
    """How a layer attends: to its window, and then, where there are sinks, to those."""
    window = min(filter(None, (layer.window, options.window)), default=None)
    if window is None:
        return [Scoring(layer.scale, layer.soft_cap)]
    sinks = options.sink_tokens
    recent = Scoring(layer.scale, layer.soft_cap, window, options.stride, start=sinks)
    return [recent, Scoring(layer.scale, layer.soft_cap, stop=sinks)] if sinks else [recent]


@dataclass(frozen=True, eq=False)
class Setup:
    """All that is static in one model's programs."""

    config: ModelConfig
    options: EngineOptions
    layout: Layout
    heads: Heads
    kernels: Kernels
    shards: int
    platform: str
    drafting: bool  # this model drafts for another
    draft_depth: int  # 0 without a draft model

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.rope for layer in self.config.attention if layer.rope))


class LayerState(NamedTuple):
    """One device's share of a layer."""

    pages: Pages
    stats: KeyStats | None  # for quantized pages and for the sketch
    sketch: KeySketch | None  # for sparse pages
    page_scores: Float[Array, "seqs columns"] | None = None  # only on its way out of a step


class Buffers(NamedTuple):
    """The same on every device."""

    tables: PageTables
    history: Int[Array, "rows max_len"]  # feeds sampled tokens back, and is what penalties count
    hidden: Float[Array, "tokens hidden"]


class Shaping(NamedTuple):
    """What only sampling reads."""

    bias_ids: Int[Array, "rows biases"]
    bias_values: Float[Array, "rows biases"]
    masks: UInt32[Array, "rows depth words"]


class State(NamedTuple):
    layers: list[LayerState]
    buffers: Buffers
    shaping: Shaping
    draft_logits: Float[Array, "rows depth vocab"] | None  # one array, which the two models pass between them


def empty_state(setup: Setup, num_pages: int) -> State:
    """One device's share."""
    layout, heads = setup.layout, setup.heads

    def layer() -> LayerState:
        sparse, shape = setup.options.sparse_pages, (heads.kv_heads, heads.dim)
        return LayerState(
            setup.kernels.attention.allocate(heads, num_pages),
            KeyStats.neutral(*shape) if heads.format.scaled or sparse else None,
            KeySketch.empty(layout.rows, layout.max_len, *shape) if sparse else None,
        )

    buffers = Buffers(
        # A TPU streams the table in whole tiles.
        tables=PageTables(jnp.zeros((layout.rows, -(-layout.columns // 128) * 128), jnp.int32)),
        history=jnp.zeros((layout.rows, layout.max_len), jnp.int32),
        hidden=jnp.zeros((layout.tokens, setup.config.hidden_size), setup.kernels.activation_dtype),
    )
    shaping = Shaping(
        bias_ids=jnp.zeros((layout.rows, MAX_LOGIT_BIAS), jnp.int32),
        bias_values=jnp.zeros((layout.rows, MAX_LOGIT_BIAS), jnp.float32),
        masks=jnp.zeros((layout.rows, layout.depths[-1] + 1, layout.mask_words), jnp.uint32),
    )
    drafts = (
        jnp.zeros((layout.rows, setup.draft_depth, layout.vocab), jnp.float32) if setup.draft_depth else None
    )
    return State([layer() for _ in range(layout.layers)], buffers, shaping, drafts)


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
