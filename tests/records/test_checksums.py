"""Checksums reveal a changed file, and writing them hides no disk error."""

import errno
import os

import pytest

from offleash.records.files import replacing_folder
from offleash.training.checkpoints import damaged_file, write_checksums


def test_each_file_gets_its_own_checksum(tmp_path):
    for name, size in (("a", 2**22), ("b", 1), ("c", 2**10)):
        (tmp_path / name).write_bytes(name.encode() * size)
    write_checksums(tmp_path)
    assert damaged_file(tmp_path) is None
    (tmp_path / "b").write_bytes(b"x")
    assert damaged_file(tmp_path) == "b"


def test_a_flush_that_fails_only_once_leaves_no_folder(tmp_path, monkeypatch):
    faults = [OSError(errno.EIO, "Input/output error")]

    def fsync(_):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="Input/output"), replacing_folder(tmp_path / "saved") as draft:
        (draft / "weights").write_bytes(b"1")
        write_checksums(draft)
    assert not (tmp_path / "saved").exists()
