"""The real engine on a tiny model, against the dense decoder and NumPy."""

import json
import re

import jsonschema
import numpy as np
import pytest

import jkv
from tests import tiny
from tests.engine.small import greedy, prompts, small_llm, tokens_of


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with small_llm(tiny_llama, num_pages=10) as llm:
        yield llm


def test_greedy_is_the_same_alone_batched_preempted_and_cached(llm, tiny_llama):
    batch = prompts(3, 32, 45, 50)
    expected = [tiny.dense_greedy(tiny_llama, prompt, 40) for prompt in batch]
    before = llm.stats()["preemptions"]
    assert tokens_of(llm.generate(batch, greedy(40))) == expected
    assert llm.stats()["preemptions"] > before
    for prompt, tokens in zip(batch, expected, strict=True):
        first, again = (llm.generate([prompt], greedy(40))[0] for _ in range(2))
        assert tokens_of([first, again]) == [tokens, tokens]
        assert again.cached_tokens == (len(prompt) - 1) // 16 * 16
    assert llm.stats()["pages_in_use"] == 0


def test_logprobs_are_taken_before_filters_and_on_cached_prompts(llm, tiny_llama):
    [prompt] = prompts(40, seed=1)
    params = jkv.SamplingParams(max_tokens=6, temperature=3, top_k=5, seed=0, logprobs=3, prompt_logprobs=2)
    for _ in range(2):
        [result] = llm.generate([prompt], params)
        [output] = result.outputs
        tokens = prompt + output.token_ids
        dense = tiny.dense_logprobs(tiny_llama, tokens)
        assert result.prompt_logprobs[0] is None
        chosen = dense[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(result.prompt_logprobs[1:] + output.logprobs, chosen, atol=1e-4)
        tops = result.prompt_top_logprobs[1:] + output.top_logprobs
        assert [len(top) for top in tops] == [2] * 39 + [3] * 6
        for top, row in zip(tops, dense, strict=False):
            assert list(top) == np.argsort(-row[: tiny.TOKENIZER_SIZE])[: len(top)].tolist()
            np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)


@pytest.mark.parametrize(
    "option", [{"presence_penalty": 3.0}, {"frequency_penalty": -1.5}, {"logit_bias": {7: 9.0, 8: -3.0}}]
)
def test_additive_options_match_numpy(llm, tiny_llama, option):
    [prompt], params, out = prompts(35, seed=2), greedy(40, ignore_eos=True, **option), []
    plain = tokens_of(llm.generate([prompt], greedy(40)))  # so that the prompt comes from the cache
    for _ in range(40):
        logits = tiny.dense_logprobs(tiny_llama, prompt + out)[-1, : tiny.TOKENIZER_SIZE].copy()
        counts = np.bincount(out, minlength=len(logits))
        logits -= params.presence_penalty * (counts > 0) + params.frequency_penalty * counts
        logits[list(params.logit_bias)] += list(params.logit_bias.values())
        out.append(int(logits.argmax()))
    assert tokens_of(llm.generate([prompt, prompt], [params, greedy(40)])) == [out, *plain] != plain * 2


def test_repetition_penalty_covers_a_cached_prompt_and_the_output(llm):
    [prompt] = prompts(100, seed=3)
    [plain] = tokens_of(llm.generate([prompt], greedy(30)))
    [out] = tokens_of(llm.generate([prompt], greedy(30, repetition_penalty=100, ignore_eos=True)))
    assert set(plain) & set(prompt) and not set(out) & set(prompt) and len(set(out)) == 30


def test_stop_tokens_min_tokens_and_ignore_eos(llm):
    eager = {"logit_bias": {tiny.END: 100}}
    cases = [greedy(9, **eager), greedy(9, min_tokens=4, **eager), greedy(9, ignore_eos=True, **eager)]
    cases.append(greedy(9, logit_bias={5: 100}, stop_token_ids=[5], min_tokens=2))
    outputs = [result.outputs[0] for result in llm.generate(prompts(5) * 4, cases)]
    assert [(len(o.token_ids), o.finish_reason) for o in outputs] == [
        (1, "stop"),
        (5, "stop"),
        (9, "length"),
        (3, "stop"),
    ]


