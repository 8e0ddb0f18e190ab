import numpy as np
import pytest

from jkv import InvalidRequest, SamplingParams
from jkv.frontend.requests import RequestBuilder, as_list
from tests.fake_core import EOS, FakeCore


@pytest.fixture
def builder(folder):
    return RequestBuilder(FakeCore(folder, max_model_len=64).info)


@pytest.mark.parametrize(
    ("prompt", "params", "reason"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1, -1], {}, "token id -1"),
        ([259], {}, "token id 259; ids run from 0 to 258"),
        ([10**5000], {}, "token id"),
        ([1.0], {}, "integer token ids"),
        ([True], {}, "integer token ids"),
        ([1, "a"], {}, "integer token ids"),
        (None, {}, "not a NoneType"),
        (b"bytes", {}, "not a bytes"),
        ({"role": "user", "content": "hi"}, {}, "list of messages"),
        ("a\udc80", {}, "character 1 is a lone surrogate"),
        ("a" * 65, {"max_tokens": 0}, "65 tokens; max_model_len is 64"),
        ("a" * 64, {}, "no room for 1 more"),
        ("a" * 60, {"min_tokens": 5}, "no room for 5 more"),
        ("a", {"stop_token_ids": [-1]}, "stop_token_ids has token id -1"),
        ("a", {"stop_token_ids": [259]}, "stop_token_ids has token id 259"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias has token id -1"),
        ("a", {"logit_bias": {259: 1}}, "logit_bias has token id 259"),
        ("a", {"beam_width": 17}, "beam_width: .* 16"),
        ("a", {"beam_width": 2, "max_tokens": 0}, "max_tokens 0"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"stop": "\ud800"}, "stop"),
        ("a", {"regex": "\ud800"}, "regex"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_by_name(builder, prompt, params, reason):
    with pytest.raises(InvalidRequest, match=reason):
        builder.build(prompt, SamplingParams(**params))


def test_bad_arguments_are_refused(builder):
    with pytest.raises(InvalidRequest, match="SamplingParams"):
        builder.build("a", {"max_tokens": 1})
    with pytest.raises(InvalidRequest, match="priority"):
        builder.build("a", priority=2**31)


@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "user", "content": text}]])
def test_a_huge_text_is_refused_without_tokenizing_it_all(builder, monkeypatch, wrap):
    encode, seen = builder.tokenizer.encode, []
    monkeypatch.setattr(builder.tokenizer, "encode", lambda t, **kw: seen.append(len(t)) or encode(t, **kw))
    with pytest.raises(InvalidRequest, match="max_model_len"):
        builder.build(wrap("word " * 10**6))
    assert sum(seen) < 10**5


@pytest.mark.parametrize(("asked", "granted"), [(None, 60), (10**30, 60), (5, 5), (0, 0)])
def test_max_tokens_is_cut_to_the_context(builder, asked, granted):
    assert builder.build("abcd", SamplingParams(max_tokens=asked)).max_tokens == granted


def test_a_full_context_can_still_be_scored(builder):
    assert len(builder.build("a" * 64, SamplingParams(max_tokens=0)).prompt) == 64


def test_extreme_values_reach_the_engine_in_range(builder):
    params = builder.build("a", SamplingParams(top_k=10**30, seed=2**64 + 5)).params
    assert (params.top_k, params.seed) == (0, 5)


@pytest.mark.parametrize(("owner", "kind"), [(["acme"], "list"), (("acme", []), "tuple")])
def test_an_owner_that_the_scheduler_cannot_look_up_is_refused(builder, owner, kind):
    with pytest.raises(InvalidRequest, match=f"owner must be a string, not a {kind}"):
        builder.build("a", owner=owner)


def test_stop_tokens(builder):
    def stops(**params):
        return builder.build("a", SamplingParams(**params)).stop_token_ids

    assert stops(stop_token_ids=[7]) == {7, EOS}
    assert stops(stop_token_ids=[7], ignore_eos=True) == {7}
    assert stops(stop=["<|im_start|>", "text"]) == {257, EOS}


def test_salts_separate_every_pair_of_owner_and_salt(builder):
    pairs = [("", ""), ("a", ""), ("", "a"), ("a", "b"), ("ab", ""), ("", '["a", ""]')]
    salts = [
        builder.build("a", SamplingParams(cache_salt=salt), owner=owner).salt for owner, salt in pairs * 2
    ]
    assert len(set(salts)) == len(pairs)


def test_token_ids_are_copied_as_plain_ints(builder):
    prompt = [1, 2]
    assert builder.build(prompt).prompt is not prompt
    assert list(map(type, builder.build(np.array(prompt)).prompt)) == [int, int]


def test_one_prompt_or_several():
    message = {"role": "user", "content": "hi"}
    for one in ("text", [1, 2], [message]):
        assert as_list(one) == [one]
        assert as_list([one, one]) == as_list(iter([one, one])) == [one, one]
    assert as_list(np.array([[1], [2]])) == [[1], [2]]
    assert as_list([]) == []
