"""One layer: a mixer and a feed-forward part, joined to the residual stream through norms."""

from collections.abc import Iterator
from typing import Any

from flax import nnx
from jaxtyping import Array

from jkv.models.layers.attention import Attention
from jkv.models.layers.base import Params, ParamSpec
from jkv.models.layers.mlp import Mlp
from jkv.models.layers.norm import Norm
from jkv.models.operations import Operations
from jkv.models.spec import AttentionSpec, LayerSpec, MlpSpec, Residual

MODULES: dict[type, Any] = {AttentionSpec: Attention, MlpSpec: Mlp}

_NORMS: dict[Residual, tuple[str, ...]] = {
    "sequential": ("attn_norm", "mlp_norm"),
    "sandwich": ("attn_norm", "attn_out_norm", "mlp_norm", "mlp_out_norm"),
    "post_norm": ("attn_norm", "mlp_norm"),
    "parallel": ("attn_norm", "mlp_norm"),
    "parallel_one_norm": ("attn_norm",),
}


class Layer(nnx.Module):
    @staticmethod
    def parameters(spec: LayerSpec, width: int) -> Iterator[ParamSpec]:
        for name in _NORMS[spec.residual]:
            yield from Norm.parameters(spec.norm, name, width)
        for part in (spec.mixer, spec.feed_forward):
            yield from MODULES[type(part)].parameters(part, width)

    def __init__(self, spec: LayerSpec, width: int, params: Params) -> None:
        self.residual = spec.residual
        self.norms = nnx.Dict({name: Norm(spec.norm, name, params) for name in _NORMS[spec.residual]})
        self.mixer = MODULES[type(spec.mixer)](spec.mixer, width, params)
        self.feed_forward = MODULES[type(spec.feed_forward)](spec.feed_forward, width, params)

    def __call__(self, x: Array, ops: Operations, cache: Any) -> tuple[Array, Any]:
        mixer, feed_forward, norms = self.mixer, self.feed_forward, self.norms

        def total(share: Array, *parts: Any) -> Array:
            """Sums the devices' shares first, so that a bias is added once."""
            y = ops.reduce(share)
            for part in parts:
                y = part.add_bias(y, part.output)
            return y.astype(x.dtype)

        if self.residual == "post_norm":
            mixed, cache = mixer(x, ops, cache)
            x = norms["attn_norm"](x + total(mixed, mixer))
            return norms["mlp_norm"](x + total(feed_forward(x, ops), feed_forward)), cache
        normed = norms["attn_norm"](x)
        mixed, cache = mixer(normed, ops, cache)
        if self.residual in ("parallel", "parallel_one_norm"):
            fed = feed_forward(norms["mlp_norm"](x) if self.residual == "parallel" else normed, ops)
            return x + total(mixed + fed, mixer, feed_forward), cache
        sandwich = self.residual == "sandwich"
        mixed = total(mixed, mixer)
        x = x + (norms["attn_out_norm"](mixed) if sandwich else mixed)
        fed = total(feed_forward(norms["mlp_norm"](x), ops), feed_forward)
        return x + (norms["mlp_out_norm"](fed) if sandwich else fed), cache
