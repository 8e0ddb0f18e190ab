"""Mistral: Llama with a sliding window."""

from dataclasses import replace
from typing import Any

from jkv.models.families.llama import LLAMA, read_llama_like
from jkv.models.fields import Fields


def _read(fields: Fields) -> dict[str, Any]:
    window = fields.optional(fields.size, "sliding_window", 4096)
    return read_llama_like(fields, window=window, context=131_072, kv_heads=8)


MISTRAL = replace(LLAMA, architecture="MistralForCausalLM", read=_read)
# What transformers calls a Mistral with `layer_types`.
MINISTRAL = replace(MISTRAL, architecture="MinistralForCausalLM")
