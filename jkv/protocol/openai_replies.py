"""Writes results as OpenAI's response bodies, whole or streamed."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

from jkv.errors import InvalidRequest
from jkv.protocol.openai_requests import Call, Json
from jkv.results import Chunk, Output, Result, TopLogprobs

TokenBytes = Callable[[int], bytes]
"""Gives a token's bytes."""
_LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _token_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _offsets(pieces: list[bytes], start: int) -> list[int]:
    """Where each piece starts, in characters, and then where the last ends."""
    return list(accumulate((sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces), initial=start))


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _total_usage(results: Sequence[Result]) -> Json:
    usages = [result.usage for result in results]
    counts = _usage(sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages))
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)}}


class ReplyWriter:
    """Writes the bodies that answer one call."""

    def __init__(self, call: Call, *, model: str, token_bytes: TokenBytes | None = None) -> None:
        self._call, self._model, self._token_bytes = call, model, token_bytes
        self._lengths: Counter[int] = Counter()  # of each choice that has begun, in characters
        self._generated = 0

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [
            self._choice(i, output, result.prompt_token_ids, result, "message")
            for i, result in enumerate(results)
            for output in result.outputs
        ]
        return self._body("chat.completion", choices) | {"usage": _total_usage(results)}

    def events(self, i: int, chunk: Chunk, prompts: Sequence[list[int]]) -> list[Json]:
        """The stream's events for a chunk of the call's prompt `i`."""
        outputs: Sequence[Output | Chunk] = [chunk]
        # The prompt's logprobs must be sent first but arrive with the result, so such a stream waits for it.
        if self._call.params.prompt_logprobs is not None:
            outputs = chunk.result.outputs if chunk.result else []
        events = []
        for output in outputs:
            self._generated += len(output.token_ids)
            event = self._body("chat.completion.chunk", [self._choice(i, output, prompts[i], chunk.result)])
            if self._call.running_usage:
                event["usage"] = _usage(sum(map(len, prompts)), self._generated)
            events.append(event)
        return events

    def usage_event(self, results: Sequence[Result]) -> Json:
        return self._body("chat.completion.chunk", []) | {"usage": _total_usage(results)}

    def _body(self, chat_object: str, choices: list[Json]) -> Json:
        call = self._call
        kind = chat_object if call.chat else "text_completion"
        return {
            "id": call.id,
            "object": kind,
            "created": call.created,
            "model": self._model,
            "choices": choices,
        }

    def _bytes_of(self, token: int) -> bytes:
        if self._token_bytes is None:
            raise InvalidRequest("logprobs, and echo of token ids, need the model's tokenizer")
        return self._token_bytes(token)

    def _choice(
        self, i: int, output: Output | Chunk, prompt: list[int], result: Result | None, key: str = "delta"
    ) -> Json:
        call = self._call
        index = i * max(call.params.n, call.params.beam_width) + output.index
        first = index not in self._lengths
        choice: Json = {"index": index, "finish_reason": output.finish_reason, "logprobs": None}
        if call.chat:
            self._lengths[index] = 0
            choice[key] = ({"role": "assistant"} if first else {}) | {"content": output.text}
            if output.logprobs is not None:
                choice["logprobs"] = {"content": self._chat_logprobs(output)}
            return choice

        echo = ""
        if call.echo and first:
            given = call.prompts[i]
            echo = (
                given
                if isinstance(given, str)
                else b"".join(map(self._bytes_of, prompt)).decode(errors="replace")
            )
        choice["text"] = echo + output.text
        self._lengths[index] += len(echo)
        if output.logprobs is not None:
            own = self._logprobs(output.token_ids, output.logprobs, output.top_logprobs)
            *own["text_offset"], self._lengths[index] = (self._lengths[index] + n for n in own["text_offset"])
            if result and result.prompt_logprobs is not None:
                head = self._logprobs(prompt, result.prompt_logprobs, result.prompt_top_logprobs)
                # Counted from the end, since the tokenizer may have put BOS or a space in front.
                *starts, end = head["text_offset"]
                head["text_offset"] = [max(0, start - end + len(echo)) for start in starts]
                own = {name: head[name] + own[name] for name in own}
            choice["logprobs"] = own
        return choice

    def _logprobs(
        self, tokens: list[int], logprobs: Sequence[float | None], tops: Sequence[TopLogprobs | None] | None
    ) -> Json:
        def named(token: int, logprob: float, top: TopLogprobs | None) -> dict[str, float]:
            names: dict[str, float] = {}
            for other, value in ((top or {}) | {token: logprob}).items():
                names.setdefault(_token_text(self._bytes_of(other)), _finite(value))
            return names

        pieces = [self._bytes_of(token) for token in tokens]
        rows = zip(tokens, logprobs, tops or [None] * len(tokens), strict=True)
        return {
            "tokens": [_token_text(piece) for piece in pieces],
            "token_logprobs": [None if value is None else _finite(value) for value in logprobs],
            "top_logprobs": [
                None if value is None else named(token, value, top) for token, value, top in rows
            ],
            "text_offset": _offsets(pieces, 0),
        }

    def _chat_logprobs(self, output: Output | Chunk) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            piece = self._bytes_of(token)
            return {"token": _token_text(piece), "logprob": _finite(logprob), "bytes": list(piece)}

        tops = output.top_logprobs or [{}] * len(output.token_ids)
        return [
            entry(token, logprob) | {"top_logprobs": [entry(*item) for item in top.items()]}
            for token, logprob, top in zip(output.token_ids, output.logprobs or [], tops, strict=True)
        ]


def response(
    call: Call, results: Sequence[Result], *, model: str, token_bytes: TokenBytes | None = None
) -> Json:
    """The unstreamed answer, from one result per prompt."""
    return ReplyWriter(call, model=model, token_bytes=token_bytes).whole(results)
