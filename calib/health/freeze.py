"""Detecting a camera that keeps sending one image. A static scene also repeats, so a repeat alone is no evidence."""

from collections.abc import Sequence

import cv2
import numpy as np

from densedisp_edge.calib.health.matching import halve_image

NOISY_FRACTION = 0.2  # of the pixels; sensor noise changes more than this between two frames
NOISY_FRAME_COUNT, REPEAT_COUNT = 4, 2  # a freeze is this many noisy frames, directly followed by this many repeats
BLANK_DEVIATION = 1.0  # in gray levels; an underexposed or a saturated image has no noise
MEAN_LEVEL, MIN_MEAN_LEVEL = 100, 25  # images are scaled to the first, so that exposure changes are not motion
MOTION_LEVELS, MOTION_FRACTION = 12, 0.004  # a view has moved if this fraction of it has changed by this much
STILL_LEVELS, STILL_FRACTION = 7, 0.0005
MARGIN_FRACTION = 0.15  # of the width on each side, which the other camera may not see
MOTION_DECAY, MOTION_THRESHOLD = 0.9, 2.5  # a knock is one movement; this needs three in a row


def _has_changed(first: np.ndarray, second: np.ndarray, levels: int, fraction: float) -> bool:
    changed = cv2.threshold(cv2.absdiff(first, second), levels, 1, cv2.THRESH_BINARY)[1]
    return cv2.countNonZero(changed) > fraction * first.size


def _has_moved(first: np.ndarray, second: np.ndarray) -> bool:
    margin = int(MARGIN_FRACTION * first.shape[1])
    center = np.s_[:, margin : first.shape[1] - margin]
    return _has_changed(first[center], second[center], MOTION_LEVELS, MOTION_FRACTION)


class _RepeatTracker:
    """Finds one view's sudden loss of sensor noise. A video encoder removes noise gradually, or from the start."""

    def __init__(self, thumbnail: np.ndarray) -> None:
        self._previous, self._noisy_count, self._repeat_count = thumbnail, 0, 0

    def is_frozen(self, thumbnail: np.ndarray) -> bool:
        changed_count = cv2.countNonZero(cv2.absdiff(thumbnail, self._previous))
        self._previous = thumbnail
        if changed_count:
            previous_count = 0 if self._repeat_count else self._noisy_count
            self._noisy_count = previous_count + 1 if changed_count > NOISY_FRACTION * thumbnail.size else 0
        self._repeat_count = 0 if changed_count else self._repeat_count + 1
        is_repeated = self._noisy_count >= NOISY_FRAME_COUNT and self._repeat_count >= REPEAT_COUNT
        return is_repeated and cv2.meanStdDev(thumbnail)[1].item() > BLANK_DEVIATION


class _MotionTracker:
    """Finds that one view stays still while the other keeps moving."""

    def __init__(self, view: np.ndarray, other: np.ndarray) -> None:
        self._restart(view, other)

    def _restart(self, view: np.ndarray, other: np.ndarray) -> None:
        self._anchor, self._other_anchor, self._other_latest = view, other, other
        self._motion, self._is_confirmed = 0.0, False

    def is_frozen(self, view: np.ndarray, other: np.ndarray) -> bool:
        if _has_changed(view, self._anchor, STILL_LEVELS, STILL_FRACTION):
            self._restart(view, other)
            return False
        self._motion *= MOTION_DECAY
        if _has_moved(other, self._other_latest):
            self._motion, self._other_latest = self._motion + 1, other
        # An obstacle that enters and stops is still missing from the frozen view.
        self._is_confirmed |= self._motion > MOTION_THRESHOLD
        return self._is_confirmed and _has_moved(other, self._other_anchor)


def _normalize(thumbnail: np.ndarray) -> np.ndarray:
    reduced = cv2.pyrDown(halve_image(thumbnail))
    return cv2.convertScaleAbs(reduced, alpha=MEAN_LEVEL / max(cv2.mean(reduced)[0], MIN_MEAN_LEVEL))


class FreezeDetector:
    """Tracks both sources of a sequence, from the uint8 gray `thumbnails` of its first frame."""

    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        first, second = map(_normalize, thumbnails)
        self._repeat_trackers = [_RepeatTracker(thumbnail) for thumbnail in thumbnails]
        self._motion_trackers = [_MotionTracker(first, second), _MotionTracker(second, first)]

    def find_frozen_sources(self, thumbnails: Sequence[np.ndarray]) -> list[int]:
        """Take the next frame's `thumbnails`, and return the indices of the sources that are frozen."""
        views = [_normalize(thumbnail) for thumbnail in thumbnails]
        return [
            index
            for index in range(2)
            if self._repeat_trackers[index].is_frozen(thumbnails[index])
            | self._motion_trackers[index].is_frozen(views[index], views[1 - index])
        ]
