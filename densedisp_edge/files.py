"""Atomic and durable file writes, and the location of the cache directory."""

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

TEMPORARY_FILE_PATTERN = ".*.part"


def get_cache_directory() -> Path:
    """Return $DDE_CACHE if it is set, and otherwise this package's directory in the user's cache."""
    if configured_directory := os.environ.get("DDE_CACHE"):
        return Path(configured_directory).absolute()
    from platformdirs import user_cache_path

    return user_cache_path("densedisp-edge")


def _write_and_sync(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_files_atomically(contents: Mapping[Path, bytes]) -> None:
    """Write every file to a temporary path, then rename them in order. A failed write replaces none of them."""
    temporary_paths = {path: path.with_name(TEMPORARY_FILE_PATTERN.replace("*", uuid.uuid4().hex)) for path in contents}
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        for path, content in contents.items():
            _write_and_sync(temporary_paths[path], "xb", content)
        for path in contents:
            temporary_paths[path].replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` so that a reader sees either the old or the new file. Parent directories are created."""
    write_files_atomically({path: content})


def append_durably(path: Path, content: bytes) -> None:
    """Append `content` and sync it. After a failed write, the file is truncated to its previous size."""
    size = path.stat().st_size if path.exists() else 0
    try:
        _write_and_sync(path, "ab", content)
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, size)
        raise OSError(error.errno, error.strerror, str(path)) from error


def encode_json(value: object) -> bytes:
    """Return `value` as indented JSON with a final newline. Raise ValueError if it contains NaN or infinity."""
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: object) -> None:
    """Write `encode_json(value)` atomically."""
    write_atomically(path, encode_json(value))
