"""The package's metadata, and the choices that scripts/run makes. `.ci/run newcomer` does real installs."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(name):
    return dict(re.findall("^(.*)==(.*)$", (ROOT / f".ci/constraints-{name}.txt").read_text(), re.MULTILINE))


def test_jax_and_its_followers_are_bounded_by_the_newest_version_tested():
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    followers = [
        each
        for group in groups
        for each in map(Requirement, group)
        if re.fullmatch("jax|jaxlib|jax-.*|flax|optax|orbax-.*|libtpu|nvidia-.*", each.name)
    ]
    assert {"jax", "flax"} <= {each.name for each in followers}
    for each in followers:
        assert f"<={pins('newest')[each.name]}" in map(str, each.specifier), each


@pytest.mark.parametrize("name", ["oldest", "newest"])
def test_ci_pins_every_dependency_to_an_allowed_version(name):
    for each in map(Requirement, PROJECT["dependencies"]):
        assert pins(name)[each.name.replace("_", "-")] in each.specifier


def test_the_pythons_claimed_are_those_that_ci_runs():
    allowed = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(30)))
    ci = (ROOT / ".ci/run").read_text()
    assert re.findall(r"check-newcomer (3\.\d+)", ci) == [allowed[0], allowed[-1]]
    assert set(re.findall(r"(?:check-newcomer|use \w+) (3\.\d+)", ci)) == set(allowed)
    assert f"Python {', '.join(allowed[:-1])} or {allowed[-1]} " in (ROOT / "README.md").read_text()


# An interpreter that claims a version, and makes environments whose pip and jkv only echo their arguments.
PYTHON = """#!/bin/sh
case $1 in
-c) code=$2; shift 2; exec {real} -c "import sys; sys.version_info = {version}; $code" "$@" ;;
-m) mkdir -p "$3/bin"; ln -s {real} "$3/bin/python"
    for name in pip jkv; do printf '#!/bin/sh\\necho %s "$@"\\n' $name >"$3/bin/$name"; done
    chmod +x "$3/bin/pip" "$3/bin/jkv" ;;
*) echo "Python {version}" ;;
esac
"""


@pytest.fixture
def first_run(tmp_path):
    """Runs a copy of scripts/run on a machine that has only these interpreters and device files."""
    checkout, programs = tmp_path / "a checkout", tmp_path / "bin"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    shutil.copy(ROOT / "pyproject.toml", checkout)
    finder = checkout / "jkv/runtime/accelerators.py"
    finder.parent.mkdir(parents=True)
    source = (ROOT / "jkv/runtime/accelerators.py").read_text()
    finder.write_text(source.replace('Path("/")', f"Path({str(tmp_path)!r})"))
    programs.mkdir()
    for name in ("bash", "cat", "chmod", "cksum", "cut", "dirname", "ln", "mkdir", "touch"):
        (programs / name).symlink_to(shutil.which(name))

    def first_run(pythons, devices=(), **variables):
        files = {name: PYTHON.format(real=sys.executable, version=(3, n)) for name, n in pythons.items()}
        for name, text in (files | dict.fromkeys(devices, "")).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            os.chmod(tmp_path / name, 0o755)
        env = {"PATH": str(programs), "HOME": str(tmp_path)} | variables
        return subprocess.run([checkout / "scripts/run", "chat"], env=env, capture_output=True, text=True)

    return first_run


@pytest.mark.parametrize(
    ("pythons", "variables", "chosen"),
    [
        ({"bin/python3": 11, "bin/python3.13": 13}, {}, 13),
        ({"bin/python3": 11, ".pyenv/versions/3.12.1/bin/python": 12}, {}, 12),
        ({"bin/python3": 14, "bin/python3.11": 11}, {}, 11),
        ({"bin/python3": 12, "bin/mine": 11}, {"PYTHON": "mine"}, 11),
    ],
)
def test_a_python_that_gets_the_gpu_kernels_is_preferred(pythons, variables, chosen, first_run):
    done = first_run(pythons, **variables)
    assert f"with Python (3, {chosen})" in done.stderr
    assert done.stdout == "jkv chat\n"


@pytest.mark.parametrize("variables", [{}, {"PYTHON": "python3"}])
def test_an_unsupported_python_is_refused(variables, first_run):
    done = first_run({"bin/python3": 10, "bin/python": 14}, **variables)
    assert done.returncode == 1 and "3.13" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("devices", "variables", "extra"),
    [
        ([], {}, ""),
        (["dev/nvidia0"], {}, "[cuda]"),
        (["dev/nvidia0"], {"JAX_PLATFORMS": "cpu"}, ""),
        (["dev/nvidia0"], {"JKV_EXTRAS": ""}, ""),
        (["dev/nvidia0"], {"JKV_EXTRAS": "tpu"}, "[tpu]"),
    ],
)
def test_the_extra_follows_the_device_and_is_installed_once(devices, variables, extra, first_run, tmp_path):
    done = first_run({"bin/python3": 12}, devices, **variables)
    assert done.stderr.endswith(f"pip install -e {tmp_path}/a checkout{extra}\n")
    assert first_run({}, **variables).stderr == ""
