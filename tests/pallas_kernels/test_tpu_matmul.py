"""The TPU int4 kernel in the interpreter, with race detection."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul.tpu import TpuInt4
from tests.pallas_kernels.tpu_tools import assert_no_race

KERNEL = TpuInt4(interpret=True)


def random_matrix(rng, outputs, inputs):
    codes = rng.integers(-8, 8, (outputs, inputs), np.int8)
    scales = (rng.standard_normal((outputs, inputs // 32)) / (4 * inputs**0.5)).astype(jnp.bfloat16)
    return KERNEL.pack(codes, scales), codes * np.repeat(scales.astype(np.float64), 32, 1)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "dtype", "out_dtype", "tolerance"),
    [
        (3, 1100, 2304, jnp.float32, jnp.float32, 1e-4),  # two blocks of inputs, and ragged outputs
        (530, 70, 96, jnp.bfloat16, jnp.bfloat16, 5e-2),  # two blocks of tokens, and padded inputs
        (1, 2100, 256, jnp.bfloat16, jnp.float32, 2e-2),
    ],
)
def test_equals_the_dense_product(tokens, outputs, inputs, dtype, out_dtype, tolerance):
    rng = np.random.default_rng(0)
    (packed, matrix), x = (
        random_matrix(rng, outputs, inputs),
        rng.standard_normal((tokens, inputs)).astype(dtype),
    )
    out = np.asarray(jax.jit(KERNEL.apply, static_argnums=2)(x, packed, out_dtype))
    assert out.dtype == out_dtype
    np.testing.assert_allclose(out.astype(np.float64), x.astype(np.float64) @ matrix.T, atol=tolerance)
    assert_no_race()


def test_rows_and_shapes():
    packed, matrix = random_matrix(np.random.default_rng(1), 200, 96)
    np.testing.assert_array_equal(jax.jit(KERNEL.rows)(packed, np.array([199, 0, 7])), matrix[[199, 0, 7]])
    assert jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), packed) == KERNEL.shapes((200, 96))


def test_a_weight_takes_four_and_a_half_bits():
    leaves = jax.tree.leaves(KERNEL.shapes((14336, 4096)))
    assert sum(leaf.size * leaf.dtype.itemsize * 8 for leaf in leaves) == 4.5 * 14336 * 4096


def test_refusals():
    assert KERNEL.lacks((7, 32)) is None
    assert "40 inputs" in KERNEL.lacks((128, 40))
    with pytest.raises(ValueError, match="must be bfloat16"):
        KERNEL.pack(np.zeros((8, 32), np.int8), np.ones((8, 1), np.float16))
