"""OpenCV's single-camera and stereo calibration, with one interface for the pinhole and fisheye models."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens, Size
from densedisp_edge.calib.target import TargetObservation
from densedisp_edge.errors import InputError

STEREO_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-9)
# OpenCV's fisheye solver converges only from a good initial focal length, so these fields of view are tried in order.
INITIAL_FISHEYE_FOV_RADIANS = (2.0, 3.0, 1.2)
MAX_CONVERGED_ERROR_PX = 1.0
LOW_ORDER_FLAGS = {PINHOLE: cv2.CALIB_FIX_K3, FISHEYE: cv2.fisheye.CALIB_FIX_K3 | cv2.fisheye.CALIB_FIX_K4}


@dataclass(frozen=True)
class CameraFit:
    """The calibration of one camera.

    Attributes:
        lens: The fitted intrinsics.
        poses: For each observation, the transform [4,4] from the target's frame to the camera's.
        errors_px: The RMS reprojection error of each observation.
    """

    lens: Lens
    poses: list[np.ndarray]
    errors_px: np.ndarray


@dataclass(frozen=True)
class StereoFit:
    """The joint calibration of two cameras.

    Attributes:
        lenses: The fitted intrinsics, in the order of the sources.
        relative_pose: The transform [4,4] from the first camera's frame to the second's.
        poses: For each observation, the transform [4,4] from the target's frame to the first camera's.
        errors_px: The RMS reprojection error of each observation, over both images.
    """

    lenses: tuple[Lens, Lens]
    relative_pose: np.ndarray
    poses: list[np.ndarray]
    errors_px: np.ndarray


def create_pose(rotation_vector: np.ndarray, translation: np.ndarray) -> np.ndarray:
    """Return the rigid transform [4,4] for a Rodrigues vector [3] and a translation [3]."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = cv2.Rodrigues(np.ravel(rotation_vector))[0], np.ravel(translation)
    return pose


def _create_lens(matrix: np.ndarray, distortion: np.ndarray, model: str) -> Lens:
    try:
        return Lens.from_matrix(matrix, distortion, model)
    except InputError as error:
        raise InputError(
            f"The fit did not converge to a valid {model} lens. Add views with the target closer and tilted."
        ) from error


def compute_reprojection_errors(
    lens: Lens, pose: np.ndarray, observation: TargetObservation, camera_index: int
) -> np.ndarray:
    """Return the distance in pixels [N] between each detected corner and its projection for the target's `pose`."""
    projected = lens.project_points(observation.object_points_m @ pose[:3, :3].T + pose[:3, 3])
    return np.linalg.norm(projected - observation.image_points_px[camera_index], axis=1)


def compute_rms(values: np.ndarray | Sequence[np.ndarray]) -> float:
    """Return the root mean square of all elements."""
    return float(np.sqrt(np.mean(np.square(values))))


def _convert_points(
    observations: Sequence[TargetObservation], model: str, corner_count: int | None = None
) -> list[list[np.ndarray]]:
    """Return the object points, the first image's points and the second's, in the layout that OpenCV needs for `model`.

    If `corner_count` is not None, each observation is subsampled to that many corners.
    """
    converted = []
    for observation in observations:
        indices = np.sort(np.random.default_rng(0).permutation(len(observation.object_points_m))[:corner_count])
        arrays = [points[indices] for points in (observation.object_points_m, *observation.image_points_px)]
        converted.append([points[None] if model == FISHEYE else points.astype(np.float32) for points in arrays])
    return [list(arrays) for arrays in zip(*converted, strict=True)]


