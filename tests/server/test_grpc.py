"""The gRPC service through plain generated stubs, against the embedded engine on the same fake core."""

import queue
import threading

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import jkv
from jkv.frontend.backend import ThreadBackend
from jkv.protocol import protobuf, statuses
from jkv.protocol.limits import MAX_MESSAGE_BYTES
from jkv.server.rpc.utilities import _without_paths
from jkv.v1 import inference_pb2 as pb
from jkv.v1.inference_pb2_grpc import InferenceServiceStub
from tests.fake_core import FakeCore, logprob, write_tokenizer
from tests.servers import SHARED_NAME, SHARED_QUEUE, endless, failure, wait_for

Code = grpc.StatusCode


def request(text, kind=pb.GenerateRequest, id="", priority=0, **params):
    return kind(prompt={"text": text}, params=params, id=id, priority=priority)


def joined(pieces):
    *early, result = map(protobuf.Joiner().add, pieces)
    assert not any(early)
    return result


def in_engine(server):
    stats = server.stats()
    return stats["running"] + stats["waiting"]


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        ("say:héllo 🙂;", {"logprobs": 2, "prompt_logprobs": 1}),
        ([5, 6, 7], {"n": 3, "seed": 0, "max_tokens": 5, "logprobs": 0}),
        ([{"role": "user", "content": "say:a END b;"}], {"stop": " END"}),
        ("beams", {"beam_width": 3, "max_tokens": 4, "length_penalty": 0.5}),
        ("score only", {"max_tokens": 0, "prompt_logprobs": 0, "logprobs": 1}),
        ("extreme", {"max_tokens": 2, "top_k": 2**62, "seed": 2**64 - 1, "temperature": 1e-300}),
    ],
)
def test_every_call_gives_the_embedded_result(server, tmp_path, prompt, fields):
    def message(kind):
        params = jkv.SamplingParams(**fields, cache_salt=kind.__name__)
        return kind(
            prompt=protobuf.prompt_to_proto(prompt), params=protobuf.params_to_proto(params), id="mine"
        )

    with jkv.LLM(ThreadBackend(FakeCore(write_tokenizer(tmp_path)))) as llm:
        [expected] = llm.generate([prompt], jkv.SamplingParams(**fields))
    unary = server.stub.Generate(message(pb.GenerateRequest)).result
    assert protobuf.result_from_proto(unary) == expected
    assert (unary.usage.prompt_tokens, unary.usage.completion_tokens) == (
        expected.usage.prompt_tokens,
        expected.usage.completion_tokens,
    )
    assert joined(r.result for r in server.stub.GenerateStream(message(pb.GenerateStreamRequest))) == expected
    [answer] = server.stub.GenerateBatch(iter([message(pb.GenerateBatchRequest)]))
    assert (answer.id, joined([answer.result])) == ("mine", expected)


