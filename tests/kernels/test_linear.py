import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jkv.kernels.linear import XlaLinear
from jkv.kernels.weight_formats import GROUP, quantize_int4, quantize_int8

RNG = np.random.default_rng(0)
MATRIX, X = RNG.standard_normal((24, 72), np.float32), RNG.standard_normal((5, 72), np.float32)


def stored_values(weight_format):
    if weight_format == "int8":
        codes, scales = quantize_int8(MATRIX)
        return codes * scales[:, None].astype(np.float64)
    if weight_format == "int4":
        codes, scales = quantize_int4(MATRIX)
        return (codes * np.repeat(scales.astype(np.float64), GROUP, 1))[:, :72]
    return MATRIX.astype(jnp.dtype(weight_format)).astype(np.float64)


@pytest.mark.parametrize("weight_format", ["float32", "bfloat16", "int8", "int4"])
def test_products_rows_and_shapes_agree_with_the_stored_values(weight_format):
    kernel, want, ids = XlaLinear(), stored_values(weight_format), np.array([3, 23, 3])
    packed = kernel.pack(MATRIX, weight_format)
    described = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), packed)
    assert described == kernel.shapes(MATRIX.shape, weight_format)

    @jax.jit
    def run(packed, x):
        half = x.astype(jnp.bfloat16)
        products = (
            *kernel.apply(x, [packed], 5),
            *kernel.apply(half, [packed], 5),
            kernel.logits(half, packed, 5),
        )
        return *products, kernel.rows(packed, ids)

    full, half, logits, rows = run(packed, X)
    assert (full.dtype, half.dtype, logits.dtype) == (jnp.float32, jnp.bfloat16, jnp.float32)
    np.testing.assert_allclose(full, X @ want.T, atol=1e-4)
    np.testing.assert_allclose(np.float32([half, logits]), [X @ want.T] * 2, atol=0.2)
    np.testing.assert_allclose(rows, want[ids], atol=1e-6)


def test_widened_weights_hold_bfloat16_values_in_float32():
    kernel = XlaLinear(widen=True)
    packed = kernel.pack(MATRIX, "bfloat16")
    assert packed.dtype == kernel.shapes(MATRIX.shape, "bfloat16").dtype == np.float32
    np.testing.assert_array_equal(packed, stored_values("bfloat16"))
