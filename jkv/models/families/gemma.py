"""Gemma 2 and the text model of Gemma 3: norms around both halves of a layer, and windows on most layers."""

from dataclasses import replace
from typing import Any

from jkv.models.config import LayerAttention, Rope
from jkv.models.families import llama
from jkv.models.families.base import ATTENTION
from jkv.models.fields import Fields

_LAYER_MODULES = llama.LAYER_MODULES | {
    "attn_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
# The published Gemma 3 configs leave out sizes that equal these.
_GEMMA3_SIZES = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
}


def _read_shared(
    fields: Fields, shape: dict[str, Any], period: int, cap: float | None, full: Rope, local: Rope
) -> dict[str, Any]:
    fields.require("use_bidirectional_attention", False)
    scale = fields.number("query_pre_attn_scalar", 256) ** -0.5
    window = fields.optional(fields.size, "sliding_window", 4096)
    sliding = fields.sliding_layers(shape["num_layers"], lambda index: (index + 1) % period > 0)
    kinds = {True: LayerAttention(scale, cap, window, local), False: LayerAttention(scale, cap, None, full)}
    return shape | {
        "attention": tuple(kinds[slides] for slides in sliding),
        "block": "sandwich",
        "norm_offset": 1.0,
        "activation": fields.activation("hidden_activation", "gelu_pytorch_tanh"),
        "biases": ATTENTION * fields.flag("attention_bias", False),
        "tied_head": fields.flag("tie_word_embeddings", True),
        "embed_scale": shape["hidden_size"] ** 0.5,
    }


def _read_gemma2(fields: Fields) -> dict[str, Any]:
    shape = llama.read_shape(fields, context=8192, kv_heads=4, head_dim=256)
    rope, shape["max_positions"] = fields.rope_table().rope(shape["head_dim"], shape["max_positions"])
    shape["logit_soft_cap"] = fields.optional(fields.number, "final_logit_softcapping", 30.0)
    return _read_shared(
        fields, shape, 2, fields.optional(fields.number, "attn_logit_softcapping", 50.0), rope, rope
    )


def _read_gemma3(fields: Fields) -> dict[str, Any]:
    fields = Fields(_GEMMA3_SIZES | dict(fields.values))
    shape = llama.read_shape(fields, context=131_072, kv_heads=4, head_dim=256)
    if fields.values.get("attn_logit_softcapping") is not None:
        fields.refuse("attn_logit_softcapping", "null, because Gemma 3 does not cap attention scores")
    by_kind = fields.table("rope_parameters")
    for key in by_kind.values.keys() - {"full_attention", "sliding_attention"}:
        by_kind.refuse(key, "rope_parameters to hold only full_attention and sliding_attention")
    full = Fields({**fields.values, "rope_parameters": by_kind.table("full_attention").values})
    local = Fields({"rope_parameters": by_kind.table("sliding_attention").values})
    sizes = shape["head_dim"], shape["max_positions"]
    local_rope, _ = local.rope_table(rope_theta=fields.number("rope_local_base_freq", 1e4)).rope(*sizes)
    full_rope, shape["max_positions"] = full.rope_table(rope_theta=1e6).rope(*sizes)
    shape |= {
        "qk_norm": True,
        "logit_soft_cap": fields.optional(fields.number, "final_logit_softcapping", None),
    }
    return _read_shared(fields, shape, fields.size("sliding_window_pattern", 6), None, full_rope, local_rope)


GEMMA2 = replace(
    llama.LLAMA, architecture="Gemma2ForCausalLM", read=_read_gemma2, layer_modules=lambda _: _LAYER_MODULES
)
GEMMA3 = replace(
    GEMMA2,
    architecture="Gemma3ForCausalLM",
    read=_read_gemma3,
    prefixes=("model.", "language_model.", "language_model.model.", "model.language_model."),
    unused=r"rotary_emb\.inv_freq$|^(vision_tower|multi_modal_projector)\.",
)
