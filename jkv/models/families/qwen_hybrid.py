"""Qwen3-Next and Qwen3.5: three layers in four are recurrent, and the fourth has gated attention."""

from dataclasses import replace
from typing import Any

from jkv.models.families import experts, llama
from jkv.models.families.base import ATTENTION, MLP, Form
from jkv.models.families.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jkv.models.families.wrappers import without_mrope, wrappable
from jkv.models.spec import ExpertsSpec, LayerSpec, RecurrentSpec

_MOST_TAPS = 16  # A snapshot needs this many inputs before it, and may be only a page into its sequence.


def _read_layers(fields: Fields, kv_heads: int) -> dict[str, Any]:
    fields.require("attn_output_gate", True)
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    layer = llama.read_layer(fields, kv_heads=kv_heads, head_dim=256)
    layer = replace(layer, norm=replace(layer.norm, offset=1.0))
    table = fields.rope_table(partial_rotary_factor=0.25).values
    rope, context = Fields(without_mrope(table)).rope(
        layer.attention.head_dim, fields.size("max_position_embeddings", 32_768), partial=True
    )
    biases = ATTENTION * fields.flag("attention_bias", False)
    attending = layer.with_mixer(rope=rope, qk_norm=layer.norm, biases=biases, gated=True)
    recurrent = RecurrentSpec(
        heads=fields.size("linear_num_value_heads", 32),
        key_heads=fields.size("linear_num_key_heads", 16),
        key_dim=fields.size("linear_key_head_dim", 128, most=MAX_HEAD_DIM),
        value_dim=fields.size("linear_value_head_dim", 128, most=MAX_HEAD_DIM),
        taps=fields.size("linear_conv_kernel_dim", 4, most=_MOST_TAPS),
        eps=layer.norm.eps,
    )
    count, interval = (
        fields.size("num_hidden_layers", most=MAX_LAYERS),
        fields.size("full_attention_interval", 4),
    )
    kinds = fields.layers_of_kind("linear_attention", count, lambda index: (index + 1) % interval != 0)
    layers = [replace(layer, mixer=recurrent) if each else attending for each in kinds]
    return llama.read_around(fields, layers, context, tied=False)


def _read_experts(fields: Fields, normalized: bool) -> ExpertsSpec:
    return ExpertsSpec(
        experts.read_router(fields, "num_experts", "num_local_experts", normalized=normalized),
        llama.read_mlp(fields, "moe_intermediate_size"),
        llama.read_mlp(fields, "shared_expert_intermediate_size"),
        shared_gate=True,
    )


def _read_moe(fields: Fields) -> dict[str, Any]:
    mixture = _read_experts(fields, normalized=True)
    model = _read_layers(Fields({**fields.values, "intermediate_size": mixture.expert.size}), kv_heads=2)
    return llama.with_experts(model, mixture, lambda _: True)


def _read_next(fields: Fields) -> dict[str, Any]:
    return llama.with_experts(
        _read_layers(fields, kv_heads=2),
        _read_experts(fields, fields.flag("norm_topk_prob", True)),
        experts.qwen_sparse_layers(fields),
    )


def _layer_modules(layer: LayerSpec, **projections: str) -> dict[str, str]:
    """`projections` name the stored module of each of a recurrent layer's inputs."""
    modules = dict(llama.LAYER_MODULES)
    if isinstance(layer.feed_forward, ExpertsSpec):
        modules |= {name: f"mlp.shared_expert.{name}_proj" for name in MLP}
        modules |= {"router": "mlp.gate", "shared_gate": "mlp.shared_expert_gate"}
    if isinstance(layer.mixer, RecurrentSpec):
        own = {name: f"in_proj_{stored}" for name, stored in projections.items()}
        own |= {"o": "out_proj", "out_scale": "norm"} | {f"{name}_filter": "conv1d" for name in "qkv"}
        modules |= {name: f"linear_attn.{stored}" for name, stored in own.items()}
    return modules


def _runs_by_key_head(layer: LayerSpec) -> dict[str, int]:
    mixer = layer.mixer
    return dict.fromkeys(("out_gate", "step"), mixer.key_heads) if isinstance(mixer, RecurrentSpec) else {}


_BARE = {"step_bias": "linear_attn.dt_bias", "log_decay": "linear_attn.A_log"}
_APART, _FUSED = experts.one_tensor_each("mlp.experts", **_BARE), experts.fused("mlp.experts", **_BARE)

QWEN3_5 = wrappable(
    replace(
        llama.LLAMA,
        architecture="Qwen3_5ForCausalLM",
        read=lambda fields: _read_layers(fields, kv_heads=4),
        layer_modules=lambda layer: _layer_modules(
            layer, q="qkv", k="qkv", v="qkv", out_gate="z", rate="b", step="a"
        ),
        forms=(Form(_BARE),),
        unused=rf"{llama.LLAMA.unused}|^mtp\.",  # a head that predicts further tokens
    )
)
QWEN3_5_MOE = replace(QWEN3_5, architecture="Qwen3_5MoeForCausalLM", read=_read_moe, forms=(_APART, _FUSED))
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    architecture="Qwen3NextForCausalLM",
    read=_read_next,
    layer_modules=lambda layer: _layer_modules(
        layer, q="qkvz", k="qkvz", v="qkvz", out_gate="qkvz", rate="ba", step="ba"
    ),
    fused_runs=_runs_by_key_head,
)
