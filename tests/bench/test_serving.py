import asyncio
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys

import pytest

import jkv
from jkv.bench import serving_limit
from jkv.bench.serving import Run, Timing, Workload, load_prompts, summarize
from jkv.bench.serving_targets import Piece, _pieces
from jkv.cli import main
from jkv.errors import Error
from jkv.options import EngineOptions
from jkv.results import Usage
from tests.fake_core import FakeCore, write_tokenizer
from tests.servers import PATIENCE, serve, wait_for


@pytest.fixture(scope="module")
def server():
    with serve("--http-port", 0, "--max-num-seqs", 4) as server:
        yield server


@pytest.fixture(params=["embedded", "grpc", "http"])
def where(request, server, tmp_path, tiny_llama, monkeypatch):
    if request.param != "embedded":
        return ["--server", server.target] if request.param == "grpc" else ["--url", f"{server.url}/v1"]
    monkeypatch.setattr("jkv.cli.bench.load_core", lambda *_: FakeCore(write_tokenizer(tmp_path)))
    limits = {"bytes_per_second": 1e9, "operations_per_second": 1e9}
    monkeypatch.setattr(serving_limit, "measure_limits", lambda: limits)
    return ["--model", tiny_llama]


@pytest.fixture
def bench(capsys):
    def run(*flags, status=0):
        assert main(["bench", *map(str, flags)]) == status
        return "".join(capsys.readouterr()[: 1 + (status == 2)])

    return run


class Recorder:
    """A target that notes what it is asked, and how many requests are open."""

    def __init__(self):
        self.prompts, self.params, self.open, self.most = [], None, 0, 0

    async def stream(self, prompt, params):
        self.prompts.append(list(prompt))
        self.params, self.open = params, self.open + 1
        self.most = max(self.most, self.open)
        await asyncio.sleep(0)
        self.open -= 1
        yield Piece("answer", 1, Usage(prompt_tokens=1, completion_tokens=1, cached_tokens=0))

    async def stats(self):
        return {}


def record(**options):
    workload, target = Workload(**options), Recorder()
    asyncio.run((run := Run(target, workload)).measure(load_prompts(workload)))
    return target, run.timings


def test_every_target_counts_the_same_tokens(bench, where, tmp_path):
    report = json.loads(bench(*where, "--requests", 5, "--input-len", 7, "--output-len", 6, "--json"))
    counts = {"requests": 5, "failed": 0, "prompt_tokens": 35, "output_tokens": 30}
    assert counts.items() <= report.items()
    assert report["output_tokens_per_second"] == pytest.approx(30 / report["seconds"])
    assert (report["limit"] is not None) == (where[0] == "--model")

    rows = [{"turns": ["say:a;", "say:bc;"]}, {"prompt": "say:d;"}, {"prompt": "<fail>"}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    text = bench(*where, "--prompts", path, "--stop-at-eos", "--rate", 1000, status=1)
    assert all(part in text for part in ("3 answered", "1 failed", " 7 output tokens", "first token"))


def test_concurrency_sampling_and_seed():
    target, _ = record(requests=20, concurrency=3, temperature=0.5, output_len=9)
    assert target.most == 3 and len({tuple(prompt) for prompt in target.prompts}) == 21
    assert (target.params.temperature, target.params.max_tokens, target.params.ignore_eos) == (0.5, 9, True)
    assert load_prompts(Workload(seed=1)) == load_prompts(Workload(seed=1)) != load_prompts(Workload())


def test_arrivals_are_poisson():
    starts = sorted(timing.start for timing in record(requests=2000, input_len=1, rate=1e5)[1])
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([1e-5, 1e-5], rel=0.1)


def test_a_turn_holds_the_answers_before_it(tmp_path):
    (path := tmp_path / "turns.jsonl").write_text('{"question_id": 1, "turns": ["a", "b"]}\n')
    assert [turn["content"] for turn in record(prompts=path)[0].prompts[-1]] == ["a", "answer", "b"]


def test_latencies():
    steady = [Timing(0, [(1, 1), (2, 1), (5, 3)], output_tokens=5) for _ in range(98)]
    late = [Timing(0, [(first, 1), (first + 9, 1)], output_tokens=2) for first in (50, 70)]
    report = summarize(steady + late, 10)
    assert report["first_token_seconds"] == {"median": 1, "p99": 50}
    assert report["between_tokens_seconds"] == {"median": 1, "p99": 1}
    assert report["request_seconds"] == {"median": 5, "p99": 59}
    merged = Timing(0, [(1, 1), (5, 1)], output_tokens=4)  # two events that held two tokens each
    assert summarize([merged], 1)["between_tokens_seconds"]["median"] == 2


def test_a_stream_without_usage_is_not_guessed_at():
    with pytest.raises(Error, match="no usage"):
        list(_pieces(iter([{"choices": [{"text": "a"}]}])))


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content"])
def test_reasoning_counts_as_the_first_token(field):
    assert next(_pieces(iter([{"choices": [{"delta": {field: "a"}}]}]))) == Piece("a", 1)


def test_share_of_the_limit_by_hand(tiny_llama):
    config = json.loads((tiny_llama / "config.json").read_text())
    layers, table = config["num_hidden_layers"], config["vocab_size"] * 64
    matrices = layers * 64 * (2 * 64 + 2 * 32 + 3 * config["intermediate_size"])
    options = EngineOptions(dtype="float32", max_model_len=512, max_num_seqs=4, max_num_batched_tokens=16)
    info = {"model": str(tiny_llama), "options": options.model_dump()}
    limit = serving_limit.share_of_limit(
        serving_limit.model_config(str(tiny_llama)),
        info,
        {"steps": 101, "seconds": 3},
        [Timing(0, prompt_tokens=300, cached_tokens=100, output_tokens=101)],
        {"bytes_per_second": 10, "operations_per_second": 20},
        servers=2,
    )
    read = 4 * (101 * (matrices + table) + sum(range(300, 400)) * layers * 2 * 32)
    computed = 2 * (300 * matrices + 101 * table) + sum(range(100, 400)) * layers * 4 * 64
    assert limit["bandwidth_share"] == pytest.approx(read / 60, rel=0.1)  # kernels pad their matrices
    assert limit["arithmetic_share"] == pytest.approx(computed / 120, rel=0.01)


def test_limits_of_a_servers_machine(bench, server, tiny_llama, tmp_path):
    (path := tmp_path / "limits.json").write_text('{"limits": {"bytes_per_second": 7e9}}')
    flags = ["--server", server.target, "--limits", path, "--model", tiny_llama, "--requests", 1]
    assert "not a report" in bench(*flags, status=2)
    path.write_text('{"limits": {"bytes_per_second": 7e9, "operations_per_second": 9e9}}')
    assert "of 7 GB/s" in bench(*flags)
    steps = server.stats()["steps"]
    assert "from --model" in bench(*flags[:4], "--model", tmp_path, status=2)
    assert server.stats()["steps"] == steps


@pytest.fixture
def limits(tmp_path, tiny_llama):
    path = tmp_path / "limits.json"
    path.write_text('{"limits": {"bytes_per_second": 7e9, "operations_per_second": 9e9}}')
    return ["--limits", path, "--model", tiny_llama]


def test_clients_leave_the_accelerator_to_the_server(server, limits, tiny_llama, tmp_path):
    def run(*arguments):
        env = os.environ | {"JAX_PLATFORMS": "taken"}  # so JAX fails if it looks for a device
        command = [sys.executable, "-m", "jkv", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, env=env, timeout=PATIENCE))

    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "say:a;"}')
    assert run("bench", "--server", server.target, *limits, "--requests=1")["limit"]["bandwidth_share"] > 0
    assert run("bench", "--url", server.url, "--requests=1")["requests"] == 1
    assert run("batch", rows, tmp_path / "out.jsonl", "--server", server.target)["answered"] == 1
    assert run("plan", tiny_llama, "--device", "v6e")["fits"]


