"""Writes results as OpenAI's response bodies, whole or streamed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from jkv.params import output_count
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
    details = {"cached_tokens": sum(u.cached_tokens for u in usages)}
    if truncated := sum(result.truncated_tokens for result in results):
        details["truncated_tokens"] = truncated
    return counts | {"prompt_tokens_details": details}


@dataclass
class _Progress:
    """What a choice has been sent so far."""

    characters: int = 0
    calls: int = 0
    unlisted: bytearray = field(default_factory=bytearray)  # a chat's content that has no logprobs yet


class ReplyWriter:
    """Writes the bodies that answer one call."""

    def __init__(self, call: Call, *, model: str, token_bytes: TokenBytes) -> None:
        self._call, self._model, self._token_bytes = call, model, token_bytes
        self._progress: dict[int, _Progress] = {}  # of each choice that has begun
        self._echoes: dict[int, tuple[str, Json | None]] = {}  # each prompt's text and logprobs
        self._generated = 0

    def whole(self, results: Sequence[Result]) -> Json:
        return self.envelope(results) | {"choices": list(self.choices(results))}

    def envelope(self, results: Sequence[Result]) -> Json:
        """The unstreamed body without its choices."""
        return self._head("chat.completion") | {"usage": _total_usage(results)}

    def choices(self, results: Sequence[Result]) -> Iterator[Json]:
        for i, result in enumerate(results):
            for output in result.outputs:
                yield self._choice(i, output, result.prompt_token_ids, result, "message")
            self._echoes.clear()

    def events(self, i: int, chunk: Chunk, prompts: Sequence[list[int]]) -> Iterator[Json]:
        """The stream's events for a chunk of the call's prompt `i`."""
        outputs: Sequence[Output | Chunk] = [chunk]
        # The prompt's logprobs must be sent first but arrive with the result, so such a stream waits for it.
        if self._call.params.prompt_logprobs is not None:
            outputs = chunk.result.outputs if chunk.result else []
        for output in outputs:
            self._generated += len(output.token_ids)
            choice = self._choice(i, output, prompts[i], chunk.result, "delta")
            event = self._head("chat.completion.chunk") | {"choices": [choice]}
            if self._call.running_usage:
                event["usage"] = _usage(sum(map(len, prompts)), self._generated)
            yield event
        if chunk.result:
            self._echoes.pop(i, None)

    def usage_event(self, results: Sequence[Result]) -> Json:
        return self._head("chat.completion.chunk") | {"choices": [], "usage": _total_usage(results)}

    def _head(self, chat_object: str) -> Json:
        call = self._call
        kind = chat_object if call.chat else "text_completion"
        return {"id": call.id, "object": kind, "created": call.created, "model": self._model}

    def _choice(
        self, i: int, output: Output | Chunk, prompt: list[int], result: Result | None, key: str
    ) -> Json:
        call = self._call
        index = i * output_count(call.params) + output.index
        first = index not in self._progress
        progress = self._progress.setdefault(index, _Progress())
        choice: Json = {"index": index, "finish_reason": output.finish_reason, "logprobs": None}
        if call.chat:
            choice[key] = ({"role": "assistant"} if first else {}) | self._message(output, progress)
            if output.finish_reason == "tool_calls" and call.legacy_functions:
                choice["finish_reason"] = "function_call"
            if output.logprobs is not None:
                choice["logprobs"] = {"content": self._chat_logprobs(output, progress.unlisted)}
            return choice

        echo, head = self._echo(i, prompt, result) if call.echo and first else ("", None)
        choice["text"] = echo + output.text
        progress.characters += len(echo)
        if output.logprobs is not None:
            own = self._logprobs(output.token_ids, output.logprobs, output.top_logprobs)
            *own["text_offset"], progress.characters = (progress.characters + n for n in own["text_offset"])
            choice["logprobs"] = {name: head[name] + own[name] for name in own} if head else own
        return choice

    def _message(self, output: Output | Chunk, progress: _Progress) -> Json:
        message: Json = {"content": output.text or (None if output.tool_calls else "")}
        if output.reasoning and self._call.include_reasoning:
            # Clients know it by one name or the other.
            message |= {"reasoning": output.reasoning, "reasoning_content": output.reasoning}
        for each in output.tool_calls:
            function = {"name": each.name, "arguments": each.arguments}
            place = {"index": progress.calls} if isinstance(output, Chunk) else {}
            progress.calls += 1
            if self._call.legacy_functions:
                message["function_call"] = function
            else:
                entry = place | {"id": each.id, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(entry)
        return message

    def _echo(self, i: int, prompt: list[int], result: Result | None) -> tuple[str, Json | None]:
        if i not in self._echoes:
            text, head = self._call.prompts[i], None
            if not isinstance(text, str):
                text = b"".join(map(self._token_bytes, prompt)).decode(errors="replace")
            if result and result.prompt_logprobs is not None:
                head = self._logprobs(prompt, result.prompt_logprobs, result.prompt_top_logprobs)
                # Counted from the end, since the tokenizer may have put BOS or a space in front.
                *starts, end = head["text_offset"]
                head["text_offset"] = [max(0, start - end + len(text)) for start in starts]
            self._echoes[i] = text, head
        return self._echoes[i]

    def _logprobs(
        self, tokens: list[int], logprobs: Sequence[float | None], tops: Sequence[TopLogprobs | None] | None
    ) -> Json:
        def named(token: int, logprob: float, top: TopLogprobs | None) -> dict[str, float]:
            names: dict[str, float] = {}
            for other, value in ((top or {}) | {token: logprob}).items():
                names.setdefault(_token_text(self._token_bytes(other)), _finite(value))
            return names

        pieces = [self._token_bytes(token) for token in tokens]
        rows = zip(tokens, logprobs, tops or [None] * len(tokens), strict=True)
        return {
            "tokens": [_token_text(piece) for piece in pieces],
            "token_logprobs": [None if value is None else _finite(value) for value in logprobs],
            "top_logprobs": [
                None if value is None else named(token, value, top) for token, value, top in rows
            ],
            "text_offset": _offsets(pieces, 0),
        }

    def _chat_logprobs(self, output: Output | Chunk, unlisted: bytearray) -> list[Json]:
        """Lists the tokens that wrote the content, each with the bytes that it wrote there."""

        def entry(piece: bytes, logprob: float) -> Json:
            return {"token": _token_text(piece), "logprob": _finite(logprob), "bytes": list(piece)}

        def take(length: int) -> bytes:
            piece = bytes(unlisted[:length])
            del unlisted[:length]
            return piece

        if output.text_lengths is None:  # from a server that is older than that field
            pieces = list(map(self._token_bytes, output.token_ids))
        else:
            unlisted += output.text.encode()
            pieces = list(map(take, output.text_lengths))
        tops = output.top_logprobs or [{}] * len(pieces)
        return [
            entry(piece, logprob) | {"top_logprobs": [entry(self._token_bytes(t), v) for t, v in top.items()]}
            for piece, logprob, top in zip(pieces, output.logprobs or [], tops, strict=True)
            if piece
        ]
