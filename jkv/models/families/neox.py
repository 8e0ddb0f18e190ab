"""GPT-NeoX, which includes Pythia."""

from typing import Any

from jkv.models.config import LayerAttention
from jkv.models.families.base import ATTENTION, MLP, Family, read_gpt_shape
from jkv.models.fields import Fields


def _read(fields: Fields) -> dict[str, Any]:
    shape = read_gpt_shape(fields)
    head_dim, layers = shape["head_dim"], shape["num_layers"]
    table = fields.rope_table(
        rope_theta=fields.number("rotary_emb_base", 1e4),
        partial_rotary_factor=fields.number("rotary_pct", 0.25),
    )
    rope, context = table.rope(head_dim, fields.size("max_position_embeddings", 2048), partial=True)
    return shape | {
        "intermediate_size": fields.size("intermediate_size"),
        "max_positions": context,
        "attention": (LayerAttention(head_dim**-0.5, rope=rope),) * layers,
        "block": "parallel" if fields.flag("use_parallel_residual", True) else "sequential",
        "norm_eps": fields.number("layer_norm_eps", 1e-5),
        "activation": fields.activation("hidden_act", "gelu"),
        "biases": ATTENTION * fields.flag("attention_bias", True) + MLP,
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