def test_a_failure_of_the_limit_costs_no_other_figure(bench, server, limits, monkeypatch, caplog):
    monkeypatch.setattr(serving_limit, "share_of_limit", lambda *_: 1 / 0)
    report = json.loads(bench("--server", server.target, *limits, "--requests", 2, "--json"))
    assert (report["requests"], report["limit"]) == (2, None) and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("mishap", "status"), [("the server dies", 1), ("Ctrl-C", 130)])
def test_a_run_that_is_cut_short_reports_what_it_has(limits, mishap, status):
    script = """if True:
        import signal, sys, jkv.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
        sys.exit(jkv.cli.main())
    """
    with serve("--http-port", 0, delay=0.01) as server:
        flags = ["--server", server.target, *limits, "--requests=2000", "--concurrency=1", "--input-len=1"]
        command = [sys.executable, "-c", script, "bench", *flags, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
            try:
                wait_for(lambda: server.metrics().get("jkv_requests_total ok", 0) > 2)
                client.send_signal(signal.SIGINT) if mishap == "Ctrl-C" else server.kill()
                report = json.loads(client.communicate(timeout=PATIENCE)[0])
            finally:
                client.kill()
    assert client.returncode == status and 0 < report["requests"] < 2000
    assert report["output_tokens"] == 128 * report["requests"]
    assert (report["steps"] is None) == (report["limit"] is None) == (mishap == "the server dies")


def test_outputs_that_the_context_cuts_short_are_reported(server, caplog):
    with jkv.Client(server.target) as client:
        room = client.info()["max_model_len"]
    assert main(f"bench --server {server.target} --requests 2 --input-len {room - 2}".split()) == 0
    assert "2 outputs were short" in caplog.text


def test_refusals(bench, server, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"turns": [1]}')
    (short := tmp_path / "short.jsonl").write_text('{"prompt": "a"}')
    for cause, *flags in (
        ("line 2", "--prompts", bad),
        ("needs 2", "--prompts", short, "--requests", 2),
        ("cannot be combined", "--prompts", short, "--input-len", 2),
        ("cannot be combined", "--rate", 1, "--concurrency", 2),
        ("cannot be combined", "--url", server.url, "--dtype", "float32"),
        ("cannot be combined", "--url", server.url, "--server", server.target),
        ("url must be", "--url", server.target),
        ("needs --server", "--tls"),
    ):
        assert cause in bench(*flags, status=2)
    assert not bench("--url", server.url, "--model", "another", status=1)
