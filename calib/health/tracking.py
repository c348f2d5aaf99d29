"""The image motion of the same scene points in both raw views of a sequence.

Whole-image motion would not do: an object reaches one view before the other, which looks like a time offset. One
point's velocity is equal in two synchronized views, whatever its depth.
"""

from collections.abc import Sequence

import numpy as np

from densedisp_edge.calib.health.matching import Pyramid, match_views, track_points

CELL_COUNT, MIN_POINT_COUNT, MAX_POINT_COUNT = 48, 3, 12
ROW_RADIUS = 4  # per frame, on the coarsest level
MIN_JOLT_PX, JOLT_RATIO = 0.25, 2  # between the changes of velocity in the two views
RETRY_INTERVAL = 4  # in frames, while too few points can be tracked


class StereoTracker:
    """Tracks points until too few are left or they are old, and then selects new ones.

    Args:
        history_length: The number of frames whose velocities are kept.

    Attributes:
        velocities: In pixels per frame, float [N,2,history_length,2] by point, source, age and image axis. It is NaN
            before the points were selected, and across missing frames.
        has_mismatch: Whether the two views moved differently in the latest frame, or too few points were tracked.
        jolted_source: The index of the only source whose velocity changed abruptly in the latest frame, or None.
    """

    def __init__(self, history_length: int) -> None:
        self.velocities = np.empty((0, 2, history_length, 2))
        self.has_mismatch = False
        self.jolted_source: int | None = None
        self._points_px = np.empty((0, 2, 2))
        self._pyramids: Sequence[Pyramid] = ()
        self._age = self._selection_count = 0

    def _compare_views(self, velocities: np.ndarray) -> None:
        """Set the attributes from the new `velocities` [N,2,2]. NaN sorts last, so a lost point counts as a change."""
        middle = len(velocities) // 2
        mismatch = np.sort(np.abs(velocities[:, 0] - velocities[:, 1]).max(1))[middle]
        self.has_mismatch = len(velocities) < MIN_POINT_COUNT or not mismatch <= MIN_JOLT_PX
        if self.has_mismatch and len(velocities) >= MIN_POINT_COUNT:
            changes = np.abs(velocities - np.nan_to_num(self.velocities[:, :, 0])).max(2)
            smaller, larger = np.sort(medians := np.sort(changes, 0)[middle])
            if np.isfinite(smaller) and not larger <= JOLT_RATIO * smaller + MIN_JOLT_PX:
                self.jolted_source = int(medians[0] == smaller)

    def update(self, images: Sequence[np.ndarray], step: int) -> None:
        """Take the uint8 gray `images` of the frame that is `step` frames after the previous one."""
        previous, self._pyramids = self._pyramids, [Pyramid(image) for image in images]
        history_length, self._age = self.velocities.shape[2], self._age + step
        self.has_mismatch, self.jolted_source = True, None
        if len(self._points_px):
            shifts = np.empty_like(self._points_px)
            for source, pyramids in enumerate(zip(previous, self._pyramids, strict=True)):
                shifts[:, source] = track_points(*pyramids, self._points_px[:, source], ROW_RADIUS)
            self._compare_views(shifts / step)
            is_tracked = np.isfinite(shifts).all((1, 2))
            self._points_px = (self._points_px + shifts)[is_tracked]
            kept = self.velocities[is_tracked, :, : max(history_length - step, 0)]
            self.velocities = np.full((len(kept), 2, history_length, 2), np.nan)
            self.velocities[:, :, step:] = kept
            if step == 1:
                self.velocities[:, :, 0] = shifts[is_tracked]
        is_lost = len(self._points_px) < MIN_POINT_COUNT and (self._age >= RETRY_INTERVAL or not previous)
        if is_lost or (self._age > history_length and len(self._points_px) < MAX_POINT_COUNT // 2):
            first, second = self._pyramids
            matches = match_views(first, second, CELL_COUNT, len(first.quantized) // 5, self._selection_count)
            most_precise = np.argsort(matches.row_deviation_px)[:MAX_POINT_COUNT]
            self._points_px = np.stack([matches.left_px, matches.right_px], 1)[most_precise]
            self.velocities = np.full((len(self._points_px), 2, history_length, 2), np.nan)
            self._age, self._selection_count = 0, self._selection_count + 1
