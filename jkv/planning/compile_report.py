"""Compiles the engine's real programs, with no weights, and reads the compiler's account of them."""

import re
from typing import Any

import jax

from jkv.errors import InvalidConfig
from jkv.runtime.commands import Command
from jkv.runtime.program import Program

_PALLAS_CALL = re.compile(r'custom_call_target="(?:tpu_custom_call|mosaic_gpu)')
_KERNEL_NAME = re.compile(r"jkv_[a-z0-9_]+")


def largest_commands(program: Program) -> dict[str, Command]:
    buckets = program.setup.buckets
    seqs = buckets.seq_buckets[-1]
    return {
        "decode": buckets.forward(seqs),
        "prefill": buckets.forward(buckets.tokens),
        "sample": buckets.sample(seqs, buckets.depths[-1]),
    }


def pallas_kernels(compiled: jax.stages.Compiled) -> list[str]:
    """The names of the Pallas kernels that the optimized program calls."""
    calls = filter(_PALLAS_CALL.search, (compiled.as_text() or "").splitlines())
    # Operands carry the names of the kernels that made them, so look at the call's own origin only.
    origins = (re.findall(r'op_name="([^"]*)"', call) for call in calls)
    return sorted({name for origin in origins for name in _KERNEL_NAME.findall("".join(origin))[-1:]})


def compile_report(program: Program, num_pages: int) -> dict[str, Any]:
    """Bytes are for one device."""
    state, programs, kernels = program.state(num_pages), {}, set()
    for name, command in largest_commands(program).items():
        try:
            compiled = program.lower(command, state).compile()
        except jax.errors.JaxRuntimeError as error:
            raise InvalidConfig(f"the {name} program does not compile: {str(error)[:2000]}") from error
        memory: Any = compiled.memory_analysis()
        programs[name] = {
            "argument_bytes": memory.argument_size_in_bytes,
            "aliased_bytes": memory.alias_size_in_bytes,
            "output_bytes": memory.output_size_in_bytes,
            "temporary_bytes": memory.temp_size_in_bytes,
            "code_bytes": memory.generated_code_size_in_bytes,
        }
        kernels.update(pallas_kernels(compiled))
    return {"programs": programs, "pallas_kernels": sorted(kernels)}
