"""The faults that only a sequence of raw frames can show: a frozen camera, and a time offset, which is corrected."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from densedisp_edge.calib.health.freeze import FreezeDetector
from densedisp_edge.calib.health.matching import convert_to_gray, halve_image
from densedisp_edge.calib.health.state import Health
from densedisp_edge.calib.health.time_offset import OffsetEstimator
from densedisp_edge.runtime.frame import StereoFrame

MAX_THUMBNAIL_PIXELS = 160_000
MAX_OFFSET_ERROR_PX = 1.5  # the image motion during the part of an offset that pairing cannot remove
JOLT_MEMORY_FRAMES = 40
SOURCE_NAMES = ("first", "second")

logger = logging.getLogger(__name__)


class FrameContext(NamedTuple):
    """What a sequence shows of one frame.

    Attributes:
        frame: The frame to match. If a time offset is corrected, it has the name and the index of its first image.
        health: Its fault, with the state `unknown` if there is none.
        last_jolt_index: The latest frame in which one view may have moved unlike the other, as after a knock.
        jolted_source: The source that moved alone within the last JOLT_MEMORY_FRAMES, or None.
    """

    frame: StereoFrame
    health: Health = Health()
    last_jolt_index: float = -math.inf
    jolted_source: int | None = None


class SequenceMonitor:
    """Tracks consecutive frames of the size of `frame`, which is the first one.

    Args:
        is_corrective: Whether the images are paired again to remove a time offset.

    Attributes:
        frozen_sources: The indices of the sources that were frozen in the latest frame.
    """

    def __init__(self, frame: StereoFrame, *, is_corrective: bool) -> None:
        self.size, self._is_corrective = frame.size, is_corrective
        self.frozen_sources: list[int] = []
        self._last_jolt_index = self._jolted_position = -math.inf
        self._jolted_source: int | None = None
        self._level = max(math.ceil(math.log(math.prod(frame.size) / MAX_THUMBNAIL_PIXELS, 4)), 0)
        self._freeze_detector, self._estimator = FreezeDetector(self._create_thumbnails(frame)), OffsetEstimator()
        self._applied_offset = 0
        self._history = deque[tuple[int, StereoFrame]](maxlen=1)  # with their positions; it grows with the offset
        self._previous_index = frame.index
        self._position = self._last_paired_position = 0  # like an index, but it increases even if that does not

    def preview(self, frames: Iterable[StereoFrame]) -> None:
        """Find the time offset in the first `frames` in advance, so that it applies from the first frame."""
        estimator = OffsetEstimator()
        for frame in frames:
            estimator.update(self._create_thumbnails(frame), 1)
        self._estimator.offset_frames = estimator.offset_frames

    def _create_thumbnails(self, frame: StereoFrame) -> list[np.ndarray]:
        thumbnails = [convert_to_gray(image) for image in (frame.first, frame.second)]
        for _ in range(self._level):
            thumbnails = [halve_image(thumbnail) for thumbnail in thumbnails]
        return thumbnails

    def update(self, frame: StereoFrame) -> FrameContext | None:
        """Take the next frame. Return None if a time offset leaves its images without partners so far."""
        thumbnails = self._create_thumbnails(frame)
        self.frozen_sources = self._freeze_detector.find_frozen_sources(thumbnails)
        step, self._previous_index = max(frame.index - self._previous_index, 1), frame.index
        self._position += step
        self._estimator.update(thumbnails, step)
        self._history.append((self._position, frame))
        if self._estimator.tracker.has_mismatch:
            self._last_jolt_index = frame.index
        if (source := self._estimator.tracker.jolted_source) is not None:
            self._jolted_source, self._jolted_position = source, self._position
        elif self._position - self._jolted_position > JOLT_MEMORY_FRAMES:
            self._jolted_source = None
        offset = self._estimator.offset_frames
        if self._is_corrective and abs(offset - self._applied_offset) > 0.5:
            self._applied_offset = round(offset)
            self._history = deque(self._history, abs(self._applied_offset) + 1)
            logger.warning(f"{self._describe_offset(self._applied_offset)}. The images are now paired accordingly.")
        health = Health(offset_frames=offset)
        if self.frozen_sources:
            names = " and the ".join(SOURCE_NAMES[index] for index in self.frozen_sources)
            message = (
                f"The image of the {names} source is frozen, so no pixel is valid. Check the camera and its cable."
            )
            health = replace(health, state="frozen", message=message)
        elif abs(offset - self._applied_offset) * self._estimator.speed * 2**self._level > MAX_OFFSET_ERROR_PX or (
            abs(offset - self._applied_offset) >= 1
        ):
            message = f"{self._describe_offset(offset)}, so no pixel is valid in motion. Synchronize the cameras."
            health = replace(health, state="unsynchronized", message=message)
        paired_frame = self._pair_images(frame)
        return FrameContext(paired_frame, health, self._last_jolt_index, self._jolted_source) if paired_frame else None

    @staticmethod
    def _describe_offset(offset: float) -> str:
        if not offset:
            return "The sources are synchronized again"
        return (
            f"The {SOURCE_NAMES[offset > 0]} source lags the other by {abs(offset):g} frame{'s' * (abs(offset) != 1)}"
        )

    def _pair_images(self, frame: StereoFrame) -> StereoFrame | None:
        offset = self._applied_offset
        earlier, first_position = dict(self._history).get(self._position - abs(offset)), self._position - max(offset, 0)
        if earlier is None or first_position <= self._last_paired_position:
            return None
        self._last_paired_position = first_position
        if offset > 0:
            return replace(earlier, second=frame.second)
        return replace(frame, second=earlier.second, timestamp=earlier.timestamp) if offset else frame
