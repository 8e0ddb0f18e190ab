"""Chooses each op's kernel: the first, best first, that serves the shape and passes its check."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp

from jkv.errors import InvalidConfig
from jkv.kernels import checks
from jkv.kernels.experts import TiledExperts
from jkv.kernels.interface import ExpertsKernel, LinearKernel, WeightFormat
from jkv.kernels.linear import XlaLinear, warn_once
from jkv.kernels.weight_formats import scheme_of
from pallas_kernels.attention.blocked import BlockedAttention
from pallas_kernels.attention.interface import AttentionKernel, Heads, Scoring
from pallas_kernels.attention.reference import ReferenceAttention
from pallas_kernels.recurrence.chunked import ChunkedRecurrence
from pallas_kernels.recurrence.interface import RecurrenceKernel, StateShape
from pallas_kernels.sampling.interface import SamplingKernel
from pallas_kernels.sampling.reference import XlaSampling
from pallas_kernels.schemes import Scheme
from pallas_kernels.verification.reference import verify as reference_verify

logger = logging.getLogger(__name__)

BLOCK_SIZES = "JKV_BLOCK_SIZES"
_CPU_BLOCKS = BlockedAttention(decode_queries=1, prefill_queries=32, tile_keys=128, turn_keys=512)


@dataclasses.dataclass(frozen=True)
class Kernels:
    attention: AttentionKernel
    linear: LinearKernel
    verify: Callable
    sampling: SamplingKernel
    activation_dtype: Any
    experts: ExpertsKernel | None = None  # if the model has any
    recurrence: RecurrenceKernel | None = None  # likewise

    def describe(self) -> dict[str, str]:
        verify = getattr(self.verify, "func", self.verify).__module__.rpartition(".")[2]
        names = {"attention": self.attention.name, "linear": self.linear.name, "verification": verify}
        return (
            names
            | {"sampling": self.sampling.name}
            | ({"experts": self.experts.name} if self.experts else {})
            | ({"recurrence": self.recurrence.name} if self.recurrence else {})
        )


def choose_kernels(
    device: jax.Device,
    uses: Mapping[Heads, Sequence[Scoring]],
    weight_format: WeightFormat,
    *,
    schemes: Sequence[Scheme] = (),
    experts: bool = False,
    states: StateShape | None = None,
    reference: bool = False,
    xla: bool = False,
    check: bool = True,
) -> Kernels:
    """`uses` has the ways in which the layers attend. They share a pool, so one kernel must serve them all.

    `schemes` are those of the matrices that are already quantized. `states` are the recurrent layers'.
    `xla` passes over every Pallas and C++ kernel. `check` runs each candidate on an accelerator, so turn it
    off for a device that only compiles.
    """
    on_cpu = device.platform == "cpu"
    dtype = (
        jnp.float32 if on_cpu or "float32" in (weight_format, next(iter(uses)).format.name) else jnp.bfloat16
    )
    sampling = XlaSampling(shortlist=device.platform != "tpu")
    kernels = Kernels(ReferenceAttention(), XlaLinear(widen=on_cpu), reference_verify, sampling, dtype)
    if experts:
        kernels = dataclasses.replace(kernels, experts=TiledExperts(XlaLinear(widen=on_cpu)))
    if states:
        kernels = dataclasses.replace(kernels, recurrence=ChunkedRecurrence())
    reasons = ["the reference was asked for"] if reference else ["plain XLA was asked for"] if xla else []
    if not reference:
        usage, chosen = checks.Usage(uses, weight_format, dtype, schemes, states), dict[str, Any]()
        for op, kernel in offers(device, [weight_format, *schemes], dtype, reasons, xla=xla):
            if op in chosen or getattr(kernels, op) is None:
                continue
            if op == "attention":
                kernel = _resize(kernel, first=not reasons)
            name = getattr(kernel, "name", "Pallas")
            if lack := checks.CHECKS[op].lacks(kernel, usage):
                reasons.append(f"{name} {op} lacks this shape: {lack}")
            elif check and not on_cpu and not _passes(device, op, name, kernel, usage):
                reasons.append(f"{name} {op} failed its check")
            else:
                chosen[op] = kernel
        kernels = dataclasses.replace(kernels, **chosen)
    names = ", ".join(f"{op}: {name}" for op, name in kernels.describe().items())
    logger.info(
        "Kernels on %s: %s (%s)", device.device_kind, names, "; ".join(reasons) or "the best for this device"
    )
    return kernels


def with_byte_inputs(kernels: Kernels, inputs: int, formats: Sequence[WeightFormat]) -> Kernels:
    """The kernels for `quantize_activations`. Some matrix with this many inputs must gain from it."""
    from jkv.kernels import cpu

    linear = cpu.CpuLinear(byte_inputs=True)
    if not isinstance(kernels.linear, cpu.CpuLinear):
        raise InvalidConfig("quantize_activations needs the CPU's C++ kernels")
    if not any(linear.encoding(inputs, each).byte_inputs for each in formats):
        raise InvalidConfig(
            "quantize_activations needs int4 weights and AVX2, or int8 weights and AVX512-VNNI, "
            "in groups of a multiple of 32"
        )
    return dataclasses.replace(kernels, linear=linear, experts=kernels.experts and cpu.CpuExperts(True))


def offers(
    device: jax.Device, formats: Sequence[WeightFormat], dtype: Any, reasons: list[str], *, xla: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each op's kernels for this device, best first. `reasons` gains why a better one is missing."""
    on_cpu = device.platform == "cpu"
    if not xla:
        yield from (_cpu_offers(reasons) if on_cpu else _accelerator_offers(device, formats, dtype, reasons))
    yield "attention", _CPU_BLOCKS if on_cpu else BlockedAttention()


