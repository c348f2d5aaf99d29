import math
from dataclasses import replace

import pytest

from densedisp_edge.calib.verdict import FitQuality, grade_calibration

GOOD_QUALITY = FitQuality(
    image_side_px=640,
    focal_px=500,
    baseline_m=0.1,
    row_error_px=0.25,
    reprojection_error_px=0.3,
    view_count=20,
    dropped_count=0,
    tilt_range_degrees=50,
    coverage=0.7,
    depth_uncertainty=0.005,
)


@pytest.mark.parametrize(
    ("changes", "grade"),
    [
        ({}, "good"),
        ({"image_side_px": 320}, "good"),
        ({"row_error_px": 0.5}, "fair"),
        ({"row_error_px": 1.1}, "poor"),
        ({"row_error_px": 1.1, "image_side_px": 1920}, "poor"),
        ({"row_error_px": 1.1, "image_side_px": 3840}, "fair"),
        ({"row_error_px": 0.8, "image_side_px": 3840}, "good"),
        ({"row_error_px": math.nan}, "poor"),
        ({"depth_uncertainty": math.nan}, "poor"),
        ({"reprojection_error_px": 1.2}, "poor"),
        ({"dropped_count": 15}, "fair"),
        ({"dropped_count": 45}, "poor"),
        ({"row_error_px": 0.5, "coverage": 0.1}, "poor"),
    ],
)
def test_worst_measurement_sets_grade(changes, grade):
    assert grade_calibration(replace(GOOD_QUALITY, **changes)).grade == grade


def test_depth_error_grows_with_square_of_depth():
    verdict = grade_calibration(GOOD_QUALITY)
    assert verdict.depth_errors_m == pytest.approx({1: 0.005, 3: 0.045, 10: 0.5})
    assert verdict.format_figures()["Depth error"] == "5.0 mm (0.5%) at 1 m, 45 mm (1.5%) at 3 m, 0.50 m (5.0%) at 10 m"
    assert (
        "unbounded at 10 m" in grade_calibration(replace(GOOD_QUALITY, row_error_px=6)).format_figures()["Depth error"]
    )
