"""What `Stereo` reports from one pair."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from footage import add_noise, generate_rig_pair, paste_box, rotate_camera, shift_image
from hypothesis import given
from hypothesis import strategies as st

from densedisp_edge import Calibration, Stereo
from densedisp_edge.calib.health.inspection import inspect_pair
from densedisp_edge.calib.health.matching import Pyramid, convert_to_gray, match_views
from densedisp_edge.calib.health.rotation_fit import fit_rotation
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.data.images import list_files, read_pair

(LEFT, RIGHT), RIG = generate_rig_pair()


@pytest.fixture(scope="module")
def stereo():
    return Stereo("fast", max_disparity=64, calibration=RIG, backend="cpu")


def inspect(first, second, calibration=None):
    rectifier = Rectifier(calibration, first.shape[1::-1])
    return inspect_pair(rectifier(first, second), lambda: rectifier(second, first)).health


@pytest.mark.parametrize(
    ("row_offset_px", "expected_state"),
    [(0, "good"), (0.4, "good"), (1.3, "drifted"), (-3, "unrectified"), (45, "unrectified")],
)
def test_row_error_is_measured_despite_unequal_exposure(row_offset_px, expected_state):
    health = inspect(LEFT, shift_image(RIGHT // 2, 0, row_offset_px))
    assert (health.state, health.row_error_px) == (expected_state, pytest.approx(abs(row_offset_px), abs=0.15))


@pytest.mark.parametrize(
    ("views", "expected_state"),
    [
        ((LEFT, shift_image(RIGHT, 0, 3)), "unrectified"),
        ((LEFT, rotate_camera(RIGHT, RIG, 1, (0, 0, 1.5))), "unrectified"),
        ((RIGHT, LEFT), "swapped"),
        ((LEFT, rotate_camera(shift_image(RIGHT, 20, 0), RIG, 1, (0, 4.8, 0))), "drifted"),  # negative disparities
        ((LEFT, LEFT), "duplicate"),
        ((add_noise(LEFT, 0, 4), add_noise(LEFT // 2, 1, 4)), "duplicate"),
        ((LEFT, add_noise(np.full_like(RIGHT, 8), 0)), "blocked"),
        ((cv2.GaussianBlur(LEFT, (0, 0), 40), RIGHT), "blocked"),
        ((add_noise(np.full_like(LEFT, 60), 0), add_noise(np.full_like(LEFT, 60), 1)), "blocked"),
    ],
)
def test_fault_leaves_nothing_valid(stereo, views, expected_state):
    result = stereo(*views)
    assert result.health.state == expected_state
    assert "no pixel is valid" in result.health.message
    assert not result.valid.any()
    assert np.isnan(result.depth).all()


def test_good_pair_is_unaffected_by_check(stereo):
    unchecked = Stereo("fast", max_disparity=64, calibration=RIG, backend="cpu", check_health=False)(LEFT, RIGHT)
    result = stereo(LEFT, RIGHT)
    assert (result.health.state, result.health.message, unchecked.health.state) == ("good", None, "unknown")
    assert result.valid.mean() > 0.5
    np.testing.assert_array_equal(result.depth, unchecked.depth)


def test_large_yaw_withdraws_depth_that_it_puts_out(stereo):
    expected, result = stereo(LEFT, RIGHT), stereo(LEFT, rotate_camera(RIGHT, RIG, 1, (0, -1.5, 0)))
    assert result.health.state == "drifted"
    assert not (np.abs(result.depth / expected.depth - 1) > 0.1).any()


@pytest.mark.parametrize("offset_px", [0, -12])
def test_valid_implies_finite_depth(offset_px):
    far_right = np.vstack([LEFT[:60], RIGHT[60:]])  # a sky at infinity
    stereo = Stereo(
        "fast",
        max_disparity=64,
        calibration=replace(RIG, disparity_offset_px=offset_px),
        backend="cpu",
        check_health=False,
    )
    result = stereo(add_noise(LEFT, 0), add_noise(far_right, 1))
    assert (result.disparity + offset_px <= 0).any()
    assert result.valid.any()
    np.testing.assert_array_equal(result.valid, np.isfinite(result.depth))


def test_small_obstacle_before_distant_scene_is_not_duplicate():
    assert inspect(*(add_noise(paste_box(LEFT, 200, 72, 25 * view), view) for view in range(2))).state == "good"


@pytest.mark.parametrize("period_px", [23, 47, 70])
def test_periodic_wall_is_no_fault(period_px):
    wall = np.tile(LEFT[:, 200 : 200 + period_px], (1, 30, 1))
    assert inspect(wall[:, :480], wall[:, 15:495], RIG).state in ("good", "unknown")


@given(st.tuples(*[st.floats(-1, 1)] * 3))
def test_fit_recovers_rotation(degrees):
    matches = match_views(
        *(Pyramid(convert_to_gray(view)) for view in (LEFT, rotate_camera(RIGHT, RIG, 1, degrees))), 320, 7
    )
    np.testing.assert_allclose(np.degrees(fit_rotation(matches, RIG).rotation), np.negative(degrees), atol=0.06)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 40))
def test_any_image_size_is_inspected(width, height, stretch):
    views = [cv2.resize(view, (width * stretch, height)) for view in (LEFT, RIGHT)]
    assert inspect(*views).state in ("good", "unknown", "duplicate")


def test_real_pairs_are_good(real_data):
    pairs = [pair for name in ("kitti2012", "kitti2015", "eth3d", "middeval3") for pair in find_pairs(real_data / name)]
    assert {inspect(*read_pair(pair.left, pair.right)).state for pair in pairs} == {"good"}


def test_raw_euroc_pair_is_classified(real_data):
    directory = real_data / "sequences/euroc"
    images = read_pair(*(list_files(directory / f"mav0/cam{index}/data")[0] for index in (0, 1)))
    calibration = Calibration.load(directory)
    for size in ((752, 480), (376, 240)):
        resized = [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images]
        assert inspect(*resized, calibration).row_error_px < 0.3
    assert inspect(*images[::-1], calibration).state == "swapped"
    assert inspect(*images[::-1], calibration.reversed()).state == "good"
    assert inspect(add_noise(images[0], 0), add_noise(images[0], 1), calibration).state == "duplicate"
    assert inspect(*images).state == "unrectified"
