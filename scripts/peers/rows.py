"""What is compared."""

import random
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Row:
    """jkv with `options` runs against llama.cpp, or against itself with the `against` options."""

    title: str
    target: float
    kind: Literal["decode", "prefill", "serving"] = "decode"
    sequences: int = 1
    context: int = 128
    steps: int = 32
    options: dict[str, Any] = field(default_factory=dict)
    against: dict[str, Any] | None = None

    @property
    def weights(self) -> tuple[str, ...]:
        """The GGUF types that llama.cpp may use."""
        return ("Q8_0",) if self.options.get("quantization") else ("F16", "BF16")

    def prompts(self, vocab: int) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(vocab), k=self.context) for _ in range(self.sequences)]


_INT8 = {"quantization": "int8"}
# The cache only spares each round its untimed prefill. The prompts differ, so they share no page.
_KEPT = {"prefix_caching": True}
_LONG: dict[str, Any] = {"sequences": 8, "context": 2048, "steps": 24}

ROWS = {
    "decode-1": Row("Decode, 1 sequence", 1.2, steps=96),
    "decode-8": Row("Decode, 8 sequences", 1.6, sequences=8),
    "decode-32": Row("Decode, 32 sequences", 1.6, sequences=32, steps=20),
    "decode-long": Row("Decode, 8 sequences at 2,048 tokens", 1.6, options=_KEPT, **_LONG),
    "prefill": Row("Prefill, 512 tokens", 1.25, "prefill", context=512, steps=1),
    "int8-1": Row("8-bit weights, 1 sequence", 1.2, steps=96, options=_INT8),
    "int8-32": Row("8-bit weights, 32 sequences", 1.2, sequences=32, steps=20, options=_INT8),
    "pool": Row(
        "Ten times the pool", 0.95, sequences=8, options={"num_pages": 5120}, against={"num_pages": 512}
    ),
    "int8-pages": Row(
        "int8 against bfloat16 pages", 1.0, options=_KEPT | {"kv_cache_dtype": "int8"}, against=_KEPT, **_LONG
    ),
    "serving": Row("Serving, 16 callers", 1.4, "serving", sequences=16, context=256, steps=128),
}
