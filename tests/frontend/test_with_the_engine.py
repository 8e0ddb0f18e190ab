"""The front end over the real engine, on a tiny model."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest

import jkv
from jkv import SamplingParams
from jkv.cli import main
from jkv.frontend import async_llm
from jkv.frontend.backend import load_core
from tests import tiny

GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.write_model(folder)
    options = jkv.EngineOptions(dtype="float32", num_pages=128, max_num_seqs=4, max_num_batched_tokens=16)
    engine = load_core(folder, options)
    yield engine
    type(engine).close(engine)


@pytest.fixture(autouse=True)
def shared_engine(engine, monkeypatch):
    """Every LLM gets the one engine, so that its programs compile once."""
    monkeypatch.setattr(async_llm, "load_core", lambda model, options: engine)
    monkeypatch.setattr(engine, "close", lambda: None)


def test_generating_streaming_and_scoring_agree_with_the_dense_model(engine):
    with jkv.LLM() as llm:
        [result] = llm.generate("héllo", GREEDY.replace(logprobs=0))
        prompt, output = result.prompt_token_ids, result.outputs[0]
        dense = np.asarray(tiny.dense_logprobs(engine.info.folder, prompt + output.token_ids))[
            len(prompt) - 1 : -1
        ]
        assert output.token_ids == dense.argmax(axis=1).tolist()
        assert output.text == bytes(output.token_ids).decode(errors="replace")
        assert "".join(chunk.text for chunk in llm.stream("héllo", GREEDY)) == output.text
        [scored] = llm.score("héllo", output.token_ids)
    for logprobs in (output.logprobs, scored.outputs[0].logprobs):
        np.testing.assert_allclose(logprobs, dense.max(axis=1), atol=1e-3)


def test_stops_and_aborts_give_their_pages_back():
    with jkv.LLM() as llm:
        output = llm.generate("a", SamplingParams(logit_bias={120: 100}, stop="xxx"))[0].outputs[0]
        assert (output.text, output.token_ids, output.finish_reason) == ("", [120] * 3, "stop")
        next(llm.stream("a", SamplingParams(ignore_eos=True)))
        deadline = time.monotonic() + 60
        while llm.stats()["pages_in_use"]:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_an_output_ends_where_the_context_does():
    with jkv.LLM() as llm:
        prompt = [7] * (llm.info()["max_model_len"] - 3)
        output = llm.generate(prompt, SamplingParams(max_tokens=10**9, ignore_eos=True))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_padding_ids_are_neither_accepted_nor_sampled():
    with jkv.LLM() as llm:
        real = 256 + len(tiny.SPECIALS)
        with pytest.raises(jkv.InvalidRequest, match=f"token id {real}"):
            llm.generate([real])
        flat = SamplingParams(temperature=1000, n=4, max_tokens=80, ignore_eos=True, seed=0)
        assert max(max(output.token_ids) for output in llm.generate("a", flat)[0].outputs) < real


def test_the_command_line_reaches_constraints(capsys):
    assert main(["generate", "Pick one.", "--json-schema", '{"enum": ["é", [1]]}', "--seed", "0"]) == 0
    assert json.loads(capsys.readouterr().out) in ("é", [1])


@pytest.mark.parametrize(
    ("page", "printed"), [("docs/python.md", "the prompt is empty"), ("README.md", "\n")]
)
def test_the_python_examples_run(page, printed, capsys):
    guide = (Path(__file__).parents[2] / page).read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)), {})
    assert printed in capsys.readouterr().out
