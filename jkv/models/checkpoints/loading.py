"""A decoder's parameters, from a checkpoint or from random numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from jkv.errors import ModelError
from jkv.kernels.interface import Matrix
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.dummy import dummy_params
from jkv.models.decoder import param_specs
from jkv.models.layers.base import ParamSpec
from jkv.models.spec import ModelConfig
from pallas_kernels.quantized import Quantized

_STD = 0.02
_INTO_RESIDUAL = ".o", ".down", ".experts_down", ".input_down"


def read_weights(checkpoint: Checkpoint) -> Iterator[tuple[ParamSpec, Matrix]]:
    """Each parameter, contiguous and in its stored dtype. All names and shapes are checked first.

    Those in the config's `schemes` stay quantized. Those that an adapter changes are float32.
    """
    config = checkpoint.config
    if checkpoint.dummy:
        yield from dummy_params(config)
        return
    if not checkpoint.files:
        raise ModelError(f"{checkpoint.name} was opened without its weights")
    updates = checkpoint.adapter.updates(config) if checkpoint.adapter else {}
    for stored, sources in checkpoint.matches():
        for spec, param in zip(stored.specs, stored.split([each.read() for each in sources]), strict=True):
            if spec.name not in config.schemes:
                param = _floats(param)
            if spec.name in updates:
                param = param.astype(np.float32, copy=False)
                for update in updates[spec.name]:
                    update.merge_into(param)
            yield spec, param


def read_params(checkpoint: Checkpoint) -> Iterator[tuple[ParamSpec, np.ndarray]]:
    """The same as plain arrays."""
    return ((spec, _floats(param)) for spec, param in read_weights(checkpoint))


def _floats(param: Any) -> np.ndarray:
    return np.ascontiguousarray(param.dequantized()) if isinstance(param, Quantized) else param


def random_params(config: ModelConfig, *, seed: int = 0) -> Iterator[tuple[ParamSpec, np.ndarray]]:
    """A float32 start for training. Projections into the residual stream shrink with depth, as in GPT-2."""
    rng = np.random.default_rng(seed)
    for spec in param_specs(config):
        if spec.name.endswith("_norm"):
            yield spec, np.full(spec.shape, 1 - config.layers[0].norm.offset, np.float32)
        elif spec.name.endswith("_scale"):
            yield spec, np.ones(spec.shape, np.float32)
        elif spec.name.endswith(("_bias", "_logits")):
            yield spec, np.zeros(spec.shape, np.float32)
        else:
            scale = _STD * (2 * len(config.layers)) ** -0.5 if spec.name.endswith(_INTO_RESIDUAL) else _STD
            yield spec, rng.standard_normal(spec.shape, np.float32) * np.float32(scale)
