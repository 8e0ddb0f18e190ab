"""How near a run came to what its machine can read and compute."""

import json
from pathlib import Path
from typing import Any

from jkv.bench.serving import Report, Timing
from jkv.errors import InvalidConfig, ModelError
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.spec import ModelConfig
from jkv.options import EngineOptions
from jkv.userfiles import MAX_CONFIG_CHARS, read_text

Limits = dict[str, float]
_RATES = "bytes_per_second", "operations_per_second"


def read_limits(path: Path) -> Limits:
    """One device's limits, from a report of `jkv check` or `jkv bench kernels --json`."""
    text = read_text(path, max_chars=MAX_CONFIG_CHARS)
    try:
        limits = {rate: float(json.loads(text)["limits"][rate]) for rate in _RATES}
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        limits = {}
    if not limits or not all(value > 0 for value in limits.values()):
        raise InvalidConfig(f"{path} is not a report of `jkv bench kernels --json` or `jkv check`")
    return limits


def measure_limits() -> Limits:
    """One device's limits, by the same plain sums and products as in `jkv bench kernels`."""

    from jkv.bench import kernel_timing, kernel_work
    from jkv.runtime.jax_setup import configure_jax, find_devices
    from pallas_kernels.attention.interface import Heads
    from pallas_kernels.formats import FORMATS

    configure_jax()  # while JAX can still be told how much of a GPU to take
    device = find_devices()[0]
    sizes = kernel_work.CPU_SIZES if device.platform == "cpu" else kernel_work.ACCELERATOR_SIZES
    works = kernel_work.all_work(device, Heads(8, 4, 128, 16, FORMATS["bfloat16"]), sizes)
    plain = (work for work in works if kernel_timing.sets_limit(work.op, work.format))
    return kernel_timing.summarize(list(kernel_timing.time_work(plain, sizes.uncached, 0.3)))["limits"]


def model_config(model: str) -> ModelConfig:
    try:
        return Checkpoint.open(model, weights=False).config
    except ModelError as error:
        raise InvalidConfig(f"--limits needs the model's config.json, from --model: {error}") from None


def share_of_limit(
    config: ModelConfig,
    info: dict[str, Any],
    report: Report,
    timings: list[Timing],
    limits: Limits,
    servers: int,
) -> Report:
    """The least that the run's steps had to read and compute, over what its devices could have in that time.

    Each step reads the weights, and each output token after the first reads its sequence's cache.
    """
    import jax

    from jkv.planning import bounds
    from jkv.runtime.program import Program

    names = {"dtype", "quantization", "kv_cache_dtype", "page_size", "window", "sink_tokens", "stride"}
    names |= {"sparse_pages", "max_model_len", "max_num_seqs", "max_num_batched_tokens"}
    # The reference kernels pad nothing and need no build, and this machine's own may not be the engine's.
    options = EngineOptions(**{name: info["options"][name] for name in names}, kernels="reference")
    program = Program(config, options, jax.local_devices()[:1], check=False)

    weights = bounds.decode_bytes(program, 0, 1)
    read, computed = report["steps"] * weights, 0.0
    for timing in timings:
        prompt, cached, decoded = timing.prompt_tokens, timing.cached_tokens, max(timing.output_tokens - 1, 0)
        if not info["options"]["speculative_model"]:  # or several tokens would share one read
            read += bounds.decode_bytes(program, decoded, prompt + decoded // 2) - weights
        # The tokens from `cached` to the end have the same middle as a prompt this long.
        computed += (prompt - cached + decoded) * bounds.prefill_operations(
            program, cached + prompt + decoded
        )
        computed += timing.output_tokens * bounds.head_operations(config)
    engines = servers * info["options"].get("data_parallel_size", 1)  # an older server has none
    seconds = report["seconds"] * info["options"]["tensor_parallel_size"] * engines
    return limits | {
        "bandwidth_share": read / seconds / limits["bytes_per_second"],
        "arithmetic_share": computed / seconds / limits["operations_per_second"],
    }
