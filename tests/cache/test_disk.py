import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from jkv import InvalidConfig
from jkv.cache.stores.disk import DiskStore

SIZE = 100
HEADER = 12
FILE = SIZE + HEADER


def key(n):
    return bytes([n]) * 32


def page(n):
    return np.full(SIZE, n, np.uint8)


def test_pages_that_the_release_stored_are_read_and_written_back_byte_for_byte(tmp_path):
    """tests/released checks that an engine finds these pages, and that they hold the right numbers."""
    stored = Path(__file__).parents[1] / "released/stored/caches/int8"
    old, new = DiskStore(shutil.copytree(stored, tmp_path / "old"), 10**6), DiskStore(tmp_path / "new", 10**6)
    files = {file.relative_to(stored): file.read_bytes() for file in stored.glob("*/*")}
    assert len(files) == 4
    for name, content in files.items():
        page_key = bytes.fromhex(name.name)
        new.write(page_key, old.read(page_key, len(content) - HEADER))
        assert (tmp_path / "new" / name).read_bytes() == content


def test_it_is_private_and_bounded_and_keeps_what_was_used_last(tmp_path):
    store = DiskStore(tmp_path, 3 * FILE)
    for n in range(3):
        store.write(key(n), page(n))
    store.read(key(0), SIZE)
    store.write(key(3), page(3))
    assert [key(n) in store for n in range(4)] == [True, False, True, True]
    [folder] = tmp_path.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600] * 3
    DiskStore(tmp_path, FILE)
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-1],
        lambda b: b + b"x",
        lambda b: b"",
        lambda b: b[:50] + b"x" + b[51:],
        lambda b: b[:4] + b"\2" + b[5:],
    ],
)
def test_a_damaged_file_is_a_miss_and_is_removed(tmp_path, damage):
    store = DiskStore(tmp_path, 1000)
    store.write(key(1), page(1))
    [file] = tmp_path.glob("*/*")
    file.write_bytes(damage(file.read_bytes()))
    assert store.read(key(1), SIZE) is None and key(1) not in store and not file.exists()


def test_a_file_under_another_key_is_a_miss(tmp_path):
    DiskStore(tmp_path, 1000).write(key(1), page(1))
    [file] = tmp_path.glob("*/*")
    file.rename(file.with_name(key(2).hex()))
    assert DiskStore(tmp_path, 1000).read(key(2), SIZE) is None


def test_a_full_disk_and_a_kill_mid_write_leave_nothing_behind(tmp_path):
    store = DiskStore(tmp_path, 1000)
    [folder] = tmp_path.iterdir()
    (folder / f"{key(1).hex()}.{os.getpid()}.part").symlink_to("/dev/full")
    store.write(key(1), page(1))
    assert key(1) not in store and not list(folder.iterdir())
    (folder / f"{key(2).hex()}.123.part").write_bytes(b"JKVP")
    (folder / "notes.txt").write_text("not ours")
    assert key(2) not in DiskStore(tmp_path, 1000)
    assert [file.name for file in folder.iterdir()] == ["notes.txt"]


def test_a_folder_that_cannot_be_used_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidConfig, match="cannot use"):
        DiskStore(tmp_path / "file", 1000)
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    with pytest.raises(InvalidConfig, match="another user"):
        DiskStore(tmp_path, 1000)
