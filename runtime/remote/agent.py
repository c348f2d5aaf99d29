"""The program that runs on a device. It reads one request from standard input and prints one response.

A request is a line of JSON, followed by a binary payload such as a model. Standard input then stays open: its end
means that the client has gone. Every version must keep the "version" and "bytes" keys and `RESPONSE_PREFIX`, so that a
version mismatch can be reported. The rest of the protocol may change between versions.
"""

import base64
import json
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from densedisp_edge import __version__
from densedisp_edge.errors import DdeError
from densedisp_edge.runtime.profiling import latency
from densedisp_edge.runtime.remote.machine_lock import lock_machine_exclusive
from densedisp_edge.runtime.system_info import read_system_info

RESPONSE_PREFIX = "dde-answer "  # separates the response from whatever a login script prints
JOB_TIMEOUT_SECONDS = 3600
SIGNAL_MESSAGES: dict[int, str] = {
    signal.SIGKILL: "it was killed, probably for its memory",
    signal.SIGALRM: "it took over an hour",
}


def _measure_latency(payload: bytes, workload: dict[str, Any], min_seconds: float, budget_ms: float | None) -> object:
    return latency.measure_model_latency(
        payload, latency.Workload.from_dict(workload), min_seconds, budget_ms
    ).to_dict()


def _verify_model(payload: bytes) -> object:
    from densedisp_edge.export.executor import get_executor_name
    from densedisp_edge.graph.model_file import Model
    from densedisp_edge.runtime.backends.parity import verify_with_executor

    return verify_with_executor(Model.parse(payload, "The model")), get_executor_name()


def _build_engine(payload: bytes) -> object:
    from densedisp_edge.graph.model_file import Model
    from densedisp_edge.runtime.backends.gpu.backend import build_verified_engine

    engine, agreement = build_verified_engine(Model.parse(payload, "The model"))
    return base64.b64encode(engine).decode(), agreement


def _resolve_backend(payload: bytes, backend: str) -> object:
    from densedisp_edge.runtime.stereo import Stereo

    stereo = Stereo(latency.REFERENCE_MODEL, max_disparity=latency.REFERENCE_WORKLOAD.max_disparity, backend=backend)
    return stereo.plan(latency.REFERENCE_WORKLOAD.size).name


def _profile_model(payload: bytes, model_name: str, stereo_options: dict[str, Any], seconds: float) -> object:
    start_time = time.perf_counter()  # imports are part of the cold start
    from densedisp_edge.runtime.profiling.job import run_job

    return run_job(payload, model_name, stereo_options, seconds, start_time)


def _run_check(payload: bytes, name: str) -> object:
    from densedisp_edge.runtime.diagnostics import run_check

    return run_check(name)


# A handler takes the payload and the request's "arguments". The `Device` method of the same name decodes its result.
JOB_HANDLERS: dict[str, Callable[..., object]] = {
    "measure_latency": _measure_latency,
    "verify_model": _verify_model,
    "build_engine": _build_engine,
    "resolve_backend": _resolve_backend,
    "profile_model": _profile_model,
    "run_check": _run_check,
}


def _run_job(request: dict[str, Any], payload: bytes, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(OSError):  # the OOM killer should choose this process, and not the robot's programs
        Path("/proc/self/oom_score_adj").write_text("1000")
    with lock_machine_exclusive():
        signal.alarm(JOB_TIMEOUT_SECONDS)
        try:
            sender.send({"result": JOB_HANDLERS[request["job"]](payload, **request["arguments"])})
        except Exception as error:
            sender.send({"error": str(error) if isinstance(error, DdeError) else f"{type(error).__name__}: {error}"})


def _run_job_in_subprocess(request: dict[str, Any], payload: bytes) -> dict[str, Any]:
    """Fork for the job, so that the client can distinguish a crash from a lost connection."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_run_job, args=(request, payload, sender))
    child.start()
    sender.close()
    try:
        if receiver not in wait([receiver, sys.stdin.fileno()]):
            sys.exit(1)
        return receiver.recv()
    except EOFError:
        child.join()
        signal_number = -(child.exitcode or 0)
        cause = signal.strsignal(signal_number) if signal_number > 0 else f"exit status {child.exitcode}"
        return {"error": SIGNAL_MESSAGES.get(signal_number, f"it crashed ({cause})")}
    finally:
        child.kill()


def main() -> None:
    """Serve one request. Without a "job", it asks for the system information, which needs no machine lock."""
    request = json.loads(sys.stdin.buffer.readline())
    payload = sys.stdin.buffer.read(request["bytes"])
    response: dict[str, Any] = {"version": __version__}
    if request["version"] == __version__:
        response |= (
            _run_job_in_subprocess(request, payload) if "job" in request else {"result": read_system_info().to_dict()}
        )
    print(f"\n{RESPONSE_PREFIX}{json.dumps(response)}", flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
