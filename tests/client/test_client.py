import inspect
import itertools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

import jkv
from jkv import SamplingParams
from jkv.client.replicas import Replica, Replicas
from jkv.client.routing import choose
from jkv.frontend.backend import ThreadBackend
from tests.fake_core import FakeCore, write_tokenizer
from tests.servers import ROOT, endless, serve, wait_for

SHORT = SamplingParams(max_tokens=3)
CHAT = [{"role": "user", "content": "say:hé;"}]
SIZE = {"delay": 0.002, "max_model_len": 10**6}


@pytest.fixture(scope="module")
def server():
    with serve("--max-requests", 32, **SIZE) as server:
        yield server


@pytest.fixture
def client(server):
    with jkv.Client(server.target) as client:
        yield client


@pytest.fixture
def llm(tmp_path):
    with jkv.LLM(ThreadBackend(FakeCore(write_tokenizer(tmp_path), max_model_len=10**6))) as llm:
        yield llm


@pytest.mark.parametrize("cls", [jkv.Client, jkv.AsyncClient])
def test_the_methods_are_those_of_the_embedded_engine(cls):
    def shape(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    for name, method in inspect.getmembers(jkv.LLM, inspect.isfunction):
        if name[0] != "_" and name != "owned_by":  # over gRPC, the API key is the owner
            assert shape(getattr(cls, name)) == shape(method), name


def test_results_equal_the_embedded_engines(client, llm):
    rich = SamplingParams(max_tokens=4, n=2, seed=0, logprobs=2, prompt_logprobs=1)
    for call in (
        lambda e: e.generate(["a", [1, 2]], [rich, SHORT]),
        lambda e: e.generate(iter(["b", "c"]), SHORT),
        lambda e: e.generate([]),
        lambda e: e.chat(CHAT, SamplingParams(cache_salt="chat")),
        lambda e: e.score("ab", ["cd", [5, 6]], logprobs=2),
        lambda e: e.score("ab", "c"),
        lambda e: (e.tokenize(CHAT), e.tokenize("é", add_special_tokens=False), e.detokenize([104, 258])),
        lambda e: list(e.stream("d", rich))[-1].result,
        lambda e: "".join(chunk.text for chunk in e.stream("say:héé;")),
        lambda e: (e.unpin(handle := e.pin("p" * 40, 60)), e.unpin(handle)),
        lambda e: e.stats()["pages_total"],
        lambda e: e.info() | {"options": e.info()["options"]["page_size"]},
    ):
        assert call(client) == call(llm)


def test_errors_equal_the_embedded_engines(client, llm):
    for kind, match, call in (
        (jkv.InvalidRequest, "prompt 1: the prompt is empty", lambda e: e.generate(["a", ""], SHORT)),
        (jkv.InvalidRequest, "SamplingParams", lambda e: e.generate(["a", "b"], [SHORT])),
        (jkv.InvalidRequest, "not a dict", lambda e: e.generate("a", {"max_tokens": 1})),
        (jkv.InvalidRequest, "not a bytes", lambda e: e.generate(b"a")),
        (jkv.InvalidRequest, "priority", lambda e: e.generate("a", priority=2**40)),
        (jkv.InvalidRequest, "chat takes", lambda e: e.chat("a")),
        (jkv.InvalidRequest, r"messages\[1\] needs text", lambda e: e.chat([*CHAT, {"role": "user"}])),
        (jkv.InvalidRequest, "needs text", lambda e: e.tokenize([{"role": "user", "content": None}])),
        (jkv.InvalidRequest, "token id -1", lambda e: next(e.stream([-1]))),
        (jkv.GenerationError, "not finite", lambda e: list(e.stream("<fail>"))),
    ):
        for engine in (client, llm):
            with pytest.raises(kind, match=match):
                call(engine)


def test_options_that_the_fake_core_does_not_show_are_sent(client, monkeypatch):
    sent, call = [], Replicas.call
    monkeypatch.setattr(Replicas, "call", lambda *args: sent.append(args[2]) or call(*args))
    client.chat(CHAT, priority=-1)
    list(client.generate_each(["say:a;"], priority=2))
    client.score("a", "b", priority=3, cache_salt="salt")
    client.tokenize("a", add_special_tokens=False)
    assert [request.priority for request in sent[:3]] == [-1, 2, 3] and sent[2].cache_salt == "salt"
    assert sent[3].HasField("add_special_tokens") and not sent[3].add_special_tokens


def test_an_endless_iterator_is_read_as_results_leave(server):
    read = []
    prompts = (read.append(i) or (f"say:{i};" if i != 2 else "") for i in itertools.count())
    with jkv.Client(server.target, max_in_flight=4) as client:
        results = {}
        for index, result in itertools.islice(client.generate_each(prompts), 40):
            assert len(read) <= len(results) + 4
            results[index] = result
    assert isinstance(results.pop(2), jkv.InvalidRequest)
    assert all(result.outputs[0].text == str(index) for index, result in results.items())


def test_a_full_queue_is_waited_out(server, client):
    slow = SamplingParams(max_tokens=50)
    with jkv.Client(server.target, max_in_flight=80) as eager:
        assert len(eager.generate(["x"] * 80, slow)) == 80
    streams = [client.stream("endless") for _ in range(32)]
    assert all(map(next, streams))
    with jkv.Client(server.target, retry_seconds=0.1) as hasty, pytest.raises(jkv.Overloaded):
        hasty.generate("x", SHORT)
    del streams  # which aborts them
    wait_for(lambda: not server.stats()["running"])


def test_by_default_no_more_is_sent_than_the_server_accepts(server):
    with jkv.Client(server.target, retry_seconds=0) as client:
        assert len(client.generate(["x"] * 80, SamplingParams(max_tokens=50))) == 80


def test_a_full_replica_is_passed_over(server):
    with serve("--max-requests", 1, **SIZE) as full:
        next(stream := endless(full.stub))
        with jkv.Client([full.target, server.target], retry_seconds=0) as client:
            for prompt in (f"say:{i};" for i in range(24)):
                assert client.generate(prompt)[0].outputs == list(client.stream(prompt))[-1].result.outputs
        stream.cancel()


@pytest.mark.parametrize(
    ("method", "code"), [("Generate", "UNKNOWN"), ("GetModelInfo", "UNKNOWN"), ("GetModelInfo", "INTERNAL")]
)
def test_a_failing_proxy_is_passed_over(server, method, code):
    failed = []

    class Proxy(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(request, context):
                if details.method.endswith(method):
                    failed.append(request)
                    context.abort(grpc.StatusCode[code], "no upstream")
                return server.channel.unary_unary(details.method)(request)

            return grpc.unary_unary_rpc_method_handler(forward)

    proxy = grpc.server(ThreadPoolExecutor(2), [Proxy()])
    address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
    proxy.start()
    try:
        with jkv.Client([address, server.target]) as client:
            assert len(client.generate([f"proxied {i}" for i in range(24)], SHORT)) == 24 and failed
    finally:
        proxy.stop(None).wait()


def test_closing_ends_calls_in_progress(server, client):
    with ThreadPoolExecutor() as threads:
        call = threads.submit(client.generate, "endless")
        wait_for(lambda: server.stats()["running"])
        client.close()
        assert isinstance(call.exception(), jkv.Unavailable)
    with pytest.raises(jkv.Unavailable, match="closed"):
        client.info()
    wait_for(lambda: not server.stats()["running"])


def test_replicas_share_work_by_prefix_and_cover_for_each_other(server):
    with serve(**SIZE) as other, jkv.Client([server.target, other.target]) as client:
        steps = other.stats()["steps"]
        for family in "abcdefghijklmnopqrstuvwxyz":
            cached = [client.generate(f"{family}, " * 100 + tail, SHORT)[0].cached_tokens for tail in "123"]
            assert cached == [0, 288, 288]
        assert steps < other.stats()["steps"] < steps + 26 * 3 * 3
        handle = client.pin("p" * 40, 60)
        assert (other.stats()["pins"], client.stats()["pins"], client.unpin(handle)) == (1, 2, True)

        finished = client.generate_each(f"say:{i:20};" for i in range(200))
        results = dict([next(finished)])
        other.kill()
        results |= finished
        assert {i: int(result.outputs[0].text) for i, result in results.items()} == {i: i for i in range(200)}

        alone = jkv.Client(other.target, retry_seconds=0.1)
        with alone, pytest.raises(jkv.Unavailable, match=other.target):
            alone.generate("a")
        with serve("--port", other.target.split(":")[1], max_model_len=99):

            def refused():
                try:
                    client.info()
                except jkv.InvalidConfig as error:
                    return str(error)

            assert "max_model_len differ" in wait_for(refused)


def test_a_draining_replica_finishes_its_stream_and_gets_no_more(server, caplog):
    with serve(**SIZE) as other, jkv.Client(other.target) as early:
        next(stream := early.stream("endless"))
        other.process.terminate()
        other.wait_for_log("draining")
        with jkv.Client([server.target, other.target], retry_seconds=0) as client:
            assert len(client.generate(list("abcdefghijklmnop"), SHORT)) == 16
        assert next(stream) and caplog.text.count("not ready") == 1
        other.kill()
        with pytest.raises(jkv.Unavailable):
            list(stream)


def test_one_common_prefix_does_not_leave_replicas_idle():
    up = [Replica(f"host{i}:1", None) for i in range(8)]
    for _ in range(800):
        choose(up, b"system prompt").load += 1
    assert min(replica.load for replica in up) > 90
    idle = [Replica(f"host{i}:1", None) for i in range(8)]
    prefixes = [random.Random(i).randbytes(8) for i in range(200)]
    assert all(choose(idle, p) in (idle[0], choose(idle[1:], p)) for p in prefixes)


def test_async_client_in_a_process_without_jax(server):
    script = f"""
import asyncio, sys, jkv

async def main():
    async with jkv.AsyncClient({server.target!r}) as client:
        each = {{i: r.outputs[0].text async for i, r in client.generate_each(["say:a;", "say:b;"])}}
        assert each == {{0: "a", 1: "b"}}
        assert "".join([chunk.text async for chunk in client.stream("say:cd;")]) == "cd"
        call = asyncio.create_task(client.generate("endless"))
        while not (await client.stats())["running"]:
            await asyncio.sleep(0.01)
        call.cancel()
        while (await client.stats())["running"]:
            await asyncio.sleep(0.01)

asyncio.run(main())
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=180)


def test_a_fork_is_fine_before_the_first_call_and_refused_after(server):
    script = f"""
import asyncio, os, signal, jkv

def in_child(call):
    if not (pid := os.fork()):
        signal.alarm(60)
        try:
            with client:
                print(call()[0].outputs[0].text, flush=True)
        except jkv.InvalidConfig as error:
            print("forked" in str(error), flush=True)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

client = jkv.Client({server.target!r})
in_child(lambda: client.generate("say:early;"))
client.info()
in_child(lambda: client.generate("say:late;"))
in_child(lambda: asyncio.run(jkv.AsyncClient({server.target!r}).generate("say:new;")))
print(client.generate("say:parent;")[0].outputs[0].text)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True, timeout=180)
    assert printed.split() == ["early", "True", "True", "parent"]


def test_mutual_tls_and_api_keys(tmp_path, monkeypatch):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    ca, cert, key, keys = (tmp_path / name for name in ("ca", "cert", "key", "keys"))
    authority.cert_pem.write_to_path(ca)
    leaf.cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)
    keys.write_text("right")
    mutual = {"tls_ca": ca, "tls_cert": cert, "tls_key": key}
    with serve(
        "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca, "--api-keys-file", keys
    ) as server:

        def ask(**options):
            with jkv.Client(server.target, retry_seconds=0, **options) as client:
                return client.generate("say:ok;")[0].outputs[0].text

        assert ask(api_key="right", **mutual) == "ok"
        with pytest.raises(jkv.InvalidConfig, match="key is not valid"):
            ask(api_key="wrong", **mutual)
        monkeypatch.setenv("JKV_API_KEY", "right\n")
        assert ask(**mutual) == "ok"
        for options in ({}, {"tls_ca": ca}, {"tls_cert": cert, "tls_key": key}):
            with pytest.raises(jkv.Unavailable):
                ask(**options)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"servers": []}, "at least one"),
        ({"servers": "http://localhost:1"}, "HOST:PORT"),
        ({"api_key": "a\nb"}, "printable"),
        ({"tls_ca": __file__}, "PEM"),
        ({"tls_cert": __file__, "tls_key": __file__}, "PEM"),
        ({"tls_key": __file__}, "go together"),
        ({"retry_second": 1}, "retry_seconds"),
    ],
)
def test_bad_options_are_refused_before_connecting(options, match):
    with pytest.raises(jkv.InvalidConfig, match=match):
        jkv.Client(**options)
