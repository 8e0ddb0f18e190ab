"""Conversion to a latent cache."""

import json
import logging
import re

import numpy as np
import pytest

from jkv import InvalidConfig, ModelError, cli
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.families import config_from_dict
from jkv.models.families.latent import marked
from jkv.uptrain import TrainConfig, convert, rotary_width, train
from jkv.uptrain.calibration import collect_for_latent
from jkv.uptrain.conversion import _hold_out
from jkv.uptrain.evaluation import host_params, window_perplexity
from jkv.uptrain.latent import to_latent
from tests import tiny
from tests.engine.small import prompt_logprobs, prompts, small_llm
from tests.uptrain.test_conversion import TEXT

[TOKENS] = prompts(60)
SMALL = {"max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
FEW = {"calibration_tokens": 256, "eval_tokens": 64}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(TEXT)
    return file


@pytest.fixture(scope="module")
def converted(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("latent")
    model = tiny.write_model(folder / "model", "smollm3", **SMALL)  # Its second layer has no RoPE.
    convert(model, folder / "out", latent=40, calibration=text, **FEW)
    return folder / "out"


@pytest.mark.parametrize(
    ("family", "size", "changes"),
    [
        ("llama", 64, {"attention_bias": True, "rope_scaling": _YARN}),
        ("gpt_neox", 128, {}),  # RoPE on a quarter of each head, and a fused projection
        ("gpt2", 128, {}),
    ],
)
def test_at_full_size_the_logits_are_kept(tmp_path, text, family, size, changes):
    model = tiny.write_model(tmp_path / "model", family, num_hidden_layers=1, **SMALL, **changes)
    report = convert(model, tmp_path / "out", latent=size, calibration=text, **FEW)
    assert report.cache_bytes_before == report.cache_bytes_after == 2 * size
    before, after = (tiny.dense_logprobs(each, TOKENS) for each in (model, tmp_path / "out"))
    np.testing.assert_allclose(after, before, atol=2e-4)


def test_a_cache_that_holds_all_that_the_model_uses_loses_nothing():
    """The second KV head's keys are a complex multiple of the first's, and the values have a rank of 6."""
    config = config_from_dict(tiny.config_dict("mistral", num_hidden_layers=1, rope_theta=20.0, **SMALL))
    params, rng = tiny.lively_params(config), np.random.default_rng(0)
    k = params["layers.0.k"].reshape(2, 2, 8, -1)
    turned = (k[0, 0] + 1j * k[0, 1]) * np.exp(1j * rng.normal(size=(8, 1)))
    k[1] = turned.real, turned.imag
    params["layers.0.v"] = np.float32(rng.normal(size=(32, 6)) @ rng.normal(size=(6, 64)) / 20)
    *_, statistics = collect_for_latent(config, params, prompts(64, 64, seed=1))
    before = window_perplexity(config, params, [TOKENS])
    for size, rotary, exact in (22, 16, True), (22, 12, False), (20, 16, False):
        after = rotary_width.perplexity(*to_latent(config, params, statistics, size, rotary), [TOKENS])
        assert (after == pytest.approx(before, rel=1e-4)) == exact


def test_the_command_shows_its_progress_and_keeps_the_best_width(tmp_path, text, capsys, caplog):
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=1, **SMALL)
    flags = ["--latent=40", f"--calibration={text}", "--calibration-tokens=256", "--eval-tokens=64", "--json"]
    with caplog.at_level(logging.INFO, "jkv"):
        assert cli.main(["convert", str(model), str(tmp_path / "out"), *flags]) == 0
    printed = capsys.readouterr()
    report, log = json.loads(printed.out), caplog.text + printed.err
    assert (report["cache_bytes_before"], report["cache_bytes_after"]) == (128, 80)
    assert "window 4 of 4" in log
    tried = {int(width): float(x) for width, x in re.findall(r"key of (\d+) has .* of ([\d.]+)", log)}
    assert len(tried) > 2
    assert Checkpoint.open(tmp_path / "out").config.attention[0].rotary == min(tried, key=tried.get)


@pytest.mark.usefixtures("one_bucket")
@pytest.mark.parametrize(("pages", "error"), [("auto", 1e-4), ("int8", 0.05)])
def test_the_result_is_served_from_latent_pages(converted, pages, error):
    exact = tiny.dense_logprobs(converted, TOKENS)[np.arange(59), TOKENS[1:]]
    with small_llm(converted, kv_cache_dtype=pages, tensor_parallel_size=2) as llm:
        assert np.abs(prompt_logprobs(llm, TOKENS) - exact).mean() < error


def test_the_result_trains_and_stays_in_its_format(converted, tmp_path, text):
    sizes = {"tokens": 512, "sequence_length": 32, "batch_size": 8}
    folder = train(
        TrainConfig(model=converted, data=[text], output_dir=tmp_path, trainable="attention", **sizes)
    )
    before, after = map(Checkpoint.open, (converted, folder))
    assert after.config == before.config
    old, new = host_params(before), host_params(after)
    changed = {name.split(".")[-1] for name in old if (old[name] != new[name]).any()}
    assert changed == {"q", "kv_down", "kv_down_bias", "kv_up", "rotary_up", "o", "o_bias"}


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3", {}, "qwen3 cannot be converted to a latent cache: it normalizes each head's keys"),
        ("gemma2", {}, "gemma2 cannot .* soft cap"),
        ("gpt_oss", {}, "gpt_oss cannot .* sink logits"),
        ("youtu", {}, "youtu cannot .* already caches a latent"),
        ("youtu", {"latent": None, "kv_heads": 1}, "youtu cannot .* already caches a latent"),
        *(("llama", {"latent": size}, "even number from 4 to 64") for size in (0, 33, 66)),
        ("llama", {"kv_heads": 1}, "either kv_heads or latent"),
        ("llama", {"latent": None}, "either kv_heads or latent"),
        ("llama", {"method": "mean"}, "always fitted"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(tmp_path, family, options, message):
    with pytest.raises(InvalidConfig, match=message):
        convert(tiny.write_model(tmp_path / "model", family), tmp_path / "out", **{"latent": 32} | options)
    assert not (tmp_path / "out").exists()


def test_the_format_has_a_version_and_a_damaged_marker_is_refused():
    values = marked(tiny.config_dict(), 16, [[0, 0, 7], []])
    first, second = config_from_dict(values).attention
    original = config_from_dict(tiny.config_dict()).attention[0].rope.frequencies
    assert (first.rope.frequencies, first.latent) == ((original[0], original[0], original[7]), 10)
    assert (second.rope, second.latent) == (None, 16)
    wrong = [[[0]], [[8], []], [[-1], []], [[0.0], []], [[0] * 8, []], [0, 0], None]
    for change, message in [
        ({"version": 2}, "a newer jkv wrote"),
        ({"family": "jkv_latent"}, "version is missing"),
        ({"family": "qwen3"}, "qwen3 cannot have a latent"),
        *(({"frequencies": each}, "frequencies is") for each in wrong),
    ]:
        with pytest.raises(ModelError, match=message):
            config_from_dict(values | {"jkv_latent": values["jkv_latent"] | change})


@pytest.mark.oracle
def test_transformers_refuses_the_result(converted):
    import transformers

    assert "architectures" not in json.loads((converted / "config.json").read_text())
    with pytest.raises(ValueError, match="jkv_latent"):
        transformers.AutoModelForCausalLM.from_pretrained(converted)


@pytest.mark.parametrize("sizes", [[1024], [1024, 1], [1024, 300], [1024, 1024, 6], [1024] * 8])
def test_an_eighth_to_a_half_of_the_text_chooses_the_rotary_width(sizes):
    windows, first = _hold_out([[0] * size for size in sizes])
    assert 1 / 8 <= sum(map(len, windows[first:])) / sum(sizes) <= 0.51
