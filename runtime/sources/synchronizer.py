"""Pairing the images of two cameras by their timestamps."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

import numpy as np

from densedisp_edge.runtime.frame import DEFAULT_FRAME_RATE

DEFAULT_MAX_SKEW_PERIODS = 0.55  # free-running cameras of one rate are never more than half a period apart
MAX_PENDING_IMAGES = 8  # of one camera, while the other camera is late


class FrameSynchronizer:
    """Pairs each image with the other camera's nearest one in time, and uses no image twice. It is not thread-safe.

    Args:
        max_skew: The maximum difference in seconds between a pair's timestamps, or None to derive it from the period.

    Attributes:
        periods: The median of each camera's recent frame intervals in seconds, or 0 before its second frame.
        unpaired_count: The number of images that were discarded.
    """

    def __init__(self, max_skew: float | None) -> None:
        self.unpaired_count = 0
        self.periods = [0.0, 0.0]
        self._recent_timestamps = [deque[float](maxlen=16) for _ in range(2)]
        self._max_skew = max_skew
        self._pending: tuple[deque[tuple[float, np.ndarray]], ...] = deque(), deque()

    @property
    def max_skew(self) -> float:
        """The limit in seconds. The faster camera sets the default, as it always has an image within half a period."""
        return self._max_skew or DEFAULT_MAX_SKEW_PERIODS * min(
            filter(None, self.periods), default=1 / DEFAULT_FRAME_RATE
        )

    def update_period(self, camera_index: int, timestamp: float) -> None:
        """Update `periods` with the capture time of a camera's next image. This may start before the pairing does."""
        self._recent_timestamps[camera_index].append(timestamp)
        intervals = [later - earlier for earlier, later in pairwise(self._recent_timestamps[camera_index])]
        self.periods[camera_index] = median(intervals or [0.0])

    def _discard_oldest(self, camera_index: int) -> None:
        self._pending[camera_index].popleft()
        self.unpaired_count += 1

    def add_image(
        self, camera_index: int, timestamp: float, image: np.ndarray
    ) -> Iterator[tuple[float, float, np.ndarray, np.ndarray]]:
        """Add an image of camera 0 or 1, and yield each completed pair as (earlier timestamp, skew, first, second)."""
        self._pending[camera_index].append((timestamp, image))
        if len(self._pending[camera_index]) > MAX_PENDING_IMAGES:
            self._discard_oldest(camera_index)
        while all(self._pending):
            timestamps = [images[0][0] for images in self._pending]
            earlier_camera, skew = timestamps.index(min(timestamps)), max(timestamps) - min(timestamps)
            candidates = self._pending[earlier_camera]
            if skew > self.max_skew or (len(candidates) > 1 and abs(candidates[1][0] - max(timestamps)) < skew):
                self._discard_oldest(earlier_camera)
            else:
                yield min(timestamps), skew, self._pending[0].popleft()[1], self._pending[1].popleft()[1]
