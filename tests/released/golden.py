"""What the release answered when it opened its own files."""

import json
from pathlib import Path

import numpy as np

import jkv

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
# Processors differ in how they round, which matters most where activations are cut to bfloat16.
TOLERANCE = {"float32": 0.005, "bfloat16": 0.1}


def assert_answers(llm, answers):
    """Asks each stored question, and compares the hit, the tokens and their logprobs."""
    for answer in answers:
        params = jkv.SamplingParams(temperature=0, logprobs=0, **answer["params"])
        asked = llm.owned_by(answer["owner"]) if "owner" in answer else llm
        [result] = asked.generate([answer["prompt"]], params)
        assert result.cached_tokens == answer["cached_tokens"]
        assert result.outputs[0].token_ids == answer["token_ids"]
        tolerance = TOLERANCE[llm.info()["options"]["dtype"]]
        np.testing.assert_allclose(result.outputs[0].logprobs, answer["logprobs"], atol=tolerance, rtol=0)
