"""Detecting stale frames from their arrival times."""

import statistics
from collections import deque

STALE_SECONDS, STALE_PERIODS = 0.25, 3  # the allowances for a frame's age, and for the gap between frames
STALL_SECONDS = 1.0  # a camera that sends nothing for this long plus STALE_PERIODS is reported as stalled
MIN_BLOCKING_SECONDS = 0.001  # a shorter read returned a frame that was already buffered
RECOVERY_FRAME_COUNT = 6
MIN_RECOVERY_PERIOD_FRACTION = 0.6  # frames that arrive at shorter intervals are a backlog being drained


class BacklogDetector:
    """Detects buffered frames of a stream that has no capture times.

    At the start and after a stall, old frames arrive in a burst. Frames count as stale until reads block again and
    the frames arrive at about the normal period.
    """

    def __init__(self) -> None:
        self._normal_intervals: deque[float] = deque(maxlen=4 * RECOVERY_FRAME_COUNT)  # between current frames
        self._recent_reads: deque[tuple[float, bool]] = deque(maxlen=RECOVERY_FRAME_COUNT)  # (interval, did block)
        self._last_arrival_time: float | None = None
        self._last_blocking_time, self._has_backlog = 0.0, True

    def _has_recovered(self, period: float) -> bool:
        intervals, did_block = zip(*self._recent_reads, strict=True)
        is_blocking = len(did_block) == RECOVERY_FRAME_COUNT and did_block[-1] and sum(did_block) > 1
        return is_blocking and statistics.fmean(sorted(intervals)[:-1]) >= MIN_RECOVERY_PERIOD_FRACTION * period

    def is_current(self, arrival_time: float, blocked_seconds: float) -> bool:
        """Record a frame whose read blocked for `blocked_seconds`, and return whether the frame is not stale."""
        interval = 0.0 if self._last_arrival_time is None else arrival_time - self._last_arrival_time
        self._last_arrival_time, did_block = arrival_time, blocked_seconds > MIN_BLOCKING_SECONDS
        period = statistics.fmean(self._normal_intervals) if self._normal_intervals else 0.0
        if period and arrival_time - self._last_blocking_time > max(STALE_SECONDS, STALE_PERIODS * period):
            self._has_backlog = True
            self._recent_reads.clear()
        else:
            self._recent_reads.append((interval, did_block))
            if not self._has_backlog:
                self._normal_intervals.append(interval)
            elif self._has_recovered(period):
                self._has_backlog = False
                self._normal_intervals.extend(recent_interval for recent_interval, _ in self._recent_reads)
        self._last_blocking_time = arrival_time if did_block else self._last_blocking_time
        return not self._has_backlog
