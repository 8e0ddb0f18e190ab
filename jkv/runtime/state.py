"""What stays on the device between commands. It is allocated once, and donated to each that uses it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jkv.cache.tables import PageTables
from jkv.kernels.selection import Kernels
from jkv.models.rope import Rope
from jkv.models.spec import ModelConfig
from jkv.options import EngineOptions
from jkv.params import MAX_LOGIT_BIAS
from jkv.runtime.buckets import Buckets
from jkv.runtime.defaults import has_draft_model, most_drafts
from jkv.runtime.key_basis import KeyBasis
from jkv.runtime.key_sketch import KeySketch
from jkv.runtime.planes import Planes
from pallas_kernels.attention.interface import Pages
from pallas_kernels.recurrence.interface import States, StateShape
from pallas_kernels.rounding import round_up

Role = Literal["target", "draft"]
"""The target is the model that is served."""


@dataclass(frozen=True, eq=False)
class Setup:
    """All that is static in one model's programs."""

    role: Role
    config: ModelConfig
    options: EngineOptions
    buckets: Buckets
    planes: Planes
    kernels: Kernels
    shards: int
    platform: str
    state_shape: StateShape | None = None  # of the recurrent layers

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(spec.rope for spec in self.config.attention if spec.rope))


class Cache(NamedTuple):
    """One device's share of a model's keys and values, and of its recurrent states."""

    pool: list[Pages]
    bases: list[KeyBasis | None]  # for each plane, if its keys are quantized or sketched
    sketches: list[KeySketch | None]  # for each plane, with sparse pages
    states: list[States]  # for each recurrent layer
    settled: Int[Array, " rows"] | None  # the tokens that their matrices hold


class LogitEdits(NamedTuple):
    bias_ids: Int[Array, "rows biases"]
    bias_values: Float[Array, "rows biases"]
    masks: UInt32[Array, "rows depth words"]


class DraftCounts(NamedTuple):
    """These stay on the device, so that a step can start before the host has heard of the one before."""

    proposed: Int[Array, " rows"]  # drafts in the history that the target's next step must verify
    rejected: Int[Array, " rows"]  # by the last draw


class State(NamedTuple):
    """A command gets None for the parts that it does not use."""

    cache: Cache
    tables: PageTables
    hidden: Float[Array, "tokens hidden"]  # of the last step
    # It carries drawn and drafted tokens to the next step, and penalties count it.
    history: Int[Array, "rows max_len"]
    edits: LogitEdits
    draft_counts: DraftCounts | None
    draft_logits: Float[Array, "rows depth vocab"] | None


SHARED = "history", "edits", "draft_counts", "draft_logits"
"""The parts that describe sequences, of which a target and its draft model have one copy."""


def select(state: State, parts: tuple[str, ...]) -> State:
    return State._make(getattr(state, name) if name in parts else None for name in State._fields)


def empty_state(setup: Setup, blocks: int) -> State:
    """One device's share."""
    options, buckets, shape, grouping = (
        setup.options,
        setup.buckets,
        setup.planes.shape,
        setup.planes.grouping,
    )
    rows, drafts, planes = buckets.rows, most_drafts(options), range(grouping.planes)
    sparse, head = options.sparse_pages, (shape.kv_heads, shape.dim)
    kernel, recurrent, states = setup.kernels.recurrence, setup.state_shape, []
    if kernel and recurrent:
        states = [
            kernel.allocate(recurrent, rows, setup.kernels.activation_dtype) for _ in setup.config.recurrent
        ]
    return State(
        Cache(
            [setup.kernels.attention.allocate(shape, blocks) for _ in range(grouping.arrays)],
            [KeyBasis.neutral(*head) if shape.format.scaled or sparse else None for _ in planes],
            [KeySketch.empty(rows, buckets.max_len, *head) if sparse else None for _ in planes],
            states,
            jnp.zeros(rows, jnp.int32) if states else None,
        ),
        # A TPU streams a table in whole tiles.
        PageTables(jnp.zeros((grouping.tables * rows, round_up(buckets.columns, 128)), jnp.int32)),
        jnp.zeros((buckets.tokens, setup.config.hidden_size), setup.kernels.activation_dtype),
        jnp.zeros((rows, buckets.max_len), jnp.int32),
        LogitEdits(
            jnp.zeros((rows, MAX_LOGIT_BIAS), jnp.int32),
            jnp.zeros((rows, MAX_LOGIT_BIAS), jnp.float32),
            jnp.zeros((rows, drafts + 1, buckets.mask_words), jnp.uint32),
        ),
        DraftCounts(jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.int32)) if drafts else None,
        jnp.zeros((rows, drafts, buckets.vocab), jnp.float32) if has_draft_model(options) else None,
    )


def state_bytes(setup: Setup) -> int:
    """Of one row's recurrent states, on one device."""
    shape, dtype = setup.state_shape, setup.kernels.activation_dtype
    return len(setup.config.recurrent) * count_bytes(shape.states(1, dtype)) if shape else 0


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
