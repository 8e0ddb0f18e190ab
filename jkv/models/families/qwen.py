"""Qwen2 is Llama with biases on queries, keys and values. Qwen3 normalizes queries and keys instead."""

from dataclasses import replace
from typing import Any

from jkv.models.families.base import ATTENTION
from jkv.models.families.llama import LLAMA, read_llama_like
from jkv.models.fields import Fields


def _read_shared(fields: Fields, head_dim: int | None) -> dict[str, Any]:
    window, first = None, 0
    if fields.flag("use_sliding_window", False):
        window = fields.optional(fields.size, "sliding_window", 4096)
        first = fields.size("max_window_layers", 28, least=0)
    return read_llama_like(
        fields,
        window=window,
        slides=lambda index: index >= first,
        context=32_768,
        kv_heads=32,
        head_dim=head_dim,
    )


def _read_qwen2(fields: Fields) -> dict[str, Any]:
    return _read_shared(fields, None) | {"biases": ("q", "k", "v")}


def _read_qwen3(fields: Fields) -> dict[str, Any]:
    return _read_shared(fields, 128) | {
        "biases": ATTENTION * fields.flag("attention_bias", False),
        "qk_norm": True,
    }


QWEN2 = replace(LLAMA, architecture="Qwen2ForCausalLM", read=_read_qwen2)
QWEN3 = replace(LLAMA, architecture="Qwen3ForCausalLM", read=_read_qwen3)
