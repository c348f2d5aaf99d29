"""A worker that is stopped with Ctrl-Z or killed does not block the others. Processes and signals are real."""

import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager

import psutil
import pytest

from densedisp_edge.runtime.remote.machine_lock import lock_machine_exclusive, lock_machine_shared
from densedisp_edge.search.storage import Database
from servers import wait_until

TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def isolate_machine_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextmanager
def start_lock_holder(imports, lock_expression):
    """The process holds the lock until it reads a line. SIGTSTP needs a process group that is not orphaned."""
    code = f"import os; os.setpgrp(); {imports}\nwith {lock_expression}: print(flush=True); input()\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], bufsize=0, **pipes) as process:
        try:
            assert process.stdout.readline() == b"\n"
            yield process
        finally:
            process.kill()


def acquire_in_thread(lock):
    """Return an event that is set once `lock` has been acquired and released."""

    def acquire():
        with lock():
            pass
        acquired.set()

    acquired = threading.Event()
    threading.Thread(target=acquire, daemon=True).start()
    return acquired


@pytest.mark.parametrize("stop_signal", [signal.SIGTSTP, signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize(
    ("held", "requested"),
    [(lock_machine_shared, lock_machine_exclusive), (lock_machine_exclusive, lock_machine_shared)],
)
def test_machine_lock_ignores_stopped_holders(stop_signal, held, requested):
    with start_lock_holder(
        "from densedisp_edge.runtime.remote import machine_lock", f"machine_lock.{held.__name__}()"
    ) as holder:
        acquired = acquire_in_thread(requested)
        assert not acquired.wait(0.1)
        holder.send_signal(stop_signal)
        assert acquired.wait(TIMEOUT_SECONDS)
        with lock_machine_exclusive():  # the remaining workers still exclude each other
            acquired = acquire_in_thread(lock_machine_shared)
            assert not acquired.wait(0.1)
        assert acquired.wait(TIMEOUT_SECONDS)


def test_ctrl_z_is_deferred_until_database_unlock(tmp_path):
    database = Database(tmp_path / "study.db")
    imports = "from pathlib import Path; from densedisp_edge.search.storage import Database"
    with start_lock_holder(imports, f"Database(Path({database.name!r})).lock()") as holder:
        holder.send_signal(signal.SIGTSTP)
        acquired = acquire_in_thread(database.lock)
        assert not acquired.wait(0.1)
        holder.stdin.write(b"\n")
        assert acquired.wait(TIMEOUT_SECONDS)
        wait_until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED, TIMEOUT_SECONDS)
