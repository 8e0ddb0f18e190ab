"""jkv: an LLM inference engine in JAX, built around the KV cache.

The names in `__all__` are the public API. They load on first use, so a client never imports JAX.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "EngineOptions": "jkv.options",
    "SamplingParams": "jkv.params",
    "Chunk": "jkv.results",
    "Output": "jkv.results",
    "Result": "jkv.results",
    "Usage": "jkv.results",
    "Error": "jkv.errors",
    "GenerationError": "jkv.errors",
    "InvalidConfig": "jkv.errors",
    "InvalidRequest": "jkv.errors",
    "ModelError": "jkv.errors",
    "Overloaded": "jkv.errors",
    "Unavailable": "jkv.errors",
    "LLM": "jkv.frontend.llm",
    "AsyncLLM": "jkv.frontend.async_llm",
    "Client": "jkv.service.client",
    "AsyncClient": "jkv.service.client",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jkv' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
