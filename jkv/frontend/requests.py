"""Builds and validates every request, whoever sends it, so that nothing unchecked reaches the engine."""

import dataclasses
import hashlib
import itertools
import json
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from jkv.errors import InvalidRequest
from jkv.frontend.arguments import (
    Continuation,
    Prompt,
    as_list,
    check_params_and_priority,
    is_chat,
    naming_item,
)
from jkv.messages import EngineInfo, Request
from jkv.params import MAX_BEAM_CANDIDATES, SamplingParams
from jkv.text.chat import ChatTemplate
from jkv.text.grammar import Prover, grammar_for
from jkv.text.tokenizer import Tokenizer

MAX_PIN_SECONDS = 86400

Params = SamplingParams | Sequence[SamplingParams] | None

_ids = itertools.count(1)


class RequestBuilder:
    """Tokenizes, applies defaults and validates against one engine's limits. Thread-safe."""

    def __init__(self, info: EngineInfo) -> None:
        self.info = info
        self.tokenizer = Tokenizer(info.folder)
        self.template = ChatTemplate(self.tokenizer)
        self.prover = Prover(self.tokenizer, info.vocab_size, info.eos_token_ids)
        weakref.finalize(self, self.prover.close)

    def build(
        self, prompt: Prompt, params: SamplingParams | None = None, *, owner: str = "", priority: int = 0
    ) -> Request:
        """A request that is ready to run. Requests of different owners never share cached prefixes."""
        request = self.build_unproven(prompt, params, owner=owner, priority=priority)
        if request.grammar is None:
            return request
        return dataclasses.replace(request, grammar=self.prover.prove(request.grammar))

    def build_unproven(
        self, prompt: Prompt, params: SamplingParams | None = None, *, owner: str = "", priority: int = 0
    ) -> Request:
        """Like `build`, but the caller must run the grammar's trial. An engine refuses an untried one."""
        check_params_and_priority(params, priority)
        params = SamplingParams() if params is None else params
        self._check_params(params)
        token_ids = self.prompt_ids(prompt)
        max_tokens = self._max_output_tokens(len(token_ids), params)
        # Special tokens do not appear in the output text, so a stop string that names one stops on its id.
        stops = {*params.stop_token_ids, *map(self.tokenizer.special_tokens.get, params.stop)}
        stops.update(() if params.ignore_eos else self.info.eos_token_ids)
        stop_ids = frozenset(i for i in stops if i is not None and i < self.info.vocab_size)
        most = min(MAX_BEAM_CANDIDATES, self.info.vocab_size)
        if params.beam_width > 1 and params.beam_width + len(stop_ids) > most:
            raise InvalidRequest(f"beam_width and the number of stop tokens may add up to {most}")
        if params.top_k > self.info.vocab_size:
            params = params.replace(top_k=0)
        if params.seed and params.seed >= 2**64:
            params = params.replace(seed=params.seed % 2**64)
        identity = json.dumps([owner, params.cache_salt]).encode()
        return Request(
            id=next(_ids),
            prompt=token_ids,
            params=params,
            max_tokens=max_tokens,
            stop_token_ids=stop_ids,
            salt=hashlib.sha256(identity).digest() if owner or params.cache_salt else b"",
            priority=priority,
            grammar=grammar_for(params),
        )

    def build_each_unproven(
        self, prompts: list[Any], params: Params, owner: str, priority: int
    ) -> list[Request]:
        """One request for each prompt. `params` is shared by all, or is a list with one for each."""
        each: list[Any] = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequest(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        requests = []
        for index, prompt in enumerate(prompts):
            with naming_item("prompt", index, len(prompts)):
                requests.append(self.build_unproven(prompt, each[index], owner=owner, priority=priority))
        return requests

    def build_scores(
        self, prompt: Prompt, continuations: Any, logprobs: int, cache_salt: str, owner: str, priority: int
    ) -> list[Request]:
        """One request for each continuation, which scores it as the end of the prompt."""
        params = SamplingParams(max_tokens=0, prompt_logprobs=logprobs or 0, cache_salt=cache_salt)
        head, tails = self.prompt_ids(prompt), as_list(continuations)
        requests = []
        for index, tail in enumerate(tails):
            with naming_item("continuation", index, len(tails)):
                request = self.build(
                    head + self.continuation_ids(tail), params, owner=owner, priority=priority
                )
            requests.append(dataclasses.replace(request, score_from=len(head)))
        return requests

    def build_pin(self, prefix: Prompt, seconds: float, cache_salt: str, owner: str) -> Request:
        """A request that computes a prefix and generates nothing."""
        options = self.info.options
        if not options.prefix_caching:
            cause = "cannot be combined with sparse_pages" if options.sparse_pages else "needs prefix_caching"
            raise InvalidRequest(f"pin {cause}")
        if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_PIN_SECONDS:
            raise InvalidRequest(f"seconds must be above 0 and at most {MAX_PIN_SECONDS}")
        token_ids = self.prompt_ids(prefix, add_generation_prompt=False)
        if len(token_ids) < options.page_size:
            raise InvalidRequest(
                f"the prefix has {len(token_ids)} tokens; only whole pages of {options.page_size} are cached"
            )
        return self.build(token_ids, SamplingParams(max_tokens=0, cache_salt=cache_salt), owner=owner)

    def tokenize(self, prompt: Any, add_special_tokens: bool) -> list[int]:
        if is_chat(prompt):
            return self.template.encode(self.template.render(prompt))
        if not isinstance(prompt, str):
            raise InvalidRequest(f"tokenize takes text or chat messages, not a {type(prompt).__name__}")
        return self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(self.valid_ids(token_ids, "token_ids"))

    def prompt_ids(self, prompt: Prompt, *, add_generation_prompt: bool = True) -> list[int]:
        """Tokenizes a prompt. Refuses one that is empty, holds an unknown id or exceeds the context."""
        if isinstance(prompt, str):
            self._refuse_huge(prompt)
            token_ids = self.tokenizer.encode(prompt) if prompt else []
        elif is_chat(prompt):
            pieces = self.template.render(
                prompt, add_generation_prompt=add_generation_prompt, check_size=self._refuse_huge
            )
            token_ids = self.template.encode(pieces)
        elif isinstance(prompt, bytes | Mapping | set) or not hasattr(prompt, "__len__"):
            raise InvalidRequest(
                f"a prompt is text, a list of token ids or a list of messages, not a {type(prompt).__name__}"
            )
        else:
            token_ids = prompt  # type: ignore[assignment]
        if not len(token_ids):
            raise InvalidRequest("the prompt is empty")
        self._check_length(len(token_ids))
        return self.valid_ids(token_ids, "the prompt")

    def continuation_ids(self, continuation: Continuation) -> list[int]:
        if isinstance(continuation, str):
            self._refuse_huge(continuation)
            continuation = self.tokenizer.encode_continuation(continuation)
        if not (token_ids := self.valid_ids(continuation, "the continuation")):
            raise InvalidRequest("the continuation is empty")
        return token_ids

    def valid_ids(self, values: Any, where: str) -> list[int]:
        """Copies token ids into a list of Python ints, and checks that the model has each of them."""
        try:
            token_ids = list(map(operator.index, values))
        except TypeError:
            token_ids = None
        if token_ids is None or isinstance(values, bytes) or bool in set(map(type, values)):
            raise InvalidRequest(f"{where} must be a list of integer token ids")
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.info.vocab_size:
            bad = next(i for i in token_ids if not 0 <= i < self.info.vocab_size)
            shown = bad if bad.bit_length() < 128 else "of over 38 digits"
            raise InvalidRequest(
                f"{where} has token id {shown}; ids run from 0 to {self.info.vocab_size - 1}"
            )
        return token_ids

    def _check_params(self, params: SamplingParams) -> None:
        self.valid_ids(params.stop_token_ids, "stop_token_ids")
        self.valid_ids(params.logit_bias, "logit_bias")
        if params.stop:
            self.tokenizer.require_text()
        if params.beam_width > max(1, self.info.max_beam_width):
            raise InvalidRequest(
                f"beam_width is {params.beam_width}; this engine allows {self.info.max_beam_width}"
            )
        if params.beam_width > 1 and self.info.options.sparse_pages:
            raise InvalidRequest("beam_width cannot be combined with sparse_pages")
        if params.beam_width > 1 and params.max_tokens == 0:
            raise InvalidRequest("beam_width cannot be combined with max_tokens 0")

    def _max_output_tokens(self, prompt_tokens: int, params: SamplingParams) -> int:
        room = self.info.max_model_len - prompt_tokens
        if room < (needed := max(params.min_tokens, params.max_tokens != 0)):
            raise InvalidRequest(
                f"the prompt has {prompt_tokens} tokens, which leaves no room for {needed:d} more "
                f"under max_model_len ({self.info.max_model_len})"
            )
        return room if params.max_tokens is None else min(room, params.max_tokens)

    def _check_length(self, count: int) -> None:
        if count > self.info.max_model_len:
            raise InvalidRequest(f"the prompt has {count} tokens; max_model_len is {self.info.max_model_len}")

    def _refuse_huge(self, text: str) -> None:
        """Refuses text that cannot fit the context, before time is spent on tokenizing it."""
        if self.tokenizer.surely_exceeds(text, self.info.max_model_len):
            raise InvalidRequest(
                f"the prompt has {len(text)} characters, more than fit in max_model_len "
                f"({self.info.max_model_len} tokens)"
            )
