"""The whole engine against transformers, on real checkpoints and on tiny ones of every family."""

import math
from importlib import resources

import numpy as np
import pytest

import jkv
from jkv.models.checkpoints.checkpoint import Checkpoint
from tests.engine.small import greedy, prompt_logprobs, small_llm, tokens_of
from tests.models import oracle

pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("one_bucket")]

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DRAFTED = {"HuggingFaceTB/SmolLM2-360M-Instruct": SMOL, GPT2: "distilbert/distilgpt2"}
TEXT = resources.files("jkv.engine").joinpath("calibration.txt").read_text("utf-8")
PROMPTS = [TEXT[:150], TEXT[:100] + " It", "One, two, three, one, two, three, one,", TEXT[300:460]]


def load(name):
    return oracle.load(Checkpoint.open(name).folder)


def their_generate(model, ids, **options):
    import torch

    out = model.generate(torch.tensor([ids]), do_sample=False, pad_token_id=0, **options)
    return out[:, len(ids) :].tolist()


def their_logprobs(model, ids):
    return oracle.logprobs(model, ids)[np.arange(len(ids) - 1), ids[1:]]


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def pair(request):
    with small_llm(request.param, num_pages=8) as llm:
        yield llm, load(request.param)


def test_greedy_tokens_and_logprobs_alone_batched_chunked_preempted_and_cached(pair):
    llm, model = pair
    batch = [llm.tokenize(prompt) for prompt in PROMPTS]
    tokens = [their_generate(model, ids, max_new_tokens=20)[0] for ids in batch]
    logprobs = [their_logprobs(model, ids + out) for ids, out in zip(batch, tokens, strict=True)]
    together = llm.generate(batch, greedy(20, logprobs=0, prompt_logprobs=0))
    alone = [llm.generate([ids], greedy(20, logprobs=0))[0] for ids in batch for _ in range(2)]
    assert llm.stats()["preemptions"] > 0 and alone[1].cached_tokens > 0
    for results in (together, alone[::2], alone[1::2]):
        assert tokens_of(results) == tokens
        for result, expected in zip(results, logprobs, strict=True):
            ours = (result.prompt_logprobs or [None])[1:] + result.outputs[0].logprobs
            np.testing.assert_allclose(ours, expected[-len(ours) :], atol=1e-3)


def test_repetition_penalty(pair):
    llm, model = pair
    ids = llm.tokenize(PROMPTS[2])
    expected = their_generate(model, ids, max_new_tokens=12, repetition_penalty=1.5)
    assert tokens_of(llm.generate([ids], greedy(12, repetition_penalty=1.5))) == expected


@pytest.mark.parametrize(("length_penalty", "min_tokens"), [(1.0, 0), (0.0, 0), (2.0, 3)])
def test_beams_including_those_that_end_early(pair, length_penalty, min_tokens):
    llm, model = pair
    ids, stops = llm.tokenize("The capital of France is"), [*llm.tokenize("."), *llm.info()["eos_token_ids"]]
    params = {"length_penalty": length_penalty, "min_tokens": min_tokens, "stop_token_ids": stops}
    [result] = llm.generate([ids], jkv.SamplingParams(beam_width=4, max_tokens=10, **params))
    beams = their_generate(
        model,
        ids,
        **{"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 10, "min_new_tokens": min_tokens},
        **{"length_penalty": length_penalty, "eos_token_id": stops},
    )
    expected = [beam[: next((i + 1 for i, t in enumerate(beam) if t in stops), None)] for beam in beams]
    assert tokens_of([result]) == expected
    assert length_penalty > 1 or any(output.finish_reason == "stop" for output in result.outputs)


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_perplexity_at_the_default_precision(name):
    model = load(name)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.data = parameter.data.bfloat16().float()
    with small_llm(name, dtype="bfloat16", max_num_batched_tokens=128) as llm:
        ids = llm.tokenize(TEXT)
        ratio = math.exp(their_logprobs(model, ids).mean() - np.mean(prompt_logprobs(llm, ids)))
    assert ratio == pytest.approx(1, abs=0.005)  # a lower perplexity is as wrong as a higher one


@pytest.mark.parametrize("name", DRAFTED)
def test_speculation_keeps_greedy_output(name):
    outputs = []
    for proposer in (None, "ngram", DRAFTED[name]):
        options = {"speculative_model": proposer, "num_speculative_tokens": 4} if proposer else {}
        with small_llm(name, num_pages=16, **options) as llm:
            outputs.append([result.outputs for result in llm.generate(PROMPTS[2:], greedy(16))])
            assert bool(proposer) == (llm.stats()["accepted_tokens"] > 0)
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize(
    "case",
    [
        "llama-yarn",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma2",
        "gemma3",
        "opt-post-norm",
        "falcon-multi-query",
        "neox",
    ],
)
def test_each_family_through_pages(tmp_path, case):
    folder = oracle.write_checkpoint(tmp_path, case)
    with small_llm(folder) as llm:
        expected = their_logprobs(load(folder), oracle.TOKENS)
        np.testing.assert_allclose(prompt_logprobs(llm, oracle.TOKENS), expected, atol=1e-3)
