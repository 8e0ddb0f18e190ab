"""Constrained output: a request's constraint as an llguidance grammar, and its masks of legal tokens."""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from jkv.errors import GenerationError, InvalidRequest
from jkv.params import SamplingParams
from jkv.text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher

MAX_CONSTRAINT_CHARS = 2**16
MAX_SCHEMA_DEPTH = 32

# One fixed layout, as json.dumps writes it: given free whitespace, a small model pads for ever.
_JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}


def is_constrained(params: SamplingParams) -> bool:
    return not (params.json_schema is None and params.regex is None and params.choices is None)


def grammar_for(params: SamplingParams) -> str | None:
    """The checked grammar of a request's constraint. It can be slow, so keep it off event loops."""
    if params.json_schema is not None:
        return _grammar("json_schema", _schema_text(params.json_schema))
    if params.regex is not None:
        return _grammar("regex", params.regex)
    if params.choices is not None:
        return _grammar("choices", json.dumps(params.choices, ensure_ascii=False))
    return None


@lru_cache(maxsize=64)
def _grammar(kind: str, source: str) -> str:
    from llguidance import LLMatcher, regex_to_lark

    _check_size(kind, source)
    check_text(source, kind)
    if kind == "json_schema":
        grammar = LLMatcher.grammar_from_json_schema(source, overrides=_JSON_LAYOUT)
    elif kind == "regex":
        # \d and \w are ASCII, as in JSON Schema: nobody who asks for digits wants Tibetan ones.
        grammar = LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(source, 'dw')}/")
    else:
        literals = " | ".join(json.dumps(choice) for choice in json.loads(source))
        grammar = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {literals}")
    failed, notes = LLMatcher.validate_grammar_with_warnings(grammar, limits=_limits())
    if failed:
        raise InvalidRequest(f"{kind} cannot be used: {_brief(notes[0])}")
    return grammar


def _schema_text(schema: dict[str, Any] | str) -> str:
    too_deep = InvalidRequest(f"json_schema is nested deeper than {MAX_SCHEMA_DEPTH} levels")
    if isinstance(schema, str):
        _check_size("json_schema", schema)
    try:
        value = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"json_schema is not valid JSON: {error}") from None
    _check_size("json_schema", text)
    if not isinstance(value, dict):
        raise InvalidRequest("json_schema must be a JSON object")
    if "x-guidance" in value:  # it can turn off checks, and then outputs would not validate
        raise InvalidRequest("json_schema cannot hold x-guidance options")
    level: list[Any] = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list | tuple)]
    if level:
        raise too_deep
    return text


def _check_size(kind: str, source: str) -> None:
    if len(source) > MAX_CONSTRAINT_CHARS:
        raise InvalidRequest(f"{kind} has {len(source)} characters; the limit is {MAX_CONSTRAINT_CHARS}")


def _limits() -> Any:
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)  # verbose errors quote the output


def _brief(message: str) -> str:
    message = message.replace("<non-verbose/>", "").replace("NoExtensionBias", "no output can match it")
    return " ".join(re.split(r"\n\s*\d+ \| ", message)[0].split())[:400]  # without the generated grammar


