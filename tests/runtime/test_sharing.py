"""When a step reads shared prefixes once, and that the engine's answers do not show it."""

import dataclasses
import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jkv
from jkv.cache.lease import Lease
from jkv.engine.core import Engine
from jkv.engine.startup import all_commands
from jkv.frontend.backend import ThreadBackend
from jkv.kernels import cpu
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.planning.devices import parse_target
from jkv.runtime import commands as c
from jkv.runtime import defaults, device, sharing, wire
from jkv.runtime.program import Program
from jkv.scheduling.step import Segment
from tests import layered, tiny
from tests.engine.small import SMALL, greedy, prompts, small_llm, tokens_of


def program_for(model, chip, **options):
    config, devices = Checkpoint.open(model, weights=False).config, jax.devices()[:1]
    devices = devices if chip == "cpu" else parse_target(chip).stand_ins()
    options = defaults.resolve(jkv.EngineOptions(**options), config, devices[0].platform)
    return Program(config, options, devices, check=False)


def decodes(*groups):
    """A group is a count of sequences, and then a name and a count of pages for each part that they share."""
    segments = []
    for count, *parts in groups:
        for _ in range(count):
            pages = [(name, n) for name, size in parts for n in range(size)] + [len(segments)] * 2
            lease = Lease([], b"", pages=[pages], written=16 * len(pages) - 9)
            segments.append(Segment(SimpleNamespace(lease=lease), len(segments), lease.written, 1, True))
    return segments


def found(program, segments, tokens=None):
    """How many sequences read each prefix, and its pages."""
    if not (batch := program.sharing.forward(segments, tokens or len(segments))):
        return []
    of_seq, holder, pages, _ = batch.shared
    assert all(of_seq[holder[prefix]] == prefix for prefix in set(of_seq) - {-1})
    return sorted((int((of_seq == prefix).sum()), int(pages[prefix])) for prefix in set(of_seq) - {-1})


@pytest.fixture(scope="module")
def llama():
    return program_for("llama-3-8b", "v6e")


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(64, ("a", 128))], [(64, 128)]),
        ([(64,)], []),
        ([(64, ("a", 8))], []),
        ([(2, ("a", 500))], []),
        ([(30, ("a", 128)), (4,), (30, ("b", 200))], [(30, 128), (30, 200)]),
        ([(32, ("a", 4), (name, 128)) for name in "bc"], [(32, 132)] * 2),
        ([(4, ("a", 128), (name, 40)) for name in range(16)], [(64, 128)]),
        ([(63, ("a", 128)), (1, ("a", 70))], [(63, 128)]),
        ([(63, ("a", 128)), (1, ("a", 127))], [(64, 127)]),
        ([(6, (name, 400 + name)) for name in range(10)], [(6, 400 + name) for name in range(2, 10)]),
    ],
    ids=[
        "one prefix",
        "none",
        "too short",
        "too few",
        "two",
        "documents after a short instruction",
        "short documents after a long one",
        "one leaves early",
        "one leaves late",
        "more than there is room for",
    ],
)
def test_it_takes_the_prefixes_that_save_most(llama, groups, expected):
    assert found(llama, decodes(*groups)) == expected


def test_padding_to_a_larger_step_counts_against_it(llama):
    segments = decodes((64, ("a", 128)))
    assert found(llama, segments, 2048) and not found(llama, segments, 1025)


def test_a_cpu_needs_full_bundles_and_a_longer_prefix():
    program = program_for("smollm2-135m", "cpu")
    assert found(program, decodes((64, ("a", 128)))) == [(64, 128)]
    assert not found(program, decodes((64, ("a", 16)))) and not found(program, decodes((5, ("a", 500))))


def test_no_program_is_added_where_it_cannot_pay(llama, tiny_llama):
    assert sum(bool(getattr(each, "shared", None)) for _, each in all_commands({"target": llama})) == 5
    assert not program_for(tiny_llama, "cpu").sharing
    for options in ({"window": 1024}, {"max_num_seqs": 2}, {"kernels": "xla"}, {"sparse_pages": 8}):
        assert not program_for("llama-3-8b", "v6e", **options).sharing


def test_other_hosts_get_the_prefixes(llama):
    for batch in (llama.sharing.forward(decodes((64, ("a", 128))), 64), llama.setup.buckets.forward(1)):
        jax.tree.map(np.testing.assert_array_equal, wire.decode(wire.encode(batch).data), batch)


