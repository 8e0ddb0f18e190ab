"""Will a model fit, and how fast can it be? Answered from its config, by the engine's own sizing code."""

import dataclasses
import math
import timeit
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jkv.engine.plan_compile import compile_report
from jkv.errors import InvalidConfig
from jkv.models.checkpoint import Checkpoint
from jkv.models.config import ModelConfig, param_specs
from jkv.ops.targets import Target
from jkv.options import EngineOptions
from jkv.runtime import sizing
from jkv.runtime.jax_setup import find_devices
from jkv.runtime.program import Program
from jkv.runtime.state import count_bytes, scorings

Report = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Machine:
    """Figures are for one device."""

    name: str
    devices: list[Any]
    memory: sizing.Memory | None  # None for a CPU
    bandwidth: float
    arithmetic: float | None = None


def plan(
    model: str,
    options: EngineOptions,
    *,
    target: Target | None = None,
    context: int | None = None,
    kv_heads: int | None = None,
    compile: bool = False,
) -> Report:
    """The figures for `target`, or for this machine. `kv_heads` plans the model as if converted."""
    config = Checkpoint.open(model, weights=False).config
    if kv_heads is not None:
        if kv_heads < 1 or config.num_heads % kv_heads:
            raise InvalidConfig(f"kv_heads must divide the model's {config.num_heads} query heads")
        config = dataclasses.replace(config, num_kv_heads=kv_heads)
    configs = [config]
    if sizing.has_draft_model(options):
        configs.append(Checkpoint.open(str(options.speculative_model), weights=False).config)
    if target is None:
        machine = _this_machine(options.tensor_parallel_size)
    else:
        if (
            "tensor_parallel_size" in options.model_fields_set
            and options.tensor_parallel_size != target.count
        ):
            wanted = Target(target.chip, options.tensor_parallel_size)
            raise InvalidConfig(f"the device's count is the tensor_parallel_size: use {wanted}, not {target}")
        options, chip = options.replace(tensor_parallel_size=target.count), target.chip
        devices = target.devices() if compile else target.stand_ins()
        machine = _Machine(
            str(target), devices, sizing.Memory(chip.allocatable), chip.bandwidth, chip.arithmetic
        )

    program, figures = _figures(configs, options, machine, context)
    report = {
        "model": model,
        "device": machine.name,
        "device_bytes": target.chip.memory if target else machine.memory and machine.memory.limit,
        "bandwidth": machine.bandwidth,
        "bandwidth_source": "published" if target else "measured",
        "kernels": program.setup.kernels.describe(),
        **figures,
        "what_ifs": dict(_what_ifs(configs, options, machine, figures["context"])),
    }
    if compile and report["fits"]:
        report |= compile_report(program, report["pages"])
    return report


def _this_machine(count: int) -> _Machine:
    devices = find_devices()[:count]
    if len(devices) < count:
        raise InvalidConfig(f"tensor_parallel_size is {count}, but JAX sees {len(devices)}: name a device")
    memory = sizing.measure_memory(devices)
    array, read = jnp.ones((2**16, 1024)), jax.jit(lambda x: x.sum(1))
    seconds = min(timeit.repeat(lambda: jax.block_until_ready([read(array) for _ in range(4)]), number=1)) / 4
    # Simulated CPU devices share one memory bus.
    return _Machine(
        devices[0].device_kind, devices, memory, array.nbytes / seconds / (1 if memory else count)
    )


