"""What `LLM` and `AsyncLLM` share: everything but the waiting."""

import copy
import dataclasses
import logging
import os
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeVar

from jkv.errors import InvalidConfig, InvalidRequest
from jkv.frontend.backend import Backend, ThreadBackend, load_core
from jkv.frontend.requests import Prompt, RequestBuilder, as_list, is_chat
from jkv.frontend.router import Router
from jkv.messages import Request
from jkv.options import DEFAULT_MODEL, EngineOptions
from jkv.params import SamplingParams
from jkv.results import Output, Result

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_PIN_SECONDS = 86400

Params = SamplingParams | Sequence[SamplingParams] | None
Continuation = str | Sequence[int]


class _Pin(NamedTuple):
    request_id: int
    owner: str
    expiry: float


class Frontend:
    def __init__(self, model: str | os.PathLike[str] | Backend = DEFAULT_MODEL, **options: Any) -> None:
        """Loads a model from a hub id or a folder. `options` are the fields of `EngineOptions`."""
        if isinstance(model, str | os.PathLike):
            backend: Backend = ThreadBackend(load_core(model, EngineOptions(**options)))
        elif isinstance(model, Backend) and not options:
            backend = model
        else:
            raise InvalidConfig(f"model must be a hub id or a folder, not a {type(model).__name__}")
        self._backend = backend
        # Also runs at exit, so that the interpreter never shuts down in the middle of a step.
        weakref.finalize(self, backend.close)
        self._builder = RequestBuilder(backend.info)
        self._router = Router(backend, self._builder.tokenizer)
        self._pins: dict[str, _Pin] = {}
        self._owner = ""
        self._parent: Frontend | None = None
        if not self._builder.tokenizer.has_text:
            log.warning("%s has no tokenizer.json, so it works on token ids only", backend.info.model)

    def owned_by(self, owner: str) -> Self:
        """A view of the same engine for one tenant, which shares no cached prefix or pin with any other."""
        view = copy.copy(self)
        view._owner, view._parent = owner, self
        return view

    def _close(self) -> None:
        if self._parent is None:  # a view must not end the other tenants' engine
            self._backend.close()
            self._builder.prover.close()

    def _request(self, prompt: Prompt, params: SamplingParams | None, priority: int = 0) -> Request:
        return self._builder.build(prompt, params, owner=self._owner, priority=priority)

    def _requests(self, prompts: list[Any], params: Params, priority: int) -> list[Request]:
        each: list[Any] = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequest(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        return _map(lambda i: self._request(prompts[i], each[i], priority), len(prompts), "prompt")

    @staticmethod
    def _conversations(messages: Any) -> list[Any]:
        conversations = as_list(messages)
        if not conversations or not all(map(is_chat, conversations)):
            raise InvalidRequest('chat takes a list like [{"role": "user", "content": "Hi"}], or several')
        return conversations

    def _score_requests(
        self, prompt: Prompt, continuations: Any, logprobs: int, cache_salt: str, priority: int
    ) -> tuple[int, list[Request]]:
        """The prompt's length, and one request for each continuation."""
        params = SamplingParams(max_tokens=0, prompt_logprobs=logprobs or 0, cache_salt=cache_salt)
        head, tails = self._builder.prompt_ids(prompt), as_list(continuations)

        def build(index: int) -> Request:
            request = self._request(head + self._builder.continuation_ids(tails[index]), params, priority)
            return dataclasses.replace(request, score_from=len(head))

        return len(head), _map(build, len(tails), "continuation")

    def _scored(self, result: Result, start: int) -> Result:
        """Presents the end of a scored prompt as if the model had generated it."""
        token_ids = result.prompt_token_ids[start:]
        logprobs: Any = result.prompt_logprobs
        top: Any = result.prompt_top_logprobs
        output = Output(
            index=0,
            text=self._builder.tokenizer.output_bytes(token_ids).decode(errors="replace"),
            token_ids=token_ids,
            finish_reason="length",
            logprobs=logprobs[start:],
            top_logprobs=top and top[start:],
        )
        return Result(
            prompt_token_ids=result.prompt_token_ids[:start],
            outputs=[output],
            cached_tokens=min(result.cached_tokens, start),
        )

    def _tokenize(self, prompt: Any, add_special_tokens: bool) -> list[int]:
        if is_chat(prompt):
            return self._builder.template.encode(self._builder.template.render(prompt))
        if not isinstance(prompt, str):
            raise InvalidRequest(f"tokenize takes text or chat messages, not a {type(prompt).__name__}")
        return self._builder.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def _detokenize(self, token_ids: Sequence[int]) -> str:
        return self._builder.tokenizer.decode(self._builder.valid_ids(token_ids, "token_ids"))

    def _pin_request(self, prefix: Prompt, seconds: float, cache_salt: str) -> Request:
        options = self._backend.info.options
        if not options.prefix_caching:
            cause = "cannot be combined with sparse_pages" if options.sparse_pages else "needs prefix_caching"
            raise InvalidRequest(f"pin {cause}")
        if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_PIN_SECONDS:
            raise InvalidRequest(f"seconds must be above 0 and at most {MAX_PIN_SECONDS}")
        token_ids = self._builder.prompt_ids(prefix, add_generation_prompt=False)
        if len(token_ids) < options.page_size:
            raise InvalidRequest(
                f"the prefix has {len(token_ids)} tokens; only whole pages of {options.page_size} are cached"
            )
        return self._request(token_ids, SamplingParams(max_tokens=0, cache_salt=cache_salt))

    def _new_pin(self, request: Request, seconds: float) -> str:
        now, handle = time.monotonic(), secrets.token_hex(16)
        for old, pin in self._pins.copy().items():
            if pin.expiry < now:
                self._pins.pop(old, None)
        self._pins[handle] = _Pin(request.id, self._owner, now + seconds)
        return handle

    def _unpin(self, handle: str) -> Future[bool]:
        pin = self._pins.get(handle) if isinstance(handle, str) else None
        if pin and pin.owner == self._owner and self._pins.pop(handle, None):
            return self._backend.unpin(pin.request_id)
        unknown: Future[bool] = Future()
        unknown.set_result(False)
        return unknown

    def _info(self) -> dict[str, Any]:
        info = self._backend.info
        return {
            "model": info.model,
            "vocab_size": info.vocab_size,
            "eos_token_ids": list(info.eos_token_ids),
            "max_model_len": info.max_model_len,
            "has_chat_template": self._builder.template.exists,
            "device": info.device,
            "kernels": dict(info.kernels),
            "options": info.options.model_dump(mode="json"),
            "fingerprint": info.fingerprint,
        }


def _map(build: Callable[[int], T], count: int, noun: str) -> list[T]:
    """Builds every item. A refusal says which of several was at fault."""
    built: list[T] = []
    try:
        for index in range(count):
            built.append(build(index))
    except InvalidRequest as error:
        if count == 1:
            raise
        raise InvalidRequest(f"{noun} {len(built)}: {error}") from None
    return built
