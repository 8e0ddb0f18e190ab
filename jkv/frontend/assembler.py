"""Turns one request's events into its chunks and its result."""

import threading
from typing import Any

from jkv.frontend.sample import Sample
from jkv.messages import Event, PromptReport, Request
from jkv.params import output_count
from jkv.results import Chunk, Output, Result
from jkv.text.tokenizer import Tokenizer


class Assembler:
    """Collects a request's output. One thread may add events while another reads chunks.

    Events are merged as they arrive rather than queued. A slow reader therefore gets fewer, longer chunks,
    and takes no more memory than its result.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.unfinished = output_count(request.params)
        self.tokens = 0  # of all samples so far
        self._tokenizer = tokenizer
        # A call can have tens of thousands of samples, and the garbage collector stops everything while it
        # walks them. So a `Sample`, which has many parts, is made only when its text is needed.
        self._samples: dict[int, Sample] = {}
        self._unseen: dict[int, Event] = {}  # what each `Sample` has yet to get
        self._unread: dict[int, None] = {}  # a set that keeps its order
        self._ended: set[int] = set()
        self._prompt = PromptReport(cached_tokens=0)
        self._lock = threading.Lock()

    def add(self, event: Event) -> bool:
        """Returns True if a stop string has ended the sample, which the caller must then abort."""
        with self._lock:
            if event.prompt is not None:
                self._prompt = event.prompt
            if (index := event.sample) in self._ended or not (event.token_ids or event.finish_reason):
                return False
            self.tokens += len(event.token_ids)
            self._unseen[index], self._unread[index] = _joined(self._unseen.get(index), event), None
            if not (self._sample(index) if self.request.params.stop else event).finish_reason:
                return False
            self._ended.add(index)
            self.unfinished -= 1
            return event.finish_reason is None

    def chunks(self) -> list[Chunk]:
        """What is new since the last call. The request's last chunk carries its result."""
        with self._lock:
            samples = list(map(self._sample, self._unread))
            self._unread.clear()
            last = samples[-1] if samples and not self.unfinished else None
            return [sample.chunk(self.result() if sample is last else None) for sample in samples]

    def result(self) -> Result:
        return Result(
            prompt_token_ids=self.request.prompt,
            outputs=list(map(self._output, sorted(self._ended))),
            cached_tokens=self._prompt.cached_tokens,
            truncated_tokens=self.request.truncated_tokens,
            prompt_logprobs=self._prompt.logprobs,
            prompt_top_logprobs=self._prompt.top_logprobs if self.request.params.prompt_logprobs else None,
        )

    def _sample(self, index: int) -> Sample:
        if index not in self._samples:
            self._samples[index] = Sample(index, self.request, self._tokenizer)
        if event := self._unseen.pop(index, None):
            self._samples[index].add(event)
        return self._samples[index]

    def _output(self, index: int) -> Output:
        if index in self._samples:
            return self._sample(index).output()
        sample = Sample(index, self.request, self._tokenizer)  # not kept
        sample.add(self._unseen[index])
        return sample.output()


def _joined(earlier: Event | None, event: Event) -> Event:
    """One event for the two. It extends the lists of `earlier`, which must have come from here."""
    if earlier is None:
        logprobs, tops = (
            event.logprobs and list(event.logprobs),
            event.top_logprobs and list(event.top_logprobs),
        )
        return Event(
            event.request_id, event.sample, list(event.token_ids), event.finish_reason, logprobs, tops
        )
    earlier.token_ids.extend(event.token_ids)
    if earlier.logprobs and event.logprobs:
        earlier.logprobs.extend(event.logprobs)
    if earlier.top_logprobs and event.top_logprobs:
        earlier.top_logprobs.extend(event.top_logprobs)
    return earlier._replace(finish_reason=event.finish_reason) if event.finish_reason else earlier


def as_continuation(result: Result, start: int, tokenizer: Tokenizer) -> Result:
    """Presents a scored prompt's tokens from `start` on as if the model had generated them."""
    token_ids = result.prompt_token_ids[start:]
    logprobs: Any = result.prompt_logprobs
    top: Any = result.prompt_top_logprobs
    output = Output(
        index=0,
        text=tokenizer.output_bytes(token_ids).decode(errors="replace"),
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
