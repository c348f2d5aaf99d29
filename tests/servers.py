"""Real servers for the tests, on loopback, with their own keys and data."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

SSHD_PATH = Path("/usr/sbin/sshd")
SSH_ALIAS = "test-device"
PASSWORD = "s3cret {pass}/w@rd"


def wait_until(condition, seconds=120):
    """Poll `condition` until it returns a true value, and return that. Fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.01)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def generate_key(path):
    """Write a new key pair at `path`, and return the public key."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


@dataclass
class SshServer:
    process: subprocess.Popen
    directory: Path
    port: int

    @property
    def client_config(self):
        return self.directory / "ssh_config"

    def set_known_host_key(self, public_key):
        (self.directory / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {public_key}" if public_key else "")


@contextmanager
def run_sshd(directory):
    """Yield an `SshServer`. Its client config names it `SSH_ALIAS`, and accepts any host key unless overridden."""
    if not SSHD_PATH.exists():
        pytest.skip("install openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    port, host_key = find_free_port(), generate_key(directory / "host")
    (directory / "authorized_keys").write_text(generate_key(directory / "client"))
    (directory / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host\nAuthorizedKeysFile {directory}/authorized_keys\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    (directory / "ssh_config").write_text(
        f"Host {SSH_ALIAS}\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {directory}/client\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {directory}/known_hosts\nStrictHostKeyChecking no\n"
    )
    with subprocess.Popen([SSHD_PATH, "-D", "-f", directory / "sshd_config", "-E", directory / "log"]) as process:
        try:
            wait_until(lambda: _is_listening(port))
            server = SshServer(process, directory, port)
            server.set_known_host_key(host_key)
            yield server
        finally:
            process.terminate()


@contextmanager
def run_postgres():
    """Yield the port of a PostgreSQL server with the user `robot` and `PASSWORD`."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("install postgresql")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)

        def run_command(*command):
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        run_command(
            initdb, "-D", "data", "-U", "robot", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "-E", "UTF8"
        )
        run_command(
            initdb.with_name("pg_ctl"), "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k ''"
        )
        try:
            yield port
        finally:
            run_command(initdb.with_name("pg_ctl"), "stop", "-D", "data", "-m", "immediate")
