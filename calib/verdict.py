"""Grading a calibration as good, fair or poor, with the reasons and their remedies."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Grade = Literal["good", "fair", "poor"]

REPORTED_DEPTHS_M = (1.0, 3.0, 10.0)
UNCERTAINTY_DEPTH_BASELINES = 30  # the depth at which the fit's uncertainty is graded, as a multiple of the baseline
# Pixel limits apply to images up to these sizes, and grow in proportion above them.
ROW_ERROR_REFERENCE_SIDE_PX, REPROJECTION_REFERENCE_SIDE_PX = 1280, 1000


class _Limits(NamedTuple):
    """The worst values that are still good and still fair. They descend if a larger value is better."""

    good: float
    fair: float

    def grade_value(self, value: float) -> Grade:
        """Return the grade of `value`. NaN is poor."""
        sign = 1 if self.good < self.fair else -1
        return "good" if sign * value <= sign * self.good else "fair" if sign * value <= sign * self.fair else "poor"

    def scale_to_image(self, side_px: int, reference_side_px: int) -> "_Limits":
        """Return pixel limits for an image whose longer side is `side_px`."""
        return _Limits(*(limit * max(side_px / reference_side_px, 1) for limit in self))


ROW_ERROR_LIMITS_PX = _Limits(0.3, 0.6)
REPROJECTION_LIMITS_PX = _Limits(0.5, 1.0)
TILT_LIMITS_DEGREES = _Limits(20, 12)
COVERAGE_LIMITS = _Limits(0.4, 0.2)
UNCERTAINTY_LIMITS = _Limits(0.01, 0.05)
VIEW_COUNT_LIMITS = _Limits(12, 0)
DROPPED_FRACTION_LIMITS = _Limits(1 / 3, 2 / 3)

_SUMMARIES: dict[Grade, str] = {
    "good": "The calibration is accurate and well constrained. It is ready to use.",
    "fair": "The calibration is usable, but a better capture would give more accurate depth.",
    "poor": "The calibration would give wrong depth. Do not use it.",
}


@dataclass(frozen=True, kw_only=True)
class FitQuality:
    """The measurements of a calibration that `grade_calibration` judges.

    Attributes:
        image_side_px: The longer side of the images.
        focal_px: The focal length of the rectified images.
        baseline_m: The distance between the cameras.
        row_error_px: The mean vertical distance between corresponding corners after rectification.
        reprojection_error_px: The RMS reprojection error.
        view_count: The number of views that the fit used.
        dropped_count: The number of views that it rejected as outliers.
        tilt_range_degrees: The largest angle between the target's normals in two views.
        coverage: The fraction of grid cells that contain a corner, in the less covered image.
        depth_uncertainty: The relative standard deviation of depth at `UNCERTAINTY_DEPTH_BASELINES` baselines.
    """

    image_side_px: int
    focal_px: float
    baseline_m: float
    row_error_px: float
    reprojection_error_px: float
    view_count: int
    dropped_count: int
    tilt_range_degrees: float
    coverage: float
    depth_uncertainty: float


@dataclass(frozen=True)
class Problem:
    """A reason why a calibration is not good. `cause` and `remedy` are sentences for the user."""

    grade: Grade
    cause: str
    remedy: str

    def __str__(self) -> str:
        """Return the cause and the remedy."""
        return f"{self.cause} {self.remedy}"


@dataclass(frozen=True)
class Verdict:
    """Whether a calibration is fit for use.

    Attributes:
        quality: The measurements that were graded.
        problems: The reasons for a fair or poor grade, the poor ones first. A good calibration has none.
    """

    quality: FitQuality
    problems: tuple[Problem, ...]

    @property
    def grade(self) -> Grade:
        """`good`, `fair` or `poor`: the grade of the worst problem."""
        return self.problems[0].grade if self.problems else "good"

    @property
    def summary(self) -> str:
        """What the grade means for the user."""
        return _SUMMARIES[self.grade]

    @property
    def depth_errors_m(self) -> dict[float, float]:
        """For each of `REPORTED_DEPTHS_M`, the first-order depth error of a disparity error equal to the row error."""
        error_per_square_meter = self.quality.row_error_px / (self.quality.focal_px * self.quality.baseline_m)
        return {depth_m: error_per_square_meter * depth_m**2 for depth_m in REPORTED_DEPTHS_M}

    def prepend_problem(self, problem: Problem) -> "Verdict":
        """Return the verdict with `problem` first. Its grade must be at least as bad as the current one."""
        return replace(self, problems=(problem, *self.problems))

    def format_figures(self) -> dict[str, str]:
        """Return the errors that the verdict states, as text by title."""
        return {
            "Row error": f"{self.quality.row_error_px:.3f} px",
            "Depth error": ", ".join(_format_depth_error(*item) for item in self.depth_errors_m.items()),
            "Fit uncertainty": _format_uncertainty(self.quality),
        }


def _format_depth_error(depth_m: float, error_m: float) -> str:
    if not error_m < depth_m:  # the row error exceeds the disparity, or is NaN
        return f"unbounded at {depth_m:g} m"
    length = f"{error_m:.2f} m" if error_m >= 0.1 else f"{1000 * error_m:.{1 if error_m < 0.01 else 0}f} mm"
    return f"{length} ({error_m / depth_m:.1%}) at {depth_m:g} m"


def _format_uncertainty(quality: FitQuality) -> str:
    fraction = f"{quality.depth_uncertainty:.1%}" if quality.depth_uncertainty < 1 else "over 100%"
    return f"{fraction} of the depth at {UNCERTAINTY_DEPTH_BASELINES * quality.baseline_m:.1f} m"


def _check_errors(quality: FitQuality) -> Iterator[Problem]:
    """Yield the grades of the residual errors."""
    limits = ROW_ERROR_LIMITS_PX.scale_to_image(quality.image_side_px, ROW_ERROR_REFERENCE_SIDE_PX)
    yield Problem(
        limits.grade_value(quality.row_error_px),
        f"The row error is {quality.row_error_px:.2f} px; at this image size, up to {limits.good:.2f} px is good and "
        f"over {limits.fair:.2f} px is poor.",
        "Mount the cameras rigidly, and hold the target still so that both images of a pair show the same pose.",
    )
    limits = REPROJECTION_LIMITS_PX.scale_to_image(quality.image_side_px, REPROJECTION_REFERENCE_SIDE_PX)
    yield Problem(
        limits.grade_value(quality.reprojection_error_px),
        f"The reprojection error is {quality.reprojection_error_px:.2f} px; up to {limits.good:.2f} px is good and "
        f"over {limits.fair:.2f} px is poor.",
        "Check that the target is flat, in focus and well lit, that neither camera is upside down, and that --lens "
        "suits the lenses.",
    )
    total_count = quality.view_count + quality.dropped_count
    yield Problem(
        DROPPED_FRACTION_LIMITS.grade_value(quality.dropped_count / total_count),
        f"The fit rejected {quality.dropped_count} of {total_count} pairs as outliers.",
        "Hold the target still for each pair, and do not move or refocus either camera during the capture.",
    )


def _check_constraints(quality: FitQuality) -> Iterator[Problem]:
    """Yield the grades of how well the views determine the parameters, which the residual errors do not show."""
    yield Problem(
        TILT_LIMITS_DEGREES.grade_value(quality.tilt_range_degrees),
        f"The target's tilt varies by only {math.floor(quality.tilt_range_degrees)} degrees, so the focal length is "
        "weakly constrained.",
        "Add views with the target tilted by about 30 degrees in each direction.",
    )
    yield Problem(
        COVERAGE_LIMITS.grade_value(quality.coverage),
        f"The target covers only {math.floor(100 * quality.coverage)}% of an image, so the distortion elsewhere is "
        "extrapolated.",
        "Add views with the target closer, and near each edge and corner.",
    )
    yield Problem(
        VIEW_COUNT_LIMITS.grade_value(quality.view_count),
        f"The fit has only {quality.view_count} pairs.",
        "Capture about 25.",
    )
    yield Problem(
        UNCERTAINTY_LIMITS.grade_value(quality.depth_uncertainty),
        f"The fit is uncertain by {_format_uncertainty(quality)}; up to {UNCERTAINTY_LIMITS.good:.0%} is good and "
        f"over {UNCERTAINTY_LIMITS.fair:.0%} is poor.",
        "Add views at other distances and tilts, with the target large in the image.",
    )


def grade_calibration(quality: FitQuality) -> Verdict:
    """Compare each measurement with its limits."""
    checks = [*_check_errors(quality), *_check_constraints(quality)]
    return Verdict(quality, tuple(check for grade in ("poor", "fair") for check in checks if check.grade == grade))
