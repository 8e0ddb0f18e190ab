"""Sets JAX up for this process."""

import os
from pathlib import Path

import jax


def configure_jax() -> None:
    """Turns the persistent compile cache on, and lets the pool use all of a GPU. The user's settings win."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.96")
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "jkv" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
