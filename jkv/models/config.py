"""What the one decoder needs to know about a model, and the parameters that follow from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from jkv.errors import ModelError
from jkv.models.rope import Rope

__all__ = ["LayerAttention", "ModelConfig", "ParamSpec", "Rope", "param_specs"]

Axis = Literal["vocab", "heads", "kv_heads", "mlp", "hidden"] | None
Block = Literal["sequential", "sandwich", "post_norm", "parallel", "parallel_one_norm"]

# The norms that each kind of block has.
_NORMS: dict[Block, tuple[str, ...]] = {
    "sequential": ("attn_norm", "mlp_norm"),
    "sandwich": ("attn_norm", "attn_out_norm", "mlp_norm", "mlp_out_norm"),
    "post_norm": ("attn_norm", "mlp_norm"),
    "parallel": ("attn_norm", "mlp_norm"),
    "parallel_one_norm": ("attn_norm",),
}


@dataclass(frozen=True)
class LayerAttention:
    scale: float
    soft_cap: float | None = None
    window: int | None = None
    """A query sees this many tokens, itself included."""
    rope: Rope | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    attention: tuple[LayerAttention, ...]
    """One for each layer."""

    block: Block = "sequential"
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float
    norm_offset: float = 0.0
    """Added to every stored norm weight."""
    qk_norm: bool = False
    """Each head's query and key are normalized, with weights that all heads share."""
    final_norm: bool = True
    activation: str
    gated_mlp: bool = False
    biases: tuple[str, ...] = ()
    """Which of q, k, v, o, gate, up and down have a bias."""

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
        if self.num_kv_heads < 1 or self.num_heads % self.num_kv_heads:
            raise ModelError(f"{self.num_heads} query heads cannot share {self.num_kv_heads} KV heads evenly")


@dataclass(frozen=True)
class ParamSpec:
    name: str
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    """Head axes are heads * head_dim long, head-major."""
    kind: Literal["matrix", "table", "array"]
    """A matrix is [out, in] and goes to `ops.linear`; a table goes to `ops.embed` or `ops.logits`."""


def param_specs(config: ModelConfig) -> list[ParamSpec]:
    """Every parameter, in the order of use. A bias is named after its weight, as in `layers.0.q_bias`."""
    sizes: dict[Axis, int] = {
        "vocab": config.vocab_size,
        "hidden": config.hidden_size,
        "mlp": config.intermediate_size,
        "heads": config.num_heads * config.head_dim,
        "kv_heads": config.num_kv_heads * config.head_dim,
        None: config.embed_size or 0,
    }
    specs: list[ParamSpec] = []

    def matrix(name: str, out: Axis, in_: Axis, kind: Literal["matrix", "table"] = "matrix") -> None:
        specs.append(ParamSpec(name, (sizes[out], sizes[in_]), (out, in_), kind))
        if name.rpartition(".")[2] in config.biases:
            specs.append(ParamSpec(f"{name}_bias", (sizes[out],), (out,), "array"))

    def norm(name: str, size: int = config.hidden_size, axis: Axis = "hidden") -> None:
        for suffix in ("", "_bias") if config.norm == "layer" else ("",):
            specs.append(ParamSpec(name + suffix, (size,), (axis,), "array"))

    width: Axis = None if config.embed_size else "hidden"
    matrix("embed", "vocab", width, "table")
    if config.embed_size:
        matrix("project_in", "hidden", None)
    if config.learned_positions:
        rows = config.max_positions + config.position_offset
        specs.append(ParamSpec("positions", (rows, config.hidden_size), (None, "hidden"), "array"))
    for index in range(config.num_layers):
        layer = f"layers.{index}."
        for name in _NORMS[config.block]:
            norm(layer + name)
        matrix(layer + "q", "heads", "hidden")
        matrix(layer + "k", "kv_heads", "hidden")
        matrix(layer + "v", "kv_heads", "hidden")
        for name in ("q_norm", "k_norm") if config.qk_norm else ():
            norm(layer + name, config.head_dim, None)
        matrix(layer + "o", "hidden", "heads")
        for name in ("gate", "up") if config.gated_mlp else ("up",):
            matrix(layer + name, "mlp", "hidden")
        matrix(layer + "down", "hidden", "mlp")
    if config.final_norm:
        norm("final_norm")
    if config.embed_size:
        matrix("project_out", None, "hidden")
    if not config.tied_head:
        matrix("head", "vocab", width, "table")
    return specs
