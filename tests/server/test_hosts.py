"""Two `jkv serve` processes on loopback as one group of hosts, with one device each."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import grpc
import pytest

from jkv.v1 import inference_pb2 as pb
from tests import tiny
from tests.servers import PATIENCE, failure, free_address, is_serving, serve

PROMPT = [tiny.BOS, *b"a prompt of more than one page"]
FLAGS = ["--dtype", "float32", "--max-num-batched-tokens", 16, "--max-num-seqs", 4, "--num-pages", 64]
FLAGS += ["--tensor-parallel-size", 2, "--num-hosts", 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def group(model):
    flags = [*FLAGS, "--coordinator", free_address()]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(serve(*flags, "--host-index", i, model=model, ready=False, env=env))
            for i in range(2)
        ]
        hosts[0].wait_for_log("ready: ", 600)
        yield hosts


def request(kind, **params):
    return kind(prompt={"token_ids": {"ids": PROMPT}}, params=params)


def test_a_group_gives_one_host_s_tokens_and_stops_cleanly(group, model):
    leader, follower = group
    greedy = request(pb.GenerateRequest, temperature=0, max_tokens=6)
    assert is_serving(follower.channel) and is_serving(follower.channel, "liveness")
    assert not is_serving(follower.channel, "jkv.v1.InferenceService")
    assert "host 0" in failure(grpc.StatusCode.UNAVAILABLE, follower.stub.Generate, greedy)

    follower.process.terminate()  # it stays for as long as host 0 may be draining
    follower.wait_for_log("draining")
    for host in group:  # systemd signals the engines too, where jax.distributed must not act on it
        os.kill(host.engine_pid, signal.SIGTERM)
    tokens = list(leader.stub.Generate(greedy).result.outputs[0].token_ids)
    leader.process.terminate()
    assert [host.process.wait(PATIENCE) for host in group] == [0, 0], leader.log + follower.log
    assert "preemption" not in (leader.log + follower.log).lower()
    assert tokens == tiny.dense_greedy(model, PROMPT, 6)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_host_dies_callers_get_unavailable_and_the_other_exits(group, victim):
    stream = group[0].stub.GenerateStream(request(pb.GenerateStreamRequest, n=128, ignore_eos=True))
    next(stream)
    group[victim].kill()
    failure(grpc.StatusCode.UNAVAILABLE, list, stream)
    assert group[1 - victim].process.wait(60) == 1


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [(1, signal.SIGSTOP, "stopped by SIGSTOP"), (0, signal.SIGILL, "died of SIGILL")],
)
def test_one_host_names_its_engine_s_signal_and_the_other_names_that_host(group, victim, number, cause):
    os.kill(group[victim].engine_pid, number)
    assert [host.process.wait(PATIENCE) for host in group] == [1, 1]
    assert cause in group[victim].log.splitlines()[-1]
    assert f"host {victim} was lost" in group[1 - victim].log.splitlines()[-1]


def test_a_coordinator_s_port_that_is_taken(model):
    # gRPC would share such a port, as it does with the coordinator of an earlier group that still runs.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with serve(*FLAGS, "--coordinator", address, model=model, ready=False) as server:
            assert server.process.wait(PATIENCE) == 1
            assert server.log.endswith(f"cannot listen on {address}: Address already in use\n")
            assert "Traceback" not in server.log


def test_a_follower_that_waits_for_host_0_says_so_and_obeys_sigterm(model):
    flags = ["--coordinator", free_address(), "--host-index", 1, "--drain-seconds", 6000]
    with serve(*FLAGS, *flags, model=model, ready=False) as server:
        server.wait_for_log("cannot reach the coordinator at .*: Connection refused")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("index", "listens", "cause"),
    [(1, False, "Connection refused; gave up"), (1, True, "not all 2 hosts"), (0, False, "not all 2 hosts")],
    ids=["no coordinator", "another program", "no follower"],
)
def test_hosts_that_never_meet_exit_1(tmp_path, index, listens, cause):
    (config := tmp_path / "run.toml").write_text('model = "m"\ndata = "d"\noutput_dir = "o"\ntokens = 1')
    script = "import sys, jkv.cli, jkv.runtime.hosts as h; h._JOIN_SECONDS = 1; sys.exit(jkv.cli.main())"
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}" if listens else free_address()
        flags = [f"--coordinator={address}", "--num-hosts=2", f"--host-index={index}"]
        command = [sys.executable, "-c", script, "uptrain", config, *flags]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert cause in ended.stderr.splitlines()[-1] and address in ended.stderr.splitlines()[-1]
