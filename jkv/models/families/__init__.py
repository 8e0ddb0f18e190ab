"""The supported families, and the way between config.json and `ModelConfig`."""

import json
from collections.abc import Mapping
from typing import Any

from jkv.errors import ModelError
from jkv.models.checkpoints.tensors import AnyPath, read_json
from jkv.models.families import falcon, gemma, gpt2, llama, mistral, neox, opt, qwen
from jkv.models.families.base import Family
from jkv.models.families.fields import Fields
from jkv.models.spec import ModelConfig

# By `model_type`.
FAMILIES: dict[str, Family] = {
    "falcon": falcon.FALCON,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt2.GPT2,
    "gpt_neox": neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "ministral": mistral.MINISTRAL,
    "mistral": mistral.MISTRAL,
    "opt": opt.OPT,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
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
    if values.get("quantization_config"):
        raise ModelError(
            "the weights are already quantized (quantization_config). jkv reads float32, float16 and "
            "bfloat16 safetensors: use the original checkpoint, with jkv's own `quantization` option"
        )
    if values.get("model_type") == REGROUPED:
        marker = Fields(values).table(REGROUPED)
        if (version := marker.size("version")) > REGROUPED_VERSION:
            raise ModelError(f"a newer jkv wrote this checkpoint (format {version}); upgrade jkv to read it")
        del values[REGROUPED]
        values["model_type"] = marker.values.get("family")
        kv_heads = marker.size("num_kv_heads")
    if values.get("model_type") == "gemma3":  # Also holds an image model, which is left out.
        outer: dict[str, Any] = {
            key: values[key] for key in ("eos_token_id", "tie_word_embeddings") if key in values
        }
        values = {**Fields(values).table("text_config").values, **outer, "model_type": "gemma3_text"}
    fields = Fields(values)
    family = fields.choice("model_type", FAMILIES)
    config = ModelConfig(family=family, source_json=json.dumps(values), **FAMILIES[family].read(fields))
    return config.with_kv_heads(kv_heads) if kv_heads else config


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """The config.json of `config`, which may differ from the one it was read from in its KV heads."""
    family = FAMILIES[config.family]
    values = json.loads(config.source_json) | {"architectures": [family.architecture]}
    values.pop("auto_map", None)  # It names code that is not copied.
    original = config_from_dict(values)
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
