"""Tiny checkpoints that transformers writes, with awkward shapes, and what transformers computes on them."""

import json
from pathlib import Path

import numpy as np

from tests import tiny

# Longer than every window and every original context below.
TOKENS = np.random.default_rng(0).integers(0, 256, 60).tolist()

_SHAPE = {"hidden_size": 72, "num_attention_heads": 6, "max_position_embeddings": 128}
_LLAMA = _SHAPE | {"intermediate_size": 100, "rms_norm_eps": 0.01, "rope_theta": 500.0}
_ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 16}
_GEMMA = _LLAMA | {"head_dim": 20, "sliding_window": 7, "num_hidden_layers": 3}
_FALCON = _SHAPE | {"ffn_hidden_size": 100, "layer_norm_epsilon": 0.01, "rope_theta": 500.0}
_GROUPED = _FALCON | {"new_decoder_architecture": True, "num_attention_heads": 12, "num_kv_heads": 3}

# Name: family and config.json keys, as transformers 4 spelt them.
CASES = {
    "llama": ("llama", _LLAMA | {"num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 10}),
    "llama-linear": (
        "llama",
        _LLAMA
        | {"num_key_value_heads": None, "head_dim": None, "attention_bias": True, "mlp_bias": True}
        | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "llama-llama3": (
        "llama",
        _LLAMA
        | {"num_key_value_heads": 1, "tie_word_embeddings": True}
        | {
            "rope_scaling": _ORIGINAL
            | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
        },
    ),
    "llama-yarn": (
        "llama",
        _LLAMA
        | {
            "rope_scaling": _ORIGINAL
            | {
                "type": "yarn",
                "beta_fast": 2.0,
                "beta_slow": 0.2,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
            }
        },
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 7, "head_dim": 20}),
    "ministral": ("ministral", _LLAMA | {"sliding_window": 7}),
    "qwen2-window-off": (
        "qwen2",
        _LLAMA
        | {"sliding_window": 7, "use_sliding_window": False, "max_window_layers": 0}
        | {"rope_scaling": _ORIGINAL | {"type": "yarn"}},
    ),
    "qwen2": ("qwen2", _LLAMA | {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 20, "attention_bias": True, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"sliding_window_pattern": 3, "rope_local_base_freq": 50.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt2": (
        "gpt2",
        _SHAPE | {"n_inner": 100, "layer_norm_epsilon": 0.01, "scale_attn_by_inverse_layer_idx": True},
    ),
    "opt": ("opt", _SHAPE | {"ffn_dim": 100}),
    "opt-post-norm": ("opt", _SHAPE | {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "falcon-multi-query": ("falcon", _FALCON | {"hidden_size": 70, "num_attention_heads": 7}),
    "falcon-grouped": ("falcon", _GROUPED | {"bias": True}),
    "falcon-one-norm": ("falcon", _GROUPED | {"num_ln_in_parallel_attn": 1, "tie_word_embeddings": False}),
    "falcon-sequential": ("falcon", _FALCON | {"multi_query": False, "parallel_attn": False, "bias": True}),
    "neox": ("gpt_neox", _SHAPE | {"rotary_pct": 0.5, "rotary_emb_base": 500, "layer_norm_eps": 0.01}),
    "neox-sequential": (
        "gpt_neox",
        _SHAPE
        | {
            "rotary_pct": 1.0,
            "use_parallel_residual": False,
            "attention_bias": False,
            "hidden_act": "gelu_fast",
        },
    ),
}


def config_dict(case):
    family, overrides = CASES[case]
    return tiny.config_dict(family, **overrides)


def write_checkpoint(folder, case):
    """Has transformers build and save the case, in its own spelling, and adds the tiny tokenizer."""
    import transformers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_dict(case)))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    randomize(model).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def randomize(model):
    """A fresh model has zero biases, unit norms and flat attention, which would hide most mistakes."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = parameter.data + 0.3 * noise if parameter.ndim == 1 else 0.15 * noise
    return model


def load(model):
    import torch
    import transformers

    # Only eager attention applies Gemma 2's soft cap.
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return loaded.eval()


def logprobs(model, token_ids):
    """Like `tiny.dense_logprobs`, from a folder or a loaded transformers model."""
    import torch

    model = load(model) if isinstance(model, str | Path) else model
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1).numpy()
