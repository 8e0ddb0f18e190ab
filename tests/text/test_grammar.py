import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jsonschema
import numpy as np
import pytest

from jkv import GenerationError, InvalidRequest, SamplingParams
from jkv.text.grammar import Grammars, Prover, compiler, fill_masks, grammar_for, matchers
from jkv.text.tokenizer import Tokenizer
from tests.fake_core import write_tokenizer
from tests.schemas import WORDS, chain, nested_in_many

WIDTH = 320  # wider than any of the tokenizers


def second_eos(tokenizer):
    return min(tokenizer.special_tokens.values())


def model(tokenizer):
    return tokenizer, WIDTH, [*tokenizer.eos_token_ids, second_eos(tokenizer)]


@cache
def prover(tokenizer):
    return Prover(*model(tokenizer))


def proven(tokenizer, **constraint):
    return prover(tokenizer).prove(grammar_for(SamplingParams(**constraint)))


def matcher_for(tokenizer, **constraint):
    return Grammars(*model(tokenizer)).compile(proven(tokenizer, **constraint))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def legal(matcher, drafts=()):
    masks = np.zeros((len(drafts) + 1, WIDTH // 32), np.uint32)
    if failures := fill_masks(masks, [(matcher, 0, drafts)]):
        raise failures[0]
    count = int(masks.any(axis=1).sum()) - 1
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
        ({"json_schema": chain(1500)}, "nested too deeply"),
        ({"regex": "a?" * 32_000}, "32000 groups and repeats; the limit is 4096"),
        ({"regex": "[ab]{5000}" + "(a|)" * 5000}, "limit is 4096"),
        ({"json_schema": {"items": {"pattern": "a*" * 5000}}}, "a pattern in json_schema has 5000"),
        ({"json_schema": {"patternProperties": {"a{0,1}" * 5000: {}}}}, "a pattern in json_schema has 5000"),
        ({"regex": "a?" * 2000}, "too complex"),
        ({"json_schema": WORDS}, "too complex.*maxLength beside a pattern"),
        ({"json_schema": nested_in_many(WORDS)}, "too complex"),
        (
            {"json_schema": nested_in_many({"type": "integer", "multipleOf": 99991, "minimum": 1})},
            "too complex",
        ),
        ({"json_schema": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}}, "too complex"),
        ({"json_schema": {"type": "array", "minItems": 10**9, "items": {"const": 1}}}, "too complex"),
        ({"json_schema": {"allOf": [{"$ref": "#"}, {"$ref": "#"}]}}, "circular"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_with_the_reason(plain, constraint, reason):
    with pytest.raises(InvalidRequest, match=reason):
        proven(plain, **constraint)


def test_a_grammar_that_matches_nothing_is_refused(tokenizer):
    with pytest.raises(InvalidRequest, match="no output can match"):
        matcher_for(tokenizer, json_schema={"$ref": "#"})


def accepts(tokenizer, matcher, text):
    for token in tokenizer.encode_continuation(text):
        assert token in legal(matcher)[0]
        matcher.advance(token)
    return tokenizer.eos_token_ids[0] in legal(matcher)[0]


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json_schema": {"type": "null", "$defs": {"unused": WORDS}}}, "null"),
        ({"json_schema": WORDS | {"maxLength": 60}}, '"a few words"'),
        ({"json_schema": {"type": "string", "maxLength": 10**9}}, '"a"'),
        ({"json_schema": {"enum": list(range(10_000))}}, "9999"),
        (
            {"json_schema": {"prefixItems": [{}, {"anyOf": [{"const": [i]} for i in range(2100)]}]}},
            "[1, [7]]",
        ),
        ({"regex": r"\?" * 5000 + r"|\p{L}"}, "é"),
    ],
    ids=["unused", "words", "length", "enum", "anyOf", "escapes"],
)
def test_large_but_harmless_constraints_run(plain, constraint, text):
    assert accepts(plain, matcher_for(plain, **constraint), text)


