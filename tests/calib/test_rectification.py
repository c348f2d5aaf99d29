import numpy as np

from densedisp_edge import Calibration, Stereo
from densedisp_edge.calib.camera_model import StereoCameraModel
from densedisp_edge.calib.lens import Lens
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.runtime.backends.parity import generate_check_pair

SIZE = (480, 360)


def create_calibration(distortion, roll_radians=0.0):
    lens = Lens((300.0, 300.0), (239.5, 179.5), distortion)
    camera_model = StereoCameraModel.from_pose(lens, lens, [0, 0, roll_radians], [-0.1, 0, 0])
    return Calibration.from_camera_model(camera_model, SIZE)


def test_black_borders_and_their_matches_are_invalid():
    calibration = create_calibration((0.4, 0, 0, 0))
    images = [np.maximum(image, 9) for image in generate_check_pair(SIZE)]  # so that only the border is black
    pair = Rectifier(calibration, SIZE)(*images)
    result = Stereo(calibration=calibration, max_disparity=64, check_health=False)(*images)  # no lens made them
    rows, columns = np.nonzero(result.valid)
    assert (pair.left == 0).mean() > 0.1
    assert len(rows) > result.valid.size / 4
    assert pair.left[rows, columns].all()
    assert pair.right[rows, np.rint(columns - result.disparity[rows, columns]).astype(int)].all()


def test_duplicate_images_are_invalid():
    image = generate_check_pair(SIZE)[0]
    stereo = Stereo(calibration=create_calibration((0.4, 0, 0, 0), roll_radians=0.01), max_disparity=64)
    assert not stereo(image, image.copy()).valid.any()


def test_rectifier_masks_non_monotonic_distortion():
    image = np.full((360, 480, 3), 200, np.uint8)
    pair = Rectifier(create_calibration((0, -0.6, 0, 0)), SIZE)(image, image)
    assert pair.left[180, 40].all()
    assert not pair.left[5, 5].any()
