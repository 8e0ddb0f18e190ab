"""What release 0.1.0 stored still opens. These tests use the public surface alone, and must not change."""

import json
from pathlib import Path
from unittest import mock

import jax
import pytest

import jkv
from jkv import uptrain
from tests.released.command import run_jkv
from tests.released.golden import EXPECTED, assert_answers

pytestmark = pytest.mark.usefixtures("stored")


@pytest.mark.parametrize("name", EXPECTED["caches"])
def test_a_disk_cache_hits_with_the_same_answers(name):
    case = EXPECTED["caches"][name]
    with jkv.LLM(case["model"], **case["options"]) as llm:
        assert_answers(llm, case["answers"])
        assert llm.stats()["cached_tokens_disk"] > 0


def holds(value, part):
    """Whether a JSON value has all that `part` has. An object may have gained keys."""
    if isinstance(part, dict):
        return isinstance(value, dict) and all(key in value and holds(value[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(value, list) and len(value) == len(part) and all(map(holds, value, part))
    return value == part


def outcome(row):
    """The row without the ids and times that OpenAI's format makes anew for each answer."""
    if "custom_id" not in row:
        return row
    body = row["response"]["body"]
    return {"id": row["custom_id"], "choices": body["choices"], "usage": body["usage"]}


@pytest.mark.parametrize("name", EXPECTED["jobs"])
def test_a_batch_job_resumes_and_redoes_nothing(name):
    """The pool of "small-pool" cut its max_model_len, which a change in sizing would move."""
    job, output = EXPECTED["jobs"][name], Path(f"jobs/{name}.out.jsonl")
    *done, torn = output.read_bytes().splitlines(keepends=True)
    assert len(done) == 3 and not torn.endswith(b"\n")

    status, summary = run_jkv(*job["arguments"], "--json")
    assert status == job["status"]
    # The summary's token counts are this run's, so they show any row that was computed again.
    assert holds(json.loads(summary), job["summary"] | {"seconds": mock.ANY}), summary
    lines = output.read_bytes().splitlines(keepends=True)
    assert lines[:3] == done
    added = [outcome(json.loads(line)) for line in lines[3:]]
    assert len(added) == len(job["rest"])
    for row in map(outcome, job["rest"]):
        assert any(holds(each, row) for each in added), (row, added)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_training_run_goes_on_as_if_it_had_never_stopped(name):
    """The first loss depends on the saved weights and place in the data; later ones on the optimizer too."""
    run, steps = EXPECTED["runs"][name], []
    config = uptrain.TrainConfig(**run["settings"])
    uptrain.train(config, devices=jax.devices()[:1], on_step=steps.append)
    assert [step["step"] for step in steps] == [3, 4, 5]
    for step, expected in zip(steps, run["steps"], strict=True):
        assert {key: step[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    logged = (config.output_dir / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in logged] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_training_checkpoint_exports(name):
    run = EXPECTED["runs"][name]
    uptrain.export(run["settings"]["output_dir"], "exported")
    perplexity = uptrain.perplexity("exported", "text.txt", max_tokens=64)
    assert perplexity == pytest.approx(run["exported_perplexity"], rel=1e-4)


@pytest.mark.parametrize("name", EXPECTED["conversions"])
def test_a_converted_model_gives_the_same_answers(name):
    case = EXPECTED["conversions"][name]
    with jkv.LLM(case["model"], **case["options"]) as llm:
        assert_answers(llm, case["answers"])
