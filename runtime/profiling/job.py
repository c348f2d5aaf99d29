"""One run of `dde profile`: its serialized inputs, and its measurement in a new process on the device."""

import io
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.graph.model_file import Model
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.profiling import timing
from densedisp_edge.runtime.profiling.recorder import FrameRecorder
from densedisp_edge.runtime.stereo import Stereo

MAX_EXTRA_SECONDS = 30


def pack_job(model: Model, first: np.ndarray, second: np.ndarray, calibration: Calibration | None) -> bytes:
    """Serialize a model, the two unrectified views of a pair and their calibration, for `run_job`."""
    arrays: dict[str, Any] = {"model": np.frombuffer(model.proto.SerializeToString(), np.uint8)}
    if calibration:
        with tempfile.TemporaryDirectory() as directory:
            calibration.save(path := Path(directory, "calibration.yaml"))
            arrays["calibration"] = np.fromfile(path, np.uint8)
    np.savez(buffer := io.BytesIO(), first=first, second=second, **arrays)
    return buffer.getvalue()


def _unpack_calibration(arrays: Mapping[str, np.ndarray]) -> Calibration | None:
    if "calibration" not in arrays:
        return None
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "calibration.yaml")).write_bytes(arrays["calibration"].tobytes())
        return Calibration.load(path)


def _is_complete(frame_count: int, elapsed_seconds: float, seconds: float) -> bool:
    """Return whether a run may stop. A slow model gets extra time to reach the frame count that a p95 needs."""
    extra_seconds = min(9 * seconds, MAX_EXTRA_SECONDS) if frame_count < timing.P95_FRAME_COUNT else 0
    return frame_count >= timing.MIN_FRAME_COUNT and elapsed_seconds >= seconds + extra_seconds


def run_job(
    job: bytes, model_name: str, stereo_options: Mapping[str, Any], seconds: float, start_time: float
) -> dict[str, Any]:
    """Time a job in this process, and return its entry for the `runs` of a latency report.

    Args:
        job: The result of `pack_job`.
        stereo_options: Keyword arguments of `Stereo`.
        seconds: How long to time it, after the warm-up.
        start_time: The `time.perf_counter()` at which the cold start began.
    """
    recorder = FrameRecorder(start_time)
    arrays = np.load(io.BytesIO(job))
    model = Model.parse(arrays["model"].tobytes(), model_name)
    stereo = Stereo(model, calibration=_unpack_calibration(arrays), **stereo_options)
    match = partial(stereo, first := arrays["first"], second := arrays["second"])
    recorder.record_cold_start(match)
    timing.run_warm_up(match)
    for _, elapsed_seconds in timing.time_rounds([partial(recorder.record_frame, match)]):
        if _is_complete(len(recorder.latencies_ms), elapsed_seconds, seconds):
            break
    return recorder.summarize(stereo, InputPair(first, second, Rectifier(stereo.calibration, first.shape[1::-1])))
