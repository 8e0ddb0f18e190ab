"""`jkv bench`: sends a workload to a target and times what comes back."""

import asyncio
import itertools
import logging
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from jkv.bench.serving_targets import Target
from jkv.errors import Error, InvalidConfig
from jkv.frontend.arguments import is_chat
from jkv.params import SamplingParams
from jkv.settings import Settings
from jkv.userfiles import read_jsonl

log = logging.getLogger(__name__)

Report = dict[str, Any]
_TOKENS = range(32, 256)  # ids that every model has, so that all targets get the same prompts
_SYNTHETIC_REQUESTS, _SYNTHETIC_LENGTH, _CONCURRENCY = 64, 128, 8


class Workload(Settings):
    """What to send, and how fast."""

    prompts: Path | None = None
    """A JSONL file whose rows have "prompt", "messages" or "turns". Unset: random tokens."""
    input_len: int | None = Field(None, ge=1, le=2**24)
    """Random tokens in a prompt. Unset: 128."""
    output_len: int = Field(128, ge=1)
    """Tokens to generate for each request."""
    requests: int | None = Field(None, ge=1)
    """Random prompts to send, or rows to sample from the file. Unset: 64, or every row."""
    concurrency: int | None = Field(None, ge=1, le=2**16)
    """Callers that each send their next request when the last one ends. Unset: 8."""
    rate: float | None = Field(None, gt=0)
    """Send this many prompts a second as a Poisson process, whatever is still running."""
    temperature: float = Field(0.0, ge=0)
    """0 picks the likeliest token."""
    stop_at_eos: bool = False
    """Let the model end an output early. Runs then differ in their work."""
    seed: int = 0
    """Of the prompts, the sample and the arrival times. A server may have cached a repeated run's prompts."""

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        for one, other in (("prompts", "input_len"), ("concurrency", "rate")):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"{one} cannot be combined with {other}")
        return self


@dataclass(frozen=True)
class Turns:
    """A user's side of a conversation. Each turn is a request that holds the answers before it."""

    texts: list[str]


@dataclass
class Timing:
    """One request. `arrivals` has the time and the number of tokens of each chunk."""

    start: float
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


def load_prompts(workload: Workload) -> list[Any]:
    rng = random.Random(workload.seed)
    if not workload.prompts:
        length = workload.input_len or _SYNTHETIC_LENGTH
        return [rng.choices(_TOKENS, k=length) for _ in range(workload.requests or _SYNTHETIC_REQUESTS)]
    prompts = list(_read_prompts(workload.prompts))
    if len(prompts) < (wanted := workload.requests or max(len(prompts), 1)):
        raise InvalidConfig(f"{workload.prompts} has {len(prompts)} rows, and the run needs {wanted}")
    return rng.sample(prompts, wanted)


def _read_prompts(path: Path) -> Iterator[Any]:
    for number, row in read_jsonl(path):
        match row:
            case {"prompt": str() | [int(), *_] as prompt}:
                yield prompt
            case {"messages": messages} if is_chat(messages):
                yield messages
            case {"turns": [_, *_] as turns} if all(isinstance(turn, str) for turn in turns):
                yield Turns(turns)
            case _:
                raise InvalidConfig(
                    f'{path}, line {number}: a row needs "prompt" (text or token ids), "messages" '
                    'or "turns" (a list of texts)'
                )


