import json
import re

import jsonschema
import numpy as np
import pytest

from jkv import GenerationError, InvalidRequest, SamplingParams
from jkv.text.grammar import Grammars, fill_masks, grammar_for

WIDTH = 320  # wider than any of the tokenizers


def second_eos(tokenizer):
    return min(tokenizer.special_tokens.values())


def matcher_for(tokenizer, **constraint):
    grammars = Grammars(tokenizer, WIDTH, [*tokenizer.eos_token_ids, second_eos(tokenizer)])
    return grammars.compile(grammar_for(SamplingParams(**constraint)))


def legal(matcher, drafts=()):
    masks = np.zeros((len(drafts) + 1, WIDTH // 32), np.uint32)
    count = matcher.fill_masks(masks, drafts)
    rows = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    return [np.flatnonzero(row).tolist() for row in rows[: count + 1]]


def random_outputs(tokenizer, count=20, **constraint):
    start, rng = matcher_for(tokenizer, **constraint), np.random.default_rng(0)
    ends = {*tokenizer.eos_token_ids, second_eos(tokenizer)}
    for _ in range(count):
        matcher, token_ids = start.copy(), []
        while (token := int(rng.choice(legal(matcher)[0]))) not in ends:
            assert token < tokenizer.vocab_size
            matcher.advance(token)
            token_ids.append(token)
        yield tokenizer.output_bytes(token_ids).decode()


def test_every_walk_through_a_schema_validates(tokenizer):
    properties = {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "tags": {"type": "array", "items": {"enum": ["é", None]}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": ["age"], "additionalProperties": False}
    for text in random_outputs(tokenizer, json_schema=schema):
        jsonschema.validate(json.loads(text), schema)


def test_json_has_no_room_for_padding(tokenizer):
    schema = '{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}'
    assert set(random_outputs(tokenizer, json_schema=schema)) == {"[1, 1]"}


def test_every_walk_through_a_regex_matches(tokenizer):
    pattern = r"\d{2}/(hi| hi)\w?"
    assert all(re.fullmatch(pattern, text, re.ASCII) for text in random_outputs(tokenizer, regex=pattern))


def test_choices_are_literal_and_all_reachable(tokenizer):
    choices = ["hi", "hi there", 'a"\\.*\n\x7f', "né😀", "<|im_end|></s>"]
    assert set(random_outputs(tokenizer, 60, choices=choices)) == set(choices)


def test_drafts_get_the_masks_of_stepping_and_change_nothing(tokenizer):
    matcher = matcher_for(tokenizer, regex="[a-c][d-f][x-z]")
    a, d, x = tokenizer.encode_continuation("adx")
    eos = tokenizer.eos_token_ids[0]
    stepped, walker = legal(matcher), matcher.copy()
    for token in (a, d, x):
        walker.advance(token)
        stepped += legal(walker)
    assert stepped[-1] == sorted([eos, second_eos(tokenizer)])
    assert legal(matcher, [a, d, x, eos, a]) == stepped
    assert legal(matcher, [a, a, x]) == stepped[:2]
    assert legal(matcher) == stepped[:1]


def test_many_matchers_fill_their_own_rows(tokenizer):
    start = matcher_for(tokenizer, regex="[a-c][d-f][x-z]")
    a, d, x = tokenizer.encode_continuation("adx")
    stepped, broken = legal(start, [a, d, x]), start.copy()
    with pytest.raises(GenerationError):
        broken.advance(x)
    masks = np.zeros((11, WIDTH // 32), np.uint32)
    jobs = [(start.copy(), 6, [a, d, x, tokenizer.eos_token_ids[0]]), (broken, 5, []), (start, 0, [a, a, x])]
    failures = fill_masks(masks, [*jobs, (start.copy(), 4, [])])
    rows = [np.flatnonzero(row).tolist() for row in np.unpackbits(masks.view(np.uint8), 1, bitorder="little")]
    assert rows[:5] == [*stepped[:2], [], [], stepped[0]] and rows[6:] == [*stepped, []]
    assert list(failures) == [1] and isinstance(failures[1], GenerationError)
    assert legal(start) == stepped[:1] and fill_masks(masks, []) == {}


def test_an_illegal_token_fails_its_sample(tokenizer):
    with pytest.raises(GenerationError, match="constraint"):
        matcher_for(tokenizer, regex="a+").advance(tokenizer.encode_continuation("b")[0])


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a" * 70_000}, "limit is 65536"),
        ({"choices": ["a" * 100] * 1000}, "limit is 65536"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[]"}, "JSON object"),
        ({"json_schema": {"const": object()}}, "not valid JSON"),
        ({"json_schema": '{"const": "\\ud800"}'}, "surrogate"),
        ({"json_schema": {"type": "nope"}}, "nope"),
        ({"json_schema": {"uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"description": "a" * 70_000}}, "limit is 65536"),
        ({"json_schema": '{"items":' * 32 + "{}" + "}" * 32}, "deeper than 32"),
        ({"json_schema": "[" * 60_000}, "deeper than 32"),
    ],
)
def test_a_bad_constraint_is_refused_with_the_reason(constraint, reason):
    with pytest.raises(InvalidRequest, match=reason):
        grammar_for(SamplingParams(**constraint))


def test_a_grammar_that_matches_nothing_is_refused(tokenizer):
    with pytest.raises(InvalidRequest, match="no output can match"):
        matcher_for(tokenizer, json_schema={"$ref": "#"})
