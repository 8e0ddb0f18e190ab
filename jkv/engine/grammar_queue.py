"""Holds requests while their grammars compile, on other threads."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from jkv.errors import Error, GenerationError
from jkv.messages import Request
from jkv.text.grammar import Grammars, Matcher


class GrammarQueue:
    def __init__(self, grammars: Grammars) -> None:
        self.grammars = grammars
        # Many, because even a proven grammar can take seconds, and a quick one should not wait for it.
        self._threads = ThreadPoolExecutor(64, "jkv-grammar")
        self._compiling: dict[int, Future[Matcher]] = {}
        self._done: deque[Request] = deque()

    def __len__(self) -> int:
        return len(self._compiling)

    def add(self, request: Request, grammar: str) -> None:
        future = self._compiling[request.id] = self._threads.submit(self.grammars.compile, grammar)
        future.add_done_callback(lambda _: self._done.append(request))

    def abort(self, request_id: int) -> None:
        if future := self._compiling.pop(request_id, None):
            future.cancel()

    def ready(self) -> Iterator[tuple[Request, Matcher | Error]]:
        while self._done:
            request = self._done.popleft()
            if future := self._compiling.pop(request.id, None):
                error = future.exception()
                if error is None:
                    yield request, future.result()
                else:
                    yield request, error if isinstance(error, Error) else GenerationError(repr(error))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
