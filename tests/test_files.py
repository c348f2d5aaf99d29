import os
import resource

import pytest

from densedisp_edge.files import write_atomically, write_files_atomically


def test_failed_write_leaves_only_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    target = tmp_path / "result"
    write_atomically(target, b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="result"):
        write_atomically(target, b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("result", b"old")]


def test_failed_write_of_one_file_replaces_none(tmp_path):
    expected = {tmp_path / "weights": b"old weights", tmp_path / "graph": b"old graph"}
    write_files_atomically(expected)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="graph"):
            write_files_atomically({tmp_path / "weights": b"new", tmp_path / "graph": bytes(1000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
