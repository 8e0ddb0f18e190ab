"""The embedded engine, for asyncio."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from jkv.errors import InvalidRequest
from jkv.frontend.base import Continuation, Frontend, Params
from jkv.frontend.requests import Prompt, as_list
from jkv.messages import Request
from jkv.params import SamplingParams
from jkv.results import Chunk, Result
from jkv.text.chat import Message
from jkv.text.grammar import is_constrained, with_proof

T = TypeVar("T")

# Characters or ids that take about as long to prepare as a trip to a worker thread.
_INLINE_SIZE = 2048


class AsyncLLM(Frontend):
    """`LLM` with async methods. Cancelling a call aborts it. The constructor blocks while loading."""

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, priority: int = 0
    ) -> list[Result]:
        """One result for each prompt, in order; a list even for one. Nothing runs unless all are valid."""
        requests = await _prepare(self._requests, as_list(prompts), params, priority)
        return await self._run(await self._proven(requests))

    async def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        priority: int = 0,
    ) -> list[Result]:
        """The assistant's reply to one conversation, or to each of several."""
        return await self.generate(self._conversations(messages), params, priority=priority)

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, priority: int = 0
    ) -> AsyncGenerator[Chunk, None]:
        """Yields output as it is made, in longer chunks for a slow reader. Closing it aborts the request."""
        requests = await self._proven([await _prepare(self._request, prompt, params, priority)])
        with self._router.running(requests, asyncio.Event(), streaming=True) as call:
            while call.streaming:
                await call.signal.wait()
                for chunk in call.new_chunks():
                    yield chunk

    async def score(
        self,
        prompt: Prompt,
        continuations: Continuation | Sequence[Continuation],
        *,
        logprobs: int = 0,
        cache_salt: str = "",
        priority: int = 0,
    ) -> list[Result]:
        """For each continuation, a result whose one output holds its tokens and their logprobs."""
        start, requests = await _prepare(
            self._score_requests, prompt, continuations, logprobs, cache_salt, priority
        )
        return [self._scored(result, start) for result in await self._run(requests)]

    async def tokenize(
        self, prompt: str | Sequence[Message], *, add_special_tokens: bool = True
    ) -> list[int]:
        """The ids that `generate` would run. `add_special_tokens` applies to text only."""
        return await _prepare(self._tokenize, prompt, add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        return await _prepare(self._detokenize, token_ids)

    async def pin(self, prefix: Prompt, seconds: float, *, cache_salt: str = "") -> str:
        """Computes a prefix and keeps it cached for a time. Returns a handle for `unpin`."""
        request = await _prepare(self._pin_request, prefix, seconds, cache_salt)
        await self._run([request], pin_for=seconds)
        return self._new_pin(request, seconds)

    async def unpin(self, handle: str) -> bool:
        """Lets a pinned prefix be evicted. False if the pin is unknown or has expired."""
        return await asyncio.wrap_future(self._unpin(handle))

    async def stats(self) -> dict[str, Any]:
        """The engine's counters, such as `pages_in_use`, `preemptions` and `compiles`."""
        return await asyncio.wrap_future(self._backend.stats())

    async def info(self) -> dict[str, Any]:
        """The model, its limits, the device and every option in force."""
        return self._info()

    async def close(self) -> None:
        """Frees the model. Calls in progress raise `Unavailable`. On a view, it does nothing."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _request(self, prompt: Prompt, params: SamplingParams | None, priority: int = 0) -> Request:
        return self._builder.build_unproven(prompt, params, owner=self._owner, priority=priority)

    async def _proven(self, requests: list[Request]) -> list[Request]:
        """Waits for each grammar's trial. The wait holds no thread, and cancelling it stops the trial."""
        proofs: dict[str, str] = {}
        for index, request in enumerate(requests):
            if (grammar := request.grammar) is None:
                continue
            if grammar not in proofs:
                with self._builder.prover.trying(grammar) as trial:
                    verdict = trial.result() if trial.done() else await asyncio.wrap_future(trial)
                if isinstance(verdict, InvalidRequest) and len(requests) > 1:
                    raise InvalidRequest(f"prompt {index}: {verdict}")
                proofs[grammar] = with_proof(grammar, verdict)
            requests[index] = dataclasses.replace(request, grammar=proofs[grammar])
        return requests

    async def _run(self, requests: list[Request], pin_for: float = 0) -> list[Result]:
        with self._router.running(requests, asyncio.Event(), pin_for=pin_for) as call:
            await call.signal.wait()
            return call.results()


async def _prepare(function: Callable[..., T], *inputs: Any) -> T:
    """Runs tokenizing and validation here if the inputs are small, and otherwise off the event loop."""
    size, unseen = 0, list(inputs)
    while unseen and size <= _INLINE_SIZE:
        item = unseen.pop()
        if isinstance(item, SamplingParams):
            size += _INLINE_SIZE * is_constrained(item) + 1
        elif hasattr(item, "__len__"):
            size += len(item) + 16
            if size <= _INLINE_SIZE and isinstance(item, list | tuple | Mapping):
                parts = item.values() if isinstance(item, Mapping) else item
                unseen += [part for part in parts if not isinstance(part, int)]
    return function(*inputs) if size <= _INLINE_SIZE else await asyncio.to_thread(function, *inputs)
