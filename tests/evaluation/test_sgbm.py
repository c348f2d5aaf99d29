import numpy as np

from densedisp_edge.evaluation.sgbm import SgbmMatcher, fill_holes


def test_fill_holes_uses_smaller_neighbor():
    disparity = np.array([[-1, 5, -1, -1, 3, -1, 9, -1], [-1] * 8], np.float32)
    assert fill_holes(disparity, disparity >= 0).tolist() == [[5, 5, 3, 3, 3, 3, 9, 9], [0] * 8]


def test_matcher_is_dense_and_masks_holes(scene):
    result = SgbmMatcher(max_disparity=40)(scene.left, scene.right)
    assert (result.disparity >= 0).all()
    assert 0.5 < result.valid.mean() < 1
    np.testing.assert_array_equal(np.isfinite(result.trusted_disparity), result.valid)
    assert np.median(np.abs(result.disparity - scene.disparity)[scene.visible]) < 1
