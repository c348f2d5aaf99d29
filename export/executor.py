"""Executing an ONNX graph without the project's kernels: in onnxruntime, or else in ONNX's reference evaluator."""

import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from densedisp_edge.cpu.thread_pool import get_default_thread_count

Executor = Callable[[Mapping[str, np.ndarray]], Any]  # from the inputs by name to a list of the outputs, in order


@cache
def get_onnxruntime_error() -> str | None:
    """Return why onnxruntime cannot be imported, or None if it can.

    The import is tried in a subprocess, as it can call abort() on a Jetson whose power mode has taken cores offline.
    """
    if find_spec("onnxruntime") is None:
        return "onnxruntime is not installed."
    process = subprocess.run(
        [sys.executable, "-c", "import onnxruntime"],
        stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", cwd="/",
    )  # fmt: skip
    if process.returncode < 0:
        return (
            f"Importing onnxruntime crashes ({signal.strsignal(-process.returncode)}). Upgrade it, or on a Jetson "
            "choose a power mode with all cores online."
        )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        return f"Importing onnxruntime fails ({cause}). Reinstall it."
    return None


def get_executor_name() -> str:
    """Return the name of the runtime that `create_executor` uses on this machine, for messages."""
    return "ONNX's reference evaluator" if get_onnxruntime_error() else "stock onnxruntime"


def create_executor(proto: onnx.ModelProto) -> Executor:
    """Return a function that runs `proto` on the CPU, with custom operators expanded to their model-local functions."""
    if get_onnxruntime_error():
        from densedisp_edge.export.reference_evaluator import create_evaluator

        # ONNX operators follow IEEE 754 without warnings, and this Sigmoid overflows in the branch that it discards.
        return np.errstate(all="ignore")(partial(create_evaluator(proto).run, None))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_default_thread_count(), 4  # fatal errors only
    return partial(onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"]).run, None)
