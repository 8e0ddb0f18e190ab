"""The OpenAI-compatible API, through the `openai` package."""

import json
import socket
import time

import openai
import pytest

import jkv
from jkv.protocol import openai_replies, openai_requests
from jkv.protocol.limits import MAX_MESSAGE_BYTES
from jkv.v1 import inference_pb2 as pb
from tests.fake_core import logprob
from tests.servers import SHARED_NAME as NAME
from tests.servers import SHARED_QUEUE, endless, fetch, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's view of /v1/completions


@pytest.fixture(scope="module")
def shared_client(shared):
    with openai.OpenAI(base_url=f"{shared.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def client(server, shared_client):
    return shared_client


def user(text):
    return [{"role": "user", "content": text}]


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    with pytest.raises(openai.NotFoundError, match=NAME):
        client.completions.create(model="other", prompt="a")


def test_completion_and_usage(client):
    prompt = "a long enough prefix, say:héllo;"
    first, second = (client.completions.create(model=NAME, prompt=prompt) for _ in range(2))
    assert (first.object, first.model) == ("text_completion", NAME)
    assert (first.choices[0].text, first.choices[0].finish_reason) == ("héllo", "stop")
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (33, 7, 40)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 32]
    default = client.completions.create(model=NAME, prompt="endless").choices[0]
    assert (len(default.text), default.finish_reason) == (16, "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["say:🙂 one;", "two"], "n": 2, "seed": -1},
        {"prompt": [[104, 105], [106]], "echo": True, "max_tokens": 3},
        {"prompt": "say:a END;", "stop": " END", "logprobs": 2},
        {"prompt": "é say:ü;", "echo": True, "logprobs": 1, "n": 2},
        {"prompt": ["a", "b"], "extra_body": {"beam_width": 2}, "max_tokens": 3},
    ],
)
def test_a_stream_adds_up_to_the_whole(client, fields):
    whole = client.completions.create(model=NAME, **fields)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = client.completions.create(model=NAME, stream=True, stream_options=options, **fields)
    assert not last.choices
    assert last.usage.total_tokens == events[-1].usage.total_tokens == whole.usage.total_tokens
    assert [choice.index for choice in whole.choices] == list(range(len(whole.choices)))
    for choice in whole.choices:
        parts = [event.choices[0] for event in events if event.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs or ():
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_echo_with_logprobs(client):
    choice = client.completions.create(model=NAME, prompt="é say:b;", echo=True, logprobs=2).choices[0]
    assert choice.text == "é say:b;b"
    assert choice.logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9", *" say:b;b", "<|im_end|>"]
    assert choice.logprobs.text_offset == [0, 1, *range(1, 10)]
    assert choice.logprobs.token_logprobs == [None, *map(logprob, [*choice.text.encode()[1:], 258])]
    assert choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.top_logprobs[3] == {"s": logprob(ord("s")), "t": logprob(ord("s")) - 1}
    assert (
        client.completions.create(model=NAME, prompt=[104, 105], echo=True, max_tokens=0).choices[0].text
        == "hi"
    )


def test_chat(client):
    fields = {"model": NAME, "logprobs": True, "top_logprobs": 2}
    messages = [{"role": "developer", "content": "Hi"}, *user([{"type": "text", "text": "say:é!;"}])]
    [choice] = client.chat.completions.create(messages=messages, **fields).choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "é!", "stop")
    entries = choice.logprobs.content
    assert [entry.bytes for entry in entries[:3]] == [[byte] for byte in "é!".encode()]
    assert (entries[2].token, entries[2].logprob) == ("!", logprob(33))
    assert [top.token for top in entries[2].top_logprobs] == ["!", '"']

    with client.chat.completions.stream(messages=messages, **fields) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", "é!")
    assert streamed.logprobs.model_dump() == choice.logprobs.model_dump()

    again = [*messages, choice.message.model_dump(), *user("more")]
    assert (
        client.chat.completions.create(
            model=NAME, messages=again, max_completion_tokens=1
        ).usage.completion_tokens
        == 1
    )


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "nested"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ([], 400, "object"),
        ({}, 400, "prompt"),
        ({"prompt": "\ud800"}, 400, "Unicode"),
        ({"prompt": ["a", [-1]], "stream": True}, 400, "token id -1"),
        ({"prompt": [259], "stream": True}, 400, "token id 259"),
        ({"prompt": ["a"] * (SHARED_QUEUE + 1)}, 400, "max_requests"),
        ({"prompt": [user("a")]}, 400, "chat/completions"),
        ({"prompt": "a", "temprature": 0}, 400, "'temperature'"),
        ({"prompt": "a", "stream": "yes"}, 400, "stream"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ({"prompt": "a", "response_format": {"type": "json_schema"}}, 400, "response_format"),
        ({"prompt": "a", "response_format": {"type": "json_object"}, "json_schema": {}}, 400, "combined"),
        ({"prompt": "a", "stream_options": {"include_obfuscation": True}}, 400, "not supported"),
        ({"messages": [{}] * 70_000}, 400, "too many"),
        ({"prompt": "<fail>"}, 500, "not finite"),
        ({"messages": []}, 400, "at least one"),
        ({"messages": ["a"]}, 400, "role"),
        ({"messages": user([{"type": "image_url"}])}, 400, "only text"),
        ({"messages": user("a"), "tools": [{}]}, 400, "tools[0] must be a function"),
        (
            {"messages": user("a"), "tools": [{"name": "f", "params": {"properties": {}}}]},
            400,
            "under 'params'",
        ),
        ({"messages": user("a"), "top_logprobs": 1}, 400, "needs logprobs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_openai_form(server, body, status, cause):
    path = "chat/completions" if isinstance(body, dict) and "messages" in body else "completions"
    got, text = fetch(f"{server.url}/v1/{path}", body)
    assert (got, cause in json.loads(text)["error"]["message"]) == (status, True), text


def test_unknown_routes(server):
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        got, text = fetch(server.url + path)
        assert (got, "error" in json.loads(text)) == (status, True)


def test_a_failure_in_mid_stream_reaches_the_client(client):
    with pytest.raises(openai.APIError, match="not finite"):
        list(client.completions.create(model=NAME, prompt="<fail>", stream=True))


def post(server, body, length=None):
    host, port = server.address("HTTP").split(":")
    connection = socket.create_connection((host, int(port)))
    head = f"POST /v1/completions HTTP/1.1\r\nhost: {host}\r\ncontent-length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with post(server, b"{", MAX_MESSAGE_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
def test_going_away_aborts_the_request(server, stream):
    with post(server, json.dumps({"prompt": "endless", "max_tokens": 10**6, "stream": stream}).encode()):
        wait_for(lambda: server.stats()["running"])
    wait_for(lambda: not server.stats()["running"])


def test_both_ports_share_one_bounded_queue(server, client):
    calls = [endless(server.stub) for _ in range(2)]
    refused = server.metrics().get("jkv_requests_total overloaded", 0)
    for stream in (False, True):  # both places in the engine are taken, so this needs its priority
        urgent = {"prompt": "say:a;", "stream": stream, "priority": -1}
        assert fetch(f"{server.url}/v1/completions", urgent)[0] == 200
    while len(calls) < SHARED_QUEUE:
        calls.append(server.stub.Generate.future(pb.GenerateRequest(prompt={"text": "endless"})))
    wait_for(lambda: server.metrics()["jkv_waiting"] == SHARED_QUEUE - 2)
    for stream in (False, True):
        with pytest.raises(openai.RateLimitError) as caught:
            client.completions.create(model=NAME, prompt="a", stream=stream)
        assert caught.value.response.headers["retry-after"]
    assert server.metrics()["jkv_requests_open"] == SHARED_QUEUE
    assert server.metrics()["jkv_requests_total overloaded"] == refused + 2
    for call in calls:
        call.cancel()


def test_latency_metrics(server, client):
    before, start = server.metrics(), time.monotonic()
    client.completions.create(model=NAME, prompt="timed", max_tokens=10, n=2)
    elapsed = time.monotonic() - start
    change = {key: value - before.get(key, 0) for key, value in server.metrics().items()}
    assert change["jkv_requests_total ok"] == change["jkv_time_to_first_token_seconds_count"] == 1
    assert change["jkv_time_between_tokens_seconds_count"] == 9
    first, rest = change["jkv_time_to_first_token_seconds_sum"], change["jkv_time_between_tokens_seconds_sum"]
    assert (
        first >= 0.002 and rest >= 9 * 0.002 and first + rest <= change["jkv_request_seconds_sum"] <= elapsed
    )
    assert change["jkv_request_seconds_count"] == change["jkv_queue_seconds_count"] == 1
    assert change["jkv_outputs_total length"] == 2


def test_prompts_stay_out_of_logs_and_metrics(server):
    for body in (
        {"prompt": "say:SECRET;"},
        {"prompt": "SECRET<fail>"},
        {"prompt": "SECRET", "regex": "(SECRET"},
    ):
        fetch(f"{server.url}/v1/completions?SECRET", body)
    assert "SECRET" not in server.log + fetch(f"{server.url}/metrics")[1]


def test_fields_are_renamed():
    schema = {"type": "array"}
    for response_format, expected in (
        ({"type": "text"}, None),
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}, schema),
    ):
        body = {
            "messages": user("a"),
            "response_format": response_format,
            "priority": -2,
            "user": "u",
            "n": None,
        }
        call = openai_requests.parse(openai_requests.CHAT, body | {"logit_bias": {"5": -100}, "top_k": 3})
        assert call.params.json_schema == expected
        assert (call.params.logit_bias, call.params.top_k, call.priority) == ({5: -100}, 3, -2)


@pytest.mark.parametrize("url", [openai_requests.COMPLETIONS, openai_requests.CHAT])
def test_json_never_holds_an_infinity(url):
    body = {"prompt": "a", "logprobs": 1} if url == openai_requests.COMPLETIONS else {"messages": user("a")}
    values = {"logprobs": [float("-inf")], "top_logprobs": [{2: float("nan")}]}
    output = jkv.Output(index=0, text="", token_ids=[1], finish_reason="length", **values)
    result = jkv.Result(prompt_token_ids=[0], outputs=[output])
    answer = openai_replies.ReplyWriter(
        openai_requests.parse(url, body), model="m", token_bytes=lambda i: b"%d" % i
    ).whole([result])
    assert json.dumps(answer, allow_nan=False).count("-9999") >= 2
