"""Qwen3-MoE: Qwen3 with experts, in every layer or in some."""

from dataclasses import replace
from typing import Any

from jkv.models.families import experts, llama, qwen
from jkv.models.families.base import ATTENTION
from jkv.models.families.fields import Fields
from jkv.models.spec import ExpertsSpec


def _read(fields: Fields) -> dict[str, Any]:
    layer = llama.read_layer(fields, kv_heads=4)
    layer = layer.with_mixer(biases=ATTENTION * fields.flag("attention_bias", False), qk_norm=layer.norm)
    slides = fields.flag("use_sliding_window", False)
    window = fields.optional(fields.size, "sliding_window", 4096) if slides else None
    router = experts.read_router(
        fields, "num_experts", "num_local_experts", normalized=fields.flag("norm_topk_prob", False)
    )
    return llama.with_experts(
        llama.read_llama_like(fields, layer, context=32_768, window=window),
        ExpertsSpec(router, llama.read_mlp(fields, "moe_intermediate_size")),
        experts.qwen_sparse_layers(fields),
    )


_FUSED = experts.fused("mlp.experts", router="mlp.gate.weight")
QWEN3_MOE = replace(
    qwen.QWEN3,
    architecture="Qwen3MoeForCausalLM",
    read=_read,
    forms=(
        experts.one_tensor_each("mlp.experts", router="mlp.gate.weight"),
        _FUSED,
        replace(_FUSED, transposed=True),  # Qwen3-VL's
    ),
)
