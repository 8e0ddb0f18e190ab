"""The least that a device must read and compute for a token."""

import math

from jkv.models.decoder import param_specs
from jkv.runtime.memory import sequence_blocks
from jkv.runtime.planes import scorings
from jkv.runtime.program import Program
from jkv.runtime.state import Setup, count_bytes


def decode_bytes(program: Program, sequences: int, context: int) -> float:
    """What one device must read for one token of each sequence, without speculation."""
    setup, weights = program.setup, program.needs.weights
    if not setup.config.tied_head:  # only a few rows of the embedding are read
        weights -= count_bytes(program.placer.shapes(param_specs(setup.config)[0])) // setup.shards
    seen = zip(_keys_seen(setup, context), setup.planes.of_layer, strict=True)
    slots = sum(keys * len(planes) for keys, planes in seen)
    return weights + sequences * slots * count_bytes(program.plane) / setup.options.page_size


def prefill_operations(program: Program, context: int) -> float:
    """For the middle token of a prompt as long as the context."""
    config = program.setup.config
    products = sum(math.prod(spec.shape) for spec in param_specs(config) if spec.kind == "matrix")
    seen = zip(_keys_seen(program.setup, -(-context // 2)), config.attention, strict=True)
    return 2 * products + 4 * sum(keys * spec.heads * spec.head_dim for keys, spec in seen)


def _keys_seen(setup: Setup, position: int) -> list[int]:
    """By one query, in each layer."""
    options = setup.options
    if options.sparse_pages:
        position = min(position, sequence_blocks(setup, position) * options.page_size)
    windows = [
        None if options.stride else scorings(spec, options)[0].window for spec in setup.config.attention
    ]
    return [min(position, window + options.sink_tokens) if window else position for window in windows]
