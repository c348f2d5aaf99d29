"""The client of the agent: it runs timings and checks on this machine, or on a remote device over ssh."""

import base64
import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densedisp_edge import __version__
from densedisp_edge.errors import CandidateError, DeviceConnectionError, InputError, SetupError
from densedisp_edge.limits import check_count
from densedisp_edge.runtime.diagnostics import CheckResult
from densedisp_edge.runtime.profiling.latency import Latency, Workload
from densedisp_edge.runtime.remote import agent
from densedisp_edge.runtime.system_info import SystemInfo

logger = logging.getLogger(__name__)

SSH_ERROR_STATUS = 255
SSH_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=6",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "RemoteCommand=none",
    "RequestTTY=no",
)
RETRY_DELAYS_SECONDS = (1, 2, 5, 10, 20, 40, 60)  # in total, long enough for a device to reboot
# Only the characters that a user name and a host name need: ssh may pass both to a ProxyCommand's shell.
DESTINATION_PATTERN = r"(\w[\w.@-]*@)?[\w:][\w.:%-]*"


def _sanitize_text(text: str) -> str:
    """Truncate text from a device, and replace the control characters that a terminal would interpret."""
    return "".join(character if character.isprintable() else " " for character in text.strip())[:800]


def _build_environment() -> dict[str, str]:
    """Make path variables absolute. The agent starts in /, so that it imports nothing from the working directory."""
    names = filter(os.environ.get, ("DDE_CACHE", "DDE_PLUGIN", "TENSORRT_INCLUDE_DIR"))
    return {**os.environ, **{name: str(Path(os.environ[name]).absolute()) for name in names}}