def _figures(
    configs: list[ModelConfig], asked: EngineOptions, machine: _Machine, context: int | None
) -> tuple[Program, Report]:
    config, shards = configs[0], len(machine.devices)
    options = sizing.resolve(asked, config, machine.devices[0].platform)
    assert options.max_model_len and options.max_num_seqs
    if context is not None and not 0 < context <= options.max_model_len:
        raise InvalidConfig(f"context must be from 1 to max_model_len, which is {options.max_model_len}")
    least = context or asked.max_model_len or options.page_size
    programs = [
        Program(each, options, machine.devices, vocab=config.vocab_size, drafting=index > 0, check=False)
        for index, each in enumerate(configs)
    ]
    program, needs = programs[0], sizing.combined([program.needs for program in programs])
    try:
        pages, problem = sizing.pool_pages(needs, config, options, machine.memory, least), None
    except InvalidConfig as error:
        pages, problem = 0, str(error)

    context = context or options.max_model_len
    if 0 < pages < sizing.sequence_pages(config, options, context) and context > least:
        context = pages * options.page_size  # as the engine does, unless it was told a length
    token_bytes = needs.page / options.page_size
    sequences = pages // sizing.sequence_pages(config, options, context)
    batch = min(sequences, options.max_num_seqs)
    outgrown = math.ceil(needs.weights / token_bytes)
    held = sizing.sequence_pages(config, options, outgrown) * options.page_size
    return program, {
        "fits": problem is None,
        "problem": problem,
        "parameters": sum(math.prod(spec.shape) for spec in param_specs(config)),
        "weight_bytes": needs.weights * shards,
        "kv_bytes_per_token": math.ceil(token_bytes * shards),
        "kv_head_copies": max(shards // config.num_kv_heads, 1),
        "per_device": {
            "weight_bytes": needs.weights,
            "pool_bytes": pages * needs.page,
            "buffer_bytes": needs.buffers,
            "scratch_bytes": needs.scratch,
        },
        "page_size": options.page_size,
        "pages": pages,
        "context": context,
        "pages_per_sequence": sizing.sequence_pages(config, options, context),
        "concurrent_sequences": sequences,
        "cache_outgrows_weights_at": outgrown if held >= outgrown else None,
        "decode_bound": [
            {"sequences": n, "tokens_per_second": n * machine.bandwidth / decode_bytes(program, n, context)}
            for n in sorted({min(batch, 1), batch} - {0})
        ],
        "prefill_bound": machine.arithmetic
        and shards * machine.arithmetic / prefill_operations(program, context),
    }


def _keys_seen(program: Program, position: int) -> int:
    """By one query, summed over the layers."""
    config, options = program.setup.config, program.setup.options
    held = min(position, sizing.sequence_pages(config, options, position) * options.page_size)
    windows = [None if options.stride else scorings(layer, options)[0].window for layer in config.attention]
    return sum(min(held, window + options.sink_tokens if window else held) for window in windows)


def decode_bytes(program: Program, sequences: int, context: int) -> float:
    """What one device must read for one token of each sequence, without speculation."""
    config, weights = program.setup.config, program.needs.weights
    if not config.tied_head:  # only a few rows of the embedding are read
        weights -= count_bytes(program.placer.shapes(param_specs(config)[0])) // program.setup.shards
    return (
        weights
        + sequences * _keys_seen(program, context) * count_bytes(program.page) / program.layout.page_size
    )


def prefill_operations(program: Program, context: int) -> float:
    """For the middle token of a prompt as long as the context."""
    config = program.setup.config
    products = sum(math.prod(spec.shape) for spec in param_specs(config) if spec.kind == "matrix")
    return 2 * products + 4 * config.num_heads * config.head_dim * _keys_seen(program, -(-context // 2))


def _what_ifs(
    configs: list[ModelConfig], options: EngineOptions, machine: _Machine, context: int
) -> Iterator[tuple[str, Report]]:
    """The same figures with one thing changed."""
    config = configs[0]
    changes: list[tuple[str, Any]] = [
        *(("kv_heads", n) for n in (8, 1) if n < config.num_kv_heads and config.num_heads % n == 0),
        *((name, to) for name in ("kv_cache_dtype", "quantization") for to in ("int8", "int4")),
        ("window", max(context // 4, 1)),
    ]
    for name, value in changes:
        if name == "kv_heads":
            variant = [dataclasses.replace(config, num_kv_heads=value), *configs[1:]], options
        elif getattr(options, name) != value:
            variant = configs, options.replace(**{name: value})
        else:
            continue
        try:
            yield f"{name}={value}", _figures(*variant, machine, context)[1]
        except InvalidConfig:
            continue  # it cannot be combined with the other options