class Run:
    """One timed pass over the prompts. A failed request is counted, and left out of every other figure."""

    def __init__(self, target: Target, workload: Workload) -> None:
        self._target, self._workload = target, workload
        self._params = SamplingParams(
            max_tokens=workload.output_len,
            temperature=workload.temperature,
            ignore_eos=not workload.stop_at_eos,
        )
        self.timings: list[Timing] = []
        self._errors: list[Error] = []
        self.interrupted = False

    async def measure(self, prompts: list[Any]) -> Report:
        # Opens the connection and shows a wrong address at once. It shares no prefix with the prompts.
        async for _ in self._target.stream([31, 30], self._params.replace(max_tokens=2)):
            pass
        before, start = await self._target.stats(), time.perf_counter()
        try:
            await asyncio.gather(*self._callers(prompts, start))
        except asyncio.CancelledError:  # Ctrl-C: the requests that were answered are still worth a report
            if not self.timings:
                raise
            self.interrupted = True
            log.warning("Interrupted, so the report covers only the requests that had ended")
        seconds = time.perf_counter() - start
        if not self.timings:
            raise self._errors[0]
        if self._errors:
            log.warning("Failed requests: %d; the first: %s", len(self._errors), self._errors[0])
        short = sum(timing.output_tokens < self._workload.output_len for timing in self.timings)
        if short and not self._workload.stop_at_eos:
            log.warning("%d outputs were short: the context was full, or the server lacks ignore_eos", short)
        counts = await self._counts_since(before)
        return summarize(self.timings, seconds) | {"failed": len(self._errors)} | counts

    async def _counts_since(self, before: dict[str, Any]) -> Report:
        """The engine's steps and compiles during the run, which are None if it can no longer tell."""
        names = [name for name in ("steps", "compiles") if name in before]
        try:
            after = await self._target.stats()
        except (Error, asyncio.CancelledError) as error:
            self.interrupted |= isinstance(error, asyncio.CancelledError)
            problem = str(error) or "interrupted"
        else:
            # These figures are sums over the replicas that are up.
            same_pool = after.get("pages_total") == before.get("pages_total")
            if same_pool and all(after[name] >= before[name] for name in names):
                return {name: after[name] - before[name] for name in names}
            problem = "a server came, went or restarted during the run"
        log.warning("The engine's steps could not be counted: %s", problem)
        return dict.fromkeys(names)

    def _callers(self, prompts: list[Any], start: float) -> Iterator[Any]:
        waiting = iter(prompts)

        async def in_turn() -> None:
            for prompt in waiting:
                await self._converse(prompt, time.perf_counter())

        async def at(due: float, prompt: Any) -> None:
            await asyncio.sleep(due - time.perf_counter())
            # Timed from when it was due, so that a late sender hides no delay.
            await self._converse(prompt, due)

        if rate := self._workload.rate:
            rng = random.Random(self._workload.seed)
            for prompt in waiting:
                yield at(start, prompt)
                start += rng.expovariate(rate)
        else:
            yield from (in_turn() for _ in range(self._workload.concurrency or _CONCURRENCY))

    async def _converse(self, prompt: Any, start: float) -> None:
        try:
            if not isinstance(prompt, Turns):
                await self._request(prompt, start)
                return
            messages = []
            for text in prompt.texts:
                messages.append({"role": "user", "content": text})
                messages.append({"role": "assistant", "content": await self._request(messages, start)})
                start = time.perf_counter()
        except Error as error:
            self._errors.append(error)

    async def _request(self, prompt: Any, start: float) -> str:
        timing, texts = Timing(start), []
        async for text, tokens, usage in self._target.stream(prompt, self._params):
            texts.append(text)
            if tokens:
                timing.arrivals.append((time.perf_counter(), tokens))
            if usage:
                timing.prompt_tokens, timing.cached_tokens = usage.prompt_tokens, usage.cached_tokens
                timing.output_tokens = usage.completion_tokens
        timing.arrivals = timing.arrivals or [(time.perf_counter(), 0)]
        self.timings.append(timing)
        return "".join(texts)


def summarize(timings: list[Timing], seconds: float) -> Report:
    prompt, cached, output = (
        sum(getattr(timing, name) for timing in timings)
        for name in ("prompt_tokens", "cached_tokens", "output_tokens")
    )
    return {
        "requests": len(timings),
        "seconds": seconds,
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "output_tokens": output,
        "requests_per_second": len(timings) / seconds,
        "output_tokens_per_second": output / seconds,
        "total_tokens_per_second": (prompt + output) / seconds,
        "first_token_seconds": _spread([each.arrivals[0][0] - each.start for each in timings]),
        "between_tokens_seconds": _spread([gap for timing in timings for gap in _gaps(timing)]),
        "request_seconds": _spread([each.arrivals[-1][0] - each.start for each in timings]),
    }


def _gaps(timing: Timing) -> Iterator[float]:
    """The tokens of one chunk share its wait. Chunks that claim fewer than were made hide the rest evenly."""
    scale = max(timing.output_tokens / (sum(tokens for _, tokens in timing.arrivals) or 1), 1)
    for (last, _), (now, tokens) in itertools.pairwise(timing.arrivals):
        yield from [(now - last) / (tokens * scale)] * round(tokens * scale)


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {"median": statistics.median(values), "p99": sorted(values)[-(len(values) // 100) - 1]}
