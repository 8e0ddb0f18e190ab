"""Page formats: how keys and values turn into stored codes. A kernel reads `code * scale`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

Encoded = tuple[Shaped[Array, "... dim"], Float[Array, "..."] | None]


@dataclass(frozen=True)
class PageFormat:
    """`encode` gives codes of `dtype` and, if `scaled`, one float32 scale per token and head."""

    name: str
    dtype: Any
    bits: int
    quantize: Callable[[Array], Encoded] | None = None

    @property
    def scaled(self) -> bool:
        return self.quantize is not None

    def encode(self, x: Float[Array, "... dim"]) -> Encoded:
        if self.quantize is None:
            return x.astype(self.dtype), None
        codes, scale = self.quantize(x.astype(jnp.float32))
        return codes.astype(self.dtype), scale


def _divide(x: Array, scale: Array) -> Array:
    return x / jnp.where(scale == 0, 1, scale)[..., None]


def _int8(x: Array) -> Encoded:
    scale = jnp.abs(x).max(-1) / 127
    return jnp.round(_divide(x, scale)), scale


def _fp8(x: Array) -> Encoded:
    scale = jnp.abs(x).max(-1) / 448
    return jnp.clip(_divide(x, scale), -448, 448), scale


def _int4(x: Array) -> Encoded:
    # A signed scale puts the largest magnitude on -8, so that all sixteen codes are used.
    low, high = x.min(-1), x.max(-1)
    scale = jnp.where(-low > high, low, high) / -8
    return jnp.clip(jnp.round(_divide(x, scale)), -8, 7), scale


FORMATS = {
    page_format.name: page_format
    for page_format in (
        PageFormat("float32", jnp.float32, 32),
        PageFormat("bfloat16", jnp.bfloat16, 16),
        PageFormat("int8", jnp.int8, 8, _int8),
        PageFormat("fp8", jnp.float8_e4m3fn, 8, _fp8),
        PageFormat("int4", jnp.int8, 4, _int4),
    )
}
