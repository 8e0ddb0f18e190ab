"""A model as data: a list of layer descriptions. `layers/` has the Flax module for each kind of part."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

from jkv.errors import ModelError
from jkv.models.rope import Rope

Residual = Literal["sequential", "sandwich", "post_norm", "parallel", "parallel_one_norm"]
"""How a layer's two halves and their norms join the residual stream."""


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    eps: float
    offset: float = 0.0
    """Added to every stored weight."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float | None = None
    window: int | None = None
    """A query sees this many tokens, itself included."""
    rope: Rope | None = None
    qk_norm: NormSpec | None = None
    """Normalizes each head's query and key, with weights that all heads share."""
    biases: tuple[str, ...] = ()
    """Which of q, k, v and o have a bias."""
    kv_from: int | None = None
    """The earlier layer whose keys and values this one reads. It then computes and caches none itself."""

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} query heads cannot share {self.kv_heads} KV heads evenly")


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: str
    gated: bool = False
    biased: bool = False


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    """The part that mixes tokens, and so the only one with a cache."""
    feed_forward: MlpSpec
    norm: NormSpec
    residual: Residual = "sequential"

    def with_mixer(self, **changes: object) -> Self:
        return replace(self, mixer=replace(self.mixer, **changes))  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None

    tied_head: bool
    embed_scale: float = 1.0
    embed_size: int | None = None
    """The width of the token tables, where a projection joins them to the hidden size."""
    learned_positions: bool = False
    position_offset: int = 0
    logit_soft_cap: float | None = None

    source_json: str = field(default="{}", compare=False, repr=False)
    """The config.json that this came from, which saving starts from."""

    def __post_init__(self) -> None:
        for index, reader in enumerate(self.attention):
            if reader.kv_from is None:
                continue
            source = self.attention[reader.kv_from] if 0 <= reader.kv_from < index else reader
            alike = (source.kv_heads, source.head_dim) == (reader.kv_heads, reader.head_dim)
            if source.kv_from is not None or not alike:
                raise ModelError(f"layer {index} must read an earlier layer's own cache, with equal KV heads")

    @cached_property
    def attention(self) -> tuple[AttentionSpec, ...]:
        """Each layer's."""
        return tuple(layer.mixer for layer in self.layers)

    @property
    def num_kv_heads(self) -> int:
        """The most that any layer has."""
        return max(each.kv_heads for each in self.attention)

    def with_kv_heads(self, count: int) -> Self:
        return replace(self, layers=tuple(layer.with_mixer(kv_heads=count) for layer in self.layers))
