"""The supported families, and the way between config.json and `ModelConfig`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jkv.errors import ModelError
from jkv.models.checkpoints.storage import AnyPath, read_json
from jkv.models.families import (
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    neox,
    opt,
    phi3,
    qwen,
    qwen_hybrid,
    qwen_moe,
    smollm3,
)
from jkv.models.families.base import Family
from jkv.models.families.fields import Fields
from jkv.models.families.latent import LATENT, LATENT_VERSION, with_latent
from jkv.models.families.wrappers import unwrap
from jkv.models.spec import ModelConfig

# By `model_type`.
FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek.DEEPSEEK_V2,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "falcon": falcon.FALCON,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "glm4_moe": glm.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "gpt2": gpt2.GPT2,
    "gpt_neox": neox.GPT_NEOX,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "llama": llama.LLAMA,
    "ministral": mistral.MINISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mistral4": deepseek.MISTRAL4,
    "mixtral": mixtral.MIXTRAL,
    "opt": opt.OPT,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_MOE,
    "qwen3_5_text": qwen_hybrid.QWEN3_5,
    "qwen3_moe": qwen_moe.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.QWEN3_NEXT,
    "smollm3": smollm3.SMOLLM3,
    "youtu": deepseek.YOUTU,
}

# The model type of a checkpoint with a KV-head count that its family cannot state. Other programs do not
# know it, so they refuse the checkpoint.
REGROUPED = "jkv_regrouped"
REGROUPED_VERSION = 1


def read_config(file: AnyPath) -> ModelConfig:
    values = read_json(file)
    try:
        return config_from_dict(values)
    except (ModelError, RecursionError) as error:
        raise ModelError(f"{file}: {error}") from None


def config_from_dict(values: Mapping[str, Any]) -> ModelConfig:
    """Reads the contents of a config.json."""
    values = dict(values)
    kv_heads = None
    if values.get("model_type") == LATENT:
        source_json, marker = json.dumps(values), _take_marker(values, LATENT, LATENT_VERSION)
        return replace(with_latent(config_from_dict(values), marker), source_json=source_json)
    if values.get("model_type") == REGROUPED:
        kv_heads = _take_marker(values, REGROUPED, REGROUPED_VERSION).size("num_kv_heads")
    values = unwrap(values)
    fields = Fields(values)
    family = fields.choice("model_type", FAMILIES)
    config = ModelConfig(family=family, source_json=json.dumps(values), **FAMILIES[family].read(fields))
    return config.with_kv_heads(kv_heads) if kv_heads else config


def _take_marker(values: dict[str, Any], name: str, newest: int) -> Fields:
    """Leaves `values` as the config of the model that was converted."""
    marker = Fields(values).table(name)
    if (version := marker.size("version")) > newest:
        raise ModelError(f"a newer jkv wrote this checkpoint (format {version}); upgrade jkv to read it")
    del values[name]
    values["model_type"] = marker.values.get("family")
    return marker


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """The config.json of `config`, which may differ from the one it was read from in its KV heads."""
    family = FAMILIES[config.family]
    values = json.loads(config.source_json) | {"architectures": [family.architecture]}
    values.pop("auto_map", None)  # It names code that is not copied.
    values.pop("quantization_config", None)  # Weights are saved as floats.
    original = config_from_dict(values)
    if values["model_type"] == LATENT:
        del values["architectures"]  # Some programs go by it alone.
    if original == config:
        return values
    if original.with_kv_heads(config.num_kv_heads) != config:
        raise ModelError(
            "only num_kv_heads can change before saving; make other shapes with config_from_dict"
        )
    if (keys := family.kv_head_keys(config)) is not None:
        return values | keys
    # Not "model_type" inside: transformers would take the marker for the whole config.
    marker = {"version": REGROUPED_VERSION, "family": config.family, "num_kv_heads": config.num_kv_heads}
    del values["architectures"]
    return values | {"model_type": REGROUPED, REGROUPED: marker}
