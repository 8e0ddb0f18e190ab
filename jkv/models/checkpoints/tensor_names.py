"""Where each parameter lies among a family's stored tensors, in both directions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jkv.models.decoder import param_specs
from jkv.models.families import FAMILIES
from jkv.models.layers.base import ParamSpec
from jkv.models.spec import ModelConfig


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint: one parameter, or q, k and v fused."""

    name: str
    """Without the family's prefix."""
    specs: tuple[ParamSpec, ...]
    groups: int
    """The rows form this many equal runs, and each run holds its share of every parameter in turn."""
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(spec.shape[0] for spec in self.specs), *self.specs[0].shape[1:])
        return shape[::-1] if self.transposed else shape

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        runs = (tensor.T if self.transposed else tensor).reshape(self.groups, -1, *self.specs[0].shape[1:])
        ends = np.cumsum([spec.shape[0] // self.groups for spec in self.specs])
        parts = zip(np.split(runs, ends[:-1], axis=1), self.specs, strict=True)
        return [np.ascontiguousarray(part.reshape(spec.shape)) for part, spec in parts]

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        runs = np.concatenate([part.reshape(self.groups, -1, *part.shape[1:]) for part in parts], axis=1)
        tensor = runs.reshape(-1, *runs.shape[2:])
        return np.ascontiguousarray(tensor.T if self.transposed else tensor)


def stored_tensors(config: ModelConfig) -> list[Stored]:
    family = FAMILIES[config.family]
    members: dict[str, list[ParamSpec]] = {}
    for spec in param_specs(config):
        *layer, name = spec.name.removesuffix("_bias").split(".")
        if layer:
            inner = family.layer_modules(config.layers[int(layer[1])])[name]
            module = f"{family.modules['layers']}.{layer[1]}.{inner}"
        else:
            module = family.modules[name]
        members.setdefault(module + (".bias" if spec.name.endswith("_bias") else ".weight"), []).append(spec)
    return [
        Stored(
            name,
            tuple(specs),
            groups=(specs[-1].kv_heads or 1) if family.fused_by_group and len(specs) > 1 else 1,
            transposed=family.transposed and specs[0].kind == "matrix",
        )
        for name, specs in members.items()
    ]