@dataclass(frozen=True)
class Device:
    """A machine that runs jobs, each in a new process that holds its machine lock exclusively.

    Every method raises SetupError if the agent cannot be started or has another version. A job raises CandidateError
    if it fails or crashes, and DeviceConnectionError if the device stays unreachable through all retries.

    Attributes:
        destination: user@host or an ssh alias; None for this machine.
        ssh_config: The path of an ssh configuration file.
        python: The interpreter on the remote device that has densedisp-edge installed.
    """

    name: str
    destination: str | None = None
    port: int | None = None
    ssh_config: str | None = None
    python: str = "python3"

    def __post_init__(self) -> None:
        if self.destination is None:
            return
        if not re.fullmatch(DESTINATION_PATTERN, self.destination, re.ASCII) or self.destination.count(":") == 1:
            raise InputError(
                f"destination {self.destination!r} is not user@host or an ssh alias. Give a port with --port."
            )
        if self.port is not None:
            check_count(self.port, "--port", 1, 65535)
        if not self.python or self.python.startswith("-") or not self.python.isprintable():
            raise InputError(f"--python {self.python!r} is not a program. Give the path of the device's Python.")

    def get_system_info(self) -> SystemInfo:
        """Read the device's system information. A connection failure is not retried."""
        return SystemInfo.from_dict(self._send_request({}, b"")["result"])

    def measure_latency(
        self, model_bytes: bytes, workload: Workload, min_seconds: float = 1, budget_ms: float | None = None
    ) -> Latency:
        """Run `measure_model_latency` on the device. A model that is far over `budget_ms` is stopped early."""
        arguments = {"workload": workload.to_dict(), "min_seconds": min_seconds, "budget_ms": budget_ms}
        return Latency.from_dict(self._run_job("measure_latency", "The model", model_bytes, **arguments))

    def verify_model(self, model_bytes: bytes) -> tuple[float, str]:
        """Return the fraction of pixels on which the device's runtime and ONNX executor agree, and that executor."""
        agreement, executor_name = self._run_job("verify_model", "The model", model_bytes)
        return agreement, _sanitize_text(executor_name)

    def build_engine(self, model_bytes: bytes) -> tuple[bytes, float]:
        """Return a TensorRT engine for a fixed-size model, and the fraction of pixels where it agrees with the CPU."""
        encoded_engine, agreement = self._run_job("build_engine", "Building the engine", model_bytes)
        return base64.b64decode(encoded_engine), agreement

    def resolve_backend(self, backend: str) -> str:
        """Return the backend that "auto" selects on the device. Any other name is returned if that backend works."""
        return _sanitize_text(self._run_job("resolve_backend", f"The {backend} backend", b"", backend=backend))

    def profile_model(
        self, job: bytes, model_name: str, stereo_options: dict[str, Any], seconds: float, title: str
    ) -> dict[str, Any]:
        """Run `profiling.job.run_job` on the device. `title` names the run in an error message."""
        return self._run_job(
            "profile_model", title, job, model_name=model_name, stereo_options=stereo_options, seconds=seconds
        )

    def run_check(self, name: str) -> CheckResult:
        """Run `diagnostics.run_check` on the device."""
        return CheckResult(*map(_sanitize_text, self._run_job("run_check", "The check", b"", name=name)))

    def _run_job(self, job_name: str, title: str, payload: bytes, **arguments: object) -> Any:
        """Return the result of `agent.JOB_HANDLERS[job_name]`, reconnecting if the connection is lost."""
        request = {"job": job_name, "arguments": arguments}
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                response = self._send_request(request, payload)
                break
            except DeviceConnectionError:
                logger.warning(f"Lost the connection to {self.name}. Trying again in {delay_seconds} s.")
                time.sleep(delay_seconds)
        else:
            response = self._send_request(request, payload)
        if "error" in response:
            raise CandidateError(f"{title} failed on {self.name}: {_sanitize_text(response['error'])}")
        return response["result"]

    def _build_ssh_command(self, *options: str) -> list[str]:
        config = ["-F", self.ssh_config] if self.ssh_config else []
        port = ["-p", str(self.port)] if self.port else []
        return ["ssh", *config, *port, *options, "--", str(self.destination)]

    def _build_agent_command(self) -> list[str]:
        if self.destination is None:
            return [sys.executable, "-m", agent.__name__]
        if not shutil.which("ssh"):
            raise SetupError("ssh is not on PATH. Install the OpenSSH client.")
        # Quoting disables tilde expansion, but the remote shell starts in the home directory.
        remote_command = shlex.join([re.sub(r"^~/", "./", self.python), "-m", agent.__name__])
        return [*self._build_ssh_command(*(f"-o{option}" for option in SSH_OPTIONS)), remote_command]

    def _send_request(self, request: dict[str, Any], payload: bytes) -> dict[str, Any]:
        """Start the agent, send one request and return its response."""
        header = json.dumps({**request, "version": __version__, "bytes": len(payload)})
        with tempfile.TemporaryFile() as stdout_file, tempfile.TemporaryFile() as stderr_file:
            process = subprocess.Popen(
                self._build_agent_command(),
                stdin=subprocess.PIPE,
                stdout=stdout_file,
                stderr=stderr_file,
                cwd="/",
                env=_build_environment(),
            )
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin as stdin:
                stdin.write(header.encode() + b"\n" + payload)
                stdin.flush()
                process.wait()  # before closing standard input, which would cancel the job
            exit_status = process.wait()
            stdout_file.seek(0)
            stderr_file.seek(0)
            stdout, stderr = (file.read().decode(errors="replace") for file in (stdout_file, stderr_file))
        if not (match := re.search(f"^{agent.RESPONSE_PREFIX}(.*)\n", stdout, re.MULTILINE)):
            raise self._diagnose_failure(exit_status, stderr)
        if (response := json.loads(match[1]))["version"] != __version__:
            raise self._create_version_error(f"densedisp-edge {_sanitize_text(response['version'])}")
        return response

    def _create_version_error(self, remote_version: str) -> SetupError:
        return SetupError(
            f"{self.name} has {remote_version}, and this machine has {__version__}. Install the same version on both."
        )

    def _diagnose_failure(self, exit_status: int, stderr: str) -> SetupError:
        """Return the error for an agent process that ended without a response."""
        cause = _sanitize_text(stderr.strip().rpartition("\n")[2]).rstrip(".") or f"exit status {exit_status}"
        login = shlex.join(argument for argument in self._build_ssh_command() if argument != "--")
        if self.destination is None:
            return SetupError(f"Timing on this machine failed ({cause}). Check the installation.")
        if re.search(r"No module named '?densedisp_edge\.", cause):  # its agent has another module path, as in 0.5.0
            return self._create_version_error("another version of densedisp-edge")
        if exit_status != SSH_ERROR_STATUS and exit_status >= 0:
            return SetupError(
                f"{self.python} on {self.name} cannot run densedisp-edge {__version__} ({cause}). Install it there, "
                "and name the Python that has it with `dde device add --python`."
            )
        if "Host key verification failed" in stderr:
            problem = "has changed" if "has changed" in stderr.lower() else "is not known"
            return SetupError(f"The host key of {self.destination} {problem}. Run `{login}` and check its fingerprint.")
        if "Permission denied" in stderr:
            return SetupError(f"{self.destination} accepts none of your keys. Add one with ssh-copy-id.")
        return DeviceConnectionError(
            f"Cannot reach {self.name} ({cause}). Check that `{login}` works, then repeat the command."
        )
