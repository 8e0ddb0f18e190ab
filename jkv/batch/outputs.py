"""The rows of a job's JSONL output, in jkv's format and in OpenAI's."""

import dataclasses
import json
from typing import Any, NamedTuple

from jkv.batch.requests import RowRequest
from jkv.batch.rows import Json, Row
from jkv.errors import Error
from jkv.protocol.openai_replies import ReplyWriter
from jkv.protocol.statuses import status_of
from jkv.results import Output, Result

_SCORES = ("prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs")
_OWN_ANSWER = ("outputs", "usage", "truncated_tokens", *_SCORES)
_OPENAI_ANSWER = ("response", "error", "truncated_tokens")
OPTIONAL_PARTS = ("tool_calls", "reasoning")  # of a `Sample`
OWN_KEYS = ("id", "line", "error", *_OWN_ANSWER)
OPENAI_KEYS = ("id", "line", "custom_id", *_OPENAI_ANSWER)


class Sample(NamedTuple):
    text: str
    finish_reason: str
    tool_calls: list[Json]
    reasoning: str | None


class Outcome(NamedTuple):
    """What tables and summaries need of an output row, whichever format it has."""

    samples: list[Sample]
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    error: Json | None = None


def tokens_needing_bytes(request: RowRequest, results: list[Result]) -> set[int]:
    """The tokens whose bytes the answer shows."""
    tokens: set[int] = set()
    for result in results if request.call else ():
        if request.call and (request.call.echo or result.prompt_logprobs):
            tokens.update(result.prompt_token_ids, *filter(None, result.prompt_top_logprobs or ()))
        for output in result.outputs:
            if output.logprobs is not None:
                tokens.update(output.token_ids, *output.top_logprobs or ())
    return tokens


def answer(
    row: Row, request: RowRequest, results: list[Result], model: str, bytes_by_token: dict[int, bytes]
) -> Json:
    cut = sum(result.truncated_tokens for result in results)
    truncation = {"truncated_tokens": cut} if cut else {}
    if request.call:
        body = ReplyWriter(request.call, model=model, token_bytes=bytes_by_token.__getitem__).whole(results)
        response = {"status_code": 200, "request_id": request.call.id, "body": body}
        return _head(row) | {"response": response, "error": None} | truncation
    [result] = results
    return _head(row) | {
        "outputs": list(map(_sample, result.outputs)),
        "usage": _non_null_fields(result.usage, *result.usage.__slots__),
        **truncation,
        **(_non_null_fields(result, *_SCORES) if result.prompt_logprobs else {}),
    }


def failure(row: Row, error: Error) -> Json:
    details = {"code": status_of(error).code, "message": str(error), "retryable": error.retryable}
    return _head(row) | ({"response": None} if row.openai else {}) | {"line": row.line, "error": details}


def relabelled(answered: Json, row: Row) -> Json:
    """An earlier answer, with the id and columns that its row has now."""
    keys = _OPENAI_ANSWER if row.openai else _OWN_ANSWER
    return _head(row) | {key: answered[key] for key in keys if key in answered}


def answered_id(output: Any) -> str | int | None:
    """The id of an output row that holds an answer."""
    match output:
        case {"custom_id": id, "response": dict(), "error": None} | {"id": id, "outputs": list()}:
            return id
    return None


def outcome(output: Json) -> Outcome:
    if error := output.get("error"):
        return Outcome([], error=error)
    if "outputs" in output:
        samples = [
            Sample(each["text"], each["finish_reason"], each.get("tool_calls", []), each.get("reasoning"))
            for each in output["outputs"]
        ]
        usage = output["usage"]
        return Outcome(samples, usage["prompt_tokens"], usage["completion_tokens"], usage["cached_tokens"])
    body = output["response"]["body"]
    usage, samples = body["usage"], list(map(_from_choice, body["choices"]))
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Outcome(samples, usage["prompt_tokens"], usage["completion_tokens"], cached)


def encode(output: Json) -> bytes:
    """Encodes a row as a line of ASCII JSON, which any reader can decode. NaN and infinity become null."""
    try:
        text = json.dumps(output, allow_nan=False)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(output), parse_constant=lambda name: None))
    return text.encode() + b"\n"


def decode(text: bytes) -> Any:
    """None for a line that is damaged or half written."""
    try:
        return json.loads(text) if text.endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None


def _head(row: Row) -> Json:
    ids = {"id": f"batch_req_{row.line}", "custom_id": row.id} if row.openai else {"id": row.id}
    return ids | row.carried


def _sample(output: Output) -> Json:
    names = "index", "text", "token_ids", "finish_reason", "logprobs", "top_logprobs", "reasoning"
    calls = {"tool_calls": list(map(dataclasses.asdict, output.tool_calls))} if output.tool_calls else {}
    return _non_null_fields(output, *names) | calls


def _from_choice(choice: Json) -> Sample:
    message = choice.get("message") or {"content": choice["text"]}
    calls = [{"id": call["id"], **call["function"]} for call in message.get("tool_calls") or ()]
    if "function_call" in message:  # OpenAI's older form
        calls.append(message["function_call"])
    return Sample(message["content"] or "", choice["finish_reason"], calls, message.get("reasoning"))


def _non_null_fields(record: Any, *names: str) -> Json:
    return {name: value for name in names if (value := getattr(record, name)) is not None}
