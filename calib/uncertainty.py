"""The uncertainty of a stereo fit, propagated to depth. It shows what the views leave unconstrained."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from densedisp_edge.calib.fitting import StereoFit, create_pose
from densedisp_edge.calib.lens import Lens, Size
from densedisp_edge.calib.target import TargetObservation

DIFFERENCE_STEP = 1e-6  # in pixels, radians and meters
EPSILON = float(np.finfo(float).eps)  # keeps the variance of an unobservable parameter finite
POSE_PARAMETER_COUNT = 6
PROBE_FRACTIONS = np.linspace(0.1, 0.9, 5)  # of the width and the height of the first image, without its distortion


def _compute_jacobian(function: Callable[[np.ndarray], np.ndarray], parameter_count: int) -> np.ndarray:
    """Return the forward differences [...,parameter_count] of `function` at zero."""
    origin = function(np.zeros(parameter_count))
    steps = DIFFERENCE_STEP * np.eye(parameter_count)
    return np.stack([(function(step) - origin) / DIFFERENCE_STEP for step in steps], -1)


def _transform_points(pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ pose[:3, :3].T + pose[:3, 3]


class _LinearizedRig:
    """The projection into both cameras, as a function of offsets to the parameters that the fit estimated."""

    def __init__(self, fit: StereoFit) -> None:
        self._fit = fit
        # A coefficient that the fit held fixed is exactly zero.
        self._free_indices = np.flatnonzero(fit.lenses[0].distortion)
        self.parameter_count = POSE_PARAMETER_COUNT + 2 * (4 + len(self._free_indices))

    def _offset_lens(self, lens: Lens, offsets: np.ndarray) -> Lens:
        distortion = np.array(lens.distortion)
        distortion[self._free_indices] += offsets[4:]
        fx, fy, cx, cy = np.add((*lens.focal_px, *lens.center_px), offsets[:4])
        return replace(lens, focal_px=(fx, fy), center_px=(cx, cy), distortion=tuple(distortion))

    def _project_points(self, points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Project `points` [N,3] in the first camera's frame to (x, y) in both images, [N,4]."""
        first, second = map(self._offset_lens, self._fit.lenses, np.split(offsets[POSE_PARAMETER_COUNT:], 2))
        relative_pose = create_pose(offsets[:3], offsets[3:POSE_PARAMETER_COUNT]) @ self._fit.relative_pose
        return np.hstack(
            [first.project_points(points), second.project_points(_transform_points(relative_pose, points))]
        )

    def compute_jacobians(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of the projections by the rig's parameters [N,4,P], and by `points` [N,4,3]."""
        no_offsets = np.zeros(self.parameter_count)
        return (
            _compute_jacobian(lambda offsets: self._project_points(points, offsets), self.parameter_count),
            _compute_jacobian(lambda shift: self._project_points(points + shift, no_offsets), 3),
        )


def _compute_covariance_factor(fit: StereoFit, observations: Sequence[TargetObservation]) -> np.ndarray:
    """Return L [P,P] such that L @ L.T is the covariance of the rig's parameters, with the target's poses unknown."""
    rig, reduced_jacobians = _LinearizedRig(fit), []
    for pose, observation in zip(fit.poses, observations, strict=True):
        points = _transform_points(pose, observation.object_points_m)
        by_rig, by_point = rig.compute_jacobians(points)
        by_pose = np.concatenate([np.cross(points[:, None], by_point), by_point], 2).reshape(-1, POSE_PARAMETER_COUNT)
        by_rig = by_rig.reshape(-1, rig.parameter_count)
        reduced_jacobians.append(by_rig - by_pose @ np.linalg.lstsq(by_pose, by_rig, rcond=None)[0])
    jacobian = np.concatenate(reduced_jacobians)
    scales = np.maximum(np.linalg.norm(jacobian, axis=0), EPSILON)
    _, singular_values, axes = np.linalg.svd(jacobian / scales, full_matrices=False)
    noise_px = np.sqrt(np.mean(np.square(fit.errors_px)) / 2)  # of one coordinate
    return noise_px * axes.T / np.maximum(singular_values, EPSILON) / scales[:, None]


def estimate_depth_uncertainty(
    fit: StereoFit, observations: Sequence[TargetObservation], size: Size, depth_m: float
) -> float:
    """Return the standard deviation of depth relative to `depth_m`, as the median over the field of view.

    It assumes independent corner errors and an exact target, so it is a lower bound of the error of a real rig.
    """
    covariance_factor, lens = _compute_covariance_factor(fit, observations), fit.lenses[0]
    pixels = np.stack(np.meshgrid(PROBE_FRACTIONS, PROBE_FRACTIONS), -1).reshape(-1, 2) * size
    rays = np.column_stack([(pixels - lens.center_px) / lens.focal_px, np.ones(len(pixels))])
    by_rig, by_point = _LinearizedRig(fit).compute_jacobians(depth_m * rays)
    depth_by_rig = (np.linalg.pinv(by_point) @ by_rig)[:, 2]
    return float(np.median(np.linalg.norm(depth_by_rig @ covariance_factor, axis=1)) / depth_m)
