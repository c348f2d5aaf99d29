"""The small rotation of one rectified camera that best aligns the rows of matched points.

A rotation w moves the row of the normalized point (x, y) by `[-(1 + y^2), x y, x] . w`, so pitch and roll are well
determined. Yaw shifts every disparity, but only the weak `x y` term shows it.
"""

import math
from dataclasses import dataclass

import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.health.matching import Matches
from densedisp_edge.cpu.simd import inlined, kernel

PITCH, YAW, ROLL = range(3)
ITERATION_COUNT = 12
OUTLIER_DEVIATIONS = 2.5  # the scale of the Cauchy loss
# The deviation of a row offset: what the image noise implies, inflated for interpolation, and the lens model's error.
NOISE_INFLATION, MODEL_DEVIATION_PX = 2.0, 0.08
BASELINE_DEVIATION = 0.007  # radians; an error in the baseline's direction shifts rows in proportion to disparity
# Lens errors are correlated across a view, so a scene biases the fit however many points it has. This is the bias of
# the `x y` term as a fraction of one point's deviation.
SCENE_BIAS_FRACTION = 0.25
MEDIAN_TO_DEVIATION = 1.48


@inlined
def _cross(first: tuple[float, ...], second: tuple[float, ...]) -> tuple[float, float, float]:
    return (
        first[1] * second[2] - first[2] * second[1],
        first[2] * second[0] - first[0] * second[2],
        first[0] * second[1] - first[1] * second[0],
    )


@kernel
def _fit_robustly(points: np.ndarray, scale: float, equations: np.ndarray, rotation: np.ndarray) -> float:
    """Run Gauss-Newton iterations on a Cauchy loss whose `scale` halves in each, down to the points' deviations.

    Args:
        points: float64 [N,5]: the normalized x, y, target y and deviation. The last column receives the residual.
        equations: Receives the normal matrix and the gradient, float64 [3,4].
        rotation: The Rodrigues vector, float64 [3], updated in place.

    Returns:
        The sum of the weights.
    """
    for _ in range(ITERATION_COUNT):
        axis, weight_sum = (rotation[0], rotation[1], rotation[2]), 0.0
        angle = math.sqrt(axis[0] ** 2 + axis[1] ** 2 + axis[2] ** 2) + 1e-12
        sine, versine = math.sin(angle) / angle, 2 * (math.sin(angle / 2) / angle) ** 2
        for row in range(3):
            for column in range(4):
                equations[row, column] = 1.0 if row == column else 0.0  # a weak prior keeps the matrix invertible
        for index in range(len(points)):
            once = _cross(axis, (points[index, 0], points[index, 1], 1.0))
            twice = _cross(axis, once)
            z = 1 + sine * once[2] + versine * twice[2]
            x = (points[index, 0] + sine * once[0] + versine * twice[0]) / z
            y = (points[index, 1] + sine * once[1] + versine * twice[1]) / z
            points[index, 4] = points[index, 2] - y
            terms, deviation = (-1 - y * y, x * y, x, points[index, 4]), points[index, 3]
            weight = 1 / (deviation**2 * (1 + (terms[3] / max(OUTLIER_DEVIATIONS * deviation, scale)) ** 2))
            weight_sum += weight
            for row in range(3):
                for column in range(4):
                    equations[row, column] += weight * terms[row] * terms[column]
        for row in range(3):  # Cramer's rule on a symmetric matrix
            second, third = equations[(row + 1) % 3], equations[(row + 2) % 3]
            cofactors = _cross((second[0], second[1], second[2]), (third[0], third[1], third[2]))
            numerator = determinant = 0.0
            for column in range(3):
                numerator += cofactors[column] * equations[column, 3]
                determinant += cofactors[column] * equations[row, column]
            rotation[row] += numerator / determinant
        scale /= 2
    return weight_sum


@dataclass(frozen=True)
class RotationFit:
    """The result of `fit_rotation`. Angles are in radians.

    Attributes:
        rotation: The Rodrigues vector (pitch, yaw, roll) that corrects the camera, float64 [3]. A positive yaw of the
            right camera means that the disparities were too large.
        yaw_noise: The standard deviation of the yaw among samples of one scene.
        yaw_bias: Its standard deviation among scenes.
        row_shift_px: The median shift of the matched rows by the pitch and the roll, or half of the 90th percentile
            if that is more: a roll moves the rows near the center little.
        residual_px: The median row error after the rotation.
    """

    rotation: np.ndarray
    yaw_noise: float
    yaw_bias: float
    row_shift_px: float
    residual_px: float


def compute_median(values: np.ndarray) -> float:
    """Return the upper median of a non-empty array, several times faster than `np.median`."""
    return float(np.sort(values)[len(values) // 2])


def fit_rotation(matches: Matches, calibration: Calibration, *, rotates_left: bool = False) -> RotationFit:
    """Fit a rotation of the right camera, or of the left one, to `matches` between the rectified views."""
    focal_px, (center_x, center_y) = calibration.focal_px, calibration.centre_px
    source, target = (matches.left_px, matches.right_px) if rotates_left else (matches.right_px, matches.left_px)
    points = np.empty((len(matches), 5))
    points[:, :2] = source - (center_x + (0 if rotates_left else calibration.disparity_offset_px), center_y)
    points[:, 2] = target[:, 1] - center_y
    disparities = source[:, 0] - target[:, 0]
    depth_deviations = BASELINE_DEVIATION * (disparities - compute_median(disparities))
    points[:, 3] = np.sqrt(
        (NOISE_INFLATION * matches.row_deviation_px) ** 2 + depth_deviations**2 + MODEL_DEVIATION_PX**2
    )
    points[:, :4] /= focal_px
    rotation, equations = np.zeros(3), np.empty((3, 4))
    scale = 4 * compute_median(np.abs(points[:, 2] - points[:, 1]))
    weight_sum = _fit_robustly(points, scale, equations, rotation)
    x, y, _, deviations, residuals = points.T
    residuals = np.abs(residuals)
    inflation = max(MEDIAN_TO_DEVIATION * compute_median(residuals / deviations), 1)
    yaw_noise = inflation * math.sqrt(np.linalg.inv(equations[:, :3])[YAW, YAW])
    shifts = np.sort(np.abs(rotation[ROLL] * x - rotation[PITCH] * (1 + y * y)))
    return RotationFit(
        rotation,
        yaw_noise,
        yaw_noise * SCENE_BIAS_FRACTION * math.sqrt(weight_sum) * compute_median(deviations),
        focal_px * float(max(shifts[len(shifts) // 2], shifts[len(shifts) * 9 // 10] / 2)),
        focal_px * compute_median(residuals),
    )
