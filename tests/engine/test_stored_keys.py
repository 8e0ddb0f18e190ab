"""Whatever shapes a page's bytes must be in its key."""

import dataclasses

import numpy as np
import pytest

from jkv.engine.encoding_probe import encoding_changes
from jkv.models.rope import Rope
from pallas_kernels.formats import FORMATS
from tests.engine.small import greedy, prompts, small_llm


def test_todays_encoding_is_the_released_one():
    assert encoding_changes(quantized=True) == encoding_changes(quantized=False) == []


@pytest.mark.parametrize(
    ("name", "value", "stage"),
    [
        ("jkv.runtime.key_basis._SHRINKAGE", 0.11, "keys"),
        ("jkv.runtime.key_basis._FIRST_KEY_WEIGHT", 0.11, "keys"),
        ("jkv.runtime.key_basis.turned_anywhere", lambda rope, x, at, _: rope.rotate(x, at), "keys"),
        ("jkv.runtime.key_basis._hadamard", lambda dim: np.eye(dim, dtype=np.float32), "values"),
        ("jkv.engine.calibration._LENGTH", 128, "keys"),
        (
            "jkv.models.rope.Rope.turn",
            lambda self, x, cos, sin, turn=Rope.turn: turn(self, x, cos, -sin),
            "rotation",
        ),
    ],
)
def test_each_change_to_the_encoding_is_noticed(monkeypatch, name, value, stage):
    monkeypatch.setattr(name, value)
    assert stage in dict(encoding_changes(quantized=True))


def test_a_change_to_a_format_is_noticed(monkeypatch):
    monkeypatch.setitem(
        FORMATS, "int8", dataclasses.replace(FORMATS["int8"], quantize=FORMATS["int4"].quantize)
    )
    assert list(dict(encoding_changes(quantized=True))) == ["int8"]


def test_pages_stored_under_another_encoding_miss(one_bucket, tiny_llama, tmp_path, monkeypatch):
    def cached_tokens():
        with small_llm(tiny_llama, kv_cache_dtype="int8", disk_cache_dir=tmp_path) as llm:
            return llm.generate(prompts(40), greedy(1))[0].cached_tokens

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    monkeypatch.setattr("jkv.runtime.key_basis._SHRINKAGE", 0.5)
    assert [cached_tokens(), cached_tokens()] == [0, 32]
