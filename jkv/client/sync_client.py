"""The client, for ordinary code: `AsyncClient` on a background event loop."""

import asyncio
import functools
import itertools
import queue
import threading
from collections.abc import Coroutine, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from jkv.client.async_client import AsyncClient, Continuation, Params, pairs
from jkv.client.replicas import forked, refuse_if_forked
from jkv.errors import Error
from jkv.frontend.requests import as_list
from jkv.params import SamplingParams
from jkv.protocol.protobuf import Prompt
from jkv.results import Chunk, Result
from jkv.text.chat import Message

T = TypeVar("T")
_starting = threading.Lock()  # or two threads' first calls could each make a loop


@functools.cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """One for all clients, since gRPC's poller serves one loop best."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jkv-client", daemon=True).start()
    return loop


class Client:
    """`LLM` over gRPC, on one server or on several replicas of one model. Threads may share it.

    Prompts that start alike go to the same replica. A request that fails for a passing cause is sent again.
    """

    def __init__(
        self, servers: str | Sequence[str] = "127.0.0.1:50051", *, api_key: str | None = None, **options: Any
    ) -> None:
        """Connects on first use. `api_key` defaults to JKV_API_KEY; `options` are in docs/batch.md."""
        self._client = AsyncClient(servers, api_key=api_key, **options)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None, *, priority: int = 0
    ) -> list[Result]:
        """One result for each prompt, in order; a list even for one. The first failure aborts the rest."""
        return self._wait(self._client.generate(as_list(prompts), params, priority=priority))

    def generate_each(
        self, prompts: Iterable[Prompt], params: Params = None, *, priority: int = 0
    ) -> Generator[tuple[int, Result | Error], None, None]:
        """Yields each prompt's index with its result or its error, as they finish. It reads lazily."""
        # The caller's iterator may block or belong to its thread, so it is read here and not on the loop.
        waiting, running = enumerate(pairs(prompts, params)), dict[Future[Result | Error], int]()
        done: queue.SimpleQueue[Future[Result | Error]] = queue.SimpleQueue()
        try:
            while True:
                room = self._client._replicas.max_in_flight - len(running)
                for index, pair in itertools.islice(waiting, room):
                    running[future := self._start(self._client._attempt(*pair, priority))] = index
                    future.add_done_callback(done.put)
                if not running:
                    return
                future = done.get()
                yield running.pop(future), future.result()
        finally:
            for future in running:
                future.cancel()

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        priority: int = 0,
    ) -> list[Result]:
        """The assistant's reply to one conversation, or to each of several."""
        return self._wait(self._client.chat(messages, params, priority=priority))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, priority: int = 0
    ) -> Generator[Chunk, None, None]:
        """Yields output as it is made. Closing or dropping the iterator aborts the request."""
        # When this frame ends, the loop closes the generator that it drops.
        chunks = self._client.stream(prompt, params, priority=priority)

        async def read() -> Chunk | None:
            return await anext(chunks, None)

        while chunk := self._wait(read()):
            yield chunk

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
        return self._wait(
            self._client.score(
                prompt, continuations, logprobs=logprobs, cache_salt=cache_salt, priority=priority
            )
        )

    def tokenize(self, prompt: str | Sequence[Message], *, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` would run. `add_special_tokens` applies to text only."""
        return self._wait(self._client.tokenize(prompt, add_special_tokens=add_special_tokens))

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        return self._wait(self._client.detokenize(token_ids))

    def pin(self, prefix: Prompt, seconds: float, *, cache_salt: str = "") -> str:
        """Keeps a prefix cached for a time on every replica that is up. Returns a handle for `unpin`."""
        return self._wait(self._client.pin(prefix, seconds, cache_salt=cache_salt))

    def unpin(self, handle: str) -> bool:
        """Lets a pinned prefix be evicted. False if the pin is unknown or has expired."""
        return self._wait(self._client.unpin(handle))

    def stats(self) -> dict[str, Any]:
        """The engines' counters, summed over the replicas that are up; ratios are averaged."""
        return self._wait(self._client.stats())

    def info(self) -> dict[str, Any]:
        """The model, its limits, the device and the options in force, without the server's paths."""
        return self._wait(self._client.info())

    def close(self) -> None:
        """Closes the connections. Calls in progress raise `Unavailable`."""
        if not forked():
            self._wait(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if forked():
            coroutine.close()
            refuse_if_forked()
        with _starting:
            loop = _shared_loop()
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the request must not run on
