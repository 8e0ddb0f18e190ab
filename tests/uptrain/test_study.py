import importlib
import json
from pathlib import Path

import jax
import pytest

from jkv import InvalidConfig
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.uptrain import TrainConfig
from jkv.uptrain.conversion import cache_bytes
from jkv.userfiles import read_toml

ROOT = Path(__file__).parents[2]
CONFIG = """
methods = ["mean"]
kv_heads = [1]
budgets = [0, 0.5]
seeds = SEEDS
pretraining_tokens = 64
context = 16
eval_tokens = 32
speed_sequences = 2
speed_context = 48
train = {batch_size = 2, remat = false}

[model]
model_type = "llama"
hidden_size = 32
intermediate_size = 32
num_hidden_layers = 1
num_attention_heads = 2
"""


@pytest.fixture
def study(monkeypatch):
    module = importlib.import_module("scripts.uptrain_study")
    train = module.train
    monkeypatch.setattr(module, "train", lambda config: train(config, devices=jax.devices()[:1]))
    return module


def test_a_study_sweeps_resumes_and_reports(study, tmp_path, capsys, monkeypatch):
    def run(seeds, *flags, config=CONFIG):
        (tmp_path / "study.toml").write_text(config.replace("SEEDS", str(seeds)))
        study.main([str(tmp_path / name) for name in ("study.toml", "out")] + [f"--text={text}", *flags])
        return capsys.readouterr().out

    text = tmp_path / "text.txt"
    text.write_text("".join(f"{n} times {n} is {n * n}. " for n in range(60)))
    monkeypatch.setattr(study, "write_plots", lambda *_: None)
    run([0], "--only=quality")
    monkeypatch.setattr(study, "decode_speed", lambda model, *_: 200 if "-kv1-" in model.name else 100)
    output = run([0, 1])
    assert "seed0" not in output
    results = json.loads((tmp_path / "out/results.json").read_text())
    starts = ["original-kv2-budget0", "original-kv2-budget0.5", "mean-kv1-budget0", "mean-kv1-budget0.5"]
    assert set(results["cells"]) == {
        f"{s}-seed{n}" for s in [*starts, "scratch-kv1-budget0.5"] for n in (0, 1)
    }
    assert len({cell["perplexity"] for cell in results["cells"].values()}) == 10
    assert results["speed"] == {"2": 100, "1": 200}
    assert (tmp_path / "out/table.md").read_text().count("±") == 5
    with pytest.raises(InvalidConfig, match="another context"):
        run([0], config=CONFIG.replace("context = 16", "context = 8"))
    pytest.importorskip("matplotlib")
    importlib.import_module("scripts.uptrain_report").write_plots(results, tmp_path)
    assert {file.name for file in tmp_path.glob("*.png")} == {"quality-cache.png", "quality-speed.png"}


def test_a_latent_is_a_method_with_a_size_and_a_speed_of_its_own(study, tmp_path, monkeypatch):
    config = CONFIG.replace("SEEDS", "[0]\nlatents = [24]\ncalibration_tokens = 256").replace("0, 0.5", "0")
    (tmp_path / "study.toml").write_text(config)
    monkeypatch.setattr(study, "decode_speed", lambda model, *_: cache_bytes(Checkpoint.open(model).config))
    study.main([str(tmp_path / "study.toml"), str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["cells"]["latent-24-kv1-budget0-seed0"]["cache_bytes"] == 48
    assert results["speed"] == {"2": 128, "1": 64, "latent-24": 48}


def test_the_shipped_configs_are_valid(study):
    for file in (ROOT / "configs/uptrain").glob("*.toml"):
        if file.name.startswith("study"):
            assert study.Study(**read_toml(file)).kv_heads
        else:
            assert TrainConfig(**read_toml(file)).steps > 1