def test_zero_is_not_unset(server):
    def text(**params):
        return server.stub.Generate(request("zero", **params)).result.outputs[0].text

    assert text(max_tokens=0) == ""
    assert text(max_tokens=8, seed=0) != text(max_tokens=8)
    assert "top_p" in failure(Code.INVALID_ARGUMENT, text, top_p=0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "prompt needs"),
        ({"prompt": {"text": ""}}, "empty"),
        ({"prompt": {"chat": {}}}, "empty"),
        ({"prompt": {"token_ids": {"ids": [-1]}}}, "token id -1"),
        ({"prompt": {"token_ids": {"ids": [259]}}}, "token id 259"),
        ({"prompt": {"token_ids": {"ids": bytes(10**6 + 1)}}}, "max_model_len"),
        ({"prompt": {"chat": {"messages": [pb.ChatMessage()] * 70_000}}}, "too many"),
        ({"params": {"temperature": float("nan")}}, "temperature"),
        ({"params": {"max_tokens": -1}}, "max_tokens"),
        ({"params": {"n": 129}}, "128"),
        ({"params": {"logit_bias": {259: 1}}}, "logit_bias"),
        ({"params": {"beam_width": 2, "regex": "a"}}, "regex"),
        ({"params": {"json_schema": '{"items":' * 200 + "{}" + "}" * 200}}, "json_schema"),
        ({"params": {"regex": "(" + "🙂" * 5000}}, "regex"),
        ({"prompt": {"text": "a"}, "id": "x" * 257}, "256"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_succeeds(server, fields, cause):
    bad = pb.GenerateRequest(**({"prompt": {"text": "a"}} if "params" in fields else {}) | fields)
    assert cause in failure(Code.INVALID_ARGUMENT, server.stub.Generate, bad)
    assert server.stub.Generate(request("say:ok;")).result.outputs[0].text == "ok"


def test_an_oversized_message_is_refused(server):
    details = failure(Code.RESOURCE_EXHAUSTED, server.stub.Generate, request("a" * MAX_MESSAGE_BYTES))
    assert not statuses.error_from_status(Code.RESOURCE_EXHAUSTED, details).retryable


def test_streaming_calls_split_a_reply_over_4_mib(server):
    text, params = "a" * 22_000, {"max_tokens": 1, "prompt_logprobs": 20}
    for pieces in (
        server.stub.GenerateStream(request(text, pb.GenerateStreamRequest, **params)),
        server.stub.GenerateBatch(iter([request(text, pb.GenerateBatchRequest, **params)])),
    ):
        whole = pb.Result.FromString(b"".join(piece.result.SerializeToString() for piece in pieces))
        assert whole.ByteSize() > 4 * 2**20
        assert len(whole.prompt_top_logprobs.positions) + 1 == whole.usage.prompt_tokens == len(text)


def test_a_silent_call_survives_keepalive_pings(server):
    options = {
        "grpc.keepalive_time_ms": 100,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.enable_retries": 0,
    }
    with grpc.insecure_channel(server.target, list(options.items())) as channel:
        result = InferenceServiceStub(channel).Generate(request("quiet", max_tokens=1000)).result
    assert result.usage.completion_tokens == 1000


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "GenerateBatch"])
@pytest.mark.parametrize("way", ["cancel", "deadline", "disconnect"])
def test_every_way_out_aborts_the_request(server, method, way):
    message, aborts = request("endless", getattr(pb, f"{method}Request")), server.stats()["aborts"]
    timeout = 0.2 if way == "deadline" else None
    with grpc.insecure_channel(server.target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        function = getattr(InferenceServiceStub(channel), method)
        start = function.future if method == "Generate" else function
        while True:
            call = start(iter([message]) if method == "GenerateBatch" else message, timeout=timeout)
            if not timeout:
                wait_for(lambda: in_engine(server))
                break
            assert call.code() == Code.DEADLINE_EXCEEDED
            wait_for(lambda: not in_engine(server))
            if server.stats()["aborts"] > aborts or timeout > 30:
                break
            timeout *= 2  # on a slow machine, it passed before the request arrived
        if way == "cancel":
            call.cancel()
        elif way == "disconnect":
            channel.close()
        wait_for(lambda: server.stats()["aborts"] > aborts and not in_engine(server))


def test_requests_may_share_an_id_and_reuse_it_at_once(server):
    twins = [endless(server.stub, id="twin") for _ in range(2)]
    twins[0].cancel()
    assert server.stub.Generate(request("say:again;", id="twin")).result.outputs[0].text == "again"
    assert next(twins[1]).result.outputs[0].text
    twins[1].cancel()


def test_abort_ends_exactly_the_requests_with_that_id(server):
    stream, other = endless(server.stub, id="a"), endless(server.stub, id="b")
    unary = server.stub.Generate.future(request("queued", id="a"))
    wait_for(lambda: in_engine(server) == 3)
    assert server.stub.Abort(pb.AbortRequest(id="a")).aborted == 2
    assert "aborted" in failure(Code.CANCELLED, list, stream)
    assert unary.code() == Code.CANCELLED
    wait_for(lambda: in_engine(server) == 1)
    assert server.stub.Abort(pb.AbortRequest(id="a")).aborted == 0
    failure(Code.INVALID_ARGUMENT, server.stub.Abort, pb.AbortRequest())
    assert other.cancel()


def test_priority_jumps_the_queue(server):
    running = [endless(server.stub) for _ in range(2)]
    ordinary = server.stub.Generate.future(request("say:late;"))
    wait_for(lambda: in_engine(server) == 3)
    assert (
        server.stub.Generate(request("say:urgent;", priority=-1), timeout=60).result.outputs[0].text
        == "urgent"
    )
    assert not ordinary.done()
    for call in running:
        call.cancel()
    assert ordinary.result().result.outputs[0].text == "late"


def test_a_full_queue_refuses_at_once(server):
    calls = [server.stub.Generate.future(request("endless")) for _ in range(SHARED_QUEUE)]
    wait_for(lambda: in_engine(server) == SHARED_QUEUE)
    assert "queue is full" in failure(Code.RESOURCE_EXHAUSTED, server.stub.Generate, request("say:a;"))
    [answer] = server.stub.GenerateBatch(iter([request("say:a;", pb.GenerateBatchRequest)]))
    assert (answer.error.code, answer.error.retryable) == (Code.RESOURCE_EXHAUSTED.value[0], True)
    for call in calls:
        call.cancel()


def test_a_stalled_reader_slows_nobody_and_gets_its_tokens_merged(server):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(server.target, options) as channel:
        message = request("stalled", pb.GenerateStreamRequest, max_tokens=600, logprobs=20, n=2)
        stream = InferenceServiceStub(channel).GenerateStream(message)
        pieces = [next(stream).result]
        wait_for(lambda: not in_engine(server))  # the engine did not wait for the reader
        assert server.stub.Generate(request("say:ok;")).result.outputs[0].text == "ok"
        pieces += [response.result for response in stream]
    assert joined(pieces).usage.completion_tokens == 1200
    assert max(len(output.token_ids) for piece in pieces for output in piece.outputs) > 200


def test_a_batch_answers_as_requests_finish_with_an_error_per_item(server):
    texts = {"slow": "endless", "bad": "", "fails": "<fail>"} | {str(i): f"say:{i};" for i in range(30)}
    stream = server.stub.GenerateBatch(
        request(text, pb.GenerateBatchRequest, id) for id, text in texts.items()
    )
    answers = {answer.id: answer for answer in (next(stream) for _ in range(len(texts) - 1))}
    assert server.stub.Abort(pb.AbortRequest(id="slow")).aborted == 1
    [answers["slow"]] = stream
    assert all(answers[str(i)].result.outputs[0].text == str(i) for i in range(30))
    for id, code in (("bad", Code.INVALID_ARGUMENT), ("fails", Code.INTERNAL), ("slow", Code.CANCELLED)):
        assert (answers[id].error.code, answers[id].error.retryable) == (code.value[0], False)


def test_a_batch_that_outruns_the_server_is_held_back(server):
    sent, unsent = threading.Semaphore(0), queue.SimpleQueue()

    def flood():
        for _ in range(400):
            sent.release()
            yield request("endless", pb.GenerateBatchRequest, stop=["x" * 1000] * 64)
        unsent.put(None)

    with grpc.insecure_channel(server.target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        stream = InferenceServiceStub(channel).GenerateBatch(flood())
        wait_for(lambda: in_engine(server) == SHARED_QUEUE)
        while sent.acquire(timeout=0.5):
            pass
        assert unsent.empty() and in_engine(server) == SHARED_QUEUE and not stream.done()


def test_a_batch_waits_for_room_that_others_hold(server):
    others = [server.stub.Generate.future(request("endless", priority=1)) for _ in range(SHARED_QUEUE - 1)]
    wait_for(lambda: in_engine(server) == SHARED_QUEUE - 1)
    answers = list(server.stub.GenerateBatch(request("say:abc;", pb.GenerateBatchRequest) for _ in range(20)))
    assert [answer.result.outputs[0].text for answer in answers] == ["abc"] * 20
    for call in others:
        call.cancel()


def test_score(server):
    continuations = [{"text": "yes"}, {"token_ids": {"ids": [3]}}]
    scores = server.stub.Score(pb.ScoreRequest(prompt={"text": "Well? "}, continuations=continuations)).scores
    assert [list(score.token_ids) for score in scores] == [list(b"yes"), [3]]
    assert list(scores[0].logprobs) == [logprob(token) for token in b"yes"]
    assert scores[0].logprob == sum(scores[0].logprobs)
    assert not scores[0].HasField("result")
    for count in (0, 2):
        asked = pb.ScoreRequest(prompt={"text": "a"}, continuations=continuations, logprobs=count)
        [output] = protobuf.result_from_proto(server.stub.Score(asked).scores[0].result).outputs
        assert (output.text, [len(top) for top in output.top_logprobs or ()]) == (
            "yes",
            [2] * 3 if count else [],
        )
    for bad in ([], [{}], [{"text": "a"}] * 129):
        failure(
            Code.INVALID_ARGUMENT, server.stub.Score, pb.ScoreRequest(prompt={"text": "a"}, continuations=bad)
        )


def test_tokenize_and_detokenize(server):
    def tokenize(**prompt):
        return server.stub.Tokenize(pb.TokenizeRequest(prompt=prompt)).token_ids

    def detokenize(ids):
        return server.stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text

    assert tokenize(text="é") == list("é".encode())
    chat = tokenize(chat={"messages": [{"role": "user", "content": "Hi"}]})
    assert detokenize(chat) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    spelled = server.stub.Detokenize(pb.DetokenizeRequest(token_ids=[0xC3, 258], spell=True))
    assert spelled.token_bytes == [b"\xc3", b"<|im_end|>"]
    assert "at most" in failure(Code.INVALID_ARGUMENT, tokenize, text="a" * 2**20)
    assert "at most" in failure(Code.INVALID_ARGUMENT, detokenize, bytes(2**20))
    failure(Code.INVALID_ARGUMENT, tokenize, token_ids={"ids": [1]})
    failure(Code.INVALID_ARGUMENT, detokenize, [259])


def test_pin_and_unpin(server):
    pin = server.stub.PinPrefix(pb.PinPrefixRequest(prompt={"text": "p" * 40}, seconds=600, cache_salt="s"))
    assert pin.pinned_tokens == 32
    for salt, cached in (("s", True), ("other", False)):
        usage = server.stub.Generate(request("p" * 41, max_tokens=1, cache_salt=salt)).result.usage
        assert bool(usage.cached_tokens) == cached
    release = pb.UnpinPrefixRequest(pin_id=pin.pin_id)
    assert [server.stub.UnpinPrefix(release).released for _ in range(2)] == [True, False]
    failure(Code.INVALID_ARGUMENT, server.stub.PinPrefix, pb.PinPrefixRequest(prompt={"text": "p" * 40}))
    fills, too_much = (pb.PinPrefixRequest(prompt={"text": c * 4096}, seconds=600) for c in "ab")
    release.pin_id = server.stub.PinPrefix(fills).pin_id
    failure(Code.RESOURCE_EXHAUSTED, server.stub.PinPrefix, too_much)
    assert server.stub.UnpinPrefix(release).released


def test_model_info(server):
    info = server.stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.model, info.vocab_size, info.max_model_len, info.has_chat_template) == (
        SHARED_NAME,
        259,
        10**6,
        True,
    )
    assert info.options["max_num_seqs"] == 2
    assert info.limits.max_requests == info.limits.batch_window == SHARED_QUEUE


def test_reflection_describes_the_service(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    assert {"jkv.v1.InferenceService", "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol("jkv.v1.GenerateRequest").package == "jkv.v1"


def test_profiling_is_off_by_default(server):
    assert "--profile-dir" in failure(
        Code.INVALID_ARGUMENT, server.stub.Profile, pb.ProfileRequest(seconds=1)
    )


def test_model_info_names_no_path_of_the_server(tmp_path):
    options = jkv.EngineOptions(adapter=tmp_path, speculative_model="org/draft", disk_cache_dir=tmp_path)
    shown = _without_paths(options, options.model_dump(mode="json"))
    assert (shown["adapter"], shown["speculative_model"]) == (tmp_path.name, "org/draft")
    assert str(tmp_path) not in str(shown)