def fit_camera(
    observations: Sequence[TargetObservation], camera_index: int, size: Size, model: str, is_low_order: bool
) -> CameraFit:
    """Calibrate one camera.

    Args:
        observations: The views of the target.
        camera_index: 0 for the first source, 1 for the second.
        size: The image size.
        model: `PINHOLE` or `FISHEYE`.
        is_low_order: Whether to fix the radial coefficients after k2 at zero.

    Raises:
        cv2.error: The optimization failed.
    """
    object_points, *image_points = _convert_points(observations, model)
    inputs = object_points, image_points[camera_index], size
    flags = LOW_ORDER_FLAGS[model] if is_low_order else 0

    def evaluate_fit(_: float, matrix: np.ndarray, distortion: np.ndarray, *extrinsics: Sequence) -> CameraFit:
        lens, poses = _create_lens(matrix, distortion, model), list(map(create_pose, *extrinsics))
        errors_px = [
            compute_rms(compute_reprojection_errors(lens, pose, observation, camera_index))
            for pose, observation in zip(poses, observations, strict=True)
        ]
        return CameraFit(lens, poses, np.array(errors_px))

    if model != FISHEYE:
        return evaluate_fit(*cv2.calibrateCamera(*inputs, np.eye(3), np.zeros(5), flags=flags))
    flags |= cv2.fisheye.CALIB_USE_INTRINSIC_GUESS | cv2.fisheye.CALIB_RECOMPUTE_EXTRINSIC | cv2.fisheye.CALIB_FIX_SKEW
    fits, last_error = [], None
    for field_of_view in INITIAL_FISHEYE_FOV_RADIANS:
        initial_matrix = Lens((max(size) / field_of_view,) * 2, (size[0] / 2, size[1] / 2)).matrix
        try:
            fits.append(evaluate_fit(*cv2.fisheye.calibrate(*inputs, initial_matrix, np.zeros(4), flags=flags)))
        except (cv2.error, ValueError) as error:
            last_error = error
        if fits and fits[-1].errors_px.max() < MAX_CONVERGED_ERROR_PX:
            break
    if last_error and not fits:
        raise last_error
    return min(fits, key=lambda fit: float(np.median(fit.errors_px)))


def fit_stereo(
    observations: Sequence[TargetObservation], lenses: Sequence[Lens], size: Size, is_low_order: bool
) -> StereoFit:
    """Fit the relative pose of two cameras, and refine their `lenses`. The other arguments are as in `fit_camera`."""
    model = lenses[0].model
    intrinsics = [array for lens in lenses for array in (lens.matrix, np.array(lens.distortion))]
    flags = LOW_ORDER_FLAGS[model] if is_low_order else 0
    if model == FISHEYE:  # its solver needs the same corner count in every observation
        corner_count = min(len(observation.object_points_m) for observation in observations)
        outputs = cv2.fisheye.stereoCalibrate(  # type: ignore[call-overload]
            *_convert_points(observations, model, corner_count), *intrinsics, size,
            flags=flags | cv2.fisheye.CALIB_USE_INTRINSIC_GUESS | cv2.fisheye.CALIB_FIX_SKEW, criteria=STEREO_CRITERIA,
        )  # fmt: skip
        extrinsics = outputs[7:9]
    else:
        outputs = cv2.stereoCalibrateExtended(  # type: ignore[call-overload]
            *_convert_points(observations, model), *intrinsics, size, np.eye(3), np.zeros((3, 1)),
            flags=flags | cv2.CALIB_USE_INTRINSIC_GUESS, criteria=STEREO_CRITERIA,
        )  # fmt: skip
        extrinsics = outputs[9:11]
    # Both functions return (rms, K1, D1, K2, D2, R, T, ...), and later the target's rotation and translation vectors.
    first, second = (_create_lens(outputs[index], outputs[index + 1], model) for index in (1, 3))
    relative_pose, poses = create_pose(cv2.Rodrigues(outputs[5])[0], outputs[6]), list(map(create_pose, *extrinsics))
    errors_px = [
        compute_rms(
            [
                compute_reprojection_errors(first, pose, observation, 0),
                compute_reprojection_errors(second, relative_pose @ pose, observation, 1),
            ]
        )
        for pose, observation in zip(poses, observations, strict=True)
    ]
    return StereoFit((first, second), relative_pose, poses, np.array(errors_px))
