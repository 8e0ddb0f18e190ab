import json
from pathlib import Path

import pytest

from scripts.compare_peers import lead, read_report
from scripts.experiments import alternate
from scripts.peers import limit, tuning
from scripts.peers.llama_cpp import LlamaCpp
from scripts.peers.rows import ROWS
from tests import tiny


def best_setting(row, speed):
    return tuning.best_setting(LlamaCpp(Path(), "{}").settings(row), speed)


def test_sides_take_turns_and_the_ratio_is_a_median_of_rounds():
    order = []

    def side(name, speeds):
        return lambda: order.append(name) or speeds.pop(0)

    result = alternate({"a": side("a", [10, 30, 20]), "b": side("b", [5, 10, 20])}, 3)
    assert "".join(order) == "abbaab"
    assert result["ratios"] == {"b": 2}


def test_the_lead_is_over_the_fastest_peer():
    speeds = {"jkv": [12], "jkv, 8-bit activations": [18], "llama.cpp": [4], "OpenVINO": [6]}
    assert [lead(speeds, side) for side in speeds][:2] == [2, 3]


def test_the_limit_is_set_by_the_slower_of_memory_and_arithmetic(tmp_path):
    sizes = {
        "hidden_size": 64,
        "head_dim": 16,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "vocab_size": 272,
    }
    model = str(tiny.write_model(tmp_path, **sizes, num_attention_heads=4, num_key_value_heads=4))
    weights, context = 4 * 64 * 64 + 3 * 64 * 128 + 272 * 64, 128 + 96 // 2
    for rates, seconds in [
        ((1, 1e9), 2 * weights + context * 2 * 64 * 2),
        ((1e9, 1), 2 * weights + context * 4 * 64),
    ]:
        limits = dict(zip(("bytes_per_second", "operations_per_second"), rates, strict=True))
        assert 1 / limit.tokens_per_second(model, ROWS["decode-1"], limits) == pytest.approx(
            seconds, rel=0.01
        )


def test_the_peer_keeps_every_change_that_helps():
    wanted = {"weights": "BF16", "flash_attention": "off", "cache": "f32"}
    assert best_setting(ROWS["prefill"], lambda s: len(s.items() & wanted.items())) == wanted
    assert best_setting(ROWS["int8-1"], lambda s: len(s.items() & wanted.items()))["weights"] == "Q8_0"


def test_one_slow_run_does_not_cost_the_peer_its_best_setting():
    runs = iter([1])

    def speed(setting):
        if setting == {"weights": "Q8_0", "flash_attention": "on", "cache": "f16"}:
            return next(runs, 9)
        return 2 if setting["cache"] == "f16" else 0

    assert best_setting(ROWS["int8-1"], speed)["flash_attention"] == "on"


@pytest.mark.parametrize("text", [json.dumps({"version": 1}), "[]", "{", ""])
def test_only_a_report_of_this_version_is_read(text, tmp_path):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(SystemExit, match="version 2"):
        read_report(tmp_path / "report.json")


def test_llama_cpp_s_speed_is_read_by_the_name_of_its_column(tmp_path):
    program = tmp_path / "llama-batched-bench"
    program.write_text(
        "#!/bin/sh\necho loading\nprintf '| S_TG t/s | S_PP t/s |\\n|--|--|\\n| 1.5 | 20 |\\n'"
    )
    program.chmod(0o700)
    peer = LlamaCpp(tmp_path, "{}")
    speeds = [peer.speed(ROWS[name], peer.settings(ROWS[name])[0]) for name in ("decode-1", "prefill")]
    assert speeds == [1.5, 20]
