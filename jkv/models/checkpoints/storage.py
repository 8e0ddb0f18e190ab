"""Reads a checkpoint's files from a disk or an object store, and explains what goes wrong."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jkv.errors import Error, ModelError

AnyPath = Any  # A pathlib.Path or an etils.epath.Path, which is slow to import.

MAX_JSON_BYTES = 100_000_000
DAMAGED = "Delete the file and download or copy it again"

# By scheme: the package that reads it, and the usual way to give it credentials.
_STORES = {
    "gs": ("gcsfs", "run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS"),
    "s3": ("s3fs", "run `aws configure` or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    "az": ("adlfs", "set AZURE_STORAGE_CONNECTION_STRING"),
}


def storage_path(name: str | os.PathLike[str]) -> AnyPath:
    """A local path, or for a URL an `etils.epath` one. `file://` takes the second route to a local folder."""
    name = os.fspath(name)
    if "://" not in name:
        return Path(os.path.expanduser(name))
    if name.partition("://")[0] not in (*_STORES, "file"):
        raise ModelError(f"{name} is not a storage URL (gs://, s3://, az://). A hub id looks like owner/name")
    from etils import epath

    return epath.Path(name.removeprefix("file://"))


def access_advice(name: object) -> str:
    """A sentence to end an error about an object store's URL with. It is empty for any other path."""
    store = _store(name)
    return f". Check the URL and your access to it; for credentials, {store[1]}" if store else ""


@contextlib.contextmanager
def storage_errors(name: object, verb: str = "use") -> Iterator[None]:
    """Turns a failure to read or write the path `name` into a `ModelError`."""
    store = _store(name)
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        if store and isinstance(error, ImportError):
            raise ModelError(f"{name} needs its storage driver: pip install {store[0]} ({error})") from error
        # Each store's driver has error classes of its own, and most are no OSError.
        if not store and not isinstance(error, OSError):
            raise
        reason = f"{type(error).__name__}: {error}" if store else error
        raise ModelError(f"cannot {verb} {name}: {reason}{access_advice(name)}") from error


@contextlib.contextmanager
def opened(file: AnyPath) -> Iterator[IO[bytes]]:
    with storage_errors(file, "read"), file.open("rb") as stream:
        yield stream


def read_json(file: AnyPath, *, optional: bool = False) -> dict[str, Any]:
    """The object in one of a checkpoint's files. An `optional` file that is absent gives an empty one."""
    if optional and not file.exists():
        return {}
    with opened(file) as stream:
        return parse_json(stream.read(MAX_JSON_BYTES + 1), file)


def parse_json(text: bytes, file: AnyPath) -> dict[str, Any]:
    if len(text) > MAX_JSON_BYTES:
        raise ModelError(f"{file} is larger than {MAX_JSON_BYTES:,} bytes")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} does not hold valid JSON: {error}. {DAMAGED}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{file} does not hold a JSON object")
    return values


def _store(name: object) -> tuple[str, str] | None:
    scheme, found, _ = str(name).partition("://")
    return _STORES.get(scheme) if found else None
