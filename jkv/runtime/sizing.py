"""Fills in defaults, refuses what a model cannot do, and divides a device's memory."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jkv.cache.lease import Retention
from jkv.errors import InvalidConfig
from jkv.models.config import ModelConfig
from jkv.options import EngineOptions
from jkv.runtime.layout import TRANSFERS, Layout
from jkv.runtime.state import Setup, scorings
from pallas_kernels.attention.interface import Heads
from pallas_kernels.formats import FORMATS

NGRAM = "ngram"
CPU_POOL_BYTES = 2 * 2**30
SPARSE_RECENT_TOKENS = 128
_STREAM_LENGTH = 2**17
_MOST_SLOTS = 2**24  # past this a pool only costs the host bookkeeping
_GIB = 2**30


def resolve(options: EngineOptions, config: ModelConfig, platform: str) -> EngineOptions:
    """The options with every default but `num_pages` filled in."""
    on_cpu, sparse = platform == "cpu", options.sparse_pages
    windows = [scorings(layer, options)[0].window for layer in config.attention]
    for name in ("sink_tokens", "stride"):
        if getattr(options, name) and not any(windows):
            raise InvalidConfig(f"{name} needs a window, and this model has none: set window")
    if sparse and any(windows):
        raise InvalidConfig("sparse_pages cannot be combined with a window, the model's own included")
    reach = retention(config, options)
    endless = reach.window and reach.window + reach.sink_tokens <= config.max_positions
    endless = endless and not config.learned_positions
    default_len = max(config.max_positions, _STREAM_LENGTH if endless and options.sink_tokens else 0)
    if (options.max_model_len or 0) > config.max_positions and not endless:
        raise InvalidConfig(
            f"max_model_len {options.max_model_len} exceeds the model's {config.max_positions} positions. "
            "Only a RoPE model can go further, with a window and sinks that fit them and no stride"
        )
    return options.replace(
        max_model_len=options.max_model_len or default_len,
        # Each sparse sequence has key summaries for the whole of max_model_len.
        max_num_seqs=options.max_num_seqs or (4 if sparse else 64 if on_cpu else 256),
        max_num_batched_tokens=options.max_num_batched_tokens or (512 if on_cpu else 2048),
        prefix_caching=options.prefix_caching and not sparse,
    )


def retention(config: ModelConfig, options: EngineOptions) -> Retention:
    """All layers share one table, so a page stays until the widest window has passed it."""
    windows = [scorings(layer, options)[0].window or 0 for layer in config.attention]
    if options.stride or not all(windows):
        return Retention(options.page_size)
    return Retention(options.page_size, max(windows), options.sink_tokens)


def heads(config: ModelConfig, options: EngineOptions, shards: int) -> Heads:
    """One device's heads. With fewer KV heads than devices, each is held several times."""

    def splits(count: int) -> bool:
        return config.num_heads % count == 0 and not (
            config.num_kv_heads % count and count % config.num_kv_heads
        )

    if not splits(shards):
        sizes = list(filter(splits, range(1, config.num_heads + 1)))
        raise InvalidConfig(
            f"tensor_parallel_size {shards} cannot split {config.num_heads} query heads with "
            f"{config.num_kv_heads} KV heads; use one of {sizes}"
        )
    kv_heads = max(config.num_kv_heads // shards, 1)
    page_format = FORMATS[options.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype]
    return Heads(
        kv_heads, config.num_heads // shards // kv_heads, config.head_dim, options.page_size, page_format
    )


def has_draft_model(options: EngineOptions) -> bool:
    return options.speculative_model not in (None, NGRAM)


def most_drafts(options: EngineOptions) -> int:
    if not options.speculative_model:
        return 0
    return options.num_speculative_tokens or (4 if has_draft_model(options) else 7)


def layout(config: ModelConfig, options: EngineOptions, platform: str, vocab: int, drafting: bool) -> Layout:
    assert options.max_num_seqs and options.max_num_batched_tokens and options.max_model_len
    most = 0 if drafting else most_drafts(options)
    return Layout(
        rows=options.max_num_seqs,
        tokens=options.max_num_batched_tokens,
        max_len=options.max_model_len,
        page_size=options.page_size,
        vocab=vocab,
        layers=config.num_layers,
        smallest_bucket=1 if platform == "cpu" else 16,
        depths=tuple(sorted({0, most if options.num_speculative_tokens else most // 2, most})),
    )


class Needs(NamedTuple):
    """Bytes on one device."""

    weights: int
    buffers: int  # page tables, token history and the like
    scratch: int  # the worst step's temporaries
    page: int  # one page of every layer


def scratch_bytes(setup: Setup, page_bytes: int) -> int:
    """A bound that needs no compile. Tests hold it against the compilers' own figures."""
    config, layout = setup.config, setup.layout
    inner = (config.intermediate_size + 2 * config.num_heads * config.head_dim) // setup.shards
    step = layout.tokens * (4 * config.hidden_size + 3 * inner) * 4
    logit_rows = max(layout.seq_buckets[-1] * (layout.depths[-1] + 1), layout.score_rows)
    transfers = 2 * TRANSFERS * page_bytes * setup.shards
    return max(step, 8 * logit_rows * config.vocab_size * 4, transfers) + 2**28


def combined(needs: Sequence[Needs]) -> Needs:
    """A model and its draft model hold as many pages each, and take turns to run."""
    weights, buffers, scratch, page = zip(*needs, strict=True)
    return Needs(sum(weights), sum(buffers), max(scratch), sum(page))


def sequence_pages(config: ModelConfig, options: EngineOptions, tokens: int) -> int:
    """The pages that a sequence needs to reach this length."""
    reach = retention(config, options)
    pages = reach.pages(tokens)
    if options.sparse_pages:
        return min(pages, options.sparse_pages + reach.pages(SPARSE_RECENT_TOKENS) + 2)
    return min(pages, reach.most_pages or pages)


class Memory(NamedTuple):
    """Bytes on one device."""

    limit: int  # what JAX may allocate
    in_use: int = 0  # by another engine, or by the user's own arrays

    def usable(self, utilization: float) -> int:
        """The engine's share of the whole, unless that would leave no margin in what is still free."""
        return int(min(utilization * self.limit, max(utilization, 0.9) * (self.limit - self.in_use)))


def measure_memory(devices: Sequence[Any]) -> Memory | None:
    """That of the fullest of this host's accelerators, or None for a CPU."""
    local = [each for each in devices if each.platform != "cpu" and each.process_index == jax.process_index()]
    stats = filter(None, (each.memory_stats() for each in local))
    found = [Memory(each["bytes_limit"], each["bytes_in_use"]) for each in stats]
    return min(found, key=lambda each: each.limit - each.in_use, default=None)


def pool_pages(
    needs: Needs, config: ModelConfig, options: EngineOptions, memory: Memory | None, tokens: int
) -> int:
    """The pool's size on a device with this memory, or None for a CPU. It holds `tokens` at least."""
    assert options.max_num_seqs and options.max_model_len
    least = options.num_pages or sequence_pages(config, options, tokens)
    most = _MOST_SLOTS // options.page_size
    if memory is None:
        useful = options.max_num_seqs * -(-options.max_model_len // options.page_size)
        budget = int(CPU_POOL_BYTES * options.memory_utilization / 0.9) // options.tensor_parallel_size
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = Memory(physical // options.tensor_parallel_size)
        most = max(least, min(budget // needs.page, useful))
    usable = memory.usable(options.memory_utilization)
    fixed = needs.weights + needs.buffers + needs.scratch
    if (short := fixed + least * needs.page - usable) > 0:
        raise InvalidConfig(
            f"the model does not fit: each device is {short / _GIB:.2f} GiB short. It may use "
            f"{usable / _GIB:.2f} GiB, and needs {needs.weights / _GIB:.2f} for weights, "
            f"{(needs.buffers + needs.scratch) / _GIB:.2f} for a step and "
            f"{least * needs.page / _GIB:.2f} for the smallest pool. "
            f"What would make it fit: {_remedies(needs, options, memory, least, short)}"
        )
    return options.num_pages or min((usable - fixed) // needs.page, most)


def _remedies(needs: Needs, options: EngineOptions, memory: Memory, pages: int, short: int) -> str:
    bits = {"float32": 32, "bfloat16": 16, "int8": 8.1, "fp8": 8.1, "int4": 5}
    weight_bits = bits[options.quantization or options.dtype]
    page_bits = bits[options.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype]
    pool = pages * needs.page
    remedies = []
    for option, size, now in (
        ("quantization", needs.weights, weight_bits),
        ("kv_cache_dtype", pool, page_bits),
    ):
        remedies += [f"{option}={to}" for to in ("int8", "int4") if size * (1 - bits[to] / now) >= short][:1]
    if (left := (pool - short) // needs.page) > 0:
        remedies.append(
            f"num_pages={left}" if options.num_pages else f"max_model_len={left * options.page_size}"
        )
    if memory.in_use >= short:
        remedies.append(f"freeing the {memory.in_use / _GIB:.2f} GiB that other arrays or engines hold there")
    share = options.memory_utilization + short / (memory.limit - memory.in_use) + 0.005
    if share <= 0.98 and memory.usable(share) - memory.usable(options.memory_utilization) >= short:
        remedies.append(f"memory_utilization={share:.2f}")
    factor = next(n for n in (2, 4, 8, 16, 32, 64) if n == 64 or needs.weights * (1 - 1 / n) >= short)
    more = f"tensor_parallel_size={options.tensor_parallel_size * factor}"
    return ", or ".join([*remedies, more if factor < 64 else "a device with more memory"])
