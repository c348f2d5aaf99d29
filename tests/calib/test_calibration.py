import numpy as np
import pytest

from densedisp_edge import Calibration, DdeError

FIELDS = {"size": (4, 2), "focal_px": 100.0, "centre_px": (1.5, 0.5), "baseline": 0.2}


def test_points_project_back_to_their_pixels():
    calibration = Calibration(**FIELDS, disparity_offset_px=2)
    points = calibration.points(calibration.depth(np.full((2, 4), 8, np.float32)))
    np.testing.assert_allclose(points[..., 2], 2)
    projected = points @ calibration.intrinsics.T / 2
    np.testing.assert_allclose(projected[1, 3], (3, 1, 1), atol=1e-6)


def test_depth_is_nan_without_parallax():
    assert np.isnan(Calibration(**FIELDS).depth(np.array([[0, np.nan]], np.float32))).all()


def test_at_size_preserves_depth():
    doubled = Calibration(**FIELDS, disparity_offset_px=2).at_size((8, 4))
    assert doubled.centre_px == (3.5, 1.5)
    np.testing.assert_allclose(doubled.depth(np.array([16], np.float32)), 2)


def test_at_size_rejects_another_aspect_ratio():
    with pytest.raises(DdeError, match=r"8x6 but the calibration is for 4x2, a different aspect ratio"):
        Calibration(**FIELDS).at_size((8, 6))


@pytest.mark.parametrize("baseline", [0, -0.1, np.nan, np.inf, 0.0005, 60])
def test_constructor_rejects_invalid_baseline(baseline):
    with pytest.raises(DdeError, match="baseline must be"):
        Calibration(**FIELDS | {"baseline": baseline})


def test_triangulate_points_returns_nan_without_intersection():
    left_px, right_px = [[11.5, 0.5], [1, 0], [1, 0], [np.nan, 0]], [[1.5, 0.5], [1, 0], [2, 0], [0, 0]]
    points = Calibration(**FIELDS).triangulate_points(left_px, right_px)
    np.testing.assert_allclose(points[0], (0.2, 0, 2), atol=1e-9)
    assert np.isnan(points[1:]).all()


def test_triangulate_points_rescales_to_size():
    points = Calibration(**FIELDS).triangulate_points([23.5, 1.5], [3.5, 1.5], size=(8, 4))
    np.testing.assert_allclose(points, [(0.2, 0, 2)], atol=1e-9)
    assert Calibration(**FIELDS).triangulate_points([], []).shape == (0, 3)


@pytest.mark.parametrize(
    ("right_px", "message"),
    [([[1, 2, 3]], r"shape \[N,2\], got \[1, 3\]"), ([[1, 2]] * 2, "equal lengths"), ("a", "array of numbers")],
)
def test_triangulate_points_rejects_invalid_pixels(right_px, message):
    with pytest.raises(DdeError, match=message):
        Calibration(**FIELDS).triangulate_points([[1, 2]], right_px)
