"""Sets JAX up for this process, and says when it cannot use the machine's accelerator."""

import contextlib
import functools
import logging
import os
from typing import Any

import jax
from jax._src import compilation_cache

from jkv.errors import InvalidConfig
from jkv.folders import cache_folder
from jkv.runtime.accelerators import GPU_SHARE, find_accelerator

logger = logging.getLogger(__name__)

_JAX_MIN_COMPILE_SECONDS = 1  # JAX's default; any other value is the user's


@functools.cache  # once only, so that what the user sets later also stays
def configure_jax() -> None:
    """Turns the persistent compile cache on, and lets the pool use all of a GPU. The user's settings win."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
    if (
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ
        and jax.config.jax_persistent_cache_min_compile_time_secs == _JAX_MIN_COMPILE_SECONDS
    ):
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _replace_damaged_cache_entries()


def _replace_damaged_cache_entries() -> None:
    """JAX compiles again when it cannot read an entry, but never overwrites one, so this deletes it.

    JAX has no public hook for that, and checking the whole cache instead would slow every start.
    """
    read = compilation_cache.get_executable_and_time

    def read_or_delete(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(cache_key, *args, **kwargs)
        except Exception:
            from etils import epath  # only here, since `jkv.bench.kernels` runs with JAX alone

            with contextlib.suppress(OSError):
                epath.Path(jax.config.jax_compilation_cache_dir, f"{cache_key}-cache").unlink()
            raise  # for JAX to report

    compilation_cache.get_executable_and_time = read_or_delete  # type: ignore[assignment]


def find_devices() -> list[jax.Device]:
    """`jax.devices()`, with the cure if JAX misses an accelerator. Several hosts must have joined by now."""
    platforms = jax.config.jax_platforms
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if no platform that was named has a device
        found = find_accelerator(platforms)
        cure = f"To use {found.name}, {found.cure}. " if found else ""
        cause = str(error) or f"JAX_PLATFORMS is {platforms}, and there is no such device"
        raise InvalidConfig(f"JAX cannot start: {cause}. {cure}JAX_PLATFORMS=cpu chooses the CPU") from error
    if devices[0].platform == "cpu":
        _warn_of_unused_accelerator(platforms)
    return devices


@functools.cache
def _warn_of_unused_accelerator(platforms: str | None) -> None:
    if found := find_accelerator(platforms):
        logger.warning(
            "This machine has %s that JAX cannot use, so jkv runs on the CPU. To use it, %s. "
            "JAX_PLATFORMS=cpu chooses the CPU and silences this",
            *(found.name, found.cure),
        )