def test_a_seed_fixes_the_draws_whatever_else_runs(llm):
    batch = prompts(20, 45, 50, 60, seed=4)
    seeded = jkv.SamplingParams(seed=2**70, max_tokens=40, n=3, top_p=0.95, ignore_eos=True)
    unseeded = jkv.SamplingParams(max_tokens=40, ignore_eos=True)
    alone = tokens_of(llm.generate(batch[0], seeded))
    assert len({tuple(sample) for sample in alone}) == 3
    assert tokens_of(llm.generate(batch[::-1], [unseeded] * 3 + [seeded]))[3:] == alone
    assert tokens_of(llm.generate(batch[0], seeded.replace(n=1))) == alone[:1]
    assert tokens_of(llm.generate(batch[0], seeded.replace(seed=1))) != alone
    first, second = tokens_of(llm.generate([batch[0]] * 2, unseeded))
    assert first != second


@pytest.mark.parametrize(
    "option",
    [{"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1.0}, {"temperature": 2e-5}],
)
def test_the_narrowest_legal_settings_are_greedy(llm, option):
    params = [jkv.SamplingParams(max_tokens=8, **option), greedy(8)]
    first, second = tokens_of(llm.generate(prompts(9) * 2, params))
    assert first == second


def test_padding_ids_are_never_drawn_even_from_a_flat_distribution(llm):
    params = jkv.SamplingParams(temperature=1e300, top_k=10**30, max_tokens=100, n=4, seed=0, ignore_eos=True)
    drawn = set(np.ravel(tokens_of(llm.generate([[1]], params))))
    assert len(drawn) > 150 and max(drawn) < tiny.TOKENIZER_SIZE


def test_a_request_too_large_for_the_pool_is_refused_or_cut(llm):
    with pytest.raises(jkv.InvalidRequest, match="160"):
        llm.generate(prompts(161))
    [output] = llm.generate(prompts(150), greedy(50))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (10, "length")


def test_constrained_samples_validate(llm):
    fields = {"a": {"type": "boolean"}, "b": {"enum": ["x", 7]}}
    schema = {"type": "object", "properties": fields, "required": ["a", "b"], "additionalProperties": False}
    constraints = [{"json_schema": schema}, {"regex": r"[a-c]{3}-\d"}, {"choices": ["yes", "né"]}]
    results = llm.generate(prompts(4, 5, 6), [jkv.SamplingParams(n=3, **each) for each in constraints])
    for as_json, as_regex, as_choice in zip(*(result.outputs for result in results), strict=True):
        jsonschema.validate(json.loads(as_json.text), schema)
        assert re.fullmatch(r"[a-c]{3}-\d", as_regex.text) and as_choice.text in ("yes", "né")
        assert as_json.finish_reason == as_regex.finish_reason == as_choice.finish_reason == "stop"


def test_beams_match_a_dense_search(llm, tiny_llama):
    [prompt], beams = prompts(30, seed=5), [(0.0, [])]
    for _ in range(6):
        rows = [(s, b, tiny.dense_logprobs(tiny_llama, prompt + b)[-1]) for s, b in beams]
        beams = sorted(((s + row[t], [*b, t]) for s, b, row in rows for t in range(256)), reverse=True)[:3]
    results = llm.generate(
        [prompt, prompt], [jkv.SamplingParams(beam_width=3, max_tokens=6, logprobs=0), greedy(9)]
    )
    assert tokens_of(results[:1]) == [beam for _, beam in beams]
    np.testing.assert_allclose(
        [sum(o.logprobs) for o in results[0].outputs], [s for s, _ in beams], atol=1e-3
    )


def test_a_pinned_prefix_survives_eviction_until_released(llm):
    [prefix] = prompts(33, seed=6)
    handle = llm.pin(prefix, 600)
    hits = []
    for _ in range(2):
        llm.generate(prompts(120, 120, seed=7), greedy(1))
        hits.append(llm.generate([prefix], greedy(1))[0].cached_tokens)
        assert llm.unpin(handle) == (len(hits) == 1)
    assert hits == [32, 0]
    with pytest.raises(jkv.InvalidRequest, match="25% of the pool"):
        llm.pin(prompts(60)[0], 600)


def test_scoring_continuations_computes_their_prompt_once(llm, tiny_llama):
    [prompt], tails = prompts(70, seed=8), prompts(1, 3, 20, seed=9)
    for cached in ([0, 64, 64], [64, 64, 64]):
        results = llm.score(prompt, tails, logprobs=2)
        assert [result.cached_tokens for result in results] == cached
        for result, tail in zip(results, tails, strict=True):
            dense, [output] = tiny.dense_logprobs(tiny_llama, prompt + tail)[69:-1], result.outputs
            np.testing.assert_allclose(output.logprobs, dense[np.arange(len(tail)), tail], atol=1e-4)
            assert [next(iter(top)) for top in output.top_logprobs] == dense.argmax(1).tolist()
