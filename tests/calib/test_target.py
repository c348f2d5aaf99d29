import cv2
import numpy as np
import pytest

from densedisp_edge.calib.target import CalibrationTarget, align_corner_order
from rendered_rig import generate_observations

METERS_PER_CSS_PIXEL = 0.0254 / 96


@pytest.mark.parametrize("column_count", [6, 9])
def test_align_corner_order_undoes_rotations(column_count):
    first, second = next(generate_observations(1)).image_points_px.reshape(2, 6, 9, 2)[:, :, :column_count]
    for quarter_turns in range(0, 4, 1 if column_count == 6 else 2):
        np.testing.assert_array_equal(align_corner_order(first, np.rot90(second, quarter_turns)), second.reshape(-1, 2))


@pytest.mark.parametrize(
    "target",
    [
        CalibrationTarget((9, 6), 0.025),
        CalibrationTarget((5, 7), 0.03, 0.022),
        CalibrationTarget((8, 6), 0.03, 0.02, "5x5_100"),
    ],
)
def test_svg_target_is_detected_at_its_physical_size(target, browser, tmp_path):
    target.save_svg(tmp_path / "target.svg")
    browser.set_viewport_size({"width": 1200, "height": 1000})
    browser.set_content((tmp_path / "target.svg").read_text())
    image = cv2.imdecode(np.frombuffer(browser.screenshot(), np.uint8), cv2.IMREAD_COLOR)
    observation = target.detect_corners("", image, image)
    assert len(observation.object_points_m) == np.prod(np.subtract(target.shape, 1 if target.marker_m else 0))
    extent_m = np.ptp(observation.image_points_px[0], axis=0) * METERS_PER_CSS_PIXEL
    np.testing.assert_allclose(extent_m, np.ptp(observation.object_points_m, axis=0)[:2], rtol=0.003)
