"""The embedded engine, for ordinary code."""

import threading
from collections.abc import Generator, Sequence
from typing import Any, Self

from jkv.frontend.base import Continuation, Frontend, Params
from jkv.frontend.requests import Prompt, as_list
from jkv.messages import Request
from jkv.params import SamplingParams
from jkv.results import Chunk, Result
from jkv.text.chat import Message


class LLM(Frontend):
    """A model running in this process. Threads may share it, and their requests are batched together.

    A prompt is text, a list of token ids or a list of chat messages. A lower `priority` runs first.
    """

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, priority: int = 0
    ) -> list[Result]:
        """One result for each prompt, in order; a list even for one. Nothing runs unless all are valid."""
        return self._run(self._requests(as_list(prompts), params, priority))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        priority: int = 0,
    ) -> list[Result]:
        """The assistant's reply to one conversation, or to each of several."""
        return self.generate(self._conversations(messages), params, priority=priority)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, priority: int = 0
    ) -> Generator[Chunk, None, None]:
        """Yields output as it is made. Closing or dropping the iterator aborts the request."""
        return self._stream(self._request(prompt, params, priority))

    def score(
        self,
        prompt: Prompt,
        continuations: Continuation | Sequence[Continuation],
        *,
        logprobs: int = 0,
        cache_salt: str = "",
        priority: int = 0,
    ) -> list[Result]:
        """For each continuation, a result whose one output holds its tokens and their logprobs."""
        start, requests = self._score_requests(prompt, continuations, logprobs, cache_salt, priority)
        return [self._scored(result, start) for result in self._run(requests)]

    def tokenize(self, prompt: str | Sequence[Message], *, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` would run. `add_special_tokens` applies to text only."""
        return self._tokenize(prompt, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        return self._detokenize(token_ids)

    def pin(self, prefix: Prompt, seconds: float, *, cache_salt: str = "") -> str:
        """Computes a prefix and keeps it cached for a time. Returns a handle for `unpin`."""
        request = self._pin_request(prefix, seconds, cache_salt)
        self._run([request], pin_for=seconds)
        return self._new_pin(request, seconds)

    def unpin(self, handle: str) -> bool:
        """Lets a pinned prefix be evicted. False if the pin is unknown or has expired."""
        return self._unpin(handle).result()

    def stats(self) -> dict[str, Any]:
        """The engine's counters, such as `pages_in_use`, `preemptions` and `compiles`."""
        return self._backend.stats().result()

    def info(self) -> dict[str, Any]:
        """The model, its limits, the device and every option in force."""
        return self._info()

    def close(self) -> None:
        """Frees the model. Calls in progress raise `Unavailable`. On a view, it does nothing."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, requests: list[Request], pin_for: float = 0) -> list[Result]:
        with self._router.running(requests, threading.Event(), pin_for=pin_for) as call:
            call.signal.wait()
            return call.results()

    def _stream(self, request: Request) -> Generator[Chunk, None, None]:
        with self._router.running([request], threading.Event(), streaming=True) as call:
            while call.streaming:
                call.signal.wait()
                yield from call.new_chunks()
