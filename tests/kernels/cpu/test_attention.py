import functools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jkv.kernels.cpu import CpuAttention
from jkv.kernels.cpu.library import thread_count
from pallas_kernels.attention.interface import Ragged, Scoring
from pallas_kernels.formats import FORMATS
from tests.kernel_cases import SCORINGS, check_attention, make_heads, random_case, with_nan_sequence

kernel = CpuAttention()


def check(*args, **options):
    check_attention(kernel, random_case(*args, dtype=jnp.float32, **options))


@pytest.mark.parametrize("page_format", FORMATS)
@pytest.mark.parametrize("scoring", ["causal", "all"])
def test_page_formats(page_format, scoring):
    check(0, make_heads(group=3, page_format=page_format), scoring)


@pytest.mark.parametrize("page_format", FORMATS)
@pytest.mark.parametrize(
    ("group", "dim", "latent", "scoring"), [(3, 34, 23, "all"), (64, 576, 512, "causal")]
)
def test_latents(page_format, group, dim, latent, scoring):
    heads = make_heads(group=group, dim=dim, page_format=page_format, latent=latent)
    check(0, heads, scoring, lengths=[(1, 600), (4, 33), (9, 9)])
    pool = jax.eval_shape(lambda: kernel.allocate(heads, 1))
    assert 4 * pool.size == 16 * (-(-dim // 16) * 2 * heads.format.bits + 4 * heads.format.scaled)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_scorings(scoring):
    check(1, make_heads(group=1, dim=32, page_size=32), scoring)


@pytest.mark.parametrize(
    "shape",
    [(1, 71, 8, 16, "float32"), (3, 2, 24, 64, "int4"), (2, 5, 80, 4, "bfloat16"), (1, 4, 256, 256, "int8")],
)
def test_awkward_shapes(shape):
    check(2, make_heads(*shape), "window")


@pytest.mark.parametrize("page_format", ["bfloat16", "int4"])
@pytest.mark.parametrize(
    "lengths", [[(1, 2100), (3, 2050)], [(1, 150), (4, 21), (20, 40)] * 3 * thread_count()]
)
def test_with_plenty_of_work_a_task_reads_several_heads(page_format, lengths):
    """Five heads go together in a decode, and as three and two with four queries."""
    heads = make_heads(kv_heads=5, group=4, dim=16, page_size=32, page_format=page_format)
    check(6, heads, Scoring(0.2, window=1900), lengths=lengths)


@pytest.mark.parametrize(
    "scoring", [Scoring(0.2), Scoring(0.2, window=700), Scoring(0.2, window=9, stride=997)]
)
@pytest.mark.parametrize("queries", [1, 40])
def test_one_long_sequence_with_one_kv_head_is_split_and_merged(scoring, queries):
    check(3, make_heads(kv_heads=1, dim=16), scoring, lengths=[(queries, 1500)])


@pytest.mark.parametrize("page_format", FORMATS)
def test_nan_stays_in_its_sequence_and_shows_there(page_format):
    heads = make_heads(dim=16, page_format=page_format)
    case = random_case(4, heads, lengths=[(1, 40), (3, 600), (9, 9)], dtype=jnp.float32)
    poisoned = with_nan_sequence(case, 1)
    check_attention(kernel, poisoned)
    poisoned.queries[:] = case.queries
    assert np.isnan(poisoned.run(kernel)[0][1:4]).all()


@pytest.mark.parametrize("page_format", FORMATS)
def test_write_rounds_as_the_format_does_and_needs_no_clean_page(page_format):
    """Each token attends to itself alone, so the output is its value and the log-sum-exp a key channel."""
    heads, rng = make_heads(kv_heads=1, group=32, dim=32, page_format=page_format), np.random.default_rng(5)
    keys, values = (rng.standard_normal((2, 60, 1, 32)) * 10 ** rng.uniform(-6, 1, (2, 60, 1, 32))).astype(
        "f4"
    )
    keys[7] = values[8] = 0
    values[9, 0] = np.append(np.arange(31) - 15.5, 127)  # ties
    batch = Ragged(np.arange(4)[None], np.array([0]), np.array([0, 60]), np.array([60]), np.array(1))

    @jax.jit
    def round_trip(keys, values):
        pages = kernel.write(heads, ~kernel.allocate(heads, 4), keys, values, jnp.arange(60))
        return kernel.attend(heads, Scoring(1.0, window=1), pages, jnp.tile(jnp.eye(32), (60, 1, 1)), batch)

    out, lse = map(np.asarray, round_trip(keys, values))
    for got, given in ((lse, keys[:, 0]), (out[:, 0], values[:, 0])):
        codes, scale = jax.jit(heads.format.encode)(given)
        want = np.asarray(codes, np.float32) * (1 if scale is None else np.asarray(scale)[:, None])
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_write_is_in_place_and_skips_padding():
    heads, ones = make_heads(), np.ones((2, 2, 64), np.float32)
    pages = kernel.allocate(heads, 3)
    address = pages.unsafe_buffer_pointer()
    pages = jax.jit(functools.partial(kernel.write, heads), donate_argnums=0)(
        pages, ones, ones, np.array([-1, 17])
    )
    assert pages.unsafe_buffer_pointer() == address
    assert np.asarray(pages).any((1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize(("page_format", "share"), [("int8", 0.53), ("fp8", 0.53), ("int4", 0.29)])
def test_quantized_pools_are_smaller(page_format, share):
    def words(name):
        return jax.eval_shape(lambda: kernel.allocate(make_heads(dim=128, page_format=name), 8)).size

    assert words(page_format) <= share * words("bfloat16")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unused_pages_take_no_memory():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    pools = jax.block_until_ready(
        jax.jit(lambda: [kernel.allocate(make_heads(), 1 << 15) for _ in range(4)])()
    )
    assert resident() - before < pools[0].nbytes == 256 << 20
