"""The speed that this machine's memory and float arithmetic allow."""

import jax

import jkv
from jkv.bench.serving_limit import Limits, model_config
from jkv.planning import bounds
from jkv.runtime.defaults import resolve
from jkv.runtime.program import Program
from scripts.peers.rows import Row


def tokens_per_second(model: str, row: Row, limits: Limits) -> float:
    config = model_config(model)
    options = resolve(jkv.EngineOptions(**row.options), config, "cpu")
    program, head = Program(config, options, jax.devices()[:1]), bounds.head_operations(config)
    if row.kind == "prefill":
        tokens, read = row.context, bounds.decode_bytes(program, 1, 1)
        computed = tokens * bounds.prefill_operations(program, row.context) + head
    else:
        tokens, context = row.sequences, row.context + row.steps // 2
        read = bounds.decode_bytes(program, tokens, context)
        # A decoded token is like the middle one of a prompt twice as long.
        computed = tokens * (bounds.prefill_operations(program, 2 * context) + head)
    return tokens / max(read / limits["bytes_per_second"], computed / limits["operations_per_second"])
