"""The client, for asyncio."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import grpc
from google.protobuf.json_format import MessageToDict

from jkv.client.options import ClientOptions
from jkv.client.replicas import Replica, Replicas
from jkv.errors import Error, InvalidConfig, InvalidRequest, Unavailable
from jkv.frontend.requests import MAX_PRIORITY, as_list, is_chat
from jkv.params import SamplingParams
from jkv.protocol import protobuf
from jkv.protocol.limits import MAX_CONTINUATIONS
from jkv.protocol.protobuf import Prompt
from jkv.results import Chunk, Result
from jkv.text.chat import Message
from jkv.v1 import inference_pb2 as pb

T = TypeVar("T")
Params = SamplingParams | Iterable[SamplingParams] | None
Continuation = str | Sequence[int]

# Prompts that agree this far go to one replica. A shorter shared prefix costs little to compute twice.
_PREFIX_CHARACTERS, _PREFIX_TOKENS = 256, 64
_AVERAGED_STATS = ("acceptance_rate", "tokens_per_step", "kv_bytes_per_token")


class AsyncClient:
    """`Client` with async methods, for one event loop. Cancelling a call aborts it."""

    def __init__(
        self, servers: str | Sequence[str] = "127.0.0.1:50051", *, api_key: str | None = None, **options: Any
    ) -> None:
        """Connects on first use. `api_key` defaults to JKV_API_KEY; `options` are in docs/batch.md."""
        self._replicas = Replicas(servers, api_key, ClientOptions(**options))

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None, *, priority: int = 0
    ) -> list[Result]:
        """One result for each prompt, in order; a list even for one. The first failure aborts the rest."""
        requests = list(pairs(as_list(prompts), params))
        results: dict[int, Result] = {}
        work = (self._attempt(*each, priority) for each in requests)
        async with contextlib.aclosing(as_finished(work, self._replicas.max_in_flight)) as finished:
            async for index, result in finished:
                if isinstance(result, InvalidRequest) and len(requests) > 1:
                    raise InvalidRequest(f"prompt {index}: {result}")
                if isinstance(result, Error):
                    raise result
                results[index] = result
        return [results[index] for index in range(len(requests))]

    def generate_each(
        self, prompts: Iterable[Prompt], params: Params = None, *, priority: int = 0
    ) -> AsyncGenerator[tuple[int, Result | Error], None]:
        """Yields each prompt's index with its result or its error, as they finish. It reads lazily."""
        work = (self._attempt(*each, priority) for each in pairs(prompts, params))
        return as_finished(work, self._replicas.max_in_flight)

    async def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        priority: int = 0,
    ) -> list[Result]:
        """The assistant's reply to one conversation, or to each of several."""
        conversations = as_list(messages)
        if not conversations or not all(map(is_chat, conversations)):
            raise InvalidRequest("chat takes a list of messages with a role and content, or several lists")
        return await self.generate(conversations, params, priority=priority)

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, priority: int = 0
    ) -> AsyncGenerator[Chunk, None]:
        """Yields output as it is made. It moves to another replica only before the first chunk."""
        request, joiner = pb.GenerateStreamRequest(**_fields(prompt, params, priority)), protobuf.Joiner()
        async with self._replicas.stream(request, _prefix(request.prompt)) as (message, read):
            while message is not grpc.aio.EOF:
                for chunk in joiner.chunks(message.result):
                    yield chunk
                message = await read()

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
        checked = SamplingParams(logprobs=logprobs or 0, cache_salt=cache_salt)
        fields = _fields(prompt, checked, priority)
        del fields["params"]
        tails, results = list(map(_continuation, as_list(continuations))), list[Result]()
        for start in range(0, len(tails), MAX_CONTINUATIONS):
            part = tails[start : start + MAX_CONTINUATIONS]
            request = pb.ScoreRequest(
                **fields, continuations=part, logprobs=checked.logprobs, cache_salt=cache_salt
            )
            reply = await self._replicas.call("Score", request, _prefix(request.prompt))
            results += [protobuf.result_from_proto(score.result) for score in reply.scores]
        return results

    async def tokenize(
        self, prompt: str | Sequence[Message], *, add_special_tokens: bool = True
    ) -> list[int]:
        """The ids that `generate` would run. `add_special_tokens` applies to text only."""
        request = pb.TokenizeRequest(prompt=_prompt(prompt), add_special_tokens=add_special_tokens)
        return list((await self._replicas.call("Tokenize", request)).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        if not (message := _prompt(token_ids)).HasField("token_ids"):
            raise InvalidRequest("token_ids must be a list of integer token ids")
        request = pb.DetokenizeRequest(token_ids=message.token_ids.ids)
        return (await self._replicas.call("Detokenize", request)).text

    async def pin(self, prefix: Prompt, seconds: float, *, cache_salt: str = "") -> str:
        """Keeps a prefix cached for a time on every replica that is up. Returns a handle for `unpin`."""
        try:
            request = pb.PinPrefixRequest(prompt=_prompt(prefix), seconds=seconds, cache_salt=cache_salt)
        except (TypeError, UnicodeError):
            raise InvalidRequest("seconds must be a number, and cache_salt text") from None
        return ",".join(reply.pin_id for reply in await self._everywhere("PinPrefix", request))

    async def unpin(self, handle: str) -> bool:
        """Lets a pinned prefix be evicted. False if the pin is unknown or has expired."""
        replies = []
        for pin_id in handle.split(","):
            replies += await self._everywhere("UnpinPrefix", pb.UnpinPrefixRequest(pin_id=pin_id))
        return any(reply.released for reply in replies)

    async def stats(self) -> dict[str, Any]:
        """The engines' counters, summed over the replicas that are up; ratios are averaged."""
        replies = await self._everywhere("GetStats", pb.GetStatsRequest())
        return {
            name: _number(
                sum(reply.stats.get(name, 0) for reply in replies)
                / (len(replies) if name in _AVERAGED_STATS else 1)
            )
            for name in sorted(replies[0].stats)
        }

    async def info(self) -> dict[str, Any]:
        """The model, its limits, the device and the options in force, without the server's paths."""
        info = await self._replicas.call("GetModelInfo", pb.GetModelInfoRequest())
        names = "model", "vocab_size", "max_model_len", "has_chat_template", "device", "fingerprint"
        return {name: getattr(info, name) for name in names} | {
            "eos_token_ids": list(info.eos_token_ids),
            "kernels": dict(info.kernels),
            "options": {name: _number(value) for name, value in MessageToDict(info.options).items()},
        }

    async def close(self) -> None:
        """Closes the connections. Calls in progress raise `Unavailable`."""
        await self._replicas.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _attempt(self, prompt: Prompt, params: SamplingParams | None, priority: int) -> Result | Error:
        """A wrong key or a wrong replica is no one prompt's failure, so it is raised."""
        try:
            request = pb.GenerateRequest(**_fields(prompt, params, priority))
            reply = await self._replicas.call("Generate", request, _prefix(request.prompt))
        except InvalidConfig:
            raise
        except Error as error:
            return error
        return protobuf.result_from_proto(reply.result)

    async def _everywhere(self, method: str, request: Any) -> list[Any]:
        """The replies of all replicas that are up. One that dies meanwhile is left out."""

        async def attempt(up: list[Replica]) -> list[Any]:
            calls = (self._replicas.call_on(replica, method, request) for replica in up)
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            replies = [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
            for outcome in outcomes:
                if isinstance(outcome, BaseException) and not (replies and isinstance(outcome, Unavailable)):
                    raise outcome
            return replies

        # A full pin quota on one replica must not make the others pin again.
        return await self._replicas.retry(attempt, Unavailable)


async def as_finished(work: Iterable[Awaitable[T]], limit: int) -> AsyncGenerator[tuple[int, T], None]:
    """Runs up to `limit` at a time, and yields their indices and values. Closing it cancels the rest."""
    waiting, running = enumerate(work), dict[asyncio.Future[T], int]()
    done: asyncio.Queue[asyncio.Future[T]] = asyncio.Queue()
    try:
        while True:
            for index, awaitable in itertools.islice(waiting, limit - len(running)):
                task: asyncio.Future[T] = asyncio.ensure_future(awaitable)
                running[task] = index
                task.add_done_callback(done.put_nowait)
            if not running:
                return
            task = await done.get()
            yield running.pop(task), task.result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def pairs(prompts: Iterable[Prompt], params: Params) -> Iterator[tuple[Prompt, SamplingParams | None]]:
    """Each prompt with its parameters, lazily."""
    if isinstance(prompts, str):
        prompts = [prompts]
    if isinstance(params, SamplingParams | dict) or not isinstance(params, Iterable):
        yield from zip(prompts, itertools.repeat(params))
        return
    missing: Any = object()
    for pair in itertools.zip_longest(prompts, params, fillvalue=missing):
        if pair[0] is missing or pair[1] is missing:
            raise InvalidRequest("there must be as many SamplingParams as prompts")
        yield pair


def _prompt(prompt: Any) -> pb.Prompt:
    if isinstance(prompt, bytes | dict | set):
        raise InvalidRequest(f"a prompt is text, token ids or messages, not a {type(prompt).__name__}")
    return protobuf.prompt_to_proto(list(map(_joined, prompt)) if is_chat(prompt) else prompt)


def _joined(message: Any) -> Any:
    """The wire has no content parts, so text parts are joined here as a chat template would get them."""
    match message:
        case {"content": [*parts]}:
            texts = [
                part.get("text") for part in parts if isinstance(part, dict) and part.get("type") == "text"
            ]
            if len(texts) < len(parts) or not all(isinstance(text, str) for text in texts):
                raise InvalidRequest("a message has a content part that is not text")
            return {**message, "content": "\n".join(map(str, texts))}
    return message


def _continuation(continuation: Continuation) -> pb.Continuation:
    message = _prompt(continuation)
    if (kind := message.WhichOneof("kind")) == "chat":
        raise InvalidRequest("a continuation is text or token ids")
    return pb.Continuation(**{kind: getattr(message, kind)})


def _fields(prompt: Prompt, params: SamplingParams | None, priority: int) -> dict[str, Any]:
    """What every generating request holds. The server judges all that the wire can carry."""
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequest(f"params must be a SamplingParams, not a {type(params).__name__}")
    if not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
        raise InvalidRequest(f"priority must be an integer within ±{MAX_PRIORITY}")
    message = params and protobuf.params_to_proto(params)
    return {"prompt": _prompt(prompt), "params": message, "priority": int(priority)}


def _prefix(prompt: pb.Prompt) -> bytes:
    if prompt.HasField("token_ids"):
        return repr(prompt.token_ids.ids[:_PREFIX_TOKENS]).encode()
    text = prompt.text or "".join(turn.content[:_PREFIX_CHARACTERS] for turn in prompt.chat.messages)
    return text[:_PREFIX_CHARACTERS].encode()


def _number(value: Any) -> Any:
    """The wire has only floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