@pytest.mark.usefixtures("eager_sharing")
def test_a_kernel_that_is_wrong_on_bundles_only_turns_sharing_off(tiny_llama, caplog):
    class Wrong(cpu.CpuAttention):
        def attend(self, heads, *arguments):
            out, lse = super().attend(heads, *arguments)
            return out, lse + (heads.group > 2)

    setup = dataclasses.replace(program_for(tiny_llama, "cpu").setup, platform="tpu")
    setup = dataclasses.replace(setup, kernels=dataclasses.replace(setup.kernels, attention=Wrong()))
    with caplog.at_level(logging.WARNING):
        assert not sharing.choose_sharing(setup, jax.devices()[0], check=True)
    assert "failed its check" in caplog.text and "differ from the reference" in caplog.text


@pytest.mark.usefixtures("eager_sharing", "one_bucket")
@pytest.mark.parametrize("cause", ["out of vector memory", "bytes of scratch memory"])
def test_a_model_starts_and_answers_if_the_sharing_step_is_unfit(tiny_llama, monkeypatch, caplog, cause):
    lower = device._Model.lower

    def unfit():
        if "scratch" not in cause:
            raise RuntimeError(cause)
        return SimpleNamespace(memory_analysis=lambda: SimpleNamespace(temp_size_in_bytes=2**40))

    def spoil(model, command):
        return SimpleNamespace(compile=unfit) if getattr(command, "shared", None) else lower(model, command)

    monkeypatch.setattr(device._Model, "lower", spoil)
    engine, [prompt] = Engine(str(tiny_llama), jkv.EngineOptions(**SMALL), compile_all=True), prompts(40)
    assert cause in caplog.text
    engine.warm_up()
    with jkv.LLM(ThreadBackend(engine)) as llm:
        assert (
            tokens_of(llm.generate([prompt], greedy(4, n=3)))
            == [tiny.dense_greedy(tiny_llama, prompt, 4)] * 3
        )


@pytest.mark.usefixtures("eager_sharing", "one_bucket")
@pytest.mark.parametrize(
    ("layers", "options", "tolerance"),
    [
        (
            [{"soft_cap": 3.0, "kv_heads": 4}, {"window": 20}, {"kv_from": 0, "kv_heads": 4, "window": 9}],
            {"sink_tokens": 2, "tensor_parallel_size": 2},
            1e-4,
        ),
        (
            None,
            {"kv_cache_dtype": "int8", "speculative_model": "ngram", "num_speculative_tokens": 3},
            0.03,  # another order of sums can round a stored code the other way
        ),
    ],
    ids=[
        "cache groups, a window on shared pages, soft cap, sinks, two devices",
        "gpt-oss's learned sinks, int8, drafts",
    ],
)
def test_tokens_and_logprobs_are_those_without_sharing(tmp_path, monkeypatch, layers, options, tolerance):
    if layers:
        folder = layered.write_model(tmp_path, monkeypatch, layers, num_hidden_layers=len(layers))
    else:
        folder = tiny.write_model(tmp_path, "gpt_oss")
    first, second, alone = prompts(50, 33, 20)
    batch = [first + [1, 2] * 3, second, alone, first + [3, 4] * 9, [*second, 5], [*first, 6]]
    params = [greedy(12, logprobs=0, logit_bias={1: 6, 2: 6})] * 4
    params += [
        jkv.SamplingParams(max_tokens=12, logprobs=0, n=2, seed=1),
        greedy(12, logprobs=0, beam_width=3),
    ]
    steps, run = [], device.Device.run
    monkeypatch.setattr(device.Device, "run", lambda *each: steps.append(each[2]) or run(*each))

    with small_llm(folder, max_num_seqs=12, max_num_batched_tokens=32, **options) as llm:
        shared = [output for each in llm.generate(batch, params) for output in each.outputs]
        assert any(isinstance(each, c.Forward) and each.shared and each.shared.pages.all() for each in steps)
        assert llm.stats()["accepted_tokens"] or "speculative_model" not in options
        monkeypatch.setattr(sharing.Sharing, "forward", lambda *_: None)
        apart = [output for each in llm.generate(batch, params) for output in each.outputs]
    for got, want in zip(shared, apart, strict=True):
        assert got.token_ids == want.token_ids
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=tolerance, rtol=0)
