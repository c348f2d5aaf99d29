"""The latency measurement of a search: warm up, then repeat until the percentiles are stable."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from densedisp_edge import __version__
from densedisp_edge.runtime import system_info
from densedisp_edge.runtime.profiling import timing

TIMEOUT_FACTOR = 3  # times the minimum duration
SLOW_TIMEOUT_FACTOR = 30  # replaces it while there are too few frames for a p95
CHECK_INTERVAL_SECONDS = 0.25
MAX_DRIFT = {"p50": 0.03, "p95": 0.08}  # relative, between the two halves of a run
EARLY_STOP_BUDGET_FACTOR = 1.3
RELATIVE_LATENCY_SECONDS = 0.8


@dataclass(frozen=True)
class Workload:
    """The image size (width, height) and the `Stereo` options at which a model is timed."""

    size: tuple[int, int]
    max_disparity: int
    threads: int | None = None
    backend: str = "auto"

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form. Its key order is part of the latency cache's keys."""
        return {
            "size": self.size,
            "max_disparity": self.max_disparity,
            "threads": self.threads,
            "backend": self.backend,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Workload":
        """Parse the result of `to_dict`."""
        return cls(tuple(stored["size"]), stored["max_disparity"], stored["threads"], stored["backend"])


REFERENCE_MODEL, REFERENCE_WORKLOAD = "fast", Workload((480, 240), 64)


@dataclass(frozen=True)
class Latency:
    """The result of timing one model on one device."""

    median_ms: float
    p95_ms: float
    frames: int
    is_stable: bool
    backend: str
    threads: int
    power_mode: str
    celsius: float | None
    joules: float | None  # the whole module's energy per frame
    relative: float | None = None  # latency divided by the reference model's; independent of the device's current speed
    version: str = __version__  # identifies the reference model

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that studies, search.json and the latency cache store."""
        return {
            "median_ms": self.median_ms,
            "p95_ms": self.p95_ms,
            "frames": self.frames,
            "is_stable": self.is_stable,
            "backend": self.backend,
            "threads": self.threads,
            "power_mode": self.power_mode,
            "celsius": self.celsius,
            "joules": self.joules,
            "relative": self.relative,
            "version": self.version,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Latency":
        """Parse the result of `to_dict`. Raise KeyError if a required key is missing."""
        return cls(
            median_ms=stored["median_ms"],
            p95_ms=stored["p95_ms"],
            frames=stored["frames"],
            is_stable=stored["is_stable"],
            backend=stored["backend"],
            threads=stored["threads"],
            power_mode=stored["power_mode"],
            celsius=stored["celsius"],
            joules=stored["joules"],
            relative=stored.get("relative"),
            version=stored.get("version", __version__),
        )


def _is_stable(durations_ms: list[float]) -> bool:
    """Return whether there are enough frames for a p95, and both halves of the run agree within `MAX_DRIFT`."""
    if len(durations_ms) < timing.P95_FRAME_COUNT:
        return False
    middle = len(durations_ms) // 2
    first, second = map(timing.compute_percentiles, (durations_ms[:middle], durations_ms[middle:]))
    return all(
        max(first[key], second[key]) / min(first[key], second[key]) - 1 <= max_drift
        for key, max_drift in MAX_DRIFT.items()
    )


def _is_far_over_budget(durations_ms: list[float], budget_ms: float | None) -> bool:
    return budget_ms is not None and min(durations_ms) > EARLY_STOP_BUDGET_FACTOR * budget_ms


def repeat_until_stable(
    call: timing.Call,
    min_seconds: float,
    budget_ms: float | None,
    meter: system_info.PowerMeter,
    clock: timing.Clock = time.perf_counter,
) -> tuple[list[float], bool, float | None]:
    """Warm up `call`, then time it until its percentiles are stable or the run times out.

    Args:
        min_seconds: The minimum duration of a stable run. The timeout is a multiple of it.
        budget_ms: If even the fastest frame is far above this, the run stops early.

    Returns:
        The milliseconds of each frame, whether they are stable, and the joules per frame if `meter` has readings.
    """
    call()  # the first call compiles the network
    timing.run_warm_up(call, clock)
    durations_ms: list[float] = []
    power = timing.PowerSampler(meter)
    last_check_seconds = 0.0
    for round_ms, elapsed_seconds in timing.time_rounds([call], clock):
        durations_ms += round_ms
        power.sample(elapsed_seconds)
        if (
            elapsed_seconds - last_check_seconds > CHECK_INTERVAL_SECONDS
            and len(durations_ms) >= timing.MIN_FRAME_COUNT
        ):
            last_check_seconds = elapsed_seconds
            is_stable = elapsed_seconds >= min_seconds and _is_stable(durations_ms)
            factor = SLOW_TIMEOUT_FACTOR if len(durations_ms) < timing.P95_FRAME_COUNT else TIMEOUT_FACTOR
            if is_stable or _is_far_over_budget(durations_ms, budget_ms) or elapsed_seconds > factor * min_seconds:
                break
    return durations_ms, is_stable, power.mean_watts and power.mean_watts * statistics.fmean(durations_ms) / 1000


def measure_relative_latency(
    call: timing.Call, reference: timing.Call, clock: timing.Clock = time.perf_counter
) -> float:
    """Return the median ratio of the latency of `call` to that of `reference`.

    The two are interleaved, so that thermal throttling or other load slows both equally. Each runs twice in a row
    and only the second run counts: the first refills the CPU caches that the other one evicted.
    """
    next(timing.time_rounds([reference, reference], clock))  # compiles the reference and warms it up
    rounds = timing.time_rounds([call, call, reference, reference], clock, seconds=RELATIVE_LATENCY_SECONDS)
    return statistics.median(call_ms / reference_ms for (_, call_ms, _, reference_ms), _ in rounds)


def measure_model_latency(
    model_bytes: bytes, workload: Workload, min_seconds: float, budget_ms: float | None
) -> Latency:
    """Time whole `Stereo` calls of a serialized model on host arrays, in this process.

    `min_seconds` and `budget_ms` are as for `repeat_until_stable`. A model far over the budget has no `relative`.
    """
    from densedisp_edge.graph.model_file import Model
    from densedisp_edge.runtime.backends.parity import generate_check_pair
    from densedisp_edge.runtime.stereo import Stereo

    class UnverifiedStereo(Stereo):
        _verifies_gpu = False  # a candidate's weights may be untrained

    model = Model.parse(model_bytes, "The candidate")
    stereo = UnverifiedStereo(
        model, max_disparity=workload.max_disparity, backend=workload.backend, threads=workload.threads
    )
    run_model = partial(stereo, *generate_check_pair(workload.size, workload.max_disparity))
    durations_ms, is_stable, joules = repeat_until_stable(run_model, min_seconds, budget_ms, system_info.PowerMeter())
    celsius = system_info.read_temperature()
    relative = None
    if not _is_far_over_budget(durations_ms, budget_ms):
        size, max_disparity = REFERENCE_WORKLOAD.size, REFERENCE_WORKLOAD.max_disparity
        reference = Stereo(
            REFERENCE_MODEL, max_disparity=max_disparity, backend=stereo.backend.name, threads=stereo.threads
        )
        relative = measure_relative_latency(run_model, partial(reference, *generate_check_pair(size, max_disparity)))
    percentiles_ms = timing.compute_percentiles(durations_ms)
    return Latency(
        median_ms=percentiles_ms["p50"],
        p95_ms=percentiles_ms["p95"],
        frames=len(durations_ms),
        is_stable=is_stable,
        backend=stereo.backend.name,
        threads=stereo.threads,
        celsius=celsius,
        power_mode=system_info.read_power_mode(),
        joules=joules,
        relative=relative,
    )
