import numpy as np
import pytest

import jkv
from tests import tiny
from tests.engine.small import greedy, prompts, small_llm, tokens_of

pytestmark = pytest.mark.usefixtures("one_bucket")
SHAPE = {"max_num_batched_tokens": 32, "num_pages": 9}


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with small_llm(tiny_llama, **SHAPE) as llm:
        yield llm


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    """A draft model that often agrees with the target."""
    return tiny.write_model(tmp_path_factory.mktemp("draft"), rope_theta=3000.0)


@pytest.fixture(scope="module", params=["ngram", "draft"])
def speculating(request, tiny_llama, relative):
    proposer = "ngram" if request.param == "ngram" else str(relative)
    with small_llm(tiny_llama, speculative_model=proposer, num_speculative_tokens=4, **SHAPE) as llm:
        yield llm


def test_every_kind_of_request_is_unchanged(plain, speculating):
    loop = {"logit_bias": {97: 9, 98: 9, 99: 9}}  # a small alphabet, which n-grams can predict
    [prompt] = prompts(30)
    [text] = [o.text for o in plain.generate([prompt], greedy(40, **loop))[0].outputs]
    [tokens] = tokens_of(plain.generate([prompt], greedy(40)))
    cases = [
        greedy(40, logprobs=2, **loop),
        greedy(40, stop=text[20:26], **loop),
        greedy(40, stop_token_ids=[tokens[12]]),
        greedy(40, min_tokens=7, logit_bias={tiny.EOS: 100, 97: 50}),
        greedy(40, frequency_penalty=0.3, repetition_penalty=1.1, **loop),
        greedy(40, regex="(abc){5}x[a-c]{5}"),
        jkv.SamplingParams(seed=3, max_tokens=40, n=2, top_k=20, top_p=0.9, presence_penalty=0.5, **loop),
        jkv.SamplingParams(beam_width=2, max_tokens=5),
        *(greedy(length, **loop) for length in (1, 2, 7, 8)),
    ]
    for want, got in zip(
        *(llm.generate([prompt] * len(cases), cases) for llm in (plain, speculating)), strict=True
    ):
        assert got.usage.completion_tokens == want.usage.completion_tokens
        for a, b in zip(want.outputs, got.outputs, strict=True):
            assert (a.text, a.token_ids, a.finish_reason) == (b.text, b.token_ids, b.finish_reason)
            np.testing.assert_allclose(a.logprobs or [], b.logprobs or [], atol=1e-4)
    stats = speculating.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"] and stats["tokens_per_step"] > 1
    assert stats["preemptions"] > 0 and stats["pages_in_use"] == 0


def chi_square(llm, folder, draws=1200):
    """Of the first two tokens (the second is drafted), against the target's filtered distribution."""
    prompt, alphabet = [97, 98, 99, 100, 97, 99, 98, 100, 97], [97, 98, 99, 100]
    bias = dict.fromkeys(alphabet, 100)
    params = jkv.SamplingParams(max_tokens=3, temperature=2, top_k=3, logit_bias=bias, n=100)

    def after(tokens):
        logits = tiny.dense_logprobs(folder, prompt + tokens)[-1, alphabet] / 2
        weights = np.exp(logits) * (logits > logits.min())
        return weights / weights.sum()

    expected = np.array([after([])[i] * after([a]) for i, a in enumerate(alphabet)]) * draws
    drawn = np.array(tokens_of(llm.generate([prompt] * (draws // 100), params))) - 97
    counts = np.bincount(drawn[:, 0] * 4 + drawn[:, 1], minlength=16).reshape(4, 4)
    assert not counts[expected == 0].any()
    return ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()


@pytest.fixture
def repeatable(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr("jkv.runtime.sampling.controls.secrets.randbits", lambda _: int(rng.integers(2**63)))


LIMIT = 42.7  # with 8 degrees of freedom, exceeded once in a million


def test_rejection_sampling_keeps_the_targets_distribution(speculating, tiny_llama, repeatable):
    before = speculating.stats()["drafted_tokens"]
    assert chi_square(speculating, tiny_llama) < LIMIT
    assert speculating.stats()["drafted_tokens"] > before + 500


def test_the_statistic_catches_a_broken_residual(tiny_llama, repeatable, monkeypatch):
    monkeypatch.setattr("pallas_kernels.verification.reference._residual", lambda p, q: p)
    with small_llm(tiny_llama, speculative_model="ngram", num_speculative_tokens=4, **SHAPE) as llm:
        assert chi_square(llm, tiny_llama) > LIMIT


def test_a_model_drafting_for_itself_is_accepted(tiny_llama):
    with small_llm(tiny_llama, speculative_model=str(tiny_llama), num_speculative_tokens=4, **SHAPE) as llm:
        warm = jkv.SamplingParams(max_tokens=60, top_p=0.9, repetition_penalty=1.2, ignore_eos=True)
        llm.generate(prompts(5, 20, 9), [greedy(60), warm, warm.replace(seed=1)])
        assert llm.stats()["acceptance_rate"] >= 0.99 and llm.stats()["tokens_per_step"] > 4


def test_a_draft_model_may_differ_in_padding_but_not_in_tokens(tiny_llama, tmp_path):
    draft = tiny.write_model(tmp_path, vocab_size=tiny.TOKENIZER_SIZE, num_hidden_layers=1)
    with small_llm(tiny_llama, speculative_model=str(draft), num_speculative_tokens=4, **SHAPE) as llm:
        assert tokens_of(llm.generate(prompts(9), greedy(12))) == [
            tiny.dense_greedy(tiny_llama, prompts(9)[0], 12)
        ]
    file = draft / "tokenizer.json"
    file.write_text(file.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))
    with pytest.raises(jkv.InvalidConfig, match="other tokens"):
        small_llm(tiny_llama, speculative_model=str(draft))
