from dataclasses import replace

import numpy as np
import pytest

from densedisp_edge import DdeError
from densedisp_edge.calib.solver import solve_calibration
from rendered_rig import generate_observations

SIZE = (640, 480)


def test_solver_drops_unsynchronized_and_misdetected_pairs():
    observations = list(generate_observations(16))
    points = [observation.image_points_px for observation in observations]
    points[2][1], points[3][1] = points[3][1].copy(), points[2][1].copy()
    points[7][0, 10:14] += 9
    points[9][1] += (0, 2.5)
    solution = solve_calibration(observations, SIZE)
    assert set(solution.drop_reasons) == {"2", "3", "7", "9"}
    assert solution.calibration.baseline == pytest.approx(0.07, rel=0.005)
    assert not solution.calibration.is_swapped


def test_solver_rejects_too_few_views():
    with pytest.raises(DdeError, match="Only 5 pairs"):
        solve_calibration(list(generate_observations(5)), SIZE, "pinhole")


@pytest.mark.parametrize(
    ("options", "grade", "cause"),
    [
        ({"count": 9}, "fair", "only 9 pairs"),
        ({"count": 12, "noise_px": 0.4}, "fair", "row error is 0.4"),
        ({"count": 12, "noise_px": 1.0}, "poor", "row error is 1.0"),
        ({"count": 12, "max_tilt_radians": 0.02}, "poor", "tilt varies"),
        ({"count": 12, "depth_m": 2}, "poor", "covers only"),
        ({"count": 12, "depth_m": 1}, "poor", "uncertain by"),
    ],
)
def test_solver_grades_inaccurate_and_unconstrained_views(options, grade, cause):
    verdict = solve_calibration(list(generate_observations(**options)), SIZE, "pinhole").verdict
    assert verdict.grade == grade
    assert cause in verdict.problems[0].cause


def test_depth_uncertainty_matches_spread_of_repeated_fits():
    exact_observations, rng = list(generate_observations(10, noise_px=0)), np.random.default_rng(1)
    depth_m = 30 * 0.07
    pixels = np.stack(np.meshgrid(np.linspace(64, 576, 5), np.linspace(48, 432, 5)), -1).reshape(-1, 2)
    errors = []
    for _ in range(12):
        observations = [
            replace(view, image_points_px=view.image_points_px + rng.normal(0, 0.1, view.image_points_px.shape))
            for view in exact_observations
        ]
        solution = solve_calibration(observations, SIZE, "pinhole")
        points = solution.calibration.triangulate_points(pixels, pixels - (500 * 0.07 / depth_m, 0))
        errors.append(points[:, 2] / depth_m - 1)
    spread = np.median(np.sqrt(np.mean(np.square(errors), 0)))
    assert solution.verdict.quality.depth_uncertainty == pytest.approx(spread, rel=0.4)


def test_solver_rejects_duplicate_views():
    observations = [
        replace(observation, image_points_px=observation.image_points_px[[0, 0]])
        for observation in generate_observations(10)
    ]
    with pytest.raises(DdeError, match="one camera's"):
        solve_calibration(observations, SIZE, "pinhole")


def test_solver_calibrates_vertical_rig():
    observations = [  # the images are rotated by 90 degrees
        replace(observation, image_points_px=observation.image_points_px[..., ::-1] * (-1, 1) + (SIZE[1] - 1, 0))
        for observation in generate_observations(12)
    ]
    solution = solve_calibration(observations, SIZE[::-1], "pinhole")
    assert solution.calibration.cameras.is_vertical
    assert solution.calibration.baseline == pytest.approx(0.07, rel=0.01)
    assert solution.verdict.grade == "good"
    assert solution.row_error_px < 0.3
