"""Falcon: multi-query (7B), grouped (11B, 40B, 180B) and multi-head."""

from typing import Any

from jkv.models.config import LayerAttention, ModelConfig
from jkv.models.families.base import ATTENTION, MLP, Family, read_gpt_shape
from jkv.models.fields import Fields


def _read(fields: Fields) -> dict[str, Any]:
    shape = read_gpt_shape(fields, hidden_size="n_embed")
    head_dim, layers = shape["head_dim"], shape["num_layers"]
    fields.require("alibi", False)
    rope, context = fields.rope_table().rope(head_dim, fields.size("max_position_embeddings", 2048))
    if fields.flag("new_decoder_architecture", False):
        fields.require("parallel_attn", True)
        kv_heads = fields.size("num_kv_heads", shape["num_heads"])
        block = "parallel" if fields.size("num_ln_in_parallel_attn", 2, most=2) == 2 else "parallel_one_norm"
    else:
        kv_heads = 1 if fields.flag("multi_query", True) else shape["num_heads"]
        block = "parallel_one_norm" if fields.flag("parallel_attn", True) else "sequential"
    return shape | {
        "intermediate_size": fields.size("ffn_hidden_size", 4 * shape["hidden_size"]),
        "num_kv_heads": kv_heads,
        "max_positions": context,
        "attention": (LayerAttention(head_dim**-0.5, rope=rope),) * layers,
        "block": block,
        "norm_eps": fields.number("layer_norm_epsilon", 1e-5),
        "activation": fields.activation("activation", "gelu"),
        "biases": (ATTENTION + MLP) * fields.flag("bias", False),
        "tied_head": fields.flag("tie_word_embeddings", True),
    }


def _layer_modules(config: ModelConfig) -> dict[str, str]:
    two = config.block == "parallel"
    return {
        "attn_norm": "ln_attn" if two else "input_layernorm",
        **dict.fromkeys("qkv", "self_attention.query_key_value"),
        "o": "self_attention.dense",
        "mlp_norm": "ln_mlp" if two else "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    }


def _kv_head_keys(config: ModelConfig) -> dict[str, Any] | None:
    keys = dict.fromkeys(("num_kv_heads", "num_key_value_heads"), config.num_kv_heads)
    if config.block != "sequential":
        norms = 2 if config.block == "parallel" else 1
        return keys | {"new_decoder_architecture": True, "num_ln_in_parallel_attn": norms}
    # The older architecture has one KV head or all of them.
    if config.num_kv_heads in (1, config.num_heads):
        return keys | {"multi_query": config.num_kv_heads == 1}
    return None


FALCON = Family(
    architecture="FalconForCausalLM",
    read=_read,
    prefixes=("transformer.",),
    modules={"embed": "word_embeddings", "layers": "h", "final_norm": "ln_f", "head": "lm_head"},
    layer_modules=_layer_modules,
    fused_by_group=True,
    kv_head_keys=_kv_head_keys,
)
