"""GPT-2."""

from dataclasses import replace
from typing import Any

from jkv.models.families.base import ATTENTION, Family, read_gpt_shape
from jkv.models.families.fields import Fields
from jkv.models.spec import LayerSpec, MlpSpec, NormSpec


def _read(fields: Fields) -> dict[str, Any]:
    vocab, hidden, layers, attention = read_gpt_shape(
        fields, hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer"
    )
    fields.require("add_cross_attention", False)
    scale = attention.scale if fields.flag("scale_attn_weights", True) else 1.0
    by_depth = fields.flag("scale_attn_by_inverse_layer_idx", False)
    activation = fields.activation("activation_function", "gelu_new")
    mlp = MlpSpec(fields.size("n_inner", 4 * hidden), activation, biased=True)
    norm = NormSpec("layer", fields.number("layer_norm_epsilon", 1e-5))
    layer = LayerSpec(replace(attention, biases=ATTENTION), mlp, norm)
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "max_positions": fields.size(fields.spelling("max_position_embeddings", "n_positions"), 1024),
        "layers": tuple(layer.with_mixer(scale=scale / (i + 1 if by_depth else 1)) for i in range(layers)),
        "final_norm": norm,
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
