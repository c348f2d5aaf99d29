"""Stereo calibration from target observations, with lens model selection, outlier rejection and a verdict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.camera_model import StereoCameraModel
from densedisp_edge.calib.capture import MAX_VIEW_COUNT, MIN_VIEW_COUNT, compute_coverage, select_diverse_views
from densedisp_edge.calib.fitting import (
    CameraFit,
    StereoFit,
    compute_reprojection_errors,
    compute_rms,
    fit_camera,
    fit_stereo,
)
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Size
from densedisp_edge.calib.target import TargetObservation
from densedisp_edge.calib.uncertainty import estimate_depth_uncertainty
from densedisp_edge.calib.verdict import UNCERTAINTY_DEPTH_BASELINES, FitQuality, Verdict, grade_calibration
from densedisp_edge.errors import InputError

OUTLIER_FACTOR = 3.0  # relative to the median error of the observations
MIN_OUTLIER_ERROR_PX, MIN_UNSYNCHRONIZED_ERROR_PX = 0.5, 8.0  # smaller errors are never outliers
MIN_NARROW_FOCAL_RATIO = 0.7  # focal length over the longer image side; above it, no fisheye model is tried
EQUIVALENT_ERROR_RATIO = 1.1  # two models fit equally well if their errors are within this ratio


@dataclass(frozen=True)
class CalibrationSolution:
    """The result of `solve_calibration`.

    Attributes:
        calibration: The fitted calibration.
        observations: The observations that the final fit used.
        errors_px: The RMS reprojection error of each of `observations`.
        drop_reasons: The reason for each rejected observation, by name.
        verdict: Whether the calibration is good, fair or poor, and why.
    """

    calibration: Calibration
    observations: list[TargetObservation]
    errors_px: np.ndarray
    drop_reasons: dict[str, str]
    verdict: Verdict

    @property
    def reprojection_error_px(self) -> float:
        """The RMS reprojection error over all observations."""
        return self.verdict.quality.reprojection_error_px

    @property
    def row_error_px(self) -> float:
        """The mean vertical distance between corresponding corners after rectification."""
        return self.verdict.quality.row_error_px


class _LensModelSolver:
    """Calibration with one lens model. The constructor fits each camera separately, and `fit_jointly` both."""

    def __init__(self, observations: Sequence[TargetObservation], size: Size, model: str) -> None:
        self.observations, self._size, self._model = list(observations), size, model
        self.drop_reasons: dict[str, str] = {}
        self.camera_fits, self._is_low_order = self._fit_cameras_robustly(), False
        # High-order coefficients that the data does not need diverge outside the covered part of the image.
        with suppress(cv2.error):
            low_order_fits = self._fit_cameras(is_low_order=True)
            low_order_error, full_error = (
                compute_rms([fit.errors_px for fit in fits]) for fits in (low_order_fits, self.camera_fits)
            )
            if low_order_error < EQUIVALENT_ERROR_RATIO * full_error:
                self.camera_fits, self._is_low_order = low_order_fits, True

    def _drop_outliers(
        self, errors_px: np.ndarray, min_error_px: float, reason: str, factor: float = OUTLIER_FACTOR
    ) -> bool:
        """Drop observations with an error above `min_error_px` and `factor` times the median. Return whether any were.

        A gross outlier also inflates the others' errors. The iterative fits therefore pass at least half the largest
        error as `min_error_px`, and fit again before they drop more.
        """
        is_outlier = errors_px > max(factor * float(np.median(errors_px)), min_error_px)
        for index in np.flatnonzero(is_outlier):
            self.drop_reasons[self.observations[index].name] = f"{reason} (error {errors_px[index]:.1f} px)"
        self.observations = [
            observation for observation in self.observations if observation.name not in self.drop_reasons
        ]
        _check_view_count(self.observations, self.drop_reasons)
        return bool(is_outlier.any())

    def _fit_cameras(self, is_low_order: bool) -> list[CameraFit]:
        return [fit_camera(self.observations, index, self._size, self._model, is_low_order) for index in (0, 1)]

    def _fit_cameras_robustly(self) -> list[CameraFit]:
        while True:
            fits = self._fit_cameras(is_low_order=False)
            errors_px = np.max([fit.errors_px for fit in fits], 0)
            if not self._drop_outliers(
                errors_px, max(errors_px.max() / 2, 2 * MIN_OUTLIER_ERROR_PX), "its corners are inaccurate"
            ):
                return fits

    @property
    def model_error_px(self) -> float:
        """The score that compares lens models: the upper quartile of the errors, with a penalty for dropped views."""
        quartile_px = float(np.mean([np.quantile(fit.errors_px, 0.75) for fit in self.camera_fits]))
        return quartile_px * (1 + len(self.drop_reasons) / len(self.observations))

    @property
    def is_accurate_narrow_lens(self) -> bool:
        """Whether the fit is accurate and the field of view is too narrow for a fisheye."""
        return self.model_error_px < MIN_OUTLIER_ERROR_PX and self.camera_fits[0].lens.focal_px[
            0
        ] > MIN_NARROW_FOCAL_RATIO * max(self._size)

    def _drop_unsynchronized(self) -> None:
        """Estimate the relative pose by least median of errors over single observations, and drop its outliers."""
        first, second = self.camera_fits
        relative_poses = (
            second_pose @ np.linalg.inv(first_pose)
            for first_pose, second_pose in zip(first.poses, second.poses, strict=True)
        )
        candidate_errors = (
            [
                compute_rms(compute_reprojection_errors(second.lens, relative_pose @ pose, observation, 1))
                for pose, observation in zip(first.poses, self.observations, strict=True)
            ]
            for relative_pose in relative_poses
        )
        errors_px = np.array(min(candidate_errors, key=lambda errors: float(np.median(errors))))
        self._drop_outliers(
            errors_px, MIN_UNSYNCHRONIZED_ERROR_PX, "its images were captured at different times", 2 * OUTLIER_FACTOR
        )

    def fit_jointly(self) -> StereoFit:
        """Fit both cameras and their relative pose, dropping outliers until none remain."""
        self._drop_unsynchronized()
        while True:
            fit = fit_stereo(
                self.observations, [camera.lens for camera in self.camera_fits], self._size, self._is_low_order
            )
            if not self._drop_outliers(
                fit.errors_px, max(fit.errors_px.max() / 2, MIN_OUTLIER_ERROR_PX), "its images are inconsistent"
            ):
                return fit


def _check_view_count(observations: Sequence[TargetObservation], drop_reasons: dict[str, str]) -> None:
    if len(observations) < MIN_VIEW_COUNT:
        dropped = f" after dropping {', '.join(drop_reasons)}" if drop_reasons else ""
        raise InputError(
            f"Only {len(observations)} {'pair is' if len(observations) == 1 else 'pairs are'} usable{dropped}; "
            f"at least {MIN_VIEW_COUNT} are needed. "
            "Capture about 25 at different tilts, with the target stationary, in focus and visible in both images."
        )


def _measure_row_error_px(calibration: Calibration, observations: Sequence[TargetObservation]) -> float:
    first, second = np.concatenate([observation.image_points_px for observation in observations], 1)
    left_and_right = (second, first) if calibration.is_swapped else (first, second)
    rays = (
        lens.unproject_pixels(pixels) @ rotation.T
        for (lens, rotation), pixels in zip(calibration.cameras.lenses_and_rotations, left_and_right, strict=True)
    )
    left_y, right_y = (calibration.focal_px * ray[:, 1] / ray[:, 2] for ray in rays)
    return float(np.abs(left_y - right_y).mean())


def _create_solution(solver: _LensModelSolver, size: Size) -> CalibrationSolution:
    """Run the joint fit, and grade it."""
    fit, observations = solver.fit_jointly(), solver.observations
    try:
        camera_model = StereoCameraModel.from_pose(*fit.lenses, fit.relative_pose[:3, :3], fit.relative_pose[:3, 3])
        calibration = Calibration.from_camera_model(camera_model, size)
    except InputError as error:
        raise InputError(
            f"{error} If the mount and --square are right, the views do not constrain the fit: "
            "add views with the target closer and tilted."
        ) from error
    normals = np.array([pose[:3, 2] for pose in fit.poses])
    quality = FitQuality(
        image_side_px=max(size),
        focal_px=calibration.focal_px,
        baseline_m=calibration.baseline,
        row_error_px=_measure_row_error_px(calibration, observations),
        reprojection_error_px=compute_rms(fit.errors_px),
        view_count=len(observations),
        dropped_count=len(solver.drop_reasons),
        tilt_range_degrees=float(np.degrees(np.arccos(min(np.abs(normals @ normals.T).min(), 1)))),
        coverage=float(compute_coverage(observations, size).mean((1, 2)).min()),
        depth_uncertainty=estimate_depth_uncertainty(
            fit, observations, size, UNCERTAINTY_DEPTH_BASELINES * calibration.baseline
        ),
    )
    return CalibrationSolution(
        calibration, observations, fit.errors_px, solver.drop_reasons, grade_calibration(quality)
    )


def _rank_solvers(solvers: list[_LensModelSolver]) -> list[_LensModelSolver]:
    """Sort by fit, best first. Of two equivalent fits, the one with the smaller k1 extrapolates better."""
    max_error_px = EQUIVALENT_ERROR_RATIO * min((solver.model_error_px for solver in solvers), default=0)
    return sorted(
        solvers,
        key=lambda solver: (solver.model_error_px > max_error_px, abs(solver.camera_fits[0].lens.distortion[0])),
    )


def solve_calibration(observations: Sequence[TargetObservation], size: Size, lens: str = "auto") -> CalibrationSolution:
    """Calibrate a stereo rig. An inaccurate or badly constrained result is returned too, with a poor verdict.

    Args:
        observations: The views of the target. Of more than `MAX_VIEW_COUNT`, the most diverse are used.
        size: The image size.
        lens: `pinhole`, `fisheye`, or `auto` to select the model that fits better.

    Raises:
        InputError: The observations are too few, or no usable rig fits them.
    """
    _check_view_count(observations, {})
    if all(np.abs(np.subtract(*view.image_points_px)).mean() < MIN_OUTLIER_ERROR_PX for view in observations):
        raise InputError("Both sources show one camera's images. Pass the left camera's and the right camera's.")
    observations = select_diverse_views(observations, size, MAX_VIEW_COUNT)
    solvers: list[_LensModelSolver] = []
    first_error = None
    for model in [PINHOLE, FISHEYE] if lens == "auto" else [lens]:
        if solvers and solvers[0].is_accurate_narrow_lens:
            break
        try:
            with suppress(cv2.error):
                solvers.append(_LensModelSolver(observations, size, model))
        except InputError as error:
            first_error = first_error or error
    for solver in _rank_solvers(solvers):
        with suppress(cv2.error, np.linalg.LinAlgError):
            return _create_solution(solver, size)
    raise first_error or InputError(
        f"The fit did not converge with --lens {lens}. Add views with the target tilted, and check --lens."
    )
