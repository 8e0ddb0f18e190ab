import random

import pytest

from jkv import SamplingParams
from jkv.frontend.assembler import Assembler
from jkv.frontend.requests import RequestBuilder
from jkv.messages import Event
from tests.fake_core import EOS, FakeCore


@pytest.fixture(scope="module")
def assemble(folder):
    builder = RequestBuilder(FakeCore(folder).info)

    def assemble(tokens, reason, params, rng):
        """Feeds tokens in random groups while reading at random times."""
        request = builder.build("a", SamplingParams(logprobs=1, **params))
        assembler, chunks, start = Assembler(request, builder.tokenizer), [], 0
        while start < len(tokens):
            group = tokens[start : start + rng.randint(1, 5)]
            start += len(group)
            ended = reason if start == len(tokens) else None
            assembler.add(Event(0, 0, group, ended, [-t for t in group], [{t: -t} for t in group]))
            chunks += assembler.chunks() if rng.random() < 0.5 else []
        return chunks + assembler.chunks()

    return assemble


@pytest.mark.parametrize(
    ("tokens", "reason", "params", "text", "kept", "finish"),
    [
        ([*b"an END OF it"], "length", {"stop": "END OF"}, "an ", 9, "stop"),
        ([*b"an END OF"], "length", {"stop": "END OF"}, "an ", 9, "stop"),
        ([*b"an END", EOS], "stop", {"stop": "END OF"}, "an END", 7, "stop"),
        ([*b"an END"], "length", {"stop": "END OF"}, "an END", 6, "length"),
        ([*b"a.b.c.d"], "length", {"stop": ".", "min_tokens": 4}, "a.b.c", 6, "stop"),
        ([*b"a.b.c.d"], "length", {"stop": ".", "min_tokens": 3}, "a.b", 4, "stop"),
        ([*b"abxy"], "length", {"stop": ["ab", "abc"], "min_tokens": 2}, "abxy", 4, "length"),
        ([*b"ab!"], "stop", {"stop_token_ids": [33]}, "ab", 3, "stop"),
        ([*"é😀".encode(), EOS, 97, 0xC3], "length", {"ignore_eos": True}, "é😀a\ufffd", 9, "length"),
    ],
)
def test_the_result_does_not_depend_on_grouping(assemble, tokens, reason, params, text, kept, finish):
    for seed in range(20):
        *early, last = chunks = assemble(tokens, reason, params, random.Random(seed))
        [output] = last.result.outputs
        assert (output.text, output.token_ids, output.finish_reason) == (text, tokens[:kept], finish)
        assert output.logprobs == [-t for t in tokens[:kept]]
        assert output.top_logprobs == [{t: -t} for t in tokens[:kept]]
        assert "".join(chunk.text for chunk in chunks) == text
        for field in ("token_ids", "logprobs", "top_logprobs"):
            assert [item for chunk in chunks for item in getattr(chunk, field)] == getattr(output, field)
        assert last.finish_reason == finish
        assert not any(chunk.result or chunk.finish_reason for chunk in early)
