"""Llama, and the parts that its descendants share."""

from collections.abc import Callable
from typing import Any

from jkv.models.config import LayerAttention
from jkv.models.families.base import ATTENTION, MLP, Family
from jkv.models.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields

LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    **{name: f"self_attn.{name}_proj" for name in ATTENTION},
    **{name: f"mlp.{name}_proj" for name in MLP},
}


def read_shape(
    fields: Fields, *, context: int, kv_heads: int | None = None, head_dim: int | None = None
) -> dict[str, Any]:
    """The arguments are the family's defaults; None derives the value."""
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    head_dim = fields.optional(fields.size, "head_dim", head_dim)
    fields.require("rope_interleaved", False)
    return {
        "vocab_size": fields.size("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": fields.size("intermediate_size"),
        "num_layers": fields.size("num_hidden_layers", most=MAX_LAYERS),
        "num_heads": heads,
        "num_kv_heads": fields.optional(fields.size, "num_key_value_heads", kv_heads) or heads,
        "head_dim": fields.size("head_dim", head_dim or hidden // heads, most=MAX_HEAD_DIM),
        "max_positions": fields.size("max_position_embeddings", context),
        "norm_eps": fields.number("rms_norm_eps", 1e-6),
        "gated_mlp": True,
    }


def read_llama_like(
    fields: Fields,
    *,
    window: int | None = None,
    slides: Callable[[int], bool] = lambda _: True,
    **defaults: Any,
) -> dict[str, Any]:
    shape = read_shape(fields, **defaults)
    rope, context = fields.rope_table().rope(shape["head_dim"], shape["max_positions"])
    return shape | {
        "max_positions": context,
        "attention": tuple(
            LayerAttention(shape["head_dim"] ** -0.5, window=window if sliding else None, rope=rope)
            for sliding in fields.sliding_layers(shape["num_layers"], slides)
        ),
        "activation": fields.activation("hidden_act", "silu"),
        "tied_head": fields.flag("tie_word_embeddings", False),
    }


def _read(fields: Fields) -> dict[str, Any]:
    biases = ATTENTION * fields.flag("attention_bias", False) + MLP * fields.flag("mlp_bias", False)
    return read_llama_like(fields, context=2048) | {"biases": biases}


LLAMA = Family(
    architecture="LlamaForCausalLM",
    read=_read,
    prefixes=("model.",),
    modules={"embed": "embed_tokens", "layers": "layers", "final_norm": "norm", "head": "lm_head"},
    layer_modules=lambda _: LAYER_MODULES,
    kv_head_keys=lambda config: {"num_key_value_heads": config.num_kv_heads},
)
