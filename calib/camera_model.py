"""The geometry of a stereo rig before and after rectification, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from densedisp_edge.calib.lens import Lens, Size
from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_BASELINE_M, MIN_BASELINE_M

ORTHOGONALITY_TOLERANCE = 2e-3  # files often state a rotation matrix with few digits
MAX_RECTIFIED_MISALIGNMENT_RADIANS = 1e-7
MAX_ROUND_TRIP_ERROR_PX = 0.01


def check_baseline(baseline_m: float) -> None:
    """Raise InputError if `baseline_m` is implausible for a stereo rig."""
    if not MIN_BASELINE_M <= baseline_m <= MAX_BASELINE_M:
        raise InputError(
            f"The baseline must be {MIN_BASELINE_M} to {MAX_BASELINE_M} m, got {baseline_m:.3g} m. "
            "Check its unit of length."
        )


def is_rotation(matrix: np.ndarray) -> bool:
    """Return whether `matrix` [3,3] is orthonormal and preserves handedness."""
    is_bounded = np.abs(matrix).max() < 2  # so that the product cannot overflow
    return bool(
        is_bounded
        and np.abs(matrix @ matrix.T - np.eye(3)).max() < ORTHOGONALITY_TOLERANCE
        and np.linalg.det(matrix) > 0
    )


def _unproject_valid_pixels(lens: Lens, pixels: np.ndarray) -> np.ndarray:
    """Return `lens.unproject_pixels(pixels)`, with NaN where the lens model has no inverse."""
    rays = lens.unproject_pixels(pixels)
    is_valid = np.linalg.norm(lens.project_points(rays) - pixels, axis=1) < MAX_ROUND_TRIP_ERROR_PX
    return np.where(is_valid[:, None], rays, np.nan)


class RectifiedGeometry(NamedTuple):
    """The ideal pinhole pair that produces the rectified images.

    Attributes:
        focal_px: The focal length of both cameras.
        center_px: The principal point of the left camera.
        baseline_m: The distance between the cameras.
        disparity_offset_px: The x of the right principal point minus that of the left.
    """

    focal_px: float
    center_px: tuple[float, float]
    baseline_m: float
    disparity_offset_px: float = 0.0

    def to_camera_model(self) -> "StereoCameraModel":
        """Return the equivalent camera model, with the left camera first."""
        left = Lens((self.focal_px, self.focal_px), self.center_px)
        right = replace(left, center_px=(self.center_px[0] + self.disparity_offset_px, self.center_px[1]))
        return StereoCameraModel(left, right, (0.0, 0.0, 0.0), (-self.baseline_m, 0.0, 0.0))


@dataclass(frozen=True)
class StereoCameraModel:
    """The intrinsics and the relative pose of two cameras, in the order of their sources.

    A point X in the first camera's frame is `rotation @ X + translation_m` in the second camera's frame.

    Attributes:
        first: The lens of the first source, which may be the left or the right camera.
        second: The lens of the second source.
        rotation_vector: The rotation as a Rodrigues vector, in radians.
        translation_m: The translation (x, y, z).
    """

    first: Lens
    second: Lens
    rotation_vector: tuple[float, ...]
    translation_m: tuple[float, ...]

    @classmethod
    def from_pose(cls, first: Lens, second: Lens, rotation: ArrayLike, translation_m: ArrayLike) -> "StereoCameraModel":
        """Create a camera model. `rotation` is a matrix [3,3] or a Rodrigues vector [3]."""
        if (rotation := np.array(rotation, float)).size != 3:
            if not is_rotation(matrix := rotation.reshape(3, 3)):
                raise InputError(f"The rotation between the cameras must be a rotation matrix, got {matrix.tolist()}.")
            rotation = cv2.Rodrigues(matrix)[0]
        return cls(first, second, tuple(np.ravel(rotation).tolist()), tuple(np.reshape(translation_m, 3).tolist()))

    def __post_init__(self) -> None:
        x, y, z = np.abs(self.translation_m)
        translation = "The translation between the cameras is ({:.4g}, {:.4g}, {:.4g}) m".format(*self.translation_m)
        if not np.isfinite([*self.rotation_vector, *self.translation_m]).all():
            raise InputError(f"{translation} and the rotation vector is {self.rotation_vector}. Both must be finite.")
        if not self.baseline_m:
            raise InputError(f"{translation}. The baseline must be positive.")
        if z > max(x, y):
            raise InputError(f"{translation}, so one camera is ahead of the other. Mount them side by side.")

    @property
    def rotation(self) -> np.ndarray:
        """The rotation from the first camera's frame to the second's, float64 [3,3]."""
        return cv2.Rodrigues(np.array(self.rotation_vector, float))[0]

    @property
    def baseline_m(self) -> float:
        """The distance between the optical centers."""
        return float(np.linalg.norm(self.translation_m))

    @property
    def is_swapped(self) -> bool:
        """Whether the first source is the right camera. In a vertical rig, the first source counts as the left."""
        return self.translation_m[0] > 0 and not self.is_vertical

    @property
    def is_vertical(self) -> bool:
        """Whether one camera is above the other. Rectification then rotates both images by 90 degrees."""
        return abs(self.translation_m[1]) > abs(self.translation_m[0])

    @property
    def is_rectified(self) -> bool:
        """Whether both lenses are ideal and their rows are aligned, so that the images need no remapping."""
        misalignment = np.abs([*self.rotation_vector, *np.divide(self.translation_m[1:], self.baseline_m)]).max()
        first, second = ([*lens.focal_px, lens.center_px[1]] for lens in (self.first, self.second))
        return (
            self.first.is_ideal
            and self.second.is_ideal
            and np.allclose(first, second)
            and misalignment < MAX_RECTIFIED_MISALIGNMENT_RADIANS
        )

    def swap_cameras(self) -> "StereoCameraModel":
        """Return the same rig with its sources in the opposite order."""
        return self.from_pose(self.second, self.first, self.rotation.T, -self.rotation.T @ self.translation_m)

    def rescale(self, scale: float) -> "StereoCameraModel":
        """Return the camera model for images resized by `scale`."""
        return replace(self, first=self.first.rescale(scale), second=self.second.rescale(scale))

    @cached_property
    def lenses_and_rotations(self) -> list[tuple[Lens, np.ndarray]]:
        """The left lens and the right lens, each with the rotation [3,3] from its frame to the rectified frame."""
        model = self.swap_cameras() if self.is_swapped else self
        # The rotations depend only on the relative pose, so the intrinsics and the image size are placeholders.
        intrinsics, pose = (np.eye(3), np.zeros(5)), (model.rotation, np.reshape(model.translation_m, (3, 1)))
        rotations = cv2.stereoRectify(*intrinsics, *intrinsics, (2, 2), *pose)[:2]
        # OpenCV aligns the baseline with the nearer image axis. The matcher needs the second camera along +x.
        cosine, sine, _ = np.rint(rotations[1] @ model.translation_m / -model.baseline_m)
        roll = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
        return [(model.first, roll @ rotations[0]), (model.second, roll @ rotations[1])]

    def triangulate_points(self, first_px: np.ndarray, second_px: np.ndarray) -> np.ndarray:
        """Convert corresponding raw pixels [N,2] to points [N,3] in the first camera's frame, or to NaN."""
        first, second = (
            _unproject_valid_pixels(lens, pixels) for lens, pixels in ((self.first, first_px), (self.second, second_px))
        )
        rotations = [rotation for _, rotation in self.lenses_and_rotations][:: -1 if self.is_swapped else 1]
        first_ray, second_ray = first @ rotations[0].T, second @ rotations[1].T
        with np.errstate(divide="ignore", invalid="ignore"):
            parallax = first_ray[:, 0] / first_ray[:, 2] - second_ray[:, 0] / second_ray[:, 2]
            depth_m = (-self.baseline_m if self.is_swapped else self.baseline_m) / parallax
            is_in_front = np.isfinite(depth_m) & (depth_m > 0) & (first_ray[:, 2] > 0) & (second_ray[:, 2] > 0)
            return first * np.where(is_in_front, depth_m / first_ray[:, 2], np.nan)[:, None]

    def compute_rectified_geometry(self, size: Size | None) -> RectifiedGeometry:
        """Choose the ideal cameras that the images are rectified to.

        A rig that is already rectified keeps its parameters. Otherwise the rectified images have the mean focal
        length, which preserves the resolution, and a principal point that leaves the image center in place.

        Args:
            size: The image size. If it is None, the first camera's principal point stands for the image center.
        """
        if self.is_rectified:
            (left, _), (right, _) = self.lenses_and_rotations
            return RectifiedGeometry(
                left.focal_px[0], left.center_px, self.baseline_m, right.center_px[0] - left.center_px[0]
            )
        focal_px = float(np.mean([lens.paraxial_focal_px for lens, _ in self.lenses_and_rotations]))
        image_center = np.subtract(size, 1) / 2 if size else np.array(self.first.center_px)
        ray = np.mean(
            [rotation @ lens.unproject_pixels(image_center[None])[0] for lens, rotation in self.lenses_and_rotations], 0
        )
        if not np.isfinite(ray).all():
            raise InputError(f"The image center {image_center.tolist()} is outside the lens model's field of view.")
        x, y = (image_center - focal_px * ray[:2] / ray[2]).tolist()
        return RectifiedGeometry(focal_px, (x, y), self.baseline_m)


