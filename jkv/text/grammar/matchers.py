"""Proven grammars in the engine: their cache, each sample's place in one, and masks of legal tokens.

All copies of a compiled grammar share its lexer, which grows as outputs reach new states and stays broken
once it hits a limit. So a matcher keeps its tokens, and can replay them on a new lexer.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from jkv.errors import GenerationError, InvalidRequest
from jkv.text.grammar.compiler import ENGINE, Vocabulary, brief, first_state

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

    from jkv.text.tokenizer import Tokenizer

CACHE_BYTES = 256 * 2**20

# llguidance does not report a lexer's size, so its growth is estimated from the time spent on its masks.
_GROWTH_PER_SECOND = 128 * 2**20
_WORN_BYTES = 256 * 2**20  # running sequences leave a lexer that has grown by this much
_SMALLEST_BYTES = 2**18
# How long one call may go on moving matchers off worn lexers, and off broken ones.
_WORN_SECONDS, _BROKEN_SECONDS = 0.02, 2.0
_REFUEL_SECONDS = 0.005  # well before a step's fuel can be spent


class _Compiled:
    """One compilation of a grammar, and so one lexer."""

    def __init__(self, owner: Grammars, grammar: str) -> None:
        self.owner, self.grammar = owner, grammar
        size, self._source = grammar.split(" ", 1)
        self.size, self.growth = max(int(size), _SMALLEST_BYTES), 0
        self._lock = threading.Lock()
        self._first: LLMatcher | None = None

    def start(self) -> LLMatcher:
        with self._lock:
            self._first = self._first or first_state(self.owner.trie(), self._source, ENGINE)
            return self._first.deep_copy()


class Matcher:
    """Where one sample stands in its grammar. Once the grammar is complete, only EOS is legal."""

    def __init__(self, compiled: _Compiled, state: LLMatcher, token_ids: list[int]) -> None:
        self._compiled, self._state, self._token_ids = compiled, state, token_ids

    def copy(self) -> Matcher:
        return Matcher(self._compiled, self._state.deep_copy(), self._token_ids.copy())

    def advance(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        # Another sample may have broken the lexer. The next mask mends that.
        if not self._state.consume_token(token_id) and not _lexer_broke(self._state):
            raise self._error()

    def _renew(self) -> None:
        old = self._compiled
        old.owner.retire(old)
        self._compiled = old.owner.compiled(old.grammar)
        self._state = state = self._compiled.start()
        refuel_at = 0.0
        for token_id in self._token_ids:
            if time.perf_counter() > refuel_at:
                state.compute_bitmask()  # only a mask refills the lexer's fuel
                refuel_at = time.perf_counter() + _REFUEL_SECONDS
            state.consume_token(token_id)

    def _error(self) -> GenerationError:
        return GenerationError(f"the constraint could not be followed: {brief(self._state.get_error())}")


Job = tuple[Matcher, int, Sequence[int]]


def fill_masks(out: np.ndarray, jobs: Sequence[Job]) -> dict[int, GenerationError]:
    """For each `(matcher, row, drafts)`, writes to `out[row + j]` the legal tokens after j drafts.

    `out` is contiguous uint32, and token t is bit t % 32 of word t // 32. The rows after an illegal draft or
    an EOS are left alone, and no matcher advances. Returns the failures, by their place in `jobs`.
    """
    if out.dtype != "uint32" or not out.flags.c_contiguous:
        raise ValueError("masks need a contiguous array of uint32")
    started = time.perf_counter()
    for matcher, _, _ in jobs:
        if matcher._compiled.growth > _WORN_BYTES and time.perf_counter() - started < _WORN_SECONDS:
            matcher._renew()
    troubled, failures = _fill(out, jobs), {}
    started = time.perf_counter()
    for index in troubled:
        matcher = jobs[index][0]
        if time.perf_counter() - started < _BROKEN_SECONDS:
            # On a new lexer, only a matcher that is itself at fault fails again.
            matcher._renew()
            if not _fill(out, [jobs[index]]):
                continue
        matcher._compiled.owner.retire(matcher._compiled)
        if matcher._state.is_error():
            failures[index] = matcher._error()
    return failures


def _fill(out: np.ndarray, jobs: Sequence[Job]) -> list[int]:
    """One parallel fill for each depth of drafts. Returns the jobs that met an error.

    llguidance can also take the drafts itself, but an error on the way would then stay in the matcher.
    """
    started, depth, troubled = time.perf_counter(), 0, []
    ahead = [(index, matcher._state, row, drafts) for index, (matcher, row, drafts) in enumerate(jobs)]
    while ahead:
        pairs = [(state, row + depth) for _, state, row, _ in ahead]
        _executor().unsafe_compute_mask_ptr(pairs, out.ctypes.data, out[0].nbytes, len(out))
        filled, ahead = ahead, []
        for index, state, row, drafts in filled:
            if state.is_error():
                troubled.append(index)
            elif depth < len(drafts) and not state.is_stopped():
                token = drafts[depth]
                if out.item(row + depth, token // 32) >> token % 32 & 1:
                    state = state if depth else state.deep_copy()
                    state.consume_token(token)
                    if state.stop_reason() != "EndOfSentence":
                        ahead.append((index, state, row, drafts))
        depth += 1
    # Any one lexer may have taken most of the time, so each is charged at least an eighth.
    used = {matcher._compiled for matcher, _, _ in jobs}
    for compiled in used:
        compiled.owner.charge(compiled, (time.perf_counter() - started) / min(len(used), 8))
    return troubled


def _lexer_broke(state: LLMatcher) -> bool:
    return state.get_error().startswith("lexer error")


@cache
def _executor() -> LLExecutor:
    from llguidance import LLExecutor

    return LLExecutor(min(8, len(os.sched_getaffinity(0))))


class Grammars:
    """Compiles proven grammars for one model. `vocab_size` is the width of its logits."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._model = tokenizer, vocab_size, eos_token_ids
        self._trie: LLTokenizer | None = None
        self._trie_lock, self._lock = threading.Lock(), threading.Lock()
        self._cache: OrderedDict[str, _Compiled] = OrderedDict()
        self._bytes = 0

    def compile(self, grammar: str) -> Matcher:
        """Slow, and safe to call from any thread."""
        if not grammar[:1].isdigit():
            raise InvalidRequest("the constraint has not been through a trial")
        compiled = self.compiled(grammar)
        state = compiled.start()
        if state.is_error():
            self.retire(compiled)
            raise InvalidRequest(f"the constraint cannot be used: {brief(state.get_error())}")
        return Matcher(compiled, state, [])

    def warm_up(self) -> None:
        """Indexes the vocabulary, which the first grammar would otherwise wait for."""
        with contextlib.suppress(InvalidRequest):  # this model takes no constraints
            self.trie()

    def trie(self) -> LLTokenizer:
        with self._trie_lock:
            self._trie = self._trie or _trie(*self._model)
            return self._trie

    def compiled(self, grammar: str) -> _Compiled:
        with self._lock:
            if not (compiled := self._cache.get(grammar)):
                compiled = self._cache[grammar] = _Compiled(self, grammar)
                self._add(compiled.size)
            else:
                self._cache.move_to_end(grammar)
            return compiled

    def charge(self, compiled: _Compiled, seconds: float) -> None:
        growth = int(seconds * _GROWTH_PER_SECOND)
        with self._lock:
            compiled.growth += growth
            if self._cache.get(compiled.grammar) is compiled:
                self._add(growth)
        if compiled.growth > _WORN_BYTES // 4:  # early, so that most sequences end before they must move
            self.retire(compiled)

    def retire(self, compiled: _Compiled) -> None:
        """Later requests get a new lexer, and this one is freed with its last matcher."""
        with self._lock:
            if self._cache.get(compiled.grammar) is compiled:
                del self._cache[compiled.grammar]
                self._bytes -= compiled.size + compiled.growth

    def _add(self, size: int) -> None:
        self._bytes += size
        while self._bytes > CACHE_BYTES:
            _, oldest = self._cache.popitem(last=False)
            self._bytes -= oldest.size + oldest.growth


def _trie(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> LLTokenizer:
    vocabulary = Vocabulary.of(tokenizer, vocab_size, eos_token_ids)
    special = set(vocabulary.special_ids)
    byte_ids = {
        token[0]: i for i, token in enumerate(vocabulary.tokens) if len(token) == 1 and i not in special
    }

    def encode(text: str) -> list[int]:
        """The tokens must spell exactly the text."""
        data, token_ids = text.encode(), tokenizer.encode_continuation(text)
        if tokenizer.output_bytes(token_ids) == data:
            return token_ids
        return [byte_ids[byte] for byte in data]  # it was normalized, or names a special token

    # Most masks of JSON ask again for one of a few short texts, such as the next key.
    remembered = lru_cache(maxsize=4096)(encode)
    return vocabulary.trie(lambda text: remembered(text) if len(text) <= 128 else encode(text))
