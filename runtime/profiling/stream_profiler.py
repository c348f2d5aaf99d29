"""Profiling the frames of a `Stream` while it runs."""

import time
from array import array
from collections.abc import Callable
from typing import Any

from densedisp_edge.errors import InputError
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.frame import StereoFrame
from densedisp_edge.runtime.profiling.recorder import FrameRecorder, summarize_latencies
from densedisp_edge.runtime.profiling.timing import MIN_FRAME_COUNT, compute_percentiles
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.stream import Stream

TOO_FEW_FRAMES_MESSAGE = (
    "There are too few frames of one size for a report. Run for longer; for one pair, use `dde profile`."
)


class StreamProfiler:
    """Records the frames of `stream` through its `match_hook`. Construct it before the iteration starts.

    Args:
        start_time: The `time.perf_counter()` at which the cold start began, before `stream` was constructed.

    Raises:
        InputError: The stream's files have too few frames for a report.
    """

    def __init__(self, stream: Stream, start_time: float) -> None:
        # The cold start and the first traced frame are excluded from the latency.
        if not stream.source.is_live and 0 < (stream.source.frame_count or 0) < 2 + MIN_FRAME_COUNT:
            raise InputError(TOO_FEW_FRAMES_MESSAGE)
        self._stream, self._recorder = stream, FrameRecorder(start_time)
        self._last_recorded_pair: InputPair | None = None
        self._previous_size: tuple[int, int] | None = None
        self._end_times, self._capture_latencies_ms, self._skews_ms = array("d"), array("d"), array("d")
        stream.match_hook = self._record_match

    def _record_match(self, match: Callable[[], Result], frame: StereoFrame, pair: InputPair) -> Result:
        previous_size, self._previous_size = self._previous_size, pair.size
        if self._last_recorded_pair is None:
            self._last_recorded_pair = pair
            return self._recorder.record_cold_start(match)
        # A report covers one size, and the first frame after a change of size compiles the network again.
        if not pair.size == previous_size == self._last_recorded_pair.size:
            return match()
        self._last_recorded_pair = pair
        result = self._recorder.record_frame(match, pair.rectification_ms)
        self._end_times.append(now := time.monotonic())
        if self._stream.source.is_live and frame.timestamp is not None:
            self._capture_latencies_ms.append(1000 * (now - frame.timestamp))
            self._skews_ms.append(1000 * self._stream.source.get_statistics().skew_seconds)
        return result

    def summarize(self) -> dict[str, Any]:
        """Return the entry for the `runs` of a latency report, after the stream has ended.

        Raises:
            InputError: Too few frames were recorded.
        """
        if self._last_recorded_pair is None or len(self._recorder.latencies_ms) < MIN_FRAME_COUNT:
            raise InputError(TOO_FEW_FRAMES_MESSAGE)
        frame_rate = (len(self._end_times) - 1) / (self._end_times[-1] - self._end_times[0])
        run = self._recorder.summarize(self._stream.stereo, self._last_recorded_pair, frame_rate)
        if self._capture_latencies_ms:
            status = self._stream.status
            run["live"] = {
                **summarize_latencies(self._end_times, self._capture_latencies_ms),
                "skew_ms": compute_percentiles(self._skews_ms),
                "delivered": status.frames,
                "late_pairs": status.skipped,
                "unpaired_frames": status.unpaired,
            }
        return run
