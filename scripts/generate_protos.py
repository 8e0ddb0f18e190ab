"""Writes jkv/v1/ from protos/. With --check, only says whether it is current.

Needs the `lint` extra, which pins the generator: its version is the oldest that the output runs on.
"""

import argparse
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent


def generate() -> dict[Path, str]:
    """The text of each generated file, by its path from the repository's root."""
    with tempfile.TemporaryDirectory() as folder:
        includes = [f"-I{ROOT / 'protos'}", f"-I{files('grpc_tools') / '_proto'}"]
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", *includes, *outputs, *map(str, (ROOT / "protos").rglob("*.proto"))]):
            sys.exit("protoc failed")
        return {path.relative_to(folder): path.read_text() for path in Path(folder).rglob("*_pb2*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the generated code is out of date")
    check = parser.parse_args().check
    for name, text in generate().items():
        path = ROOT / name
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{name} is out of date: run python scripts/generate_protos.py")


if __name__ == "__main__":
    main()
