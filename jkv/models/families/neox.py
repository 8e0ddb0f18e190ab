"""GPT-NeoX, which includes Pythia."""

from dataclasses import replace
from typing import Any

from jkv.models.families.base import ATTENTION, Family, read_gpt_shape
from jkv.models.families.fields import Fields
from jkv.models.spec import LayerSpec, MlpSpec, NormSpec


def _read(fields: Fields) -> dict[str, Any]:
    vocab, hidden, layers, attention = read_gpt_shape(fields)
    table = fields.rope_table(
        rope_theta=fields.number("rotary_emb_base", 1e4),
        partial_rotary_factor=fields.number("rotary_pct", 0.25),
    )
    rope, context = table.rope(attention.head_dim, fields.size("max_position_embeddings", 2048), partial=True)
    layer = LayerSpec(
        replace(attention, rope=rope, biases=ATTENTION * fields.flag("attention_bias", True)),
        MlpSpec(fields.size("intermediate_size"), fields.activation("hidden_act", "gelu"), biased=True),
        NormSpec("layer", fields.number("layer_norm_eps", 1e-5)),
        "parallel" if fields.flag("use_parallel_residual", True) else "sequential",
    )
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "max_positions": context,
        "layers": (layer,) * layers,
        "final_norm": layer.norm,
        "tied_head": fields.flag("tie_word_embeddings", False),
    }


GPT_NEOX = Family(
    architecture="GPTNeoXForCausalLM",
    read=_read,
    prefixes=("gpt_neox.",),
    modules={"embed": "embed_in", "layers": "layers", "final_norm": "final_layer_norm", "head": "embed_out"},
    layer_modules=lambda _: {
        "attn_norm": "input_layernorm",
        **dict.fromkeys("qkv", "attention.query_key_value"),
        "o": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    },
    fused_by_group=True,
    unused=r"rotary_emb\.inv_freq$|\.attention\.(masked_)?bias$",
)
