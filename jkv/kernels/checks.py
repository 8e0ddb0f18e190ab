"""Runs a kernel beside its reference on a small case, on the default device."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jkv.kernels.cases import attention_case, verification_case, with_shared_prefixes
from jkv.kernels.interface import ExpertsKernel, LinearKernel, Matrix, Routing, WeightFormat
from jkv.kernels.recurrence_case import run_case
from jkv.kernels.weight_formats import encode, random_quantized
from pallas_kernels.attention.interface import AttentionKernel, Heads, Scoring
from pallas_kernels.attention.reference import ReferenceAttention
from pallas_kernels.quantized import Quantized
from pallas_kernels.recurrence.interface import RecurrenceKernel, StateShape
from pallas_kernels.sampling.interface import Filters, Noise, Penalties, SamplingKernel
from pallas_kernels.sampling.reference import XlaSampling
from pallas_kernels.schemes import Scheme
from pallas_kernels.verification import reference

# A long decode, drafts, a chunk of several blocks, and a first token.
_LENGTHS = (1, 1100), (5, 257), (150, 200), (1, 1)
_WINDOW = 170
_USUAL_STATES = StateShape(key_heads=4, group=2, key_dim=128, value_dim=128, taps=4, lag=20, decode_tokens=3)


class Mismatch(Exception):
    """A kernel's result differs from the reference's."""


def _compare(what: str, got: Any, want: Any, tolerance: float) -> None:
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    wrong = ~np.isclose(got, want, rtol=tolerance, atol=tolerance)
    if wrong.any():
        places = np.argwhere(wrong)
        worst = tuple(places[np.abs(got[wrong] - want[wrong]).argmax()].tolist())
        raise Mismatch(
            f"{wrong.sum()} of {wrong.size} {what} differ from the reference's, and "
            f"{(~np.isfinite(got[wrong])).sum()} of those are not finite. "
            f"In shape {list(wrong.shape)} they lie from {places.min(0).tolist()} to {places.max(0).tolist()}"
            f". At {list(worst)}, {got[worst]:.6g} should be {want[worst]:.6g}"
        )


def _tolerance(dtype: Any) -> float:
    return 1e-3 if dtype == jnp.float32 else 4e-2


def check_attention(kernel: AttentionKernel, uses: Mapping[Heads, Sequence[Scoring]], dtype: Any) -> None:
    for heads, scoring in dict.fromkeys((shape, each) for shape in uses for each in uses[shape]):
        # The case's scores have a spread of about 2, and its sequences must outgrow the window.
        window = scoring.window and min(scoring.window, _WINDOW)
        small = dataclasses.replace(scoring, scale=heads.dim**-0.5, window=window)
        case = attention_case(0, heads, small, _LENGTHS, dtype, tokens=256)
        (out, lse), (want_out, want_lse) = case.run(kernel), case.run(ReferenceAttention())
        _compare("outputs", out, want_out, _tolerance(dtype))
        _compare("log-sum-exps", lse, want_lse, _tolerance(dtype))


def _random_weights(rng: np.random.Generator, shape: tuple[int, ...], weight_format: WeightFormat) -> Matrix:
    if isinstance(weight_format, Scheme):
        return random_quantized(rng, shape, weight_format, shape[-1] ** -0.5)
    return rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5


def _stored_values(matrix: Matrix, weight_format: WeightFormat) -> np.ndarray:
    stored = encode(matrix, weight_format)
    return stored.dequantized() if isinstance(stored, Quantized) else stored.astype(np.float32)


def check_shared_attention(
    kernel: AttentionKernel, heads: Heads, scoring: Scoring, bundle_size: int, dtype: Any
) -> None:
    """Two prefixes, of which one fills more than a bundle, and a sequence with none."""
    lengths = [(1, 1100), (5, 300), (bundle_size, 1200), (1, 9), (1, 257)]
    case = attention_case(0, heads, dataclasses.replace(scoring, scale=heads.dim**-0.5), lengths, dtype)
    pages = [1024 // heads.page_size, 256 // heads.page_size]
    case = with_shared_prefixes(case, [0, 1, 0, -1, 1], pages, bundle_size)
    want = dataclasses.replace(case, shared=None).run(ReferenceAttention())
    for what, got, expected in zip(("outputs", "log-sum-exps"), case.run(kernel), want, strict=True):
        _compare(what, got, expected, _tolerance(dtype))


def check_linear(kernel: LinearKernel, weight_format: WeightFormat, dtype: Any) -> None:
    rng = np.random.default_rng(0)
    matrix = _random_weights(rng, (512, 1024), weight_format)
    packed, values = kernel.pack(matrix, weight_format), _stored_values(matrix, weight_format)
    for tokens in (8, 256):  # kernels tile decode and prefill differently
        # Values that bfloat16 holds exactly, since a product with 16-bit weights may round to it.
        x = rng.standard_normal((tokens, 1024), np.float32).astype(jnp.bfloat16).astype(dtype)
        live, want = np.int32(tokens), x.astype(np.float32) @ values.T
        _compare("products", jax.jit(kernel.apply)(x, [packed], live)[0], want, _tolerance(dtype))


def check_experts(kernel: ExpertsKernel, weight_format: WeightFormat, dtype: Any) -> None:
    rng, side = np.random.default_rng(0), 640
    stacks = [_random_weights(rng, (5, side, side), weight_format) for _ in range(2)]
    packed = [kernel.pack(stack, weight_format) for stack in stacks]
    up, down = ([_stored_values(stack[e], weight_format) for e in range(5)] for stack in stacks)

    @jax.jit
    def run(x: Any, routing: Routing, up: Any, down: Any) -> Any:
        return kernel.apply(x, routing, [up], lambda products, _: jnp.tanh(products[0]).astype(dtype), down)

    for tokens in (8, 256):
        x = rng.standard_normal((tokens, side), np.float32).astype(jnp.bfloat16).astype(np.float32)
        # Some choices are -1, and the last expert gets none.
        chosen = rng.random((tokens, 5)).argsort(1)[:, :2].astype(np.int32) - 1
        shares = rng.random(chosen.shape, np.float32)
        want = sum(
            (shares * (chosen == e)).sum(1)[:, None] * (np.tanh(x @ up[e].T) @ down[e].T) for e in range(5)
        )
        routing = Routing(jnp.asarray(chosen), jnp.asarray(shares))
        # A product with 16-bit weights may round the activations between the two to 16 bits.
        tolerance = _tolerance(jnp.bfloat16 if weight_format == "bfloat16" else dtype)
        _compare("outputs", run(x.astype(dtype), routing, *packed), want, tolerance)


def check_recurrence(kernel: RecurrenceKernel, shape: StateShape, dtype: Any, prompt: int = 150) -> None:
    """States are float32 whatever the activations are. Outputs are scaled up to about 1."""
    for got, want in run_case(kernel, shape, dtype, prompt):
        _compare("outputs", got * shape.key_dim**0.5, want * shape.key_dim**0.5, 1e-4)


def check_verify(verify: Callable) -> None:
    for one_hot in (False, True):
        case = verification_case(0, seqs=16, k=3, vocab=9001, one_hot=one_hot)
        _compare("verdicts", jax.jit(verify)(*case), jax.jit(reference.verify)(*case), 0)


def check_sampling(kernel: SamplingKernel) -> None:
    rng, rows, vocab = np.random.default_rng(0), np.arange(8, dtype=np.int32), 20001
    # With coarse logits, rounding cannot move a threshold. The flat rows outgrow any shortlist.
    logits = (rng.standard_normal((8, vocab)) * np.tile([4, 1], 4)[:, None] * 4).round().astype(
        np.float32
    ) / 4
    history, ones = rng.integers(vocab, size=(8, 64), dtype=np.int32), np.ones(8, np.float32)
    penalties = Penalties(*map(jnp.asarray, (rows, rows * 9, rows * 2, ones * 2, ones / 2, ones / 4)))
    top_k = np.array([0, 0, 1, 50, 50, 9000, 0, 0], np.int32)
    filters = Filters(
        *map(jnp.asarray, (top_k, np.where(rows < 3, ones, 0.9 * ones), (rows == 6) * ones / 10))
    )
    noise = Noise(*map(jnp.asarray, (rng.integers(2**32, size=(8, 2), dtype=np.uint32), rows % 3)))

    def run(kernel: SamplingKernel, logits: Any) -> dict[str, Any]:
        return {
            "penalized logits": kernel.penalize(logits, jnp.asarray(history), penalties),
            "filtered logits": kernel.filter(logits, filters),
            "draws": jnp.stack([kernel.draw(logits), kernel.draw(logits, noise)]),
            "top tokens": kernel.top(logits, 32)[1],
        }

    got, want = (jax.jit(functools.partial(run, each))(logits) for each in (kernel, XlaSampling()))
    for what in want:
        _compare(what, got[what], want[what], 1e-6)


class Usage(NamedTuple):
    """What a model asks of its kernels."""

    attention: Mapping[Heads, Sequence[Scoring]]
    weight_format: WeightFormat
    dtype: Any  # of activations
    schemes: Sequence[Scheme] = ()  # of the matrices that are already quantized
    states: StateShape | None = None  # of the recurrent layers


class Check(NamedTuple):
    run: Callable[[Any, Usage], None]  # raises if the kernel is wrong
    varies_with: Literal["pages", "weights"] | None = None  # `jkv check` runs it for every format of these
    lacks: Callable[[Any, Usage], str | None] = lambda kernel, use: None  # why it cannot serve this shape


def _in_each_format(check: Callable[[Any, WeightFormat, Any], None]) -> Check:
    def run(kernel: Any, use: Usage) -> None:
        for weight_format in (use.weight_format, *use.schemes):
            check(kernel, weight_format, use.dtype)

    return Check(run, "weights")


CHECKS = {
    "attention": Check(
        lambda kernel, use: check_attention(kernel, use.attention, use.dtype),
        "pages",
        lambda kernel, use: next(filter(None, map(kernel.lacks, use.attention)), None),
    ),
    "linear": _in_each_format(check_linear),
    "experts": _in_each_format(check_experts),
    "recurrence": Check(
        lambda kernel, use: check_recurrence(kernel, use.states or _USUAL_STATES, use.dtype),
        lacks=lambda kernel, use: kernel.lacks(use.states) if use.states else None,
    ),
    "verify": Check(lambda kernel, use: check_verify(kernel)),
    "sampling": Check(lambda kernel, use: check_sampling(kernel)),
}
"""For each op, under its name in `Kernels`. The engine's start and `jkv check` both go by this table."""
