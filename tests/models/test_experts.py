"""Models with experts, through the engine, the planner and training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jkv.errors import InvalidConfig, ModelError
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.loading import read_params
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.families import config_from_dict
from jkv.options import EngineOptions
from jkv.planning.devices import parse_target
from jkv.planning.report import plan
from jkv.uptrain import TrainConfig, convert, train
from jkv.uptrain.evaluation import host_params
from jkv.uptrain.heads import with_kv_heads
from tests import tiny
from tests.engine.small import greedy, prompts, small_llm

pytestmark = pytest.mark.usefixtures("one_bucket")

GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "overrides", "options", "atol"),
    [
        ("gpt_oss", {}, {"tensor_parallel_size": 4}, 1e-3),  # The last device has no expert of the six.
        ("gemma4_text", GEMMA_EXPERTS, {"kernels": "xla"}, 1e-3),
    ],
)
def test_a_batch_through_pages_equals_the_dense_model(tmp_path, family, overrides, options, atol):
    folder, batch = tiny.write_model(tmp_path, family, **overrides), prompts(40, 3, 9)
    with small_llm(folder, **options) as llm:
        results = llm.generate(batch, greedy(5, logprobs=0, prompt_logprobs=0, ignore_eos=True))
    for prompt, result in zip(batch, results, strict=True):
        tokens = prompt + result.outputs[0].token_ids
        expected = tiny.dense_logprobs(folder, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(
            result.prompt_logprobs[1:] + result.outputs[0].logprobs, expected, atol=atol
        )


def test_quantized_weights_and_pages_stay_close_to_the_dense_model(tmp_path):
    """Calibration runs the experts too, and centring the keys must not shift them against the sinks."""
    folder, [prompt] = tiny.write_model(tmp_path, "gpt_oss"), prompts(60)
    with small_llm(folder, quantization="int8", kv_cache_dtype="int8") as llm:
        [result] = llm.generate([prompt], greedy(0, prompt_logprobs=0))
    errors = np.abs(
        result.prompt_logprobs[1:] - tiny.dense_logprobs(folder, prompt)[np.arange(59), prompt[1:]]
    )
    assert 1e-4 < np.median(errors) < 0.1


def test_the_plan_counts_the_experts_that_a_batch_touches():
    options = EngineOptions(max_num_seqs=16)
    report = plan("qwen3-30b-a3b", options, target=parse_target("h100"), context=1)
    experts = 48 * 128 * 3 * 768 * 2048
    assert (report["parameters"], report["fits"]) == (30_532_122_624, True)  # as published
    assert report["active_parameters"] == report["parameters"] - experts * 120 // 128

    rng, always = np.random.default_rng(0), report["weight_bytes"] - 2 * (experts + 151_936 * 2048)
    for bound in report["decode_bound"]:
        draws = rng.random((500, bound["sequences"], 128)).argsort(-1)[..., :8]
        touched = np.mean([len(np.unique(draw)) for draw in draws]) / 128
        seconds = (always + 2 * experts * touched) / report["bandwidth"]
        assert bound["tokens_per_second"] == pytest.approx(bound["sequences"] / seconds, rel=0.01)
    active = report["active_parameters"] - 2 * 151_936 * 2048
    assert report["prefill_bound"] == pytest.approx(
        parse_target("h100").chip.arithmetic / 2 / active, rel=0.01
    )


def rewrite(folder, change):
    file = folder / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    change(tensors)
    safetensors.numpy.save_file(tensors, file)
    return {spec.name: array for spec, array in read_params(Checkpoint.open(folder))}


def test_a_missing_expert_is_named(tmp_path):
    name = "layers.1.block_sparse_moe.experts.4.w3.weight"
    with pytest.raises(ModelError, match=f"lacks tensor '{name}'$"):
        rewrite(tiny.write_model(tmp_path, "mixtral"), lambda tensors: tensors.pop(f"model.{name}"))


def test_gemma4s_experts_also_load_one_tensor_each(tmp_path):
    def take_apart(tensors):
        for name in [name for name in tensors if name.endswith("experts.down_proj")]:
            module = name.removesuffix(".down_proj")
            stacks = *np.split(tensors.pop(f"{module}.gate_up_proj"), 2, 1), tensors.pop(name)
            for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{module}.{i}.{kind}_proj.weight": x.copy() for i, x in enumerate(stack)}

    folder = tiny.write_model(tmp_path, "gemma4_text", **GEMMA_EXPERTS)
    np.testing.assert_equal(host_params(Checkpoint.open(folder)), rewrite(folder, take_apart))


@pytest.mark.parametrize(
    ("family", "overrides", "spare", "extra"),
    [
        ("glm4_moe", {}, "layers.2.eh_proj.weight", "layers.3.eh_proj.weight"),
        ("glm4_moe", {"num_nextn_predict_layers": 0}, None, "layers.2.eh_proj.weight"),
        (
            "gemma4_text",
            {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1, "attention_k_eq_v": True},
            "layers.1.self_attn.k_proj.weight",
            "layers.0.self_attn.v_proj.weight",
        ),
    ],
)
def test_only_the_spare_tensors_that_are_published_are_skipped(tmp_path, family, overrides, spare, extra):
    folder = tiny.write_model(tmp_path, family, **overrides)
    added = {f"model.{name}": np.ones(3, np.float32) for name in (spare, extra) if name}
    with pytest.raises(ModelError, match=f"has unexpected tensor 'model.{extra}'$"):
        rewrite(folder, lambda tensors: tensors.update(added))


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("gpt_oss", {}, "sink logits"),
        ("gemma4_text", {}, "normalizes each head's values"),
        ("glm4_moe", {"use_qk_norm": True}, "only in part"),
        ("qwen3_5_text", {"layer_types": ["full_attention"], "num_hidden_layers": 1}, "holds gates"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(family, overrides, reason):
    with pytest.raises(InvalidConfig, match=f"{family} cannot be converted: .*{reason}"):
        with_kv_heads(config_from_dict(tiny.config_dict(family, **overrides)), 1)


def test_the_plan_offers_no_conversion_that_would_be_refused():
    options, h200 = EngineOptions(), parse_target("h200")
    assert not [name for name in plan("gemma-4-31b", options, target=h200)["what_ifs"] if "kv_heads" in name]
    with pytest.raises(InvalidConfig, match="gemma4_text cannot be converted"):
        plan("gemma-4-31b", options, target=h200, kv_heads=1)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}. " for n in range(30)))
    return tmp_path / "text.txt"


def test_converting_a_16_bit_model_leaves_its_experts_and_selection_biases_alone(tmp_path, text):
    config = config_from_dict(tiny.config_dict("glm4_moe", num_hidden_layers=1, first_k_dense_replace=0))
    params = tiny.lively_params(config)
    save_checkpoint(tmp_path / "model", config, params, dtype=jnp.bfloat16)
    tiny.write_tokenizer(tmp_path / "model")
    convert(tmp_path / "model", tmp_path / "out", kv_heads=1, calibration=text, calibration_tokens=256)
    before, after = (host_params(Checkpoint.open(tmp_path / name)) for name in ("model", "out"))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {f"layers.0.{name}" for name in "qkvo"}
    np.testing.assert_array_equal(after["layers.0.selection_bias"], params["layers.0.selection_bias"])


def test_training_on_four_devices_reaches_every_parameter(tmp_path, text):
    model, losses = tiny.write_model(tmp_path / "model", "gpt_oss", num_hidden_layers=1), []
    sizes = {"tokens": 3 * 64, "sequence_length": 16, "batch_size": 4, "tensor_parallel_size": 2}
    config = TrainConfig(model=model, data=text, output_dir=tmp_path / "run", learning_rate=0.02, **sizes)
    trained = train(config, devices=jax.devices()[:4], on_step=lambda step: losses.append(step["loss"]))
    assert losses[-1] < losses[0] - 0.5
    before, after = (host_params(Checkpoint.open(folder)) for folder in (model, trained))
    assert not [name for name in before if np.allclose(before[name], after[name], atol=2e-3)]
