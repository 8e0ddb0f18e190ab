import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

import jkv
from jkv import InvalidConfig, cli
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.text.tokenizer import Tokenizer
from jkv.uptrain import convert, perplexity
from jkv.uptrain.calibration import collect
from jkv.uptrain.evaluation import host_params, split_windows, window_perplexity
from jkv.uptrain.heads import merge_heads, with_kv_heads
from tests import tiny

TEXT = "".join(f"{n} times {n} is {n * n}. " for n in range(60))
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 64}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def dense_perplexity(model, *windows):
    logprobs = [tiny.dense_logprobs(model, ids)[np.arange(len(ids) - 1), ids[1:]] for ids in windows]
    return np.exp(-np.concatenate(logprobs).mean())


def test_the_command_reports_on_text_that_it_did_not_fit_on(tmp_path, text, capsys):
    model, out = tiny.write_model(tmp_path / "model", "gpt2", **SMALL), tmp_path / "out"
    flags = ["--kv-heads=2", f"--calibration={text}", "--calibration-tokens=256", "--eval-tokens=100"]
    assert cli.main(["convert", str(model), str(out), *flags, "--json"]) == 0
    held_out = list(TEXT[256:320].encode()), list(TEXT[320:356].encode())
    assert json.loads(capsys.readouterr().out) == {
        "kv_heads_before": 4,
        "kv_heads_after": 2,
        "cache_bytes_before": 256,
        "cache_bytes_after": 128,
        "perplexity_before": pytest.approx(dense_perplexity(model, *held_out), rel=1e-4),
        "perplexity_after": pytest.approx(dense_perplexity(out, *held_out), rel=1e-4),
        "calibration_tokens": 256,
        "eval_tokens": 100,
    }
    flags = ["--kv-heads=2", "--method=mean", f"--eval-text={text}", "--eval-tokens=64"]
    assert cli.main(["convert", str(model), str(tmp_path / "mean"), *flags]) == 0
    assert f"{perplexity(tmp_path / 'mean', text, max_tokens=64):,.2f}\n" in capsys.readouterr().out


def test_a_model_calibrates_on_its_own_samples_and_the_result_is_served(tmp_path, caplog):
    model, out = tiny.write_model(tmp_path / "model", "qwen3", **SMALL), tmp_path / "out"
    report = convert(model, out, kv_heads=1, calibration_tokens=256, eval_tokens=64)
    assert (report.calibration_tokens, report.eval_tokens) == (256, 64)
    assert report.perplexity_before < min(report.perplexity_after, 100)  # Other text would score over 256.
    assert "cannot be folded" in caplog.text
    with jkv.LLM(str(out), dtype="float32", max_num_batched_tokens=4, max_num_seqs=1) as llm:
        [result] = llm.generate("abc", jkv.SamplingParams(temperature=0, max_tokens=4))
    assert result.outputs[0].token_ids == tiny.dense_greedy(out, b"abc", 4)


def test_bad_input_is_refused_before_anything_is_written(tiny_llama, tmp_path, text):
    (tmp_path / "short.txt").write_text("short")
    for options, message in [
        ({"calibration": tmp_path / "short.txt"}, "gives 6 tokens, and at least 256 are needed"),
        ({"calibration": tmp_path / "absent.txt"}, "cannot read"),
        ({"method": "median"}, "method"),
        ({"calibration_tokens": 1}, "calibration_tokens"),
        ({"method": "mean", "calibration": text, "eval_text": text}, "no use for calibration"),
    ]:
        with pytest.raises(InvalidConfig, match=message):
            convert(tiny_llama, tmp_path / "out", kv_heads=1, **options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(InvalidConfig, match="already holds a model"):
        convert(tiny_llama, tiny_llama, kv_heads=1)


def test_every_window_starts_with_the_tokenizers_bos():
    class WithBos:
        def encode(self, text):
            return [9]

    assert split_windows([9, 1, 2, 3, 4, 5], WithBos(), 3) == [[9, 1, 2], [9, 3, 4], [9, 5]]


@pytest.mark.oracle
def test_transformers_loads_the_result_or_refuses_it(tmp_path, text):
    import torch
    from transformers import AutoModelForCausalLM

    for family in ("qwen2", "gpt2"):
        model = tiny.write_model(tmp_path / "models" / family, family, **SMALL)
        convert(model, tmp_path / family, kv_heads=1, calibration=text)
    ids = list(TEXT[:40].encode())
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "qwen2")(torch.tensor([ids])).logits[0].detach()
    np.testing.assert_allclose(
        logits.log_softmax(-1), tiny.dense_logprobs(tmp_path / "qwen2", ids), atol=1e-4
    )
    with pytest.raises(ValueError, match="jkv_regrouped"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2")


@pytest.mark.oracle
def test_fit_keeps_gpt2_usable_without_training():
    checkpoint = Checkpoint.open("openai-community/gpt2")
    config, params = checkpoint.config, host_params(checkpoint)
    prose = " ".join((topics["naming"] + topics["objects"] + topics["exceptions"]).split())
    windows = np.reshape(Tokenizer(checkpoint.folder).encode(prose)[:1280], (5, 256)).tolist()
    statistics = collect(config, params, windows[:4])
    original = window_perplexity(config, params, windows[4:])
    for heads, limit in (6, 1.6), (3, 2.7):
        merged = merge_heads(config, params, heads, "fit", statistics=statistics)
        assert window_perplexity(with_kv_heads(config, heads), merged, windows[4:]) < limit * original


def test_the_guide_s_example_runs_on_a_small_model(tmp_path, monkeypatch, capsys):
    guide = (Path(__file__).parents[2] / "docs/uptraining.md").read_text("utf-8")
    [code] = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "distilbert/distilgpt2", "gpt2", **SMALL | {"max_position_embeddings": 1024})
    for name in ("train.txt", "test.txt"):
        Path(name).write_text(TEXT * 20)
    exec(code.replace("200_000", "9_000"), {})
    assert "loss" in capsys.readouterr().out and Checkpoint.open("exported").config.num_kv_heads == 1