def test_a_deep_grammar_does_not_depend_on_the_callers_stack(plain):
    grammar = proven(plain, json_schema=chain(500))
    usual = threading.stack_size(2**18)
    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(
                lambda: accepts(plain, Grammars(*model(plain)).compile(grammar), "[[]]")
            ).result()
    finally:
        assert threading.stack_size(usual) == 2**18


def test_an_engine_compiles_only_proven_grammars(plain):
    with pytest.raises(InvalidRequest, match="trial"):
        Grammars(*model(plain)).compile(grammar_for(SamplingParams(regex="a")))


def test_a_sample_that_breaks_the_shared_lexer_fails_alone(plain):
    grammars = Grammars(*model(plain))
    grammar = proven(plain, regex="[x-z]{3}|[ab]{2100}c" + "a?" * 2000)  # no walk gets as far as c
    culprit, waiting, stepping = (grammars.compile(grammar) for _ in range(3))
    x, y, z = plain.encode_continuation("xyz")
    waiting.advance(x)
    for token in plain.encode_continuation("a" * 2100 + "c"):
        culprit.advance(token)
    masks = np.zeros((2, WIDTH // 32), np.uint32)
    failures = fill_masks(masks, [(culprit, 0, []), (waiting, 1, [])])
    assert list(failures) == [0] and "too many expressions" in str(failures[0])
    assert np.flatnonzero(np.unpackbits(masks[1].view(np.uint8), bitorder="little")).tolist() == [x, y, z]
    stepping.advance(z)
    assert accepts(plain, waiting, "yz") and accepts(plain, stepping, "yz")
    assert accepts(plain, grammars.compile(grammar), "xyz")


@pytest.fixture
def compiles(monkeypatch):
    seen = []

    def first_state(trie, grammar, limits):
        seen.append(grammar)
        return compiler.first_state(trie, grammar, limits)

    monkeypatch.setattr(matchers, "first_state", first_state)
    return seen


def test_the_cache_is_bounded_by_what_trials_measured(plain, compiles, monkeypatch):
    small = [proven(plain, regex=letter) for letter in "ab"]
    large = [proven(plain, json_schema={"enum": list(range(first, 10_000))}) for first in range(2)]
    sizes = [int(grammar.split()[0]) for grammar in large]
    monkeypatch.setattr(matchers, "CACHE_BYTES", sum(sizes) - 1)
    grammars = Grammars(*model(plain))
    for grammar in [*small, large[0]] * 2:
        grammars.compile(grammar)
    assert len(compiles) == 3
    for grammar in (large[1], large[0]):
        grammars.compile(grammar)
    assert len(compiles) == 5


def test_a_sequence_moves_off_a_lexer_that_has_grown(plain, compiles, monkeypatch):
    monkeypatch.setattr(matchers, "_GROWTH_PER_SECOND", 1e18)
    monkeypatch.setattr(matchers, "_WORN_SECONDS", 60)
    matcher = matcher_for(plain, regex="[ab]{70}c")
    assert not accepts(plain, matcher, "ab" * 35)
    assert accepts(plain, matcher.copy(), "c") and len(compiles) > 70


def test_a_replay_may_take_more_work_than_one_step(plain):
    matcher = matcher_for(plain, json_schema=WORDS | {"maxLength": 500})
    assert not accepts(plain, matcher, '"' + "a bc " * 20)
    matcher._renew()
    assert accepts(plain, matcher, 'd"')


def test_a_part_that_refers_to_the_root_is_tried_with_that_root(plain):
    children = {"type": "array", "minItems": 1, "items": {"$ref": "#"}}
    schema = {"properties": {"name": {"enum": ["a"]}, "children": children}, "required": ["name"]}
    matcher = matcher_for(plain, json_schema=schema | {"type": "object", "additionalProperties": False})
    assert accepts(plain, matcher, '{"name": "a", "children": [{"name": "a"}]}')


def test_the_reason_outlasts_a_long_quoted_pattern(plain):
    with pytest.raises(InvalidRequest, match="look-around"):
        proven(plain, regex="a" * 500 + "(?=b)")
