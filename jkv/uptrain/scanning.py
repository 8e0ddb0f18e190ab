"""Runs the decoder's layers as a loop, so that a deep model compiles almost as quickly as a shallow one."""

import itertools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jkv.models.config import ModelConfig
from jkv.models.decoder import Decoder
from jkv.models.ops import Ops


def scanned_hidden(
    config: ModelConfig, params: dict[str, Any], tokens: Int[Array, "*tokens"], ops: Ops
) -> Float[Array, "*tokens hidden"]:
    """What `Decoder(config, params)(tokens, ops, remat=True)` gives.

    The decoder is run in three parts: its embedding, each layer, and its final norm. `ops.embed` must hand
    on hidden states that it is given in place of token ids.
    """
    outer = {name: value for name, value in params.items() if "." not in name}
    no_layers = replace(config, num_layers=0, attention=())
    middle = replace(no_layers, embed_scale=1.0, embed_size=None, learned_positions=False, final_norm=False)
    names = [name.removeprefix("layers.0.") for name in params if name.startswith("layers.0.")]
    x = Decoder(replace(no_layers, final_norm=False), outer)(tokens, ops)[0]
    for attention, alike in itertools.groupby(range(config.num_layers), config.attention.__getitem__):
        indices, one = list(alike), replace(middle, num_layers=1, attention=(attention,))

        def layer(x: Array, weights: dict[str, Array], one: ModelConfig = one) -> tuple[Array, None]:
            return Decoder(one, outer | weights)(x, ops, remat=True)[0], None

        stacked = {f"layers.0.{n}": jnp.stack([params[f"layers.{i}.{n}"] for i in indices]) for n in names}
        x, _ = jax.lax.scan(layer, x, stacked)
    return Decoder(replace(middle, final_norm=config.final_norm), outer)(x, ops)[0]
