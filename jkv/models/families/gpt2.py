"""GPT-2."""

from typing import Any

from jkv.models.config import LayerAttention
from jkv.models.families.base import ATTENTION, MLP, Family, read_gpt_shape
from jkv.models.fields import Fields


def _read(fields: Fields) -> dict[str, Any]:
    shape = read_gpt_shape(
        fields, hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer"
    )
    head_dim, layers = shape["head_dim"], shape["num_layers"]
    fields.require("add_cross_attention", False)
    scale = head_dim**-0.5 if fields.flag("scale_attn_weights", True) else 1.0
    by_depth = fields.flag("scale_attn_by_inverse_layer_idx", False)
    return shape | {
        "intermediate_size": fields.size("n_inner", 4 * shape["hidden_size"]),
        "max_positions": fields.size(fields.spelling("max_position_embeddings", "n_positions"), 1024),
        "attention": tuple(LayerAttention(scale / (index + 1 if by_depth else 1)) for index in range(layers)),
        "norm_eps": fields.number("layer_norm_epsilon", 1e-5),
        "activation": fields.activation("activation_function", "gelu_new"),
        "biases": ATTENTION + MLP,
        "tied_head": fields.flag("tie_word_embeddings", True),
        "learned_positions": True,
    }


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    read=_read,
    prefixes=("transformer.",),
    modules={"embed": "wte", "positions": "wpe", "layers": "h", "final_norm": "ln_f", "head": "lm_head"},
    layer_modules=lambda _: {
        "attn_norm": "ln_1",
        **dict.fromkeys("qkv", "attn.c_attn"),
        "o": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    transposed=True,
    unused=r"\.attn\.(masked_)?bias$",
)
