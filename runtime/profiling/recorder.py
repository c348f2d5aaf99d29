"""Recording per-frame timings, and summarizing them as one run of a latency report.

The string keys in this module are stored in users' reports; docs/profiling.md lists them.
"""

import resource
import statistics
import sys
import time
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from densedisp_edge import tracing
from densedisp_edge.evaluation.sgbm import create_sgbm_call
from densedisp_edge.graph.cost import count_flops
from densedisp_edge.runtime import system_info
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.profiling.timing import PowerSampler, compute_percentiles, time_calls
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.stereo import Stereo

TRACE_INTERVAL_FRAMES = 4  # tracing adds overhead, so only the untraced frames count in the latency
MAX_TRACED_FRAMES = 256
HISTOGRAM_BIN_COUNT, MAX_INTERVAL_COUNT = 40, 120
SGBM_SECONDS, MAX_SGBM_ROUNDS = 1, 15


def summarize_latencies(timestamps: array, latencies_ms: array) -> dict[str, Any]:
    """Return the percentiles, the histogram and the time series of `latencies_ms`, taken at `timestamps` (seconds).

    The time series has one row per interval: its start in seconds, and its median and maximum in milliseconds.
    """
    counts, edges = np.histogram(latencies_ms, HISTOGRAM_BIN_COUNT)
    intervals = np.array_split(np.column_stack([timestamps, latencies_ms]), min(MAX_INTERVAL_COUNT, len(timestamps)))
    return {
        "latency_ms": compute_percentiles(latencies_ms),
        "histogram": {"edges_ms": edges.tolist(), "frames": counts.tolist()},
        "over_time": [[rows[0, 0] - timestamps[0], np.median(rows[:, 1]), rows[:, 1].max()] for rows in intervals],
    }


def _match_with_depth(match: Callable[[], Result]) -> Result:
    """Call `match` and read the depth, which the CPU backend computes lazily."""
    result = match()
    if result.calibration:
        _ = result.depth
    tracing.end_stage(tracing.DEPTH, "validity and depth")
    return result


def _compare_with_sgbm(stereo: Stereo, pair: InputPair, frame_ms: float) -> dict[str, float] | None:
    """Time `stereo` and SGBM in interleaved rounds. Return None if the image is too narrow for SGBM's range."""
    if pair.size[0] <= stereo.max_disparity + 16:
        return None
    rectified = pair.get_rectified()
    calls: dict[str, Callable[[], object]] = {
        "model": partial(_match_with_depth, partial(stereo, pair.first, pair.second)),
        "sgbm": create_sgbm_call(rectified.left, rectified.right, stereo.max_disparity, stereo.threads),
    }
    round_count = int(np.clip(1000 * SGBM_SECONDS / frame_ms, 1, MAX_SGBM_ROUNDS))
    model_ms, sgbm_ms = map(statistics.median, time_calls(calls, round_count, warm_up=1).values())
    return {"p50_ms": sgbm_ms, "speed_up": sgbm_ms / model_ms}


class FrameRecorder:
    """Records the latency, the stage times and the power of frames.

    Args:
        start_time: The `time.perf_counter()` at which the cold start began, before the `Stereo` was constructed.
    """

    def __init__(self, start_time: float) -> None:
        self._start_time, self._cold_start_seconds = start_time, 0.0
        self._timestamps, self.latencies_ms = array("d"), array("d")  # of the untraced frames
        self._traces: deque[dict[tracing.Stage, float]] = deque(maxlen=MAX_TRACED_FRAMES)
        self._power = PowerSampler(system_info.PowerMeter())
        self._frame_count = 0

    def record_cold_start(self, match: Callable[[], Result]) -> Result:
        """Run the first frame, which ends the cold start, and return its result."""
        result = _match_with_depth(match)
        self._cold_start_seconds = time.perf_counter() - self._start_time
        with tracing.trace_stages():
            match()  # a GPU backend captures a separate CUDA graph for traced frames
        return result

    def record_frame(self, match: Callable[[], Result], rectification_ms: float = 0) -> Result:
        """Run and time one frame. `rectification_ms` is the time that another thread has already spent on it."""
        self._frame_count += 1
        with tracing.trace_stages() if self._frame_count % TRACE_INTERVAL_FRAMES == 2 else nullcontext() as timer:
            start = time.perf_counter()
            result = _match_with_depth(match)
            end = time.perf_counter()
        if timer:
            timer.distribute(rectification_ms, {(tracing.RECTIFICATION, "conversion and rectification"): 1})
            self._traces.append(timer.milliseconds)
        else:
            self._timestamps.append(start)
            self.latencies_ms.append(1000 * (end - start) + rectification_ms)
        self._power.sample(end)
        return result

    def _summarize_stages(self) -> list[dict[str, Any]]:
        """Average each stage over the interquartile frames. Per-stage medians would leave out every delay."""
        ranked = sorted(self._traces, key=lambda trace: sum(trace.values()))
        interquartile = ranked[len(ranked) // 4 : len(ranked) - len(ranked) // 4]
        stages = dict.fromkeys(stage for trace in interquartile for stage in trace)
        return [
            {
                "group": group,
                "name": name,
                "ms": statistics.fmean(trace.get((group, name), 0) for trace in interquartile),
            }
            for group, name in sorted(stages, key=lambda stage: tracing.STAGE_GROUPS.index(stage[0]))
        ]

    def summarize(self, stereo: Stereo, pair: InputPair, frame_rate: float | None = None) -> dict[str, Any]:
        """Return one entry for the `runs` of a latency report.

        Args:
            pair: A recorded pair, on which SGBM is now timed for comparison.
            frame_rate: The frames per second that a stream delivered. By default, the inverse of the mean latency.
        """
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        frame_rate = frame_rate or 1000 / statistics.fmean(self.latencies_ms)
        watts = self._power.mean_watts
        return {
            "model": stereo.model.name,
            "backend": stereo.backend.name,
            "precision": stereo.backend.precision,
            "size": list(pair.size),
            "max_disparity": stereo.max_disparity,
            "threads": stereo.threads,
            "is_calibrated": stereo.calibration is not None,
            "frames": len(self.latencies_ms),
            **summarize_latencies(self._timestamps, self.latencies_ms),
            "stages": self._summarize_stages(),
            "cold_start_s": self._cold_start_seconds,
            "frames_per_second": frame_rate,
            "peak_memory_mb": peak_bytes / 1e6,
            "gpu_memory_mb": stereo.backend.gpu_bytes / 1e6 or None,
            "flops": count_flops(stereo.model.genotype, pair.size, stereo.max_disparity).total,
            "watts": watts,
            "joules_per_frame": watts and watts / frame_rate,
            "celsius": system_info.read_temperature(),
            "sgbm": _compare_with_sgbm(stereo, pair, statistics.median(self.latencies_ms)),
        }
