import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gpu, mma
from pallas_kernels.attention.blocked import BlockedAttention
from pallas_kernels.attention.gpu import MmaAttention
from pallas_kernels.attention.interface import Scoring
from pallas_kernels.mma import widen
from tests import hopper
from tests.kernel_cases import check_attention, make_heads, random_case, random_lengths, with_nan_sequence
from tests.pallas_kernels.gpu_tools import check_compiles, same_buckets

KERNEL = MmaAttention(**hopper.MMA)
# Small blocks make short sequences wrap the ring and span workers.
SMALL = dataclasses.replace(KERNEL, block_keys=32, stages=2, workers=3)
WITH_TMA = KERNEL if KERNEL.capability >= gpu.HOPPER else MmaAttention(gpu.HOPPER, interpret=True)


@hopper.runs_mma
@pytest.mark.parametrize(
    ("kernel", "heads", "scoring", "dtype", "one_seed"),
    [
        (dataclasses.replace(KERNEL, block_keys=64), make_heads(1, 4, 128, 16), "start", jnp.bfloat16, 1),
        (SMALL, make_heads(2, 3, 32, 32, "int4"), "all", jnp.float32, 2),
        (KERNEL, make_heads(1, 71, 48, 256, "fp8"), "stride", jnp.bfloat16, 3),
        (KERNEL, make_heads(1, 2, 512, 16, "int8"), "stop", jnp.bfloat16, 4),
        (WITH_TMA, make_heads(group=16, dim=576, page_format="int4", latent=512), "causal", jnp.bfloat16, 5),
    ],
    ids=["bfloat16", "int4", "fp8", "int8", "latent"],
)
def test_equals_the_dense_oracle(kernel, heads, scoring, dtype, one_seed):
    for seed in [one_seed] if kernel.interpret else range(20):
        lengths = random_lengths(seed, heads.page_size, max_queries=2 if heads.group > 8 else 20, max_len=110)
        case = random_case(seed, heads, scoring, lengths=lengths, dtype=dtype, tokens=64)
        check_attention(kernel, same_buckets(with_nan_sequence(case, 2) if seed else case), atol=4e-2)


@hopper.runs_mma
def test_copies_each_live_page_once_and_keeps_the_ring_full(monkeypatch):
    heads, events, waits = make_heads(1, 4, 64), hopper.watch(monkeypatch), hopper.watch_waits(monkeypatch)
    kernel = MmaAttention(gpu.AMPERE, interpret=True, block_keys=32, stages=4, workers=2)
    case = random_case(0, heads, Scoring(0.09, window=120), lengths=[(1, 200), (1, 3), (14, 70)], seqs=32)
    check_attention(kernel, case)

    pool = case.pages(kernel).codes
    pages = [e.source[0] for e in events if e.kind == "copy" and e.array == pool.shape]
    live = case.batch.table[case.batch.table > 0]  # the entries behind the window are 0
    assert sorted(filter(None, pages)) == sorted(live)
    assert pages.count(0) == 2  # it fills up the last blocks of two jobs
    # Each worker has four steps, and copies those of its next job too before it needs them.
    assert sorted(waits) == [(later, later) for later in (0, 0, 1, 1, 2, 2, 3, 3)]


def test_cp_async_leaves_the_copies_of_later_stages_in_flight(monkeypatch):
    left = []
    wait = lambda count: jax.debug.callback(lambda: left.append(count))  # noqa: E731
    monkeypatch.setattr(mma.plgpu, "wait_gmem_to_smem", wait, raising=False)
    ring = mma.Ring(3, 4, mma.Instructions(gpu.AMPERE, interpret=False).barriers(3, 4))
    for later in range(3):
        ring.wait(0, later)
        jax.effects_barrier()
    assert left == [0, 4, 8]


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_widens_every_code_exactly(dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    codes = codes[codes == codes]  # a code is NaN only where its scale is not finite
    np.testing.assert_array_equal(jax.jit(widen)(codes), codes.astype(np.float32))


@pytest.mark.parametrize("page_format", ["bfloat16", "int8", "fp8", "int4"])
def test_stores_the_bytes_that_the_blocked_kernel_stores(page_format):
    case = random_case(0, make_heads(dim=96 if page_format == "int4" else 80, page_format=page_format))
    assert KERNEL.layout_name == BlockedAttention.name
    jax.tree.map(np.testing.assert_array_equal, case.pages(KERNEL), case.pages(BlockedAttention()))


@pytest.mark.parametrize(
    ("capability", "dim", "keys", "stages", "workers"),
    [
        ((8, 0), 128, 32, 4, 2),
        ((8, 9), 128, 32, 2, 2),
        ((10, 0), 128, 64, 3, 2),
        ((12, 0), 64, 32, 5, 2),
        ((12, 0), 256, 32, 2, 1),
        ((8, 9), 512, 16, 2, 1),
        ((9, 0), 512, 16, 2, 2),
    ],
)
def test_the_blocks_follow_the_chips_shared_memory(capability, dim, keys, stages, workers):
    blocks = MmaAttention(capability, interpret=True).blocks(make_heads(dim=dim))
    assert (blocks.keys, blocks.stages, blocks.workers / gpu.cores(True)) == (keys, stages, workers)


def test_says_what_it_lacks():
    assert "float32" in KERNEL.lacks(make_heads(page_format="float32"))
    assert "page size" in KERNEL.lacks(make_heads(page_size=8))
    assert "over 512" in KERNEL.lacks(make_heads(dim=640))
    assert "multiple of 128" in KERNEL.lacks(make_heads(dim=320))
    assert "multiple of 16" in KERNEL.lacks(make_heads(dim=72))
    assert "multiple of 32" in KERNEL.lacks(make_heads(dim=80, page_format="int4"))
    assert "cp.async" in MmaAttention(gpu.AMPERE).lacks(make_heads(dim=576, page_format="int4", latent=512))
    assert "shared memory" in MmaAttention((8, 9), stages=7).lacks(make_heads(dim=128))
    with pytest.raises(ValueError, match="block_keys"):
        MmaAttention(gpu.AMPERE, block_keys=48)


@pytest.mark.compile
def test_compiles_for_hopper_too_with_the_widest_head(monkeypatch, capfd):
    """The other generations compile it in tests/compile/test_generations.py."""
    heads, fields = make_heads(2, 8, 512, 16, "int4"), {"window": 1024}
    check_compiles("h100", monkeypatch, capfd, MmaAttention(gpu.HOPPER), heads, fields)
