"""Results from a frame source, with capture, rectification and matching on separate threads."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densedisp_edge.arguments import to_list, to_path, to_positive_number, to_size, to_text
from densedisp_edge.calib.calibration import Calibration, PathArgument
from densedisp_edge.calib.health.inspection import inspect_pair
from densedisp_edge.calib.health.state import Health
from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_DISPARITY
from densedisp_edge.models import DEFAULT_MODEL
from densedisp_edge.mrf.constants import RANGE_END_MARGIN
from densedisp_edge.runtime.backends.base import HealthCheck, InputPair
from densedisp_edge.runtime.bounded_queue import BoundedQueue
from densedisp_edge.runtime.frame import StereoFrame
from densedisp_edge.runtime.health_monitor import HealthMonitor
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.sequence_monitor import FrameContext, SequenceMonitor
from densedisp_edge.runtime.sources.capture import CaptureMode
from densedisp_edge.runtime.sources.factory import SourceArgument, open_source
from densedisp_edge.runtime.sources.frame_timing import STALE_PERIODS, STALE_SECONDS
from densedisp_edge.runtime.stereo import Stereo
from densedisp_edge.units import format_size, parse_meters, parse_seconds

DISPARITY_RANGE_STEP = 16
LATENCY_WINDOW_FRAMES = 300
RATE_WINDOW_SECONDS = 2
PREVIEW_FRAME_COUNT = 30
RESTART_INTERVAL_SECONDS = 3.0  # a camera that has been frozen this long is reopened

# Takes a function that matches the frame, the frame and its backend input. Returns the function's result.
MatchHook = Callable[[Callable[[], Result], StereoFrame, InputPair], Result]


def compute_max_disparity(calibration: Calibration, min_depth: float) -> int:
    """Return the smallest multiple of DISPARITY_RANGE_STEP at which a point at `min_depth` meters can be valid."""
    required = calibration.disparity_at(min_depth) + RANGE_END_MARGIN + 1
    if required > MAX_DISPARITY:
        nearest_depth = float(calibration.depth(np.array(MAX_DISPARITY - RANGE_END_MARGIN - 1.0)))
        raise InputError(
            f"min_depth {min_depth:g} m needs {required:.0f} disparities, and the limit is {MAX_DISPARITY}. "
            f"Use {nearest_depth + 0.005:.2f} m or more, or smaller frames."
        )
    return max(math.ceil(required / DISPARITY_RANGE_STEP), 1) * DISPARITY_RANGE_STEP


def _to_calibration(calibration: object) -> Calibration | None:
    if isinstance(calibration, Calibration | None):
        return calibration
    return Calibration.load([to_path(path, "calibration, if not a Calibration,") for path in to_list(calibration)])


class _PreparedFrame(NamedTuple):
    context: FrameContext
    pair: InputPair
    health_monitor: HealthMonitor


@dataclass(frozen=True)
class StreamStatus:
    """A snapshot of a `Stream`. The rate and the latencies cover recent frames, and the counts the whole run."""

    frames: int  # results delivered
    rate: float  # results per second
    latency_ms: float  # the median time from capture to result; for files, the matching time
    latency_p99_ms: float
    skew_ms: float  # between the capture times of the latest pair's views
    skipped: int  # pairs that were replaced by a newer pair, or were too old to match
    unpaired: int  # images with no partner within the maximum skew
    health: Health
    troubles: tuple[str, ...]  # a message for each current problem of the source, such as a stalled camera

    def __str__(self) -> str:
        return (
            f"{self.rate:.1f} frames/s, latency {self.latency_ms:.0f} ms (p99 {self.latency_p99_ms:.0f}), skew "
            f"{self.skew_ms:.1f} ms, dropped {self.skipped} late pairs and {self.unpaired} unpaired frames, "
            f"rig {self.health.state}"
        )


class Stream(Iterator[Result], AbstractContextManager["Stream"]):
    """An iterator of `Result`, and a context manager that closes the source. The first `next` opens the source.

    A live source always gives its newest pair, so a slow caller skips frames. Any other source gives every frame.

    Args:
        cameras: What `dde run --camera` takes, a device index, a path, a sequence of one or two of those, or a
            `FrameSource`. Images and their directories are paired as by `dde run`.
        model, max_disparity, backend, threads: See `Stereo`.
        calibration: A `Calibration` or its files. Defaults to the one stored with named cameras, a raw recording or
            a EuRoC sequence.
        min_depth: Sets the disparity range from the calibration. In meters, or a string with a unit, such as "40cm".
        size, rate, pixel_format: The capture mode of each camera: (width, height), frames/s and a FOURCC code.
        max_skew: The maximum difference between a pair's capture times. In seconds, or a string with a unit.
        check_health: Whether the rig is checked at all. A noise-free simulation that stops looks frozen.
        recalibrate: Whether a camera's rotation and a time offset are corrected. If not, they only withdraw depth.
        rescale_calibration: Confirms that a camera's frames of another size than the calibration's are its whole
            image, resized. Without it they are refused, because a mode that crops the sensor scales all depth.

    Attributes:
        source: The `FrameSource`.
        calibration: The calibration in use, or None.
        min_depth: In meters, or None.
        stereo: The matcher. It is replaced when `min_depth` requires another disparity range.
        match_hook: If set, it wraps every matching call, the warm-up included, on the caller's thread.
    """

    match_hook: MatchHook | None = None

    def __init__(
        self,
        cameras: SourceArgument,
        model: str | Path = DEFAULT_MODEL,
        *,
        calibration: Calibration | PathArgument | Sequence[PathArgument] | None = None,
        min_depth: float | str | None = None,
        max_disparity: int | None = None,
        backend: str = "auto",
        threads: int | None = None,
        size: tuple[int, int] | str | None = None,
        rate: float | None = None,
        pixel_format: str | None = None,
        max_skew: float | str | None = None,
        check_health: bool = True,
        recalibrate: bool = True,
        rescale_calibration: bool = False,
    ) -> None:
        mode = CaptureMode(
            None if size is None else to_size(size, "size"),
            None if rate is None else to_positive_number(rate, "rate"),
            None if pixel_format is None else to_text(pixel_format, "pixel_format"),
        )
        max_skew = None if max_skew is None else to_positive_number(max_skew, "max_skew", parse_seconds)
        self.min_depth = None if min_depth is None else to_positive_number(min_depth, "min_depth", parse_meters)
        if min_depth is not None and max_disparity is not None:
            raise InputError("min_depth and max_disparity are mutually exclusive. Give only one.")
        self.source, self.calibration = open_source(cameras, _to_calibration(calibration), mode, max_skew)
        if min_depth is not None and self.calibration is None:
            raise InputError("min_depth needs a calibration. Give one, or set max_disparity instead.")
        self._create_stereo = partial(Stereo, calibration=self.calibration, backend=backend, threads=threads)
        self.stereo = self._create_stereo(model, max_disparity=max_disparity)
        self._recalibrates, self._rescales_calibration = recalibrate, rescale_calibration
        self._checks_health = check_health
        self._health_monitor: HealthMonitor | None = None
        self._health = Health()
        self._queue: BoundedQueue[_PreparedFrame] = BoundedQueue(drop_oldest=self.source.is_live)
        self._preprocess_thread: threading.Thread | None = None
        self._timings: deque[tuple[float, float]] = deque(maxlen=LATENCY_WINDOW_FRAMES)  # (end time, latency)
        self._frame_count = self._expired_count = 0
        self._results = self._generate_results()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Result:
        self._queue.check_not_forked()
        return next(self._results)

    def stop(self) -> None:
        """End the iteration once the frames in progress are delivered. Any thread may call this."""
        self._queue.close()
        self.source.stop()

    def close(self) -> None:
        """Stop, close the source and join the threads."""
        self.stop()
        if self._preprocess_thread:
            self._preprocess_thread.join()
        self.source.close()
        if self._health_monitor:
            self._health_monitor.close()

    @property
    def status(self) -> StreamStatus:
        """The current rate, latency, counters and rig health. Any thread may read it."""
        timings, statistics = self._timings.copy(), self.source.get_statistics()
        end_times = [end_time for end_time, _ in timings if end_time > time.monotonic() - RATE_WINDOW_SECONDS]
        duration = end_times[-1] - end_times[0] if end_times else 0
        median, p99 = np.percentile([1000 * latency for _, latency in timings] or [0], [50, 99]).tolist()
        return StreamStatus(
            frames=self._frame_count,
            rate=(len(end_times) - 1) / duration if duration else 0.0,
            latency_ms=median,
            latency_p99_ms=p99,
            skew_ms=1000 * statistics.skew_seconds,
            skipped=self._queue.dropped_count + self._expired_count + statistics.dropped_count,
            unpaired=statistics.unpaired_count,
            health=self._health,
            troubles=statistics.warnings,
        )

    def get_max_disparity(self, calibration: Calibration | None) -> int:
        """Return the disparity range for frames with `calibration`, which `min_depth` makes depend on their size."""
        if not (self.min_depth and calibration):
            return self.stereo.max_disparity
        required = compute_max_disparity(calibration, self.min_depth)
        return max(required, self.stereo.max_disparity) if self.stereo.model.is_exported else required

    def _get_health_monitor(self, size: tuple[int, int]) -> HealthMonitor:
        if self._health_monitor and self._health_monitor.size == size:
            return self._health_monitor
        calibration, source = self.calibration, self.source
        if calibration and not calibration.has_mode(size):
            rescaled = calibration.at_size(size)
            if self._rescales_calibration:
                calibration = rescaled
            elif source.is_live:
                raise InputError(
                    f"The cameras give {format_size(size)} but the calibration is for "
                    f"{format_size(calibration.size or size)}. A camera mode may crop the sensor, which scales all "
                    "depth. Capture at the calibrated size, or calibrate in this mode. If both modes show the same "
                    "field of view, add --rescale-calib (rescale_calibration=True in Python)."
                )
        if self._health_monitor:
            self._health_monitor.close()
        self._health_monitor = HealthMonitor(
            calibration,
            size,
            is_sequence=source.frame_count != 1,
            is_live=source.is_live,
            is_corrective=self._recalibrates,
        )
        return self._health_monitor

    def _preprocess_frames(self, frames: Iterable[StereoFrame]) -> None:
        """Check the sequence and rectify each frame, while the caller's thread matches the previous frame."""
        sequence_monitor, last_restart_time = None, time.monotonic()
        for captured_frame in frames:
            if not sequence_monitor or sequence_monitor.size != captured_frame.size:
                sequence_monitor = SequenceMonitor(captured_frame, is_corrective=self._recalibrates)
                sequence_monitor.preview(self.source.preview(PREVIEW_FRAME_COUNT if self._checks_health else 0))
            context = sequence_monitor.update(captured_frame) if self._checks_health else FrameContext(captured_frame)
            if not sequence_monitor.frozen_sources or time.monotonic() - last_restart_time > RESTART_INTERVAL_SECONDS:
                self.source.restart_cameras(sequence_monitor.frozen_sources)
                last_restart_time = time.monotonic()
            if context is None:
                continue
            monitor = self._get_health_monitor(context.frame.size)
            pair = InputPair(context.frame.first, context.frame.second, monitor.rectifier)
            if self.stereo.backend.name == "cpu":  # a GPU backend rectifies on the GPU
                pair.get_rectified()
            if not self._queue.put(_PreparedFrame(context, pair, monitor)):
                return

    def _match_prepared(self, context: FrameContext, pair: InputPair, monitor: HealthMonitor) -> Result:
        if (rectifier := monitor.get_rectifier()) is not pair.rectifier:
            pair = InputPair(pair.first, pair.second, rectifier)
        result = self._match(
            context.frame, pair, partial(monitor.check, pair, context) if self._checks_health else None
        )
        self._health = result.health
        return result

    def _match(self, frame: StereoFrame, pair: InputPair, check_health: HealthCheck | None) -> Result:
        def match() -> Result:
            if (max_disparity := self.get_max_disparity(pair.rectifier.calibration)) != self.stereo.max_disparity:
                self.stereo = self._create_stereo(self.stereo.model, max_disparity=max_disparity)
            return replace(self.stereo.match(pair, check_health), captured_at=frame.timestamp, frame=frame)

        return self.match_hook(match, frame, pair) if self.match_hook else match()

    def _generate_results(self) -> Iterator[Result]:
        try:
            if frame := self.source.open():
                # The warm-up frame's views are not synchronized, so its checks only load the kernels.
                pair = InputPair(frame.first, frame.second, self._get_health_monitor(frame.size).rectifier)
                SequenceMonitor(frame, is_corrective=False).update(frame)
                self._match(frame, pair, lambda rectified: inspect_pair(rectified).health)
            self._preprocess_thread = self._queue.start_worker(
                partial(self._preprocess_frames, iter(self.source)), "rectify"
            )
            for prepared in self._queue:
                frame, start_time = prepared.context.frame, time.monotonic()
                if self.source.is_live and frame.timestamp is not None:
                    # While a camera is stalled, no newer frame replaces the one that waits for a slow caller.
                    if start_time - frame.timestamp > 2 * STALE_SECONDS + STALE_PERIODS / self.source.frame_rate:
                        self._expired_count += 1
                        continue
                    start_time = frame.timestamp
                result = self._match_prepared(*prepared)
                self._frame_count += 1
                self._timings.append((end_time := time.monotonic(), end_time - start_time))
                yield result
        finally:
            self.close()
