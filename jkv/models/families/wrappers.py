"""Multimodal models, of which jkv loads the text model alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jkv.models.families.base import Family
from jkv.models.families.fields import Fields

Values = dict[str, Any]

_PREFIXES = "language_model.", "language_model.model.", "model.language_model."
_TOWERS = (
    "vision_tower|audio_tower|visual|(multi_modal|mm)_projector|embed_vision|embed_audio|vision_embedder"
)


def wrappable(family: Family) -> Family:
    """The family, also when its tensors lie among those of a wrapper's other models."""
    return replace(family, prefixes=family.prefixes + _PREFIXES, unused=rf"{family.unused}|^({_TOWERS})\.")


def unwrap(values: Values) -> Values:
    """The config.json that the text model would have by itself. Any other config comes back as it is."""
    kind = values.get("model_type")
    if kind == "kimi_k2":  # DeepSeek V3 under another name
        return values | {"model_type": "deepseek_v3"}
    if not isinstance(kind, str) or kind not in WRAPPERS:
        return values
    outer: Values = {key: values[key] for key in ("eos_token_id", "tie_word_embeddings") if key in values}
    if values.get("quantization_config"):
        # Its scales are usually in the wrapper's dtype.
        outer |= {
            key: values[key] for key in ("quantization_config", "dtype", "torch_dtype") if key in values
        }
    return WRAPPERS[kind]({**Fields(values).table("text_config").values, **outer})


def _mistral3(text: Values) -> Values:
    text = {"model_type": "mistral"} | text
    Fields(text).choice("model_type", ("mistral", "ministral", "ministral3", "mistral4"))
    return text


def without_mrope(table: Mapping[str, Any]) -> Values:
    """Text has one position on all three axes of M-RoPE, which makes it plain RoPE."""
    return {name: value for name, value in table.items() if not name.startswith("mrope_")}


def _qwen3_vl(text: Values, **fixed: Any) -> Values:
    text = {"rope_theta": 5e5, "max_position_embeddings": 128_000} | text
    for key in ("rope_parameters", "rope_scaling"):
        if table := Fields(text).table(key).values:
            text[key] = without_mrope(table)
    return text | fixed | {"use_sliding_window": False}


def _gemma4_unified(text: Values) -> Values:
    fixed = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return {"sliding_window": 1024, "max_position_embeddings": 262_144} | text | fixed


# By `model_type`.
WRAPPERS: dict[str, Callable[[Values], Values]] = {
    "gemma3": lambda text: text | {"model_type": "gemma3_text"},
    "gemma4": lambda text: text | {"model_type": "gemma4_text"},
    "gemma4_unified": _gemma4_unified,
    "kimi_k25": lambda text: text | {"model_type": "deepseek_v3"},
    "mistral3": _mistral3,
    "qwen3_5": lambda text: text | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": lambda text: text | {"model_type": "qwen3_5_moe_text"},
    "qwen3_vl": lambda text: _qwen3_vl(text, model_type="qwen3"),
    "qwen3_vl_moe": lambda text: _qwen3_vl(
        {"num_key_value_heads": 16} | text, model_type="qwen3_moe", norm_topk_prob=True
    ),
}
