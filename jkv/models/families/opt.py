"""OPT. The 350M model has its norms after the sums, and narrower token tables."""

from typing import Any

from jkv.models.config import LayerAttention
from jkv.models.families.base import ATTENTION, MLP, Family, read_gpt_shape
from jkv.models.fields import Fields


def _read(fields: Fields) -> dict[str, Any]:
    shape = read_gpt_shape(fields)
    head_dim, layers = shape["head_dim"], shape["num_layers"]
    fields.require("layer_norm_elementwise_affine", True)
    norm_first = fields.flag("do_layer_norm_before", True)
    embed_size = fields.size("word_embed_proj_dim", shape["hidden_size"])
    return shape | {
        "intermediate_size": fields.size("ffn_dim"),
        "max_positions": fields.size("max_position_embeddings", 2048),
        "attention": (LayerAttention(head_dim**-0.5),) * layers,
        "block": "sequential" if norm_first else "post_norm",
        "norm_eps": 1e-5,
        "final_norm": norm_first and not fields.flag("_remove_final_layer_norm", False),
        "activation": fields.activation("activation_function", "relu"),
        "biases": (ATTENTION + MLP) * fields.flag("enable_bias", True),
        "tied_head": fields.flag("tie_word_embeddings", True),
        "embed_size": None if embed_size == shape["hidden_size"] else embed_size,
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
