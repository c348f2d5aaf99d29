"""Exclusive locks on output paths. They use `flock`, so the kernel releases them when a process dies."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from densedisp_edge.errors import InputError

_cleanup = ExitStack()
_locked_paths: set[Path] = set()  # `dde demo` runs other commands in its own output directory


def lock_output_directory(directory: Path) -> None:
    """Lock `directory` until the command ends, or raise InputError if another process holds it."""
    _acquire_lock(directory.resolve(), directory, is_directory=True)


def lock_output_file(path: Path) -> None:
    """Lock `path` until the command ends. An atomic write replaces its inode, so the lock is on a hidden sibling."""
    _acquire_lock(path.parent.resolve() / f".{path.name}.lock", path, is_directory=False)


def release_output_locks() -> None:
    """Release all locks, and remove their files and any directories that were created for them and are empty."""
    _cleanup.close()
    _locked_paths.clear()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _acquire_lock(lock_path: Path, output: Path, *, is_directory: bool) -> None:
    if os.name != "posix":
        return
    import fcntl

    directory = lock_path if is_directory else lock_path.parent
    while lock_path not in _locked_paths:
        created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as attempt:
            descriptor = os.open(lock_path, os.O_RDONLY if is_directory else os.O_RDWR | os.O_CREAT, 0o666)
            attempt.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another dde process is writing to {output}. Wait for it to end, or choose another output path."
                ) from None
            if not lock_path.exists() or not os.path.samestat(os.fstat(descriptor), lock_path.stat()):
                continue  # the previous holder removed it after this process opened it
            for path in reversed(created_directories):
                attempt.callback(_remove_if_empty, path)
            if not is_directory:
                attempt.callback(lock_path.unlink, missing_ok=True)
            _cleanup.enter_context(attempt.pop_all())
            _locked_paths.add(lock_path)
