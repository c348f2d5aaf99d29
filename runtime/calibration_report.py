"""The figures, the images and the HTML report that describe a calibration."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from densedisp_edge.calib.capture import compute_coverage
from densedisp_edge.calib.lens import Size
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.calib.solver import CalibrationSolution
from densedisp_edge.calib.target import CalibrationTarget, TargetObservation
from densedisp_edge.graph.model_file import DEFAULT_MAX_DISPARITY
from densedisp_edge.mrf.constants import RANGE_END_MARGIN
from densedisp_edge.report.templates import encode_jpeg_data_url, render_template
from densedisp_edge.report.visualization import draw_coverage, draw_epipolar_lines
from densedisp_edge.runtime.frame import StereoFrame

# From the end of the default range to the disparity at which an error of half a pixel is a tenth of the depth.
USABLE_DISPARITY_RANGE = (DEFAULT_MAX_DISPARITY - RANGE_END_MARGIN, 5)
REJECTION_TAG = b'<meta name="dde-calibration" content="rejected">'  # at the start of calibration_report.html


def format_coverage(coverage: np.ndarray) -> str:
    """Format the result of `compute_coverage` as a percentage for each camera."""
    return "{:.0%} and {:.0%}".format(*coverage.mean((1, 2)))


def draw_coverage_pair(frame: StereoFrame, observations: Sequence[TargetObservation]) -> list[np.ndarray]:
    """Return both views of `frame` at page size, with the corners of `observations` and the cells that they miss."""
    corners = np.concatenate([np.empty((2, 0, 2)), *(observation.image_points_px for observation in observations)], 1)
    return list(map(draw_coverage, (frame.first, frame.second), compute_coverage(observations, frame.size), corners))


def format_figures(solution: CalibrationSolution, target: CalibrationTarget, size: Size) -> dict[str, str]:
    """Return the figures of `solution` for images of `size`, apart from those of its verdict, as text by title."""
    calibration = solution.calibration
    min_depth_m, max_depth_m = calibration.depth(np.array(USABLE_DISPARITY_RANGE, np.float32))
    return {
        "Board": str(target),
        "Pairs used": str(len(solution.observations)),
        "Lens": "{}, {}x{}, focal length {:.1f} px".format(
            calibration.cameras.first.model, *size, calibration.focal_px
        ),
        "Baseline": f"{1000 * calibration.baseline:.2f} mm",
        "Usable depth": f"{min_depth_m:.2f} to {max_depth_m:.1f} m",
        **({"Order": "swapped: the first source is the right camera."} if calibration.is_swapped else {}),
        "Coverage": format_coverage(compute_coverage(solution.observations, size)),
        "Reprojection error": f"{solution.reprojection_error_px:.3f} px",
    }


def render_report(
    solution: CalibrationSolution,
    target: CalibrationTarget,
    frame: StereoFrame,
    drop_reasons: Mapping[str, str],
    name: str,
    is_rejected: bool,
) -> str:
    """Return the HTML report.

    Args:
        solution: The calibration to describe.
        target: The target that it was fitted to.
        frame: The pair to show.
        drop_reasons: The reason for each pair that was dropped before solving, by name.
        name: The calibration's file name.
        is_rejected: Whether the calibration was not stored.
    """
    pair = Rectifier(solution.calibration, frame.size)(frame.first, frame.second)
    return render_template(
        "calibration_report.html",
        name=name,
        verdict=solution.verdict,
        is_rejected=is_rejected,
        figures=format_figures(solution, target, frame.size),
        drop_reasons={**drop_reasons, **solution.drop_reasons},
        errors={
            observation.name: f"{error_px:.2f} px"
            for observation, error_px in zip(solution.observations, solution.errors_px, strict=True)
        },
        coverage_url=encode_jpeg_data_url(np.hstack(draw_coverage_pair(frame, solution.observations))),
        rectified_url=encode_jpeg_data_url(draw_epipolar_lines(pair.left, pair.right)),
    )


def is_rejection_report(path: Path) -> bool:
    """Return whether `path` is the report of a calibration that was not stored."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return REJECTION_TAG in file.read(256)
