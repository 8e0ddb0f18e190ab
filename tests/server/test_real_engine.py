"""One server on the real engine and a tiny model."""

import json
import sys
from pathlib import Path

import grpc
import jsonschema
import numpy as np
import openai
import pytest

from jkv.v1 import inference_pb2 as pb
from scripts.soak import SETTINGS, faults, soak
from tests import tiny
from tests.servers import failure, serve, wait_for

PROMPT = [tiny.BOS, *b"a prompt of more than one page"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    bos, text = tiny.SPECIALS[0], {"Sequence": {"id": "A", "type_id": 0}}
    pieces = [{"SpecialToken": {"id": bos, "type_id": 0}}, text]
    adds_bos = {"type": "TemplateProcessing", "single": pieces}
    adds_bos["pair"] = [*pieces, {"Sequence": {"id": "B", "type_id": 1}}]
    adds_bos["special_tokens"] = {bos: {"id": bos, "ids": [tiny.BOS], "tokens": [bos]}}
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": adds_bos}))
    return folder


@pytest.fixture(scope="module")
def shared(model):
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 16, "--max-num-seqs", 4, "--num-pages", 64]
    with serve(*flags, "--http-port", 0, "--profile-dir", model / "traces", model=model, ready=600) as server:
        yield server, server.stats()["compiles"]


@pytest.fixture
def server(shared):
    server, compiles = shared
    yield server
    assert server.stats()["compiles"] == compiles > 0, "something compiled after the server was ready"


def generate(server, prompt=PROMPT, **params):
    request = pb.GenerateRequest(prompt={"token_ids": {"ids": prompt}}, params={"max_tokens": 6} | params)
    return server.stub.Generate(request).result


def test_tokens_and_scores_equal_the_dense_model(server, model):
    expected = tiny.dense_greedy(model, PROMPT, 6)
    assert list(generate(server, temperature=0).outputs[0].token_ids) == expected
    continuations = [expected[:3], [*expected[:2], (expected[2] + 1) % 256]]
    request = pb.ScoreRequest(
        prompt={"token_ids": {"ids": PROMPT}},
        continuations=[{"token_ids": {"ids": ids}} for ids in continuations],
    )
    scores = server.stub.Score(request).scores
    assert [score.greedy for score in scores] == [True, False]
    table = tiny.dense_logprobs(model, PROMPT + expected[:2])[-3:]
    for score, ids in zip(scores, continuations, strict=True):
        np.testing.assert_allclose(score.logprobs, table[range(3), ids], atol=1e-3)


def test_forks_beams_and_constraints(server):
    samples = generate(
        server, n=3, seed=0, top_k=50, top_p=0.9, min_p=0.01, logprobs=20, prompt_logprobs=3
    ).outputs
    assert len({tuple(sample.token_ids) for sample in samples}) == 3
    beams = generate(server, beam_width=3, logprobs=0).outputs
    totals = [sum(beam.logprobs.values) for beam in beams]
    assert len(totals) == 3 and totals == sorted(totals, reverse=True)
    assert generate(server, choices=["yes", "no"], repetition_penalty=1.3).outputs[0].text in ("yes", "no")
    assert generate(server, regex="[0-9]{3}", frequency_penalty=1).outputs[0].text.isdecimal()
    assert generate(server, logit_bias={65: 100}, min_tokens=1).outputs[0].text == "A" * 6


def test_tokenize_adds_bos_unless_told_not_to(server):
    for fields, expected in (({}, [tiny.BOS, 97]), ({"add_special_tokens": False}, [97])):
        assert server.stub.Tokenize(pb.TokenizeRequest(prompt={"text": "a"}, **fields)).token_ids == expected


def test_response_format(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        answer = client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": "Hi"}],
            response_format={"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}},
            seed=0,
        )
    jsonschema.validate(json.loads(answer.choices[0].message.content), SCHEMA)


def test_pins_show_in_usage_and_metrics(server):
    prefix = list(range(40))
    pin = server.stub.PinPrefix(pb.PinPrefixRequest(prompt={"token_ids": {"ids": prefix}}, seconds=600))
    assert generate(server, [*prefix, 1]).usage.cached_tokens == pin.pinned_tokens == 32
    wait_for(lambda: server.metrics()["jkv_generated_tokens_total"] == server.stats()["generated_tokens"])
    stats, metrics = server.stats(), server.metrics()
    assert (metrics["jkv_pages_pinned"], metrics["jkv_pages_capacity"]) == (2, 64)
    assert metrics["jkv_cache_hit_rate device"] == stats["cached_tokens_device"] / stats["prompt_tokens"] > 0
    for name in ("preemptions", "compiles", "drafted_tokens", "accepted_tokens"):
        assert metrics[f"jkv_{name}_total"] == stats[name]
    assert metrics["jkv_cache_hit_rate host"] == metrics["jkv_cached_tokens_total disk"] == 0
    assert server.stub.UnpinPrefix(pb.UnpinPrefixRequest(pin_id=pin.pin_id)).released
    assert server.stats()["pages_pinned"] == 0


def test_a_small_soak(server):
    report = soak(server, requests=200, callers=16) | {"memory_growth": 0}
    assert faults(report, SETTINGS["short"]) == [], report
    assert faults(report | {"preemptions": 0}, SETTINGS["preempt"]) == ["nothing_preempted"]


def test_a_trace_is_taken_while_serving(server, model):
    failure(grpc.StatusCode.INVALID_ARGUMENT, server.stub.Profile, pb.ProfileRequest(seconds=61))
    trace = server.stub.Profile.future(pb.ProfileRequest(seconds=0.3))
    assert generate(server).outputs
    folder = Path(trace.result().path)
    assert folder.parent == model / "traces"
    assert next(folder.rglob("*.xplane.pb")).stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_engine_process_loads_jax(server):
    maps = [Path(f"/proc/{pid}/maps").read_text() for pid in (server.process.pid, server.engine_pid)]
    assert ["jaxlib" in text for text in maps] == [False, True]
