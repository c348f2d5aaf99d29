import numpy as np
import pytest

from densedisp_edge import Calibration, Stereo
from densedisp_edge.data.disparity_files import read_disparity
from densedisp_edge.data.images import read_raw_image, write_image

PAIR = "data/left/a.png data/right/a.png"
pytestmark = pytest.mark.usefixtures("pairs")


@pytest.mark.parametrize("suffix", ["pfm", "png", "npy"])
def test_invalid_pixels_are_saved_as_unknown(dde, tmp_path, scene, suffix):
    dde(f"run {PAIR} --format {suffix} --backend cpu", without=("torch",))
    result = Stereo(backend="cpu")(scene.left, scene.right)
    saved = read_disparity(tmp_path / f"dde-out/a-disparity.{suffix}")
    assert not result.valid.all()
    np.testing.assert_allclose(saved, np.where(result.valid, result.disparity, np.nan), atol=1 / 256)
    np.testing.assert_array_equal(read_raw_image(tmp_path / "dde-out/a-picture.png").any(2), result.valid)


def test_dense_run_on_directories_requires_overwrite(dde, tmp_path):
    command = "run data/left data/right --dense --save disparity,confidence --out résultats"
    dde(command)
    names = sorted(path.name for path in (tmp_path / "résultats").iterdir())
    assert names == ["a-confidence.png", "a-disparity.pfm", "b-confidence.png", "b-disparity.pfm"]
    assert np.isfinite(read_disparity(tmp_path / "résultats/b-disparity.pfm")).all()
    assert "--overwrite" in dde(command, fails=True)
    dde(f"{command} --overwrite")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data/left/a.png small.png", "203x117 but small.png is 20x10"),
        ("data/left/a.png cut.png", "cut.png is not an image, or is truncated"),
        ("data/left/a.png cut.jpg", "cut.jpg is not an image, or is truncated"),
        ("data/left/a.png cut.bmp", "cut.bmp is not an image, or is truncated"),
        ("data/left/a.png absent.png", "absent.png does not exist"),
        ("data/left data/right/a.png", "only one is a directory"),
        ("data/left data", "data holds no images"),
        (f"{PAIR} --model small.png", "small.png is not a densedisp-edge model"),
        (f"{PAIR} --model fats", "shipped model (accurate, balanced, fast)"),
        (f"{PAIR} --format png --max-disparity 300", "only up to 256"),
        (f"{PAIR} --save depth", "--save depth needs a calibration"),
        (f"{PAIR} --out small.png", "small.png"),
    ],
)
def test_invalid_input_prints_one_error(dde, tmp_path, scene, arguments, message):
    write_image(tmp_path / "small.png", scene.left[:10, :20])
    for path in (tmp_path / f"cut.{suffix}" for suffix in ("png", "jpg", "bmp")):
        write_image(path, scene.right)
        path.write_bytes(path.read_bytes()[:-2000])
    assert message in dde(f"run {arguments}", fails=True)
    assert not (tmp_path / "dde-out").exists()


def test_calib_lens_selects_the_model_of_four_coefficients(dde, tmp_path):
    camera_matrix, distortion = [[200, 0, 101], [0, 200, 58], [0, 0, 1]], [0.05, 0.01, 0, 0]
    lenses = {"K1": camera_matrix, "K2": camera_matrix, "D1": distortion, "D2": distortion}
    np.savez(tmp_path / "rig.npz", **lenses, R=np.eye(3), T_m=[-0.1, 0, 0], image_size=[203, 117])
    command = f"run {PAIR} --calib rig.npz --save raw --backend cpu"
    assert "--calib-lens" in dde(command, fails=True)
    dde(f"{command} --calib-lens fisheye")
    assert Calibration.load(tmp_path / "dde-out/raw/rig.yaml").cameras.first.model == "fisheye"
