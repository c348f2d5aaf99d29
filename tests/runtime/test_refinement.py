"""`Calibration.refine` and `dde calibrate --refine`."""

import cv2
import numpy as np
import pytest
from footage import Footage, generate_rig_pair, rotate_camera, shift_image

from densedisp_edge import Calibration, DdeError, Stereo, Stream

VIEWS, RIG = generate_rig_pair()
KNOCK = (0.5, -0.6, 0.6)
KNOCKED = VIEWS[0], rotate_camera(VIEWS[1], RIG, 1, KNOCK)


def match(views, calibration):
    return Stereo("fast", max_disparity=64, calibration=calibration, backend="cpu")(*views)


def test_good_rig_keeps_its_geometry():
    assert RIG.refine([VIEWS]) == RIG


@pytest.mark.parametrize("order", [1, -1])
def test_refined_file_carries_reference_for_later_knock(tmp_path, order):
    (RIG if order == 1 else RIG.reversed()).refine([VIEWS[::order]]).save(tmp_path / "rig.yaml")
    refined = Calibration.load(tmp_path / "rig.yaml").refine(iter([KNOCKED[::order]] * 30))
    np.testing.assert_allclose(np.degrees(refined.cameras.rotation_vector), np.multiply(KNOCK, order), atol=0.05)
    assert refined.baseline == pytest.approx(RIG.baseline)
    result = match(KNOCKED[::order], refined)
    assert result.health.state == "good"
    assert np.nanmedian(result.depth) == pytest.approx(np.nanmedian(match(VIEWS, RIG).depth), rel=0.03)


def test_refine_uses_reference_of_stream():
    list(Stream(Footage(lambda view, _: VIEWS[view], 4), "fast", calibration=RIG, max_disparity=64, backend="cpu"))
    refined = RIG.refine([(VIEWS[0], rotate_camera(VIEWS[1], RIG, 1, (0, 0.4, 0)))])
    assert np.degrees(refined.cameras.rotation_vector[1]) == pytest.approx(0.4, abs=0.04)


def test_unverified_yaw_limits_depth_after_saving(tmp_path, caplog):
    views = VIEWS[0], rotate_camera(VIEWS[1], RIG, 1, (0.2, 0.1, 0))
    (refined := RIG.refine([views])).save(tmp_path / "rig.yaml")
    assert "yaw is not corrected" in caplog.text
    np.testing.assert_allclose(np.degrees(refined.cameras.rotation_vector), (0.2, 0, 0), atol=0.02)
    result = match(views, Calibration.load(tmp_path / "rig.yaml"))
    assert result.valid.any()
    assert np.nanmin(result.trusted_disparity) >= 10 * np.radians(0.1) * RIG.focal_px * 2
    with pytest.raises(DdeError, match="cannot record"):
        refined.save(tmp_path / "rig.xml", "opencv")


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "empty"),
        (None, "iterable"),
        (VIEWS, r"pass \[\(left, right\)\]"),
        ([VIEWS[::-1]], "swapped"),
        ([[np.full_like(VIEWS[0], level) for level in (100, 101)]], "blank"),
        ([(VIEWS[0], VIEWS[1][::-1, ::-1])], "textured"),
        ([VIEWS, [view[:100] for view in VIEWS]], "one camera mode"),
        ([(VIEWS[0], shift_image(VIEWS[1], 0, offset)) for offset in (0, 3, 6, 9)], "differ by"),
        ([(VIEWS[0], cv2.warpAffine(VIEWS[1], cv2.getRotationMatrix2D((240, 0), 0, 1.05), RIG.size))], "No rotation"),
    ],
)
def test_unusable_footage_is_refused(pairs, message):
    with pytest.raises(DdeError, match=message):
        RIG.refine(pairs)


def test_command_writes_new_file_and_keeps_original(dde, tmp_path):
    RIG.refine([VIEWS]).save(tmp_path / "rig.yaml")
    original = (tmp_path / "rig.yaml").read_bytes()
    cv2.imwrite(str(tmp_path / "both.png"), np.hstack(KNOCKED))
    assert "is an input" in dde("calibrate --refine both.png --calib rig.yaml --out rig.yaml --overwrite", fails=True)
    assert "Give it with --calib" in dde("calibrate --refine both.png", fails=True)
    assert "Corrected the rotation by pitch -0.5" in dde("calibrate --refine both.png --calib rig.yaml --out new.yaml")
    assert match(KNOCKED, Calibration.load(tmp_path / "new.yaml")).health.row_error_px < 0.2
    assert (tmp_path / "rig.yaml").read_bytes() == original
