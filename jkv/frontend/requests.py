"""Builds and validates every request, whoever sends it, so that nothing unchecked reaches the engine."""

import dataclasses
import hashlib
import itertools
import json
import weakref
from collections.abc import Sequence
from typing import Any

from jkv.errors import InvalidRequest
from jkv.frontend.arguments import Prompt, as_list, check_params_and_priority, naming_item
from jkv.frontend.prompts import PromptEncoder
from jkv.messages import EngineInfo, Request
from jkv.params import MAX_BEAM_CANDIDATES, SamplingParams
from jkv.text.grammar import Prover, grammar_for
from jkv.text.replies.rules import reply_grammar

MAX_PIN_SECONDS = 86400

Params = SamplingParams | Sequence[SamplingParams] | None

_ids = itertools.count(1)


class RequestBuilder:
    """Tokenizes, applies defaults and validates against one engine's limits. Thread-safe."""

    def __init__(self, info: EngineInfo) -> None:
        self.info = info
        self.prompts = PromptEncoder(info)
        self.tokenizer = self.prompts.tokenizer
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
        try:
            hash(owner)
        except TypeError:
            raise InvalidRequest(f"owner must be a string, not a {type(owner).__name__}") from None
        params = SamplingParams() if params is None else params
        self._check_params(params)
        token_ids, truncated_tokens, reply = self.prompts.encode(prompt, params)
        room, grammar = self.info.max_model_len - len(token_ids), grammar_for(params)
        if (
            reply
            and reply.calls_have_grammar
            and (params.min_tokens or params.ignore_eos or params.beam_width > 1)
        ):
            raise InvalidRequest(
                "a required, named or strict tool is a constraint, and so is parallel_tool_calls off; "
                "none of them can be combined with min_tokens, ignore_eos or beam_width"
            )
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
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            stop_token_ids=stop_ids,
            salt=hashlib.sha256(identity).digest() if owner or params.cache_salt else b"",
            priority=priority,
            grammar=reply_grammar(reply, grammar) if reply else grammar,
            owner=owner,
            reply=reply,
            truncated_tokens=truncated_tokens,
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
        head, tails = self.prompts.encode(prompt, params).token_ids, as_list(continuations)
        requests = []
        for index, tail in enumerate(tails):
            with naming_item("continuation", index, len(tails)):
                request = self.build(
                    head + self.prompts.encode_continuation(tail), params, owner=owner, priority=priority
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
        token_ids = self.prompts.encode_prefix(prefix)
        if len(token_ids) < options.page_size:
            raise InvalidRequest(
                f"the prefix has {len(token_ids)} tokens; only whole pages of {options.page_size} are cached"
            )
        return self.build(token_ids, SamplingParams(max_tokens=0, cache_salt=cache_salt), owner=owner)

    def _check_params(self, params: SamplingParams) -> None:
        self.prompts.valid_ids(params.stop_token_ids, "stop_token_ids")
        self.prompts.valid_ids(params.logit_bias, "logit_bias")
        if params.stop:
            self.tokenizer.require_text()
        if params.beam_width > 1 and self.info.options.sparse_pages:
            raise InvalidRequest("beam_width cannot be combined with sparse_pages")
        if params.beam_width > 1 and params.max_tokens == 0:
            raise InvalidRequest("beam_width cannot be combined with max_tokens 0")
