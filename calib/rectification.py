"""Rectification of raw pairs, and invalidation of the pixels that the raw images do not cover."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

import cv2
import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.lens import Lens, Size
from densedisp_edge.cpu.simd import kernel

BORDER_MARGIN_PX = 3  # near a black border, the matcher would match the border's edge instead of the scene
NO_MASKS = (np.empty((0, 0), np.uint8),) * 2
OUTSIDE_COORDINATE = -2  # bilinear interpolation at this coordinate reads only the black border


@kernel
def _invalidate_pixels(
    disparity: np.ndarray,
    confidence: np.ndarray,
    min_disparities: np.ndarray,
    left_mask: np.ndarray,
    right_mask: np.ndarray,
) -> None:
    for y in range(disparity.shape[0]):
        for x in range(disparity.shape[1]):
            confidence[y, x] = confidence[y, x] if disparity[y, x] >= min_disparities[x] else np.float32(0)
        for x in range(left_mask.shape[1]):
            right_x = np.float32(x) - disparity[y, x] + np.float32(0.5)
            if not (left_mask[y, x] and right_x >= 0 and right_mask[y, min(int(right_x), x)]):
                confidence[y, x] = 0


@dataclass(frozen=True, eq=False)
class RectifiedPair:
    """A rectified stereo pair.

    Attributes:
        left: The left image, uint8 BGR [H,W,3].
        right: The right image, uint8 BGR [H,W,3].
        calibration: The calibration at the size of the images.
        maps: The `cv2.remap` maps of the left and the right image, float32 [H,W,2]. None for one that needs none.
        valid_region_masks: For the left and the right image, uint8 [H,W] that is 0 in and near the black border.
            None if the images were not remapped.
        is_duplicate: Whether the two raw images are identical. Such a pair matches perfectly but contains no depth.
    """

    left: np.ndarray
    right: np.ndarray
    calibration: Calibration | None = None
    maps: Sequence[np.ndarray | None] = (None, None)
    valid_region_masks: Sequence[np.ndarray] | None = None
    is_duplicate: bool = False

    def invalidate_pixels(self, disparity: np.ndarray, confidence: np.ndarray, min_parallax: float) -> None:
        """Set `confidence` to 0, in place, below `min_parallax` and where a pixel or its match is in a border.

        Every pixel of a duplicate pair is invalidated. Both arrays are float32 [H,W]. `min_parallax` is from
        `Health.compute_min_parallax`.
        """
        if self.is_duplicate or min_parallax == math.inf:
            confidence[:] = 0
        elif self.calibration:
            x, _ = self.calibration.tangents((disparity.shape[1], 0))
            min_disparities = np.float32(min_parallax) * (1 + x * x) - np.float32(self.calibration.disparity_offset_px)
            _invalidate_pixels(disparity, confidence, min_disparities, *(self.valid_region_masks or NO_MASKS))


def _compute_valid_mask(
    lens: Lens, rotation: np.ndarray, calibration: Calibration, pixel_map: np.ndarray
) -> np.ndarray:
    """Return uint8 [H,W] that is 1 where `pixel_map` is inside the raw image and the distortion is monotonic."""
    height, width = pixel_map.shape[:2]
    is_valid = cv2.inRange(pixel_map, np.zeros(2), np.array([width - 1.0, height - 1.0])) > 0
    x, y = calibration.tangents((width, height))
    optical_axis = rotation[:, 2].astype(np.float32)
    cosines = (x * optical_axis[0] + (y * optical_axis[1] + optical_axis[2])) / np.sqrt(x * x + (y * y + 1))
    is_valid &= cosines > math.cos(math.atan(lens.max_monotonic_tangent))
    return is_valid.view(np.uint8)


def _compute_map_and_mask(
    lens: Lens, rotation: np.ndarray, calibration: Calibration, size: Size, center_offset_px: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return one camera's map and valid region, with its principal point `center_offset_px` right of the left one."""
    center_x, center_y = calibration.centre_px
    calibration = replace(calibration, centre_px=(center_x + center_offset_px, center_y))
    pixel_map = lens.compute_rectification_map(rotation, calibration.intrinsics, size)
    mask = _compute_valid_mask(lens, rotation, calibration, pixel_map)
    pixel_map[mask == 0] = OUTSIDE_COORDINATE
    return pixel_map, cv2.erode(mask, np.ones((2 * BORDER_MARGIN_PX + 1,) * 2, np.uint8))


class Rectifier:
    """Rectifies raw pairs of one size. It is immutable after construction, so any thread may call it.

    Attributes:
        calibration: The calibration at the frame size. If it is None, pairs pass through unchanged.
        is_swapped: Whether the first source is the right camera.
        maps, valid_region_masks: As in `RectifiedPair`.
    """

    def __init__(self, calibration: Calibration | None, size: Size) -> None:
        self.calibration = calibration = calibration.at_size(size) if calibration else None
        self.is_swapped, self._size = bool(calibration and calibration.is_swapped), size
        self.maps: Sequence[np.ndarray | None] = (None, None)
        self.valid_region_masks: Sequence[np.ndarray] | None = None
        if calibration and calibration.camera_model and not calibration.camera_model.is_rectified:
            self._compute_maps({0: np.eye(3), 1: np.eye(3)})

    def _compute_maps(self, rotation_by_view: Mapping[int, np.ndarray]) -> None:
        assert self.calibration
        maps, masks = [*self.maps], [*(self.valid_region_masks or [np.ones(self._size[::-1], np.uint8)] * 2)]
        for view, rotation in rotation_by_view.items():
            lens, rectifying_rotation = self.calibration.cameras.lenses_and_rotations[view]
            maps[view], masks[view] = _compute_map_and_mask(
                lens,
                rotation @ rectifying_rotation,
                self.calibration,
                self._size,
                view * self.calibration.disparity_offset_px,
            )
        self.maps, self.valid_region_masks = maps, masks

    def rotate(self, rotations: Sequence[np.ndarray]) -> "Rectifier":
        """Return a rectifier that applies `rotations` [3,3] of the left and the right view after the calibration's.

        The rectified geometry stays the same, and a view with no rotation keeps its pixels.
        """
        rectifier = copy(self)
        if rotation_by_view := {view: matrix for view, matrix in enumerate(rotations) if (matrix != np.eye(3)).any()}:
            rectifier._compute_maps(rotation_by_view)
        return rectifier

    def __call__(self, first: np.ndarray, second: np.ndarray) -> RectifiedPair:
        """Rectify two uint8 BGR images [H,W,3], which are in the order of the sources."""
        left, right = (
            image if pixel_map is None else cv2.remap(image, pixel_map, None, cv2.INTER_LINEAR)
            for image, pixel_map in zip((second, first) if self.is_swapped else (first, second), self.maps, strict=True)
        )
        # Comparing a sparse sample first avoids reading both images in the usual case.
        is_duplicate = np.array_equal(first[::16, ::16], second[::16, ::16]) and np.array_equal(first, second)
        return self.wrap_views(left, right, is_duplicate)

    def wrap_views(self, left: np.ndarray, right: np.ndarray, is_duplicate: bool = False) -> RectifiedPair:
        """Return the pair of two views that were rectified with these maps."""
        return RectifiedPair(left, right, self.calibration, self.maps, self.valid_region_masks, is_duplicate)