def _cpu_offers(reasons: list[str]) -> Iterator[tuple[str, Any]]:
    from jkv.kernels import cpu

    if problem := cpu.why_unavailable():
        warn_once(f"The CPU vector kernels are not available, so jkv runs several times slower: {problem}")
        reasons.append("the vector kernels are not available")
    else:
        yield "attention", cpu.CpuAttention()
        yield "linear", cpu.CpuLinear()
        yield "experts", cpu.CpuExperts()
        yield "sampling", cpu.CpuSampling()
        yield "recurrence", cpu.CpuRecurrence()


def _accelerator_offers(
    device: jax.Device, formats: Sequence[WeightFormat], dtype: Any, reasons: list[str]
) -> Iterator[tuple[str, Any]]:
    """Imports on demand, because Pallas would slow every start on a CPU."""
    packed = dtype == jnp.bfloat16 and any(each and not each.plain_bytes for each in map(scheme_of, formats))
    try:
        yield from (
            _tpu_offers(packed) if device.platform == "tpu" else _gpu_offers(device, packed, dtype, reasons)
        )
    except (ImportError, AttributeError) as error:  # Pallas is experimental, and changes with JAX
        logger.warning("THE PALLAS KERNELS DO NOT LOAD, so jkv falls back to slower ones: %s", error)
        reasons.append("the Pallas kernels do not load")


def _tpu_offers(packed: bool) -> Iterator[tuple[str, Any]]:
    attention, verification, matmul, experts = (
        import_module(f"pallas_kernels.{op}.tpu") for op in ("attention", "verification", "matmul", "experts")
    )
    yield "attention", attention.TpuAttention()
    yield "verify", verification.verify
    linear = XlaLinear(matmul.TpuPacked())
    if packed:
        yield "linear", linear
    yield "experts", TiledExperts(linear, experts.TpuGrouped())
    yield "recurrence", import_module("pallas_kernels.recurrence.tpu").TpuRecurrence()


def _gpu_offers(
    device: jax.Device, packed: bool, dtype: Any, reasons: list[str]
) -> Iterator[tuple[str, Any]]:
    """Hopper's own kernels come before those for any GPU, which it can run too."""
    from pallas_kernels import gpu

    capability = gpu.capability(device) or (0, 0)
    hopper = capability == gpu.HOPPER
    old = (
        capability < gpu.AMPERE and "the Pallas kernels need an NVIDIA GPU of compute capability 8.0 or more"
    )
    if lack := old or gpu.lacks_jax(False, mma=not hopper):
        reasons.append(lack)
        return
    attention, verification, sampling, matmul, experts = (
        import_module(f"pallas_kernels.{op}.gpu")
        for op in ("attention", "verification", "sampling", "matmul", "experts")
    )
    if dtype == jnp.float32:
        reasons.append("the GPU attention kernel multiplies in bfloat16, not float32")
    if hopper and dtype == jnp.bfloat16:
        yield "attention", attention.GpuAttention()
        linear = XlaLinear(matmul.GpuPacked())
        if packed:
            yield "linear", linear
        yield "experts", TiledExperts(linear, experts.GpuGrouped())
    if dtype == jnp.bfloat16 and not gpu.lacks_jax(False, mma=True):
        yield "attention", attention.MmaAttention(capability)
        matmul, experts = (import_module(f"pallas_kernels.{op}.gpu_mma") for op in ("matmul", "experts"))
        linear = XlaLinear(matmul.MmaPacked(capability=capability))
        if packed:
            yield "linear", linear
        yield "experts", TiledExperts(linear, experts.MmaGrouped(capability))
    yield "verify", verification.verify
    yield "sampling", sampling.GpuSampling()
    yield "recurrence", import_module("pallas_kernels.recurrence.gpu").GpuRecurrence()


def _passes(device: jax.Device, op: str, name: str, kernel: Any, usage: checks.Usage) -> bool:
    try:
        with jax.default_device(device):
            checks.CHECKS[op].run(kernel, usage)
    except Exception as error:  # compilers fail in many ways, and every one has a fallback
        logger.warning(
            "KERNEL CHECK FAILED: %s %s on %s is not used, and a slower kernel takes its place. "
            "Please report this, with JAX's version (%s). %s: %.2000s",
            *(name, op, device.device_kind, jax.__version__, type(error).__name__, error),
        )
        return False
    return True


def _resize(kernel: Any, *, first: bool) -> Any:
    """Applies the user's block sizes. They name fields of the first choice; a fallback takes those it has."""
    items = [item for item in os.environ.get(BLOCK_SIZES, "").split(",") if item]
    if not items:
        return kernel
    fields = [f.name for f in dataclasses.fields(kernel) if f.type in (int, int | None)]
    sizes = {}
    for item in items:
        name, _, value = (part.strip() for part in item.partition("="))
        if not (value.isdecimal() and len(value) < 8 and int(value) > 0):
            raise InvalidConfig(f"{BLOCK_SIZES}: {item[:60]!r} is not name=N with N from 1 to 9999999")
        if name in fields:
            sizes[name] = int(value)
        elif first:
            known = ", ".join(fields) or "none"
            raise InvalidConfig(
                f"{BLOCK_SIZES}: {kernel.name} attention has no {name[:60]!r}; it has {known}"
            )
        else:
            logger.info("%s: %s attention has no %r", BLOCK_SIZES, kernel.name, name[:60])
    try:
        return dataclasses.replace(kernel, **sizes)
    except ValueError as error:
        raise InvalidConfig(f"{BLOCK_SIZES}: {error}") from None
