"""Compiles the C++ sources into a shared library, once for each source, compiler, processor and jaxlib."""

import atexit
import contextlib
import fcntl
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib

from jkv.folders import cache_folder

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno"),
    *("-fno-exceptions", "-fvisibility=hidden", "-fPIC", "-shared", "-pthread"),
)


class BuildError(Exception):
    """Why there is no library."""


def build() -> Path:
    """The library's path. Processes that ask at once wait for one of them to compile it."""
    command = compiler_command()
    cache = cache_folder() / "kernels"
    key = _key(command)
    if library := _find_whole(cache, key):
        return library
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        (cache / "lock").touch()
    except OSError as error:
        logger.warning("The CPU kernels cannot be cached, so every start compiles them: %s", error)
        cache = Path(tempfile.mkdtemp(prefix="jkv-kernels-"))
        atexit.register(shutil.rmtree, cache, ignore_errors=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library := _find_whole(cache, key):
            return library
        for damaged in cache.glob(f"{key}-*.so"):
            logger.warning("The cached CPU kernels are damaged, so they are compiled again: %s", damaged)
            damaged.unlink(missing_ok=True)
        logger.info("Compiling the CPU kernels, once")
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            partial = Path(folder) / f"{key}.so"
            _compile(command, partial)
            return partial.replace(cache / _name(key, partial))


def _name(key: str, library: Path) -> str:
    """The name holds a checksum, because loading a damaged library can kill the process with no message."""
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _find_whole(cache: Path, key: str) -> Path | None:
    with contextlib.suppress(OSError):  # it is unreadable, or another process is replacing it
        for library in cache.glob(f"{key}-*.so"):
            if library.name == _name(key, library):
                return library
    return None


def compiler_command() -> list[str]:
    """The compiler and its flags. `CXXFLAGS` come last, so that they win."""
    try:
        chosen, flags = (shlex.split(os.environ.get(name, "")) for name in ("CXX", "CXXFLAGS"))
    except ValueError as error:
        raise BuildError(f"CXX or CXXFLAGS cannot be split into words: {error}") from None
    commands = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    native = ["-march=native"] if platform.machine() == "x86_64" else []  # every 64-bit Arm has NEON
    for program, *arguments in commands:
        if path := shutil.which(program):
            return [path, *arguments, *_FLAGS, *native, *flags]
    tried = ", ".join(map(shlex.join, commands))
    raise BuildError(f"no C++ compiler was found (tried {tried}); install g++ or clang, or set CXX")


def _compile(command: list[str], library: Path) -> None:
    sources = sorted(SOURCES.glob("*.cc"))
    done = subprocess.run(
        [*command, "-I", jax.ffi.include_dir(), *sources, "-o", library],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode or not library.exists():
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()[:1000]}")


def _key(command: list[str]) -> str:
    compiler = os.stat(command[0])
    facts = command, compiler.st_size, compiler.st_mtime_ns, _processor(), jaxlib.__version__
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _processor() -> str:
    """The instruction set, since machines may share a home directory."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith("flags")), platform.machine())
    except OSError:
        return platform.machine()
