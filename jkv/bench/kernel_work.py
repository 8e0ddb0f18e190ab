"""What `jkv bench kernels` times: each kernel on each shape, with the bytes and operations it needs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jkv.kernels import checks
from jkv.kernels.cases import shuffled_batch, verification_case
from jkv.kernels.interface import WeightFormat
from jkv.kernels.selection import Kernels, choose_kernels
from pallas_kernels.attention.blocked import BlockedAttention
from pallas_kernels.attention.interface import AttentionKernel, Heads, Scoring
from pallas_kernels.formats import FORMATS
from pallas_kernels.rounding import round_up
from pallas_kernels.verification import reference

Groups = Sequence[tuple[int, int, int]]
"""Sequences, and each one's queries and length. They decode one token or compute a whole prompt."""

CONTIGUOUS = "contiguous"
_LARGEST_PAGE = 256
_DRAFTS = 4


@dataclasses.dataclass(frozen=True)
class Sizes:
    attention: dict[str, Groups]
    matrix: tuple[int, int]
    tokens: tuple[int, ...]
    verification: tuple[int, int]  # sequences, vocabulary
    square: int  # the side of the product that finds the arithmetic limit
    uncached: int  # bytes that no cache of the device holds


def _sizes(seqs: int, context: int, long: int, prompt: int, **others: Any) -> Sizes:
    attention: dict[str, Groups] = {
        f"decode {seqs}x{context}": [(seqs, 1, context)],
        f"decode 1x{long}": [(1, 1, long)],
        f"prefill 2x{prompt}": [(2, prompt, prompt)],
        f"mixed {seqs // 2}x{context}+{prompt // 2}": [
            (seqs // 2, 1, context),
            (1, prompt // 2, prompt // 2),
        ],
    }
    return Sizes(attention, **others)


ACCELERATOR_SIZES = _sizes(
    *(64, 4096, 65536, 2048),
    matrix=(14336, 4096), tokens=(8, 64, 2048), verification=(64, 128256), square=8192, uncached=2**30,
)  # fmt: skip
CPU_SIZES = _sizes(
    *(32, 1024, 8192, 512),
    matrix=(5120, 960), tokens=(1, 32, 256), verification=(8, 49152), square=1024, uncached=2**28,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class TimedCall:
    """`run(stored(), *inputs())` is timed. Calls with the same op and shape are timed in alternation."""

    op: str
    shape: str
    kernel: str
    format: str
    run: Callable[..., Any]
    stored: Callable[[], Any]  # what the work streams from memory
    inputs: Callable[[], tuple]
    bytes: float
    operations: float
    check: Callable[[], None] | None = None
    in_place: bool = False  # `run` returns `stored` anew


def _random(shape: Sequence[int], dtype: Any) -> jax.Array:
    """Random in its first thousands of values, which is all that speed depends on."""
    values = np.random.default_rng(0).standard_normal(8191, np.float32).astype(dtype)
    return jax.jit(lambda x: jnp.resize(x, shape))(values)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _pool(kernel: AttentionKernel, heads: Heads, dtype: Any, num_pages: int) -> Any:
    def fill(x: jax.Array) -> Any:
        page = kernel.write(heads, kernel.allocate(heads, 1), x, x, jnp.arange(heads.page_size))
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, num_pages, 0), page)

    return jax.jit(fill)(_random((heads.page_size, heads.kv_heads, heads.dim), dtype))


def _attention_cost(heads: Heads, groups: Groups, dtype: Any) -> dict[str, Any]:
    token = 2 * heads.kv_heads * (heads.dim * heads.format.bits / 8 + 4 * heads.format.scaled)
    width = heads.kv_heads * heads.group * heads.dim
    moved = sum(n * (length * token + 2 * q * width * jnp.dtype(dtype).itemsize) for n, q, length in groups)
    pairs = sum(n * q * (length - (q - 1) / 2) for n, q, length in groups)
    return {"bytes": moved, "operations": 4 * width * pairs}


def _paged(
    shape: str, groups: Groups, kernel: AttentionKernel, heads: Heads, dtype: Any, label: str
) -> TimedCall:
    lengths = [(q, length) for n, q, length in groups for _ in range(n)]
    batch: Any = shuffled_batch(np.random.default_rng(0), lengths, heads.page_size, len(lengths))
    if label.startswith(CONTIGUOUS):
        batch.table[batch.table > 0] = 1 + np.arange(batch.table.max())
    queries = round_up(int(batch.query_start[-1]), 8), heads.kv_heads * heads.group, heads.dim
    scoring = Scoring(heads.dim**-0.5)
    return TimedCall(
        *("attention", shape, f"{kernel.name}, {label}", heads.format.name),
        run=functools.partial(kernel.attend, heads, scoring),
        stored=lambda: _pool(kernel, heads, dtype, int(batch.table.max()) + 1),
        inputs=lambda: (_random(queries, dtype), batch),
        check=lambda: _check_attention(kernel, heads, scoring, dtype),
        **_attention_cost(heads, groups, dtype),
    )


@functools.cache
def _check_attention(kernel: Any, heads: Heads, scoring: Scoring, dtype: Any) -> None:
    checks.check_attention(kernel, {heads: [scoring]}, dtype)


_check_linear = functools.cache(checks.check_linear)


def _dense(shape: str, groups: Groups, heads: Heads, dtype: Any, platform: str) -> TimedCall:
    heads = dataclasses.replace(heads, format=FORMATS[jnp.dtype(dtype).name])
    backend: Any = "cudnn" if platform == "gpu" else "xla"

    def run(caches: list, *queries: jax.Array) -> list:
        return [
            jax.nn.dot_product_attention(q, k, v, is_causal=q.shape[1] > 1, implementation=backend)
            for q, (k, v) in zip(queries, caches, strict=True)
        ]

    return TimedCall(
        *("attention", shape, f"dense {backend}", heads.format.name),
        run=run,
        stored=lambda: [
            [_random((n, length, heads.kv_heads, heads.dim), dtype) for _ in "kv"] for n, _, length in groups
        ],
        inputs=lambda: tuple(
            _random((n, q, heads.kv_heads * heads.group, heads.dim), dtype) for n, q, _ in groups
        ),
        **_attention_cost(heads, groups, dtype),
    )


def _write(kernel: AttentionKernel, heads: Heads, dtype: Any, tokens: int, step: int) -> TimedCall:
    """Tokens `step` slots apart: one to a page for decode, side by side for prefill."""
    shape = tokens, heads.kv_heads, heads.dim
    return TimedCall(
        *("page write", f"{'prefill' if step == 1 else 'decode'} {tokens}", kernel.name, heads.format.name),
        run=functools.partial(kernel.write, heads),
        stored=lambda: _pool(kernel, heads, dtype, tokens * step // heads.page_size + 1),
        inputs=lambda: (
            _random(shape, dtype),
            _random(shape, dtype),
            np.arange(tokens, dtype=np.int32) * step,
        ),
        bytes=2 * np.prod(shape) * (jnp.dtype(dtype).itemsize + heads.format.bits / 8),
        operations=0,
        in_place=True,
    )


def _linear(kernels: Kernels, weight_format: WeightFormat, sizes: Sizes) -> Iterator[TimedCall]:
    kernel, dtype, (outputs, inputs) = kernels.linear, kernels.activation_dtype, sizes.matrix

    @functools.cache
    def packed() -> Any:
        return kernel.pack(np.random.default_rng(0).standard_normal(sizes.matrix, np.float32), weight_format)

    def work(tokens: int) -> TimedCall:
        return TimedCall(
            *("linear", f"{tokens}x{inputs}x{outputs}", kernel.name, str(weight_format)),
            run=lambda weight, x, live: kernel.apply(x, [weight], live),
            stored=packed,
            inputs=lambda: (_random((tokens, inputs), dtype), np.int32(tokens)),
            bytes=_bytes(kernel.shapes(sizes.matrix, weight_format)),
            operations=2 * tokens * inputs * outputs,
            check=lambda: _check_linear(kernel, weight_format, dtype),
        )

    return map(work, sizes.tokens)


def _verification(name: str, verify: Callable, seqs: int, vocab: int) -> TimedCall:
    """Every draft is accepted, so every logit has to be read."""
    _, drafts = verification_case(0, seqs, _DRAFTS, 8, one_hot=True)
    count, mode = (np.full(seqs, value, np.int32) for value in (_DRAFTS, reference.UNSEEDED))
    arrays: Any = {"tokens": np.abs(drafts.tokens), "count": count, "mode": mode, "coins": drafts.coins * 0}
    return TimedCall(
        *("verification", f"{seqs}x{_DRAFTS}x{vocab}", name, "float32"),
        run=lambda logits, drafts: verify(logits[0], drafts._replace(logits=logits[1])),
        stored=lambda: [_random((seqs, k, vocab), jnp.float32) for k in (_DRAFTS + 1, _DRAFTS)],
        inputs=lambda: (drafts._replace(**arrays),),
        bytes=4 * seqs * (2 * _DRAFTS + 1) * vocab,
        operations=0,
        check=None if verify is reference.verify else lambda: checks.check_verify(verify),
    )


def _limits(sizes: Sizes, dtype: Any) -> Iterator[TimedCall]:
    side, rows = sizes.square, sizes.uncached // 4096
    yield TimedCall(
        *("limit", "sum of an array", "XLA", "float32"),
        run=lambda x: x.sum(1),
        stored=lambda: _random((rows, 1024), jnp.float32),
        inputs=tuple,
        bytes=sizes.uncached,
        operations=0,
    )
    yield TimedCall(
        *("limit", f"{side}x{side}x{side}", "XLA", jnp.dtype(dtype).name),
        run=jnp.dot,
        stored=lambda: _random((side, side), dtype),
        inputs=lambda: (_random((side, side), dtype),),
        bytes=3 * side**2 * jnp.dtype(dtype).itemsize,
        operations=2 * side**3,
    )


def all_work(device: jax.Device, heads: Heads, sizes: Sizes) -> Iterator[TimedCall]:
    """The kernels that the engine would choose here, and their yardsticks. `heads` is in bfloat16."""

    def choose(heads: Heads, weight_format: WeightFormat = "bfloat16") -> Kernels:
        return choose_kernels(device, {heads: []}, weight_format, check=False)

    kernels = choose(heads)
    kernel, dtype = kernels.attention, kernels.activation_dtype
    yield from _limits(sizes, dtype)
    for index, (shape, groups) in enumerate(sizes.attention.items()):
        yield _paged(shape, groups, kernel, heads, dtype, "paged")
        for size in dict.fromkeys((heads.page_size, _LARGEST_PAGE)):
            if not kernel.lacks(large := dataclasses.replace(heads, page_size=size)):
                yield _paged(shape, groups, kernel, large, dtype, f"{CONTIGUOUS} pages of {size}")
        for page_format in FORMATS.values():
            if page_format.scaled and index == 0:
                small = dataclasses.replace(heads, format=page_format)
                yield _paged(shape, groups, choose(small).attention, small, dtype, "paged")
        if device.platform != "cpu" and not isinstance(kernel, BlockedAttention):
            yield _paged(shape, groups, BlockedAttention(), heads, dtype, "paged")
        yield _dense(shape, groups, heads, dtype, device.platform)
    yield _write(kernel, heads, dtype, sizes.tokens[1], heads.page_size)
    yield _write(kernel, heads, dtype, sizes.tokens[-1], 1)
    formats: tuple[WeightFormat, ...] = "bfloat16", "int8", "int4"
    for same_shape in zip(*(_linear(choose(heads, name), name, sizes) for name in formats), strict=True):
        yield from same_shape
    for name, verify in {
        kernels.describe()["verification"]: kernels.verify,
        "reference": reference.verify,
    }.items():
        yield _verification(name, verify, *sizes.verification)
