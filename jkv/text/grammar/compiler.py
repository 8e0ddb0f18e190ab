"""The calls into llguidance that a trial and an engine both make."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jkv.errors import InvalidRequest
from jkv.text.grammar.narrowing import narrowed

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from jkv.text.tokenizer import Tokenizer

T = TypeVar("T")

# One fixed layout, as json.dumps writes it: given free whitespace, a small model pads for ever.
_JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}
_ONE_OF = "a value might fit several branches of a oneOf; use anyOf, or give each branch a tag of its own"
_stack_lock = threading.Lock()


class Limits(NamedTuple):
    """What compiling and one mask may take."""

    stack_bytes: int  # compiling recurses once for each `$ref` in a chain
    fuel: int  # llguidance's unit of work on the lexer
    items: int  # and on the parser


# An engine allows more than a trial did, because a trial sees only some of the outputs.
TRIAL = Limits(stack_bytes=8 * 2**20, fuel=250_000, items=100_000)
ENGINE = Limits(stack_bytes=16 * 2**20, fuel=1_000_000, items=250_000)


class Vocabulary(NamedTuple):
    """The bytes that outputs are decoded with, for each of a model's logits."""

    tokens: list[bytes]
    special_ids: list[int]
    eos_ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> Vocabulary:
        tokenizer.require_text()
        if not eos_token_ids:
            raise InvalidRequest("constraints need a model with an end-of-sequence token")
        special = sorted(i for i in {*tokenizer.special_tokens.values(), *eos_token_ids} if i < size)
        return cls([tokenizer.token_bytes(i) for i in range(size)], special, list(eos_token_ids))

    def trie(self, encode: Callable[[str], list[int]]) -> LLTokenizer:
        """`encode` tokenizes text that a grammar forces."""
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Wrapped(self, encode)), eos_token=self.eos_ids)


class _Wrapped:
    """A tokenizer as llguidance wants it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self.tokens, self.special_token_ids = vocabulary.tokens, vocabulary.special_ids
        self.eos_token_id, self._encode = vocabulary.eos_ids[0], encode

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes once, and sends text if that fails")
        return self._encode(text)


def first_state(trie: LLTokenizer, grammar: str, limits: Limits) -> LLMatcher:
    """Compiles what `grammar_for` gave. The result may be in error."""
    from llguidance import LLMatcher, LLParserLimits

    def build() -> LLMatcher:
        text = _lark("start", grammar)
        allowed = LLParserLimits(
            step_lexer_fuel=limits.fuel,
            step_max_items=limits.items,
            max_items_in_row=2**14,  # more than the widest `anyOf` that fits in a schema
            verbose_errors=False,  # verbose errors quote the output
        )
        state = LLMatcher(trie, text, log_level=0, limits=allowed)
        state.compute_bitmask()  # finds grammars that match nothing, and warms the lexer
        return state

    return on_stack(limits.stack_bytes, build)


def _lark(name: str, grammar: str) -> str:
    """The rules of a grammar, the first of which has this name."""
    from llguidance import regex_to_lark

    kind, source = grammar.split(" ", 1)
    if kind == "json_schema":
        return f"{name}: %json {json.dumps(narrowed(json.loads(source)) | {'x-guidance': _JSON_LAYOUT})}"
    if kind == "regex":
        # \d and \w are ASCII, as in JSON Schema: nobody who asks for digits wants Tibetan ones.
        return f"{name}: /{regex_to_lark(source, 'dw')}/"
    if kind == "choices":
        return f"{name}: {name.upper()}\n{name.upper()}: {' | '.join(map(json.dumps, json.loads(source)))}"
    rules, parts = json.loads(source)
    return "\n".join([rules, *(_lark(part_name, part) for part_name, _, part in parts)])


def on_stack(size: int, function: Callable[[], T]) -> T:
    """Calls a function on a stack of a known size, whatever the calling thread's is."""
    with ThreadPoolExecutor(1, "jkv-grammar-stack") as thread:
        with _stack_lock:
            usual = threading.stack_size(size)
            try:
                future = thread.submit(function)
            finally:
                threading.stack_size(usual)
        return future.result()


def brief(message: str) -> str:
    """llguidance's error, without the generated grammar that it quotes or advice that users cannot follow."""
    message = re.sub("; (either increase|try avoiding|consider making).*", "", message)
    message = re.sub(r"\s+while processing json-schema:\S+", "", message)
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    message = re.sub(r"Unimplemented keys: \[(.*?)\]", r"jkv cannot enforce \1 as it is used here", message)
    message = re.sub(
        '"uniqueItems".*', r"\g<0>; use a list in place of a set, and drop repeats later", message
    )
    message = re.sub("oneOf constraints are not supported.*", _ONE_OF, message)
    message = message.replace("<non-verbose/>", "").replace("NoExtensionBias", "no output can match it")
    message = " ".join(re.split(r"\n\s*\d+ \| ", message)[0].split())
    # The reason comes last.
    return message if len(message) <= 400 else f"{message[:150]} ... {message[-250:]}"
