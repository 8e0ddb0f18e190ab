"""Turns one request's events into its chunks and its result."""

import threading
from typing import Any

from jkv.messages import Event, PromptReport, Request
from jkv.results import Chunk, Output, Result, TopLogprobs
from jkv.text.decoding import TextStream
from jkv.text.tokenizer import Tokenizer


class _Sample:
    """One sample or beam so far. Tokens are decoded only when text is needed."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self.index = index
        self.params = request.params
        self.stream = TextStream(tokenizer, request.params.stop)
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.pieces: list[str] = []
        self.finish_reason: str | None = None
        self.decoded = self.sent_tokens = self.sent_pieces = 0

    def add(self, event: Event) -> None:
        self.token_ids += event.token_ids
        if event.logprobs:
            self.logprobs += event.logprobs
        if event.top_logprobs:
            self.top_logprobs += event.top_logprobs
        self.finish_reason = event.finish_reason
        if self.params.stop:
            self._find_stop()

    def chunk(self, result: Result | None) -> Chunk:
        self._decode()
        start, text = self.sent_tokens, "".join(self.pieces[self.sent_pieces :])
        self.sent_tokens, self.sent_pieces = len(self.token_ids), len(self.pieces)
        return Chunk(
            index=self.index,
            text=text,
            token_ids=self.token_ids[start:],
            finish_reason=self.finish_reason,
            logprobs=None if self.params.logprobs is None else self.logprobs[start:],
            top_logprobs=self.top_logprobs[start:] if self.params.logprobs else None,
            result=result,
        )

    def output(self) -> Output:
        assert self.finish_reason
        self._decode()
        return Output(
            index=self.index,
            text="".join(self.pieces),
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            logprobs=None if self.params.logprobs is None else self.logprobs,
            top_logprobs=self.top_logprobs if self.params.logprobs else None,
        )

    def _text_end(self) -> int:
        """How many of the tokens appear in the text, which leaves out a final stop token."""
        return len(self.token_ids) - (self.finish_reason == "stop")

    def _decode(self) -> None:
        if self.decoded < (end := self._text_end()):
            self.pieces.append(self.stream.add(self.token_ids[self.decoded : end]))
            self.decoded = end
        if self.finish_reason:
            self.pieces.append(self.stream.finish())

    def _find_stop(self) -> None:
        """Looks for a stop string after each token, so that the end does not depend on how tokens arrived."""
        for at in range(self.decoded, self._text_end()):
            self.pieces.append(self.stream.add([self.token_ids[at]], may_stop=at >= self.params.min_tokens))
            self.decoded = at + 1
            if self.stream.stopped:
                del self.token_ids[at + 1 :], self.logprobs[at + 1 :], self.top_logprobs[at + 1 :]
                self.finish_reason = "stop"
                return


class Assembler:
    """Collects a request's output. One thread may add events while another reads chunks.

    Events are merged as they arrive rather than queued. A slow reader therefore gets fewer, longer chunks,
    and takes no more memory than its result.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.unfinished = max(request.params.n, request.params.beam_width)
        self._samples = [_Sample(index, request, tokenizer) for index in range(self.unfinished)]
        self._unread: dict[int, _Sample] = {}
        self._prompt = PromptReport(cached_tokens=0)
        self._lock = threading.Lock()

    def add(self, event: Event) -> bool:
        """Returns True if a stop string has ended the sample, which the caller must then abort."""
        with self._lock:
            if event.prompt is not None:
                self._prompt = event.prompt
            sample = self._samples[event.sample]
            if sample.finish_reason or not (event.token_ids or event.finish_reason):
                return False
            sample.add(event)
            self._unread[event.sample] = sample
            if sample.finish_reason is None:
                return False
            self.unfinished -= 1
            return event.finish_reason is None

    def chunks(self) -> list[Chunk]:
        """What is new since the last call. The request's last chunk carries its result."""
        with self._lock:
            samples = list(self._unread.values())
            self._unread.clear()
            last = samples[-1] if samples and not self.unfinished else None
            return [sample.chunk(self.result() if sample is last else None) for sample in samples]

    def result(self) -> Result:
        return Result(
            prompt_token_ids=self.request.prompt,
            outputs=[sample.output() for sample in self._samples],
            cached_tokens=self._prompt.cached_tokens,
            prompt_logprobs=self._prompt.logprobs,
            prompt_top_logprobs=self._prompt.top_logprobs if self.request.params.prompt_logprobs else None,
        )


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
