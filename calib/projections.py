"""The wide-angle projections that OpenCV lacks. Each is radially symmetric, so one function of the angle defines it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

OMNI, DOUBLE_SPHERE, EXTENDED_UNIFIED, FIELD_OF_VIEW = "omni", "ds", "eucm", "fov"  # stored in rig files
INVERSE_TABLE_ANGLES = np.linspace(0, np.pi / 2, 9001)[:-1]  # interpolating between these errs by about 1e-8 radians


def _compute_omni_radius(sine: np.ndarray, cosine: np.ndarray, xi: float) -> np.ndarray:
    return sine / (cosine + xi)


def _compute_extended_unified_radius(sine: np.ndarray, cosine: np.ndarray, alpha: float, beta: float) -> np.ndarray:
    return sine / (alpha * np.sqrt(beta * sine**2 + cosine**2) + (1 - alpha) * cosine)


def _compute_double_sphere_radius(sine: np.ndarray, cosine: np.ndarray, xi: float, alpha: float) -> np.ndarray:
    return _compute_extended_unified_radius(sine, cosine + xi, alpha, 1)


def _compute_field_of_view_radius(sine: np.ndarray, cosine: np.ndarray, w: float) -> np.ndarray:
    return np.arctan2(2 * np.tan(w / 2) * sine, cosine) / w


class RadialProjection(NamedTuple):
    """A mapping from a ray's angle to the optical axis to its distance from the principal point, in focal lengths.

    Attributes:
        compute_radius: Takes the sine and the cosine of the angle, and then the parameters.
        parameter_ranges: The name and the inclusive range of each parameter, in order.
    """

    compute_radius: Callable[..., np.ndarray]
    parameter_ranges: dict[str, tuple[float, float]]

    def project_points(self, points: np.ndarray, parameters: tuple[float, ...]) -> np.ndarray:
        """Project `points` [N,3] in the camera frame to normalized image coordinates [N,2]."""
        off_axis = np.maximum(np.hypot(points[:, 0], points[:, 1]), 1e-12)
        distance = np.hypot(off_axis, points[:, 2])
        with np.errstate(divide="ignore", invalid="ignore"):
            radius = self.compute_radius(off_axis / distance, points[:, 2] / distance, *parameters)
            return points[:, :2] * (radius / off_axis)[:, None]

    def unproject_points(self, normalized: np.ndarray, parameters: tuple[float, ...]) -> np.ndarray:
        """Convert normalized image coordinates [N,2] to x/z and y/z, which are NaN unless z is positive."""
        angles = INVERSE_TABLE_ANGLES
        radii = self.compute_radius(np.sin(angles), np.cos(angles), *parameters)
        monotonic_count = np.argmin([*(np.diff(radii) > 0), False]) + 1
        radius = np.maximum(np.linalg.norm(normalized, axis=1), 1e-12)
        angle = np.interp(radius, radii[:monotonic_count], angles[:monotonic_count], right=np.nan)
        return normalized * (np.tan(angle) / radius)[:, None]


RADIAL_PROJECTIONS = {
    OMNI: RadialProjection(_compute_omni_radius, {"xi": (-0.99, 100)}),
    DOUBLE_SPHERE: RadialProjection(_compute_double_sphere_radius, {"xi": (-0.99, 10), "alpha": (0, 1)}),
    EXTENDED_UNIFIED: RadialProjection(_compute_extended_unified_radius, {"alpha": (0, 1), "beta": (0, 100)}),
    FIELD_OF_VIEW: RadialProjection(_compute_field_of_view_radius, {"w": (1e-9, 3.14)}),
}
