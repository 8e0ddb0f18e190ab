"""Hashes of a model's files, for its fingerprint."""

import hashlib
import os
import re
from pathlib import Path

from jkv.models.checkpoints.storage import AnyPath, opened
from jkv.models.checkpoints.tensors import READ_BYTES

_SAMPLES, _SAMPLE_BYTES = 64, 2**14


def _hub_sha256(link: Path) -> str | None:
    """The hub cache names a blob by its SHA-256, which holds unless it was written to after being linked."""
    # One link at a time: a blob that came through Xet is itself a link, to a file named by another hash.
    while link.is_symlink():
        blob = link.parent / link.readlink()
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            return blob.name if blob.stat().st_mtime_ns <= link.lstat().st_mtime_ns else None
        link = blob
    return None


def sha256(file: AnyPath) -> str:
    if isinstance(file, Path) and (known := _hub_sha256(file)):
        return known
    digest = hashlib.sha256()
    with opened(file) as stream:
        while chunk := stream.read(READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def sample_sha256(file: AnyPath) -> str:
    digest = hashlib.sha256()
    with opened(file) as stream:
        size = stream.seek(0, os.SEEK_END)
        for part in range(_SAMPLES):
            stream.seek(size * part // _SAMPLES)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
