"""Wide-angle lenses and vertical rigs, from triangulation to depth and storage."""

import cv2
import numpy as np
import pytest

from densedisp_edge import Calibration, DdeError, Stereo
from densedisp_edge.calib.camera_model import StereoCameraModel
from densedisp_edge.calib.lens import Lens
from densedisp_edge.data.textures import generate_fractal_noise
from random_rig import RandomRig

RIGS = [("omni", (1, 0)), ("ds", (-1, 0)), ("eucm", (0, 1)), ("fov", (1, 0)), ("pinhole", (0, 1)), ("fisheye", (0, -1))]
WALL_DEPTH_M = 1.2


def create_calibration(rig):
    lenses = [Lens.from_matrix(*arrays, rig.model) for arrays in zip(rig.matrices, rig.distortions, strict=True)]
    return Calibration.from_camera_model(StereoCameraModel.from_pose(*lenses, rig.rotation, rig.translation), rig.size)


def render_wall(rig, calibration):
    """Render a textured plane that faces the first camera. The rays are verified against the rig's own projection."""
    texture = np.clip(128 + 45 * generate_fractal_noise(np.random.default_rng(0), 512, 1.05)[..., 0], 0, 255)
    pixels = np.indices(rig.size[::-1])[::-1].reshape(2, -1).T
    images = []
    for index, lens in enumerate((calibration.cameras.first, calibration.cameras.second)):
        pose = np.linalg.inv(rig.pose) if index else np.eye(4)
        rays = lens.unproject_pixels(pixels) @ pose[:3, :3].T
        points = pose[:3, 3] + rays * (WALL_DEPTH_M - pose[2, 3]) / rays[:, 2:]
        np.testing.assert_allclose(rig.project_pair(points[::101])[index], pixels[::101], atol=0.01)
        texels = (points[:, :2] * 150 + 256).reshape(*rig.size[::-1], 2).astype(np.float32)
        images.append(cv2.remap(texture.astype(np.uint8), texels, None, cv2.INTER_LINEAR))
    return images


@pytest.mark.parametrize(("model", "direction"), RIGS)
def test_stereo_measures_rendered_wall(model, direction):
    rig = RandomRig(1, model, size=(256, 192), direction=direction)
    calibration = create_calibration(rig)
    result = Stereo("fast", calibration=calibration, max_disparity=32, backend="cpu")(*render_wall(rig, calibration))
    points = calibration.points(result.depth)[result.valid] @ calibration.cameras.lenses_and_rotations[0][1]
    if calibration.is_swapped:
        points = (points - rig.translation) @ rig.rotation
    assert result.valid.mean() > 0.5
    assert np.median(np.abs(points[:, 2] / WALL_DEPTH_M - 1)) < 0.02


@pytest.mark.parametrize(("model", "direction"), RIGS)
def test_rig_file_version_2_round_trips(tmp_path, model, direction):
    rig = RandomRig(2, model, direction=direction)
    (calibration := create_calibration(rig)).save(path := tmp_path / "rig.yaml")
    assert "dde_rig: 2\n" in path.read_text()
    assert Calibration.load(path) == calibration
    rig.assert_matches(calibration)


@pytest.mark.parametrize("file_format", ["opencv", "ros"])
def test_other_formats_store_vertical_rig_but_not_wide_angle_lens(tmp_path, file_format):
    rig = RandomRig(3, direction=(0, 1))
    create_calibration(rig).save(tmp_path / "vertical", file_format)
    rig.assert_matches(Calibration.load(tmp_path / "vertical"))
    with pytest.raises(DdeError, match="cannot store the ds lens model"):
        create_calibration(RandomRig(3, "ds")).save(tmp_path / "wide", file_format)
    assert not (tmp_path / "wide").exists()


def test_pixel_outside_lens_domain_triangulates_to_nan():
    assert np.isnan(create_calibration(RandomRig(0, "ds")).triangulate_points([5000, 240], [4990, 240])).all()
