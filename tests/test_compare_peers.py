import json

import pytest

from scripts.compare_peers import alternate, read_report
from scripts.peers.llama_cpp import best_setting
from scripts.peers.rows import ROWS


def test_sides_take_turns_and_the_ratio_is_a_median_of_rounds():
    order = []

    def side(name, speeds):
        return lambda: order.append(name) or speeds.pop(0)

    result = alternate({"a": side("a", [10, 30, 20]), "b": side("b", [5, 10, 20])}, 3)
    assert "".join(order) == "abbaab"
    assert result["ratios"] == {"b": 2}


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


@pytest.mark.parametrize("text", [json.dumps({"version": 2}), "[]", "{", ""])
def test_only_a_report_of_this_version_is_read(text, tmp_path):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(SystemExit, match="version 1"):
        read_report(tmp_path / "report.json")