class Matcher:
    """Where one sample stands in its grammar. Once the grammar is complete, only EOS is legal."""

    def __init__(self, state: LLMatcher) -> None:
        self._state = state

    def copy(self) -> Matcher:
        return Matcher(self._state.deep_copy())

    def fill_masks(self, out: np.ndarray, drafts: Sequence[int] = ()) -> int:
        """Writes to `out[j]` the legal tokens after the first j drafts, and counts the legal drafts.

        Token t is bit t % 32 of word t // 32. Rows past the returned count are left alone, and so is the
        state. A draft of EOS counts as illegal, since nothing can follow it.
        """
        state, legal = self._state, 0
        self._fill(state, out[0])
        if drafts:
            state = state.deep_copy()  # an error while looking ahead must not stick
        for token in drafts[: len(out) - 1]:
            if not int(out[legal, token // 32]) >> token % 32 & 1 or state.is_stopped():
                break
            if not state.consume_token(token) or state.stop_reason() == "EndOfSentence":
                break
            try:
                self._fill(state, out[legal + 1])
            except GenerationError:
                break
            legal += 1
        return legal

    def advance(self, token_id: int) -> None:
        self._state.consume_token(token_id)
        self._check(self._state)

    def _fill(self, state: LLMatcher, row: np.ndarray) -> None:
        row.data.cast("B")[:] = state.compute_bitmask()[: row.nbytes]
        self._check(state)

    @staticmethod
    def _check(state: LLMatcher) -> None:
        if state.is_error():
            raise GenerationError(f"the constraint could not be followed: {_brief(state.get_error())}")


def fill_masks(
    out: np.ndarray, jobs: Sequence[tuple[Matcher, int, Sequence[int]]]
) -> dict[int, GenerationError]:
    """For each `(matcher, row, drafts)`, writes to `out[row + j]` the legal tokens after j drafts.

    `out` is contiguous uint32, and token t is bit t % 32 of word t // 32. The rows after an illegal draft or
    an EOS are left alone, and so are the matchers. Returns the failures, by their place in `jobs`.
    """
    ahead = [(matcher._state, row, drafts) for matcher, row, drafts in jobs]
    depth = 0
    while ahead:
        pairs = [(state, row + depth) for state, row, _ in ahead]
        _executor().unsafe_compute_mask_ptr(pairs, out.ctypes.data, out[0].nbytes, len(out))
        filled, ahead = ahead, []
        for state, row, drafts in filled:
            if depth < len(drafts) and not state.is_stopped():
                token = drafts[depth]
                if out.item(row + depth, token // 32) >> token % 32 & 1:
                    state = state if depth else state.deep_copy()
                    if state.consume_token(token) and state.stop_reason() != "EndOfSentence":
                        ahead.append((state, row, drafts))
        depth += 1
    return {
        index: GenerationError(f"the constraint could not be followed: {_brief(matcher._state.get_error())}")
        for index, (matcher, _, _) in enumerate(jobs)
        if matcher._state.is_error()
    }


@cache
def _executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor(min(8, len(os.sched_getaffinity(0))))


class Grammars:
    """Compiles grammars for one model. `vocab_size` is the width of its logits."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._vocabulary = _Vocabulary(tokenizer, vocab_size, eos_token_ids)
        self._lock = threading.Lock()
        self._trie: Any = None
        self._first_state = lru_cache(maxsize=32)(self._build)

    def compile(self, grammar: str) -> Matcher:
        """Slow, and safe to call from any thread."""
        return self._first_state(grammar).copy()

    def _build(self, grammar: str) -> Matcher:
        from llguidance import LLMatcher

        with self._lock:
            self._trie = self._trie or self._vocabulary.trie()
        state = LLMatcher(self._trie, grammar, log_level=0, limits=_limits())
        state.compute_bitmask()  # finds grammars that match nothing, and warms the lexer
        if state.is_error():
            raise InvalidRequest(f"the constraint cannot be used: {_brief(state.get_error())}")
        return Matcher(state)


class _Vocabulary:
    """The tokenizer as llguidance wants it. It gets the bytes that outputs are decoded with."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer, self._size, self._eos = tokenizer, size, list(eos_token_ids)

    def trie(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer.require_text()
        if not self._eos:
            raise InvalidRequest("constraints need a model with an end-of-sequence token")
        special = {*self._tokenizer.special_tokens.values(), *self._eos}
        self.eos_token_id = self._eos[0]
        self.special_token_ids = sorted(i for i in special if i < self._size)
        self.tokens = [self._tokenizer.token_bytes(i) for i in range(self._size)]
        self._byte_ids = {t[0]: i for i, t in enumerate(self.tokens) if len(t) == 1 and i not in special}
        return LLTokenizer(TokenizerWrapper(self), eos_token=self._eos)

    def __call__(self, text: str) -> list[int]:
        """Tokenizes text that the grammar forces. The tokens must spell exactly that text."""
        data, token_ids = text.encode(), self._tokenizer.encode_continuation(text)
        if self._tokenizer.output_bytes(token_ids) == data:
            return token_ids
        return [self._byte_ids[byte] for byte in data]  # it was normalized, or names a special token
