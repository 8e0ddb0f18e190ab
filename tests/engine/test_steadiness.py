import jax
import numpy as np
import pytest

import jkv
from jkv.engine.core import Engine
from jkv.frontend.backend import ThreadBackend
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.saving import save_checkpoint
from tests import tiny
from tests.engine.small import SMALL, greedy, prompts, tokens_of


def test_nothing_compiles_after_warm_up(tiny_llama):
    shape = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "num_pages": 5, "host_cache_bytes": 10**6}
    engine = Engine(
        str(tiny_llama), jkv.EngineOptions(speculative_model="ngram", num_speculative_tokens=2, **shape)
    )
    engine.warm_up()
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    options = [
        {},
        {"n": 3},
        {"beam_width": 2},
        {"regex": "a+"},
        {"logit_bias": {1: 9}},
        {"prompt_logprobs": 2},
    ]
    with jkv.LLM(ThreadBackend(engine)) as llm:
        before = llm.stats()["compiles"]
        for _ in range(2):
            llm.generate(
                prompts(1, 3, 20, 33, 40, 50), [jkv.SamplingParams(max_tokens=9, **o) for o in options]
            )
        assert llm.stats()["compiles"] == before
    assert not [event for event in compiled if "compil" in event]


def test_a_request_that_turns_non_finite_fails_alone_and_its_pages_harm_nobody(tmp_path):
    config = Checkpoint.open(tiny.write_model(tmp_path, tie_word_embeddings=False)).config
    params = tiny.lively_params(config)
    params["embed"][tiny.SYSTEM] = np.nan
    save_checkpoint(tmp_path, config, params, overwrite=True)
    tiny.write_tokenizer(tmp_path)
    [good] = prompts(20)
    with jkv.LLM(tmp_path, num_pages=8, **SMALL) as llm:
        beside = llm.stream(good, greedy(40))
        next(beside)
        with pytest.raises(jkv.GenerationError, match="not finite"):
            llm.generate([[tiny.SYSTEM, *range(60)]], greedy(4))
        expected = tiny.dense_greedy(tmp_path, good, 40)
        assert tokens_of([list(beside)[-1].result]) == [expected]
        assert tokens_of(llm.generate([good] * 2, greedy(40, cache_salt="new"))) == [expected] * 2
