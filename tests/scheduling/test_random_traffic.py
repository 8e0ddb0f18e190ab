"""Several keys' random requests, cancels and pins, on random cache groups and options, in a small pool."""

import os
import random
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from jkv import InvalidRequest
from tests import layered
from tests.engine.harness import Harness
from tests.engine.simulation import POISON, STOP


def random_layers(rng):
    if rng.random() < 0.25:
        return [{}, {}]
    layers, hybrid = [], rng.random() < 0.45
    for _ in range(rng.randrange(2, 6)):
        layer = {"window": rng.choice([None, None, 10, 24, 40])}
        sources = [index for index, each in enumerate(layers) if "kv_from" not in each]
        if sources and not hybrid and rng.random() < 0.2:
            source = rng.choice(sources)
            layer = layers[source] | layer | {"kv_from": source}
        elif rng.random() < 0.3:
            layer |= {"kv_heads": rng.choice([1, 4]), "head_dim": rng.choice([16, 32])}
        layers.append(layer)
    recurrent = {"recurrent": rng.choice([4, 24])}
    for _ in range(rng.randrange(1, 4) * hybrid):
        layers.insert(rng.randrange(len(layers) + 1), recurrent)
    return layers


def random_options(rng, folder):
    options = {
        "num_pages": rng.choice([7, 8, 12, 30]),
        "max_num_seqs": rng.choice([1, 3, 8]),
        "max_num_batched_tokens": rng.choice([3, 16, 50]),
    }
    options |= rng.choice([{}, {}, {}, {"window": 20}, {"window": 33, "sink_tokens": 3}])
    host, disk = {"host_cache_bytes": 100_000}, {"disk_cache_dir": folder / "pages"}
    options |= rng.choice([{}, {"prefix_caching": False}, host, disk, host | disk])
    if proposer := rng.choice([None, "ngram", str(folder)]):
        options |= {"speculative_model": proposer, "num_speculative_tokens": rng.choice([None, 3, 3])}
    return options


def random_request(rng, prompt, owners):
    """The arguments of `Harness.add`."""
    params = rng.choice([{}, {}, {"n": 3}, {"prompt_logprobs": 0, "n": 2}])
    poison = [POISON] * (rng.random() < 0.05 and "prompt_logprobs" not in params)
    grammar = [rng.sample(range(STOP), rng.choice([1, 4])) for _ in range(rng.choice([3, 20]))]
    ending = rng.choice([{}, {"stops": [STOP]}, {"stops": [STOP], "min_tokens": 4}, {"allowed": grammar}])
    return (
        params
        | ending
        | {
            "prompt": prompt + poison,
            "max_tokens": rng.choice([0, 1, 5, 25]),
            "salt": rng.choice([b"", b"", b"a"]),
            "priority": rng.choice([0, 0, 0, 1]),
            "owner": rng.choice(owners),
        }
    )


def make_masks_late(monkeypatch, rng):
    """Runs mask jobs at once, so that a seed repeats, but now and then acts as if a step's were late."""

    class Masks(Future):
        def result(self, timeout=None):
            if timeout and rng.random() < 0.2:
                raise TimeoutError
            return super().result()

    def run(function, *arguments):
        (future := Masks()).set_result(function(*arguments))
        return future

    quick, slow = SimpleNamespace(submit=run), SimpleNamespace(submit=lambda owner, job: run(job))
    threads = lambda words: SimpleNamespace(words=words, quick=quick, slow=slow, close=list)  # noqa: E731
    monkeypatch.setattr("jkv.engine.grammar_queue.MaskThreads", threads)


@pytest.mark.usefixtures("eager_sharing")
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("JKV_TEST_SEEDS", "0:50").split(":"))))
def test_random_traffic_gives_the_oracles_tokens_and_leaks_nothing(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    folder = layered.write_model(tmp_path, monkeypatch, random_layers(rng))
    options = random_options(rng, folder)
    owners = rng.choice(["a", "ab", "aabcd"])
    if rng.random() < 0.5:
        make_masks_late(monkeypatch, random.Random(seed))
    stems = [[rng.randrange(STOP) for _ in range(64)] for _ in range(2)]
    # The second run starts from the first one's files.
    for _ in range(2 if "disk_cache_dir" in options else 1):
        h = Harness(folder, monkeypatch, **options)
        for _ in range(150):
            action = rng.random()
            prompt = rng.choice(stems)[: rng.choice([1, 15, 16, 17, 32, 48, 64])]
            prompt += [rng.randrange(STOP) for _ in range(rng.choice([0, 0, 5]))]
            if action < 0.15:
                h.add(**random_request(rng, prompt, owners))
            elif action < 0.18:
                h.add(prompt, rng.choice([1, 8, 24]), beam_width=3, owner=rng.choice(owners))
            elif action < 0.21 and h.requests:
                h.abort(rng.choice(list(h.requests)))
            elif action < 0.23 and options.get("prefix_caching", True):
                try:
                    h.add(prompt[: rng.choice([20, 40])], 0, pin=True)
                except InvalidRequest:
                    # Two columns are more than a quarter of such a pool, or they are with a snapshot.
                    cache = h.scheduler.cache
                    most = 2 * cache.grouping.tables + cache.snapshot_blocks(32)
                    assert options["num_pages"] <= 8 or (cache.states and most > cache.pool.size // 4)
            else:
                h.step()
        h.drain()
        for request_id in h.requests.keys() - h.aborted:
            h.check(request_id)
        for pin in h.pins:
            h.engine.unpin(pin)
        stats = h.engine.stats()
        assert stats["pages_in_use"] == stats["cache_bytes_in_use"] == 0
        assert (
            sum(stats[f"cached_tokens_{tier}"] for tier in ("device", "host", "disk"))
            <= stats["prompt_tokens"]
        )
        assert "draft" not in h.device.models or not h.engine._speculator.proposer.cache.pool.held
        h.engine.close()
