"""The intrinsics of one camera: a pinhole with OpenCV's distortion model, or a wide-angle model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import ArrayLike

from densedisp_edge.calib.projections import (
    DOUBLE_SPHERE,
    EXTENDED_UNIFIED,
    FIELD_OF_VIEW,
    OMNI,
    RADIAL_PROJECTIONS,
)
from densedisp_edge.errors import InputError

Size = tuple[int, int]  # (width, height) in pixels

PINHOLE, FISHEYE = "pinhole", "fisheye"  # stored in rig files and OpenCV files
COEFFICIENT_COUNTS = {
    PINHOLE: (4, 5, 8, 12, 14),
    FISHEYE: (4,),
    OMNI: (5,),
    DOUBLE_SPHERE: (2,),
    EXTENDED_UNIFIED: (2,),
    FIELD_OF_VIEW: (1,),
}
UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-8)


def scale_point(point: tuple[float, float], scale: float) -> tuple[float, float]:
    """Return the coordinates of `point` in an image resized by `scale`. Integer coordinates are pixel centers."""
    return (point[0] + 0.5) * scale - 0.5, (point[1] + 0.5) * scale - 0.5


@dataclass(frozen=True)
class Lens:
    """The intrinsic parameters of one camera.

    Attributes:
        focal_px: The focal lengths (fx, fy).
        center_px: The principal point (cx, cy).
        distortion: For `PINHOLE` and `FISHEYE`, the coefficients in OpenCV's order. For the other models, the
            parameters that `RADIAL_PROJECTIONS` names, which for `OMNI` are followed by k1, k2, p1 and p2.
        model: A key of `COEFFICIENT_COUNTS`.
    """

    focal_px: tuple[float, float]
    center_px: tuple[float, float]
    distortion: tuple[float, ...] = (0.0,) * 5
    model: str = PINHOLE

    def __post_init__(self) -> None:
        if self.model not in COEFFICIENT_COUNTS:
            raise InputError(f"The lens model must be one of {', '.join(COEFFICIENT_COUNTS)}, got {self.model!r}.")
        if len(self.distortion) not in COEFFICIENT_COUNTS[self.model]:
            raise InputError(
                f"The distortion of the {self.model} lens model must have "
                f"{' or '.join(map(str, COEFFICIENT_COUNTS[self.model]))} coefficients, got {len(self.distortion)}."
            )
        if not all(map(math.isfinite, (*self.focal_px, *self.center_px, *self.distortion))):
            raise InputError(f"The intrinsics must be finite, got {self}.")
        if min(self.focal_px) <= 0:
            raise InputError(f"The focal lengths must be positive, got {self.focal_px}.")
        for (name, (low, high)), value in zip(self._parameter_ranges.items(), self.distortion, strict=False):
            if not low <= value <= high:
                raise InputError(f"{name} of the {self.model} lens model must be {low} to {high}, got {value}.")

    @property
    def _parameter_ranges(self) -> dict[str, tuple[float, float]]:
        return {} if self.is_opencv_model else RADIAL_PROJECTIONS[self.model].parameter_ranges

    @property
    def _projection_parameters(self) -> tuple[float, ...]:
        return self.distortion[: len(self._parameter_ranges)]

    @property
    def _radial_tangential_coefficients(self) -> tuple[float, ...]:
        """The k1, k2, p1 and p2 that follow a radial projection."""
        return self.distortion[len(self._parameter_ranges) :] or (0.0,) * 4

    @classmethod
    def from_matrix(cls, matrix: ArrayLike, distortion: ArrayLike = (), model: str = PINHOLE) -> "Lens":
        """Create a lens from a camera matrix [3,3], whose skew is ignored. An empty `distortion` means none."""
        (fx, _, cx), (below_diagonal, fy, cy), last_row = rows = np.reshape(matrix, (3, 3)).tolist()
        if below_diagonal or last_row != [0, 0, 1]:
            raise InputError(
                f"The camera matrix must be upper triangular with the last row 0 0 1, got {rows}. "
                "Check whether it is transposed, as MATLAB's is."
            )
        return cls((fx, fy), (cx, cy), tuple(np.ravel(distortion).tolist()) or (0.0,) * 4, model)

    @property
    def matrix(self) -> np.ndarray:
        """The camera matrix, float64 [3,3]."""
        (fx, fy), (cx, cy) = self.focal_px, self.center_px
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], float)

    @property
    def is_ideal(self) -> bool:
        """Whether this is a pinhole with square pixels and no distortion."""
        return self.model == PINHOLE and not any(self.distortion) and math.isclose(*self.focal_px)

    @property
    def is_opencv_model(self) -> bool:
        """Whether OpenCV and ROS have this lens model."""
        return self.model not in RADIAL_PROJECTIONS

    @property
    def paraxial_focal_px(self) -> tuple[float, float]:
        """The pixels per radian at the principal point, along x and y. For OpenCV's models, that is `focal_px`."""
        if self.is_opencv_model:
            return self.focal_px
        angle = 1e-6
        slope = float(RADIAL_PROJECTIONS[self.model].compute_radius(angle, 1.0, *self._projection_parameters)) / angle
        return self.focal_px[0] * slope, self.focal_px[1] * slope

    def rescale(self, scale: float) -> "Lens":
        """Return the lens for images resized by `scale`."""
        return replace(
            self,
            focal_px=(self.focal_px[0] * scale, self.focal_px[1] * scale),
            center_px=scale_point(self.center_px, scale),
        )

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Project `points` [N,3] in the camera frame to distorted pixel coordinates [N,2]."""
        if not self.is_opencv_model:
            x, y = RADIAL_PROJECTIONS[self.model].project_points(points, self._projection_parameters).T
            k1, k2, p1, p2 = self._radial_tangential_coefficients
            radius_squared = x * x + y * y
            gain = 1 + radius_squared * (k1 + k2 * radius_squared) + 2 * (p1 * y + p2 * x)
            distorted = np.column_stack([x * gain + p2 * radius_squared, y * gain + p1 * radius_squared])
            return distorted * self.focal_px + self.center_px
        points = np.ascontiguousarray(points, float)[:, None]
        project = cv2.fisheye.projectPoints if self.model == FISHEYE else cv2.projectPoints
        return project(points, np.zeros(3), np.zeros(3), self.matrix, np.array(self.distortion))[0].reshape(-1, 2)

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert distorted pixel coordinates [N,2] to points [N,3] at z = 1 in the camera frame."""
        arguments = np.ascontiguousarray(pixels, float)[:, None], self.matrix, np.array(self.distortion)
        if not self.is_opencv_model:
            pinhole = Lens(self.focal_px, self.center_px, self._radial_tangential_coefficients)
            undistorted = pinhole.unproject_pixels(pixels)[:, :2]
            normalized = RADIAL_PROJECTIONS[self.model].unproject_points(undistorted, self._projection_parameters)
        elif self.model == FISHEYE:
            normalized = cv2.fisheye.undistortPoints(*arguments)
        else:  # In OpenCV 4, only undistortPointsIter accepts termination criteria.
            undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
            normalized = undistort(*arguments, R=np.eye(3), P=np.eye(3), criteria=UNDISTORT_CRITERIA)
        return np.column_stack([normalized.reshape(-1, 2), np.ones(len(pixels))])

    def compute_rectification_map(self, rotation: np.ndarray, rectified_matrix: np.ndarray, size: Size) -> np.ndarray:
        """Compute the map for `cv2.remap` that undistorts and rectifies this camera's images.

        Args:
            rotation: The rotation [3,3] from the camera frame to the rectified frame.
            rectified_matrix: The camera matrix [3,3] of the rectified image.
            size: The size of the rectified image.

        Returns:
            The raw image coordinates (x, y) of each rectified pixel, float32 [H,W,2].
        """
        if not self.is_opencv_model:
            pixel_map = np.empty((size[1], size[0], 2), np.float32)
            pixel_to_ray = np.linalg.inv(rectified_matrix @ rotation)
            first_row_rays = np.outer(np.arange(size[0]), pixel_to_ray[:, 0]) + pixel_to_ray[:, 2]
            for y, row in enumerate(pixel_map):  # by rows, which bounds the float64 temporaries
                row[:] = self.project_points(first_row_rays + y * pixel_to_ray[:, 1])
            return pixel_map
        create_maps = cv2.fisheye.initUndistortRectifyMap if self.model == FISHEYE else cv2.initUndistortRectifyMap
        return np.dstack(
            create_maps(self.matrix, np.array(self.distortion), rotation, rectified_matrix, size, cv2.CV_32FC1)
        )

    @cached_property
    def max_monotonic_tangent(self) -> float:
        """The tangent of the largest angle from the optical axis up to which the distortion polynomial increases.

        Rays beyond this angle project back into the image, so rectification must exclude them.
        """
        tangents = np.tan(np.radians(np.arange(0, 88, 0.25)))
        x_px = self.project_points(np.column_stack([tangents, np.zeros_like(tangents), np.ones_like(tangents)]))[:, 0]
        return float(tangents[np.argmin([*(np.diff(x_px) > 0), False])])
