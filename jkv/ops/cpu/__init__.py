"""Threaded C++ vector kernels for the CPU, called through `jax.ffi` and built on first use."""

from jkv.ops.cpu.attention import CpuAttention
from jkv.ops.cpu.library import available
from jkv.ops.cpu.linear import CpuLinear

__all__ = ["CpuAttention", "CpuLinear", "available"]
