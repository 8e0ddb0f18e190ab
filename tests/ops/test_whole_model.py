"""A tiny model, through the real engine, says the same with each device's kernels as with the reference."""

import functools
from importlib import import_module

import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from jkv.ops.linear import XlaLinear
from jkv.ops.selection import Kernels
from pallas_kernels.attention.blocked import BlockedAttention
from pallas_kernels.attention.reference import ReferenceAttention
from pallas_kernels.verification import reference

# The first prompt takes two steps and ends past a page; the second has repeats for the proposer to find.
PROMPTS = [list(b"paged attention, in chunks"), list(b"ababab")]
PARAMS = [
    jkv.SamplingParams(temperature=0, max_tokens=4, logprobs=0),
    jkv.SamplingParams(seed=3, max_tokens=4, logprobs=0, logit_bias={97: 12, 98: 12}),
]


def generate(model, attention, linear, verify):
    verified = []

    def noting(target, drafts):
        verified.append(target.shape)
        return verify(target, drafts)

    noting.func = verify
    options = {"speculative_model": "ngram", "num_speculative_tokens": 2, "quantization": "int4"}
    with pytest.MonkeyPatch.context() as patch:
        kernels = Kernels(attention, linear, noting, jnp.float32)
        patch.setattr("jkv.runtime.program.choose_kernels", lambda *_, **__: kernels)
        patch.setattr("jkv.runtime.layout._buckets", lambda smallest, most: [most])  # each is a slow compile
        with jkv.LLM(model, max_num_batched_tokens=16, max_num_seqs=2, num_pages=6, **options) as llm:
            outputs = [result.outputs[0] for result in llm.generate(PROMPTS, PARAMS)]
    assert verified
    return [output.token_ids for output in outputs], [output.logprobs for output in outputs]


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return generate(tiny_llama, ReferenceAttention(), XlaLinear(), reference.verify)


@pytest.mark.parametrize("device", ["tpu", "gpu", "blocked"])
def test_the_same_tokens_as_the_reference(tiny_llama, expected, device):
    if device == "gpu" and (lack := import_module("pallas_kernels.gpu").lacks_interpreter()):
        pytest.skip(lack)
    if device == "blocked":
        kernels = BlockedAttention(decode_queries=2, tile_keys=16), XlaLinear(), reference.verify
    else:
        attention, matmul, verification = (
            import_module(f"pallas_kernels.{op}.{device}") for op in ("attention", "matmul", "verification")
        )
        kernels = (
            getattr(attention, f"{device.title()}Attention")(interpret=True),
            XlaLinear(int4=getattr(matmul, f"{device.title()}Int4")(interpret=True)),
            functools.partial(verification.verify, interpret=True),
        )
    tokens, logprobs = generate(tiny_llama, *kernels)
    assert tokens == expected[0]
    np.testing.assert_allclose(logprobs, expected[1], atol=0.15)
