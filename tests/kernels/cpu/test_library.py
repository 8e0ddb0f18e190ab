import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jkv.errors import InvalidConfig
from jkv.kernels.cpu import build, library


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A stand-in that takes a moment, counts its runs in `runs` and writes its last argument."""
    script = tmp_path / "cxx"
    script.write_text(
        f'#!/bin/sh\necho >> "{tmp_path}/runs"\nsleep 0.1\nfor last; do :; done\necho code > "$last"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return script


def test_callers_at_once_build_once(compiler):
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: build.build(), range(4)))
    assert path.exists() and build.build() == path
    assert compiler.with_name("runs").read_text() == "\n"


def test_the_cache_key_covers_whatever_changes_the_library(compiler, monkeypatch, tmp_path):
    paths = [build.build()]
    for change in (
        lambda: monkeypatch.setenv("CXXFLAGS", "-g"),
        lambda: compiler.write_text(compiler.read_text() + "# a new version\n"),
        lambda: monkeypatch.setattr(build, "_processor", lambda: "another"),
        lambda: monkeypatch.setattr(build.jaxlib, "__version__", "99"),
        lambda: monkeypatch.setattr(build, "SOURCES", tmp_path),
        lambda: (tmp_path / "new.h").write_text("int x;"),
    ):
        change()
        paths.append(build.build())
    assert len(set(paths)) == len(paths)


def test_no_compiler_is_a_reason(compiler, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no C++ compiler was found (tried no-such-compiler)" in library._load.__wrapped__()


def test_a_failed_build_is_a_reason_and_is_not_cached(compiler):
    compiler.write_text("#!/bin/sh\necho out of memory >&2\nexit 1\n")
    assert "out of memory" in library._load.__wrapped__()
    assert not list(compiler.parent.rglob("*.so"))


def test_a_cache_that_cannot_be_written_does_not_stop_the_build(compiler, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(compiler))  # a file
    assert build.build().exists()


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"\0" + data[1:]],
    ids=["cut in half", "empty", "one byte changed"],
)
def test_a_damaged_library_is_built_again_before_it_is_loaded(damage, compiler, caplog):
    path = build.build()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: build.build().read_bytes(), range(4))) == {whole}
    assert compiler.with_name("runs").read_text() == "\n\n"
    assert caplog.text.count("are damaged") == 1


def test_a_library_that_does_not_load_is_a_reason_and_is_built_again(compiler):
    assert ".so" in library._load.__wrapped__()
    build.build()
    assert compiler.with_name("runs").read_text() == "\n\n"


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000\n"}, 6),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_threads_follow_affinity_and_quota(files, threads, tmp_path, monkeypatch):
    monkeypatch.delenv("JKV_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert library.thread_count(tmp_path) == threads
    monkeypatch.setenv("JKV_NUM_THREADS", "9")
    assert library.thread_count(tmp_path) == 9


def test_flags_with_an_open_quote_are_named(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-DX='a")
    with pytest.raises(build.BuildError, match="CXXFLAGS"):
        build.build()


@pytest.mark.parametrize("value", ["0", "-1", "two", "1000"])
def test_a_bad_thread_count_is_refused(value, monkeypatch):
    monkeypatch.setenv("JKV_NUM_THREADS", value)
    with pytest.raises(InvalidConfig, match="JKV_NUM_THREADS"):
        library.thread_count()


@pytest.mark.compile
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
@pytest.mark.parametrize("flags", ["-march=x86-64", "-mno-avx512f"])
def test_narrower_instruction_sets_with_many_threads(flags):
    """SSE2 takes the paths that NEON does: four lanes, and no 16-bit products."""
    tests = [os.path.join(os.path.dirname(__file__), f"test_{name}.py") for name in ("linear", "attention")]
    env = os.environ | {"CXXFLAGS": flags, "JKV_NUM_THREADS": "5"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.compile
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
def test_avx512_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXXFLAGS", "-march=cooperlake")
    assert build.build().stat().st_size
