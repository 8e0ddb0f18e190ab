"""Runs the rows of a batch file on an embedded engine or on servers."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from jkv.batch import rows
from jkv.batch.journal import Journal
from jkv.client.async_client import AsyncClient
from jkv.client.window import as_finished
from jkv.errors import Error, InvalidConfig, Unavailable
from jkv.frontend.async_llm import AsyncLLM
from jkv.params import SamplingParams
from jkv.protocol.limits import BATCH_WINDOW
from jkv.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)


class Embedded(AsyncLLM):
    """An engine in this process. It adds how many rows to keep in flight, and the bytes of tokens."""

    @property
    def window(self) -> int:
        return max(BATCH_WINDOW, 2 * (self._backend.info.options.max_num_seqs or 0))

    async def token_bytes(self, tokens: list[int]) -> list[bytes]:
        return list(map(self._builder.tokenizer.token_bytes, tokens))


class Remote(AsyncClient):
    """A client of servers, with the same additions as `Embedded`."""

    @property
    def window(self) -> int:
        return self._replicas.max_in_flight

    async def token_bytes(self, tokens: list[int]) -> list[bytes]:
        reply = await self._replicas.call("Detokenize", pb.DetokenizeRequest(token_ids=tokens, spell=True))
        return list(reply.token_bytes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """Rows are counted over all runs; tokens and seconds are this run's."""

    rows: int
    answered: int
    failed: int
    retryable: int  # failed rows that another run will try again
    remaining: int  # rows that have no output row
    resumed: int  # rows that had an output row before this run
    prompt_tokens: int
    completion_tokens: int
    seconds: float


class Job:
    """One run over a job's rows. It stops taking rows once the engine or every server is gone."""

    def __init__(self, journal: Journal, engine: Embedded | Remote, defaults: SamplingParams) -> None:
        self._journal, self._engine, self._defaults = journal, engine, defaults
        self._bytes_by_token: dict[int, bytes] = {}
        self._prompt_tokens = self._completion_tokens = 0
        self._warned = False
        self.stopped_by: Error | None = None

    async def run(self, report: Callable[[Summary], None], window: int | None = None) -> Summary:
        """`report` is called about once a second."""
        info, journal = await self._engine.info(), self._journal
        journal.resume({name: info[name] for name in ("fingerprint", "max_model_len")})
        self._model = info["model"]
        self._resumed, self._start = journal.answered + journal.failed, time.monotonic()
        pending = itertools.takewhile(lambda row: not self.stopped_by, journal.pending())
        reporting = asyncio.create_task(self._keep_reporting(report))
        try:
            finished = as_finished(map(self._answer, pending), window or self._engine.window)
            async with contextlib.aclosing(finished):
                async for _, output in finished:
                    journal.append(output)
        finally:
            reporting.cancel()
        return self._summary()

    async def _answer(self, row: rows.Row) -> rows.Json:
        try:
            request = rows.parse(row, self._defaults)
            if request.call and request.call.model not in (None, self._model) and not self._warned:
                self._warned = True
                log.warning("line %d names another model; every row runs on %s", row.line, self._model)
            results = await self._engine.generate(request.prompts, request.params, priority=request.priority)
            if tokens := list(rows.tokens_needing_bytes(request, results) - self._bytes_by_token.keys()):
                self._bytes_by_token.update(zip(tokens, await self._engine.token_bytes(tokens), strict=True))
        except InvalidConfig:
            raise  # a wrong key or replica is not this row's fault
        except Error as error:
            if isinstance(error, Unavailable):
                self.stopped_by = self.stopped_by or error
            return rows.failure(row, error)
        self._prompt_tokens += sum(result.usage.prompt_tokens for result in results)
        self._completion_tokens += sum(result.usage.completion_tokens for result in results)
        return rows.answer(row, request, results, self._model, self._bytes_by_token)

    async def _keep_reporting(self, report: Callable[[Summary], None]) -> None:
        while True:
            report(self._summary())
            await asyncio.sleep(1)

    def _summary(self) -> Summary:
        journal = self._journal
        return Summary(
            rows=journal.total,
            answered=journal.answered,
            failed=journal.failed,
            retryable=journal.retryable,
            remaining=journal.total - journal.answered - journal.failed,
            resumed=self._resumed,
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            seconds=time.monotonic() - self._start,
        )
