"""Mistral: Llama with a sliding window."""

from dataclasses import replace
from typing import Any

from jkv.models.families.fields import Fields
from jkv.models.families.llama import LLAMA, read_layer, read_llama_like


def _read(fields: Fields) -> dict[str, Any]:
    window = fields.optional(fields.size, "sliding_window", 4096)
    return read_llama_like(fields, read_layer(fields, kv_heads=8), context=131_072, window=window)


MISTRAL = replace(LLAMA, architecture="MistralForCausalLM", read=_read)
# What transformers calls a Mistral with `layer_types`.
MINISTRAL = replace(MISTRAL, architecture="MinistralForCausalLM")
