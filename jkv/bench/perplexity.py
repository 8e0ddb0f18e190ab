"""Perplexity through the real engine, so that every engine option counts."""

import math
from dataclasses import dataclass

from jkv.errors import InvalidRequest
from jkv.frontend.llm import LLM
from jkv.params import SamplingParams
from jkv.userfiles import File, iter_text

_WINDOWS_AT_ONCE = 16


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    tokens: int  # that were scored: all but the first of each window
    windows: int


def read_windows(llm: LLM, text: File, length: int, count: int) -> list[list[int]]:
    """Up to `count` consecutive windows from the start of a file. Each starts with any BOS."""
    start, tokens, rest = llm.tokenize(""), list[int](), ""
    size = length - len(start)
    for piece in iter_text(text):
        # Tokenizers split before a space, so cutting there changes no token.
        head, space, tail = (rest + piece).rpartition(" ")
        head, rest = (head, space + tail) if head else (space + tail, "")
        tokens += llm.tokenize(head, add_special_tokens=False)
        if len(tokens) >= size * count:
            break
    else:
        tokens += llm.tokenize(rest, add_special_tokens=False)
    return [start + tokens[at : at + size] for at in range(0, min(len(tokens), size * count), size)]


def measure(llm: LLM, windows: list[list[int]]) -> Perplexity:
    params, logprobs = SamplingParams(max_tokens=0, prompt_logprobs=0), list[float]()
    for at in range(0, len(windows), _WINDOWS_AT_ONCE):
        for result in llm.generate(windows[at : at + _WINDOWS_AT_ONCE], params):
            logprobs += [value for value in result.prompt_logprobs or () if value is not None]
    if not logprobs:
        raise InvalidRequest("the text has fewer than two tokens, so there is nothing to score")
    return Perplexity(math.exp(-math.fsum(logprobs) / len(logprobs)), len(logprobs), len(windows))
