"""The least that a device must read and compute for a token."""

import math
from collections.abc import Collection

from jkv.models.decoder import param_specs
from jkv.models.layers.base import ParamSpec
from jkv.models.spec import ExpertsSpec, ModelConfig
from jkv.runtime.memory import sequence_blocks
from jkv.runtime.planes import scorings
from jkv.runtime.program import Program
from jkv.runtime.state import Setup, count_bytes


def decode_bytes(program: Program, sequences: int, context: int) -> float:
    """What one device must read for one token of each sequence, without speculation."""
    setup, weights = program.setup, float(program.needs.weights)
    head = "embed" if setup.config.tied_head else "head"
    for spec in param_specs(setup.config):
        # Of any other table, only a few rows are read.
        read = spec.name == head if spec.kind == "table" else _touched(setup.config, spec, sequences)
        if read < 1:
            weights -= (1 - read) * count_bytes(program.placer.shapes(spec)) / setup.shards
    seen = zip(_keys_seen(setup, context), setup.planes.of_layer, strict=True)
    slots = sum(keys * len(planes) for keys, planes in seen)
    # A recurrent layer's matrices are read and written, in float32.
    states = 2 * 4 * _state_numbers(setup.config) / setup.shards
    return weights + sequences * (slots * count_bytes(program.plane) / setup.options.page_size + states)


def prefill_operations(program: Program, context: int) -> float:
    """For the middle token of a prompt as long as the context."""
    config = program.setup.config
    products = active_parameters(config, ("matrix", "router", "stack", "per_head"))
    seen = zip(_keys_seen(program.setup, -(-context // 2)), config.attention, strict=True)
    attended = sum(
        keys * spec.heads * (spec.head_dim + (spec.latent or spec.head_dim)) for keys, spec in seen
    )
    return 2 * (products + attended) + 6 * _state_numbers(config)


def head_operations(config: ModelConfig) -> int:
    """For one token's logits."""
    return 2 * config.vocab_size * (config.embed_size or config.hidden_size)


def active_parameters(config: ModelConfig, kinds: Collection[str] | None = None) -> int:
    """All the parameters, or those of some kinds, less the experts that a token does not choose."""
    specs = (spec for spec in param_specs(config) if kinds is None or spec.kind in kinds)
    return sum(round(math.prod(spec.shape) * _touched(config, spec, 1)) for spec in specs)


def _state_numbers(config: ModelConfig) -> int:
    return sum(spec.heads * spec.key_dim * spec.value_dim for spec in config.recurrent)


def _touched(config: ModelConfig, spec: ParamSpec, tokens: int) -> float:
    """The expected part of a parameter that a step uses, if tokens choose evenly and independently."""
    if spec.axes[0] != "experts":
        return 1
    part = config.layers[int(spec.name.split(".")[1])].feed_forward
    assert isinstance(part, ExpertsSpec)
    return 1 - (1 - part.router.active / part.router.experts) ** tokens


def _keys_seen(setup: Setup, position: int) -> list[int]:
    """By one query, in each layer."""
    options = setup.options
    if options.sparse_pages:
        position = min(position, sequence_blocks(setup, position) * options.page_size)
    windows = [
        None if options.stride else scorings(spec, options)[0].window for spec in setup.config.attention
    ]
    return [min(position, window + options.sink_tokens) if window else position for window in windows]
