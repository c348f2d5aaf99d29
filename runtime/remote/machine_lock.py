"""A machine-wide readers-writer lock: a timing holds it exclusively, and training steps share it.

It is Lamport's bakery algorithm on files. Each request is a file that holds its ticket and is `flock`ed by its owner.
A request waits for earlier conflicting requests, except those of dead or stopped (Ctrl-Z, SIGSTOP) processes.
"""

import fcntl
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

POLL_INTERVAL_SECONDS = 0.02
SHARED, EXCLUSIVE = "shared", "exclusive"
REQUEST_NAME_PATTERN = re.compile(f"(?P<mode>{SHARED}|{EXCLUSIVE})-(?P<pid>[0-9]+)-[0-9a-f]+")


def _create_queue_directory() -> Path:
    directory = Path(tempfile.gettempdir(), "densedisp-edge-queue")
    with suppress(FileExistsError):
        directory.mkdir()
        directory.chmod(0o1777)  # as /tmp itself, so that other users queue too
    return directory


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:  # such as a process in another PID namespace
        return False


def _read_ticket(request: Path) -> int | None:
    """Return 0 while the owner is choosing its ticket, and None if it has released the request or died."""
    with suppress(FileNotFoundError, PermissionError), request.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read() or 0)
        request.unlink()
    return None


def _is_blocked(request: Path, mode: str, ticket: int) -> bool:
    """Return whether a running process has an earlier request that conflicts with this one."""
    for other_request in request.parent.iterdir():
        fields = REQUEST_NAME_PATTERN.fullmatch(other_request.name)
        if fields and other_request != request and EXCLUSIVE in (mode, fields["mode"]):
            other_ticket = _read_ticket(other_request)
            is_earlier = other_ticket is not None and (other_ticket, other_request) < (ticket, request)
            if is_earlier and not _is_stopped(int(fields["pid"])):
                return True
    return False


@contextmanager
def _lock_machine(mode: str) -> Iterator[None]:
    request = _create_queue_directory() / f"{mode}-{os.getpid()}-{uuid.uuid4().hex}"
    hidden_request = request.with_name(f".{request.name}")
    with hidden_request.open("xb", buffering=0) as file:
        try:
            os.fchmod(file.fileno(), 0o644)
            fcntl.flock(file, fcntl.LOCK_EX)
            hidden_request.rename(request)  # only now, as an unlocked request counts as a dead process's
            ticket = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
            file.write(b"%d" % ticket)
            while _is_blocked(request, mode, ticket):
                time.sleep(POLL_INTERVAL_SECONDS)
            yield
        finally:
            request.unlink(missing_ok=True)


def lock_machine_exclusive() -> AbstractContextManager[None]:
    """Return a context manager that waits for all earlier holders, and excludes all later ones."""
    return _lock_machine(EXCLUSIVE)


def lock_machine_shared() -> AbstractContextManager[None]:
    """Return a context manager that excludes only exclusive holders. The lock is not reentrant."""
    return _lock_machine(SHARED)
