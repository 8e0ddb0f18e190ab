import dataclasses
import random

import pytest

import jkv
from jkv.protocol import protobuf
from jkv.v1 import inference_pb2 as pb


def test_the_proto_has_every_sampling_field():
    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == set(jkv.SamplingParams.model_fields)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0, "seed": 0, "max_tokens": 0, "logprobs": 0, "prompt_logprobs": 0},
        {"min_tokens": 2, "top_k": 3, "top_p": 0.1, "min_p": 1e-300, "seed": 2**64 - 1, "n": 3},
        {
            "repetition_penalty": 1.1,
            "presence_penalty": -1,
            "frequency_penalty": 0.3,
            "logit_bias": {0: -3.3},
        },
        {"stop": ["a", "é"], "stop_token_ids": [0, 5], "ignore_eos": True, "cache_salt": "s"},
        {"beam_width": 2, "length_penalty": 0},
        {"json_schema": '{"type": "null"}'},
        {"regex": ""},
        {"choices": ["a", ""]},
    ],
)
def test_params_survive_the_wire(fields):
    params = jkv.SamplingParams(**fields)
    message = pb.SamplingParams.FromString(protobuf.params_to_proto(params).SerializeToString())
    assert protobuf.params_from_proto(message).model_dump() == params.model_dump()


def test_huge_legal_values_are_sent():
    message = protobuf.params_to_proto(jkv.SamplingParams(top_k=10**30, seed=2**64 + 5, max_tokens=10**30))
    assert (message.top_k, message.seed, message.max_tokens) == (2**63 - 1, 5, 2**63 - 1)


@pytest.mark.parametrize("prompt", [[2**40], [1.5], "\ud800", [{"role": "user", "content": 3}], 7])
def test_a_prompt_that_cannot_be_sent_is_an_invalid_request(prompt):
    with pytest.raises(jkv.InvalidRequest):
        protobuf.prompt_to_proto(prompt)


@pytest.mark.parametrize("seed", range(30))
def test_pieces_join_to_the_result(seed, monkeypatch):
    monkeypatch.setattr(protobuf, "PIECE_TOKENS", 4)
    monkeypatch.setattr(protobuf, "PIECE_CHARACTERS", 5)
    monkeypatch.setattr(protobuf, "MESSAGE_BYTES", 200)
    rng = random.Random(seed)

    def scored(count):
        level = rng.randrange(3)
        tops = [{9: -rng.random(), 2: -5.0} for _ in range(count)]
        return [-rng.random() for _ in range(count)] if level else None, tops if level == 2 else None

    outputs = []
    for index in range(rng.randint(1, 3)):
        ids = list(range(rng.randrange(10)))
        logprobs, tops = scored(len(ids))
        text = "é🙂"[index % 2] * rng.randrange(12)
        outputs.append(
            jkv.Output(
                index=index,
                text=text,
                token_ids=ids,
                finish_reason="stop",
                logprobs=logprobs,
                top_logprobs=tops,
            )
        )
    prompt = list(range(rng.randint(1, 10)))
    logprobs, tops = (None if each is None else [None, *each] for each in scored(len(prompt) - 1))
    result = jkv.Result(
        prompt_token_ids=prompt,
        outputs=outputs,
        cached_tokens=seed,
        prompt_logprobs=logprobs,
        prompt_top_logprobs=tops,
    )
    assert protobuf.result_from_proto(protobuf.result_to_proto(result)) == result

    joiner = protobuf.Joiner()
    *early, last = map(joiner.add, protobuf.result_to_pieces(result))
    assert last == result and not any(early)

    sent = [jkv.Chunk(**dataclasses.asdict(o), result=result if o is outputs[-1] else None) for o in outputs]
    joiner = protobuf.Joiner()
    chunks = [
        chunk for each in sent for piece in protobuf.chunk_to_pieces(each) for chunk in joiner.chunks(piece)
    ]
    assert [chunk.result for chunk in chunks] == [None] * (len(chunks) - 1) + [result]
    assert "".join(chunk.text for chunk in chunks) == "".join(output.text for output in outputs)
    assert sum(chunk.finish_reason is not None for chunk in chunks) == len(outputs)
