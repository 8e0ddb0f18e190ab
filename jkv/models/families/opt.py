"""OPT. The 350M model has its norms after the sums, and narrower token tables."""

from dataclasses import replace
from typing import Any

from jkv.models.families.base import ATTENTION, Family, read_gpt_shape
from jkv.models.families.fields import Fields
from jkv.models.spec import LayerSpec, MlpSpec, NormSpec


def _read(fields: Fields) -> dict[str, Any]:
    vocab, hidden, layers, attention = read_gpt_shape(fields)
    fields.require("layer_norm_elementwise_affine", True)
    norm_first, biased = fields.flag("do_layer_norm_before", True), fields.flag("enable_bias", True)
    embed_size = fields.size("word_embed_proj_dim", hidden)
    layer = LayerSpec(
        replace(attention, biases=ATTENTION * biased),
        MlpSpec(fields.size("ffn_dim"), fields.activation("activation_function", "relu"), biased=biased),
        NormSpec("layer", 1e-5),
        "sequential" if norm_first else "post_norm",
    )
    has_final_norm = norm_first and not fields.flag("_remove_final_layer_norm", False)
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "max_positions": fields.size("max_position_embeddings", 2048),
        "layers": (layer,) * layers,
        "final_norm": layer.norm if has_final_norm else None,
        "tied_head": fields.flag("tie_word_embeddings", True),
        "embed_size": None if embed_size == hidden else embed_size,
        "learned_positions": True,
        "position_offset": 2,
    }


OPT = Family(
    architecture="OPTForCausalLM",
    read=_read,
    prefixes=("model.decoder.", "decoder."),
    modules={
        "embed": "embed_tokens",
        "project_in": "project_in",
        "positions": "embed_positions",
        "layers": "layers",
        "final_norm": "final_layer_norm",
        "project_out": "project_out",
        "head": "lm_head",
    },
    layer_modules=lambda _: {
        "attn_norm": "self_attn_layer_norm",
        **{name: f"self_attn.{name}_proj" for name in "qkv"},
        "o": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "up": "fc1",
        "down": "fc2",
    },
    unused=r"^version$",
)