@dataclass(frozen=True)
class CalibrationRecord:
    """A calibration as plain data: what the format readers return and the format writers accept.

    Attributes:
        camera_model: The cameras, in the order of the sources.
        size: The image size, or None if the file does not state it.
        rectified: The geometry of the rectified images.
        other_modes: Records of the same rig in sensor modes of other sizes.
        origin: Metadata on how the calibration was made.
    """

    camera_model: StereoCameraModel
    size: Size | None
    rectified: RectifiedGeometry
    other_modes: tuple["CalibrationRecord", ...] = ()
    origin: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_camera_model(cls, camera_model: StereoCameraModel, size: Size | None) -> "CalibrationRecord":
        """Create a record whose rectified geometry is computed from `camera_model`."""
        return cls(camera_model, size, camera_model.compute_rectified_geometry(size))

    def compute_projections(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the rectifying rotation [3,3] and the projection matrix [3,4] of the first source and the second.

        These are R1, P1, R2 and P2 of `cv2.stereoRectify`: only the second projection has a translation.
        """
        ideal, is_swapped = self.rectified.to_camera_model(), self.camera_model.is_swapped
        left, right = (
            (rotation, np.column_stack([lens.matrix, np.zeros(3)]))
            for (_, rotation), lens in zip(
                self.camera_model.lenses_and_rotations, (ideal.first, ideal.second), strict=True
            )
        )
        first, second = (right, left) if is_swapped else (left, right)
        second[1][0, 3] = self.rectified.focal_px * self.rectified.baseline_m * (1 if is_swapped else -1)
        return [first, second]


def compute_translation(first_projection: np.ndarray, second_projection: np.ndarray) -> np.ndarray:
    """Return the translation [3] between two rectified cameras from their projection matrices [3,4].

    Only the larger of the x and y components is nonzero.
    """
    fx, fy = first_projection[0, 0], first_projection[1, 1]
    if fx <= 0 or fy <= 0:
        raise InputError(f"The focal lengths of a projection matrix must be positive, got {fx:g} and {fy:g}.")
    x, y = (second_projection - first_projection)[:2, 3] / (fx, fy)
    return np.array([0, y, 0] if abs(y) > abs(x) else [x, 0, 0])
