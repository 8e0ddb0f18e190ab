"""Two `jkv serve` processes on loopback as one group of hosts, with one device each."""

import contextlib
import os
import socket

import grpc
import pytest

from jkv.v1 import inference_pb2 as pb
from tests import tiny
from tests.servers import PATIENCE, failure, is_serving, serve

PROMPT = [tiny.BOS, *b"a prompt of more than one page"]
FLAGS = ["--dtype", "float32", "--max-num-batched-tokens", 16, "--max-num-seqs", 4, "--num-pages", 64]
FLAGS += ["--tensor-parallel-size", 2, "--num-hosts", 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def group(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [*FLAGS, "--coordinator", f"127.0.0.1:{free.getsockname()[1]}"]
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
    tokens = list(leader.stub.Generate(greedy).result.outputs[0].token_ids)
    leader.process.terminate()
    assert [host.process.wait(PATIENCE) for host in group] == [0, 0], leader.log + follower.log
    assert tokens == tiny.dense_greedy(model, PROMPT, 6)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_host_dies_callers_get_unavailable_and_the_other_exits(group, victim):
    stream = group[0].stub.GenerateStream(request(pb.GenerateStreamRequest, n=128, ignore_eos=True))
    next(stream)
    group[victim].kill()
    failure(grpc.StatusCode.UNAVAILABLE, list, stream)
    assert group[1 - victim].process.wait(60) == 1
