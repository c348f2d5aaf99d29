from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml

from densedisp_edge import Calibration, DdeError
from densedisp_edge.calib.camera_model import StereoCameraModel
from densedisp_edge.calib.lens import Lens

EXPECTED_BASELINES_M = {
    "opencv_xml": 0.0649,
    "opencv_yml": 0.01686,
    "kalibr/kalibr_imucam_chain.yaml": 0.1101,
    "kalibr/camchain-imucam-euroc.yaml": 0.1101,
    "euroc": 0.1101,
    "middlebury/middeval3Q_Motorcycle/calib.txt": 0.1930,
    "middlebury/2021_artroom1/calib.txt": 0.5366,
    "ros_camera_info/webcams": 0.1118,
    "ros_camera_info/zed": 0.5162,
    "zed/SN1267.conf": 0.12,
    "kitti/calib_cam_to_cam.txt": 0.5327,
    "kitti/object_000007.txt": 0.5327,
}
PLAIN_YAML_FIELDS = {
    "cameraMatrixL": [[500, 0, 320], [0, 500, 240], [0, 0, 1]],
    "right_camera_matrix": [[502, 0, 315], [0, 501, 244], [0, 0, 1]],
    "distL": [[-0.1, 0.01, 0, 0, 0]],
    "dist_coeffs_right": [-0.1, "1e-05", 0, 0, 0],
    "R": [0.01, 0, 0],
    "T": [-60, 1, 0],
}
EXPECTED_RIG_FILE = """\
# A stereo rig. The cameras are in the order of their sources, which need not be left and right.
# A point X in the first camera's frame is rotation_vector(X) + translation_m in the second's.
dde_rig: 1
size: [640, 480]
first:
  model: pinhole
  focal_px: [500, 501]
  centre_px: [320, 240.0]
  distortion: [-0.1, 0.02, 0.0, 0.001]
second:
  model: pinhole
  focal_px: [504, 505]
  centre_px: [310, 240.0]
  distortion: [-0.1, 0.02, 0.0, 0.001]
rotation_vector: [0.01, -0.02, 0.005]
translation_m: [-0.1, 0.002, 0.003]
origin:
  board: 9x6
"""


def create_calibration(lens_model="pinhole", translation_x_m=-0.1):
    first, second = (
        Lens((focal_px, focal_px + 1), (center_x, 240.0), (-0.1, 0.02, 0.0, 0.001), lens_model)
        for focal_px, center_x in ((500, 320), (504, 310))
    )
    camera_model = StereoCameraModel.from_pose(first, second, [0.01, -0.02, 0.005], [translation_x_m, 0.002, 0.003])
    return Calibration.from_camera_model(camera_model, (640, 480))


def list_parameters(calibration):
    model = calibration.cameras
    intrinsics = [(*lens.focal_px, *lens.center_px, *lens.distortion[:4]) for lens in (model.first, model.second)]
    return [*np.ravel(intrinsics), *model.rotation_vector, *model.translation_m, *calibration.size]


def assert_same_geometry(actual, expected):
    assert list_parameters(actual) == pytest.approx(list_parameters(expected), abs=1e-6)


def load_plain_yaml(tmp_path, overrides, **options):
    """Load `PLAIN_YAML_FIELDS` with `overrides` applied. An override of None removes the field."""
    fields = {name: value for name, value in (PLAIN_YAML_FIELDS | overrides).items() if value is not None}
    (tmp_path / "stereo.yml").write_text(yaml.safe_dump(fields))
    return Calibration.load(tmp_path / "stereo.yml", **options)


@pytest.mark.parametrize(("name", "expected_baseline_m"), EXPECTED_BASELINES_M.items())
def test_load_reads_real_files_with_any_name_and_line_ending(real_data, tmp_path, name, expected_baseline_m):
    source = real_data / "calib_files" / name
    calibration = Calibration.load(source, unit="mm")
    assert calibration.baseline == pytest.approx(expected_baseline_m, rel=1e-3)
    assert not calibration.is_swapped
    copies = []
    for index, path in enumerate([source] if source.is_file() else sorted(source.rglob("*.*ml"))):
        first_line, *other_lines = path.read_text().splitlines()
        comment = "<!-- é: note -->" if path.suffix == ".xml" else "# é: note = 1"
        copies.append(tmp_path / f"{index}.dat")
        copies[-1].write_bytes("\r\n".join(["\ufeff" + first_line, comment, *other_lines, ""]).encode())
    assert Calibration.load(*copies, unit="mm") == calibration


@pytest.mark.parametrize("name", ["kalibr_imucam_chain.yaml", "camchain-imucam-euroc.yaml"])
def test_kalibr_agrees_with_euroc(real_data, name):
    directory = real_data / "calib_files"
    assert_same_geometry(Calibration.load(directory / "kalibr" / name), Calibration.load(directory / "euroc"))


def test_middlebury_depth_uses_doffs(real_data):
    calibration = Calibration.load(real_data / "calib_files/middlebury/middeval3Q_Motorcycle")
    assert calibration.disparity_offset_px == 32.778
    assert calibration.depth(np.array(30.0)) == pytest.approx(0.193001 * 999.421 / (30 + 32.778))


def test_frame_size_selects_sensor_mode(real_data):
    path = real_data / "calib_files/zed/SN1267.conf"
    zed = Calibration.load(path)
    assert [round(zed.at_size(size).focal_px) for size in ((1920, 1080), (2208, 1242), (672, 376))] == [1400, 1400, 350]
    with pytest.raises(DdeError, match="crop the sensor"):
        zed.at_size((960, 540))
    assert round(Calibration.load(path, size=(1920, 1080)).at_size((960, 540)).focal_px) == 700
    kitti = Calibration.load(real_data / "calib_files/kitti/calib_cam_to_cam.txt")
    assert kitti.at_size((1392, 512)).camera_model
    assert not kitti.at_size((1242, 375)).camera_model


def test_load_detects_swapped_opencv_rig(real_data):
    assert Calibration.load(real_data / "calib/chessboard_swapped", unit="mm").is_swapped


@pytest.mark.parametrize("translation_x_m", [-0.1, 0.1])
@pytest.mark.parametrize("lens_model", ["pinhole", "fisheye"])
@pytest.mark.parametrize(
    ("name", "file_format"), [("a.yaml", "dde"), ("a.yml", "opencv"), ("a.xml", "opencv"), ("a", "ros")]
)
def test_save_and_load_round_trip(tmp_path, name, file_format, lens_model, translation_x_m):
    calibration = create_calibration(lens_model, translation_x_m)
    calibration.save(tmp_path / name, file_format)
    loaded = Calibration.load(tmp_path / name)
    assert loaded.cameras.first.model == lens_model
    is_reordered = file_format == "ros" and calibration.is_swapped
    assert_same_geometry(loaded, calibration.reversed() if is_reordered else calibration)


@pytest.mark.parametrize(("name", "file_format"), [("a.yaml", "dde"), ("a.yml", "opencv"), ("a", "ros")])
def test_rectified_calibration_round_trips_exactly(tmp_path, name, file_format):
    calibration = Calibration(size=(64, 48), focal_px=50, centre_px=(30, 20), baseline=0.1, disparity_offset_px=3)
    calibration.save(tmp_path / name, file_format)
    assert Calibration.load(tmp_path / name) == calibration


def test_rig_file_text_is_stable(tmp_path):
    replace(create_calibration(), origin={"board": "9x6"}).save(tmp_path / "rig.yaml")
    assert (tmp_path / "rig.yaml").read_text() == EXPECTED_RIG_FILE


def test_rig_file_stores_modes_and_origin(tmp_path):
    calibration = create_calibration()
    calibration = replace(calibration, other_modes=(calibration.at_size((320, 240)),), origin={"board": "9x6: é"})
    calibration.save(tmp_path / "rig.yaml")
    loaded = Calibration.load(tmp_path)
    assert (loaded.origin, loaded.other_modes[0].size) == (calibration.origin, (320, 240))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dde_rig: 1", "dde_rig: 3", "Field dde_rig must be at most 2, got '3'. The file is from a later version"),
        ("  focal_px: [504, 505]\n", "", "Field second.focal_px is missing"),
        ("[310, 240.0]", "[310]", "Field second.centre_px must have length 2, not 1, got '310'"),
        ("origin:\n  board:", "origin:", "Field origin must be a mapping, got '9x6'"),
        ("model: pinhole", "model: x", "The lens model must be one of pinhole, fisheye, omni, ds, eucm, fov, got 'x'"),
    ],
)
def test_rig_file_error_names_file_field_and_value(tmp_path, old, new, message):
    (path := tmp_path / "rig.yaml").write_text(EXPECTED_RIG_FILE.replace(old, new))
    with pytest.raises(DdeError) as error:
        Calibration.load(path)
    assert str(error.value).startswith(f"{path}: {message}")


def test_ros_error_names_only_the_invalid_file(tmp_path):
    create_calibration().save(tmp_path, "ros")
    path = tmp_path / "right.yaml"
    path.write_text(path.read_text().replace("plumb_bob", "omni"))
    with pytest.raises(DdeError, match=r"got 'omni'") as error:
        Calibration.load(tmp_path)
    assert str(error.value).startswith(f"{path}: Field distortion_model must be one of")


def test_opencv_q_matrix_gives_same_points(tmp_path):
    calibration = replace(create_calibration(), camera_model=None, disparity_offset_px=4)
    calibration.save(tmp_path / "rig.yml", "opencv")
    storage = cv2.FileStorage(str(tmp_path / "rig.yml"), cv2.FILE_STORAGE_READ)
    disparity = np.full((480, 640), 21, np.float32)
    points = cv2.reprojectImageTo3D(disparity, storage.getNode("Q").mat())
    np.testing.assert_allclose(points, calibration.points(calibration.depth(disparity)), atol=1e-5)


def test_load_requires_unit(tmp_path):
    with pytest.raises(DdeError, match=r"baseline is 60\.01.*--unit"):
        load_plain_yaml(tmp_path, {})
    assert load_plain_yaml(tmp_path, {"T": [-2, 0, 0]}, unit="25mm").baseline == pytest.approx(0.05)


def test_unstated_size_must_match_principal_point(tmp_path):
    calibration = load_plain_yaml(tmp_path, {}, unit="mm")
    assert calibration.at_size((640, 480)).focal_px == pytest.approx(500.75)
    for size in ((1280, 960), (680, 510), (752, 480)):
        with pytest.raises(DdeError, match="--calib-size"):
            calibration.at_size(size)
    calibration = load_plain_yaml(tmp_path, {}, unit="mm", size=(640, 480))
    assert calibration.at_size((1280, 960)).focal_px == pytest.approx(1001.5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"T": [1, 0, -60]}, r"\(0.001, 0, -0.06\) m, so one camera is ahead"),
        ({"T": [0, 0, 0]}, "baseline must be positive"),
        ({"T": [-60000, 0, 0]}, "got 60 m. Check its unit"),
        ({"T": None}, "extrinsics"),
        ({"T": ["-60,5", 0, 0]}, "Field T must contain only numbers, got '-60,5 0 0'"),
        ({"T": ["nan", 0, 0]}, "Field T must contain only finite numbers, got 'nan 0 0'"),
        ({"R": np.ones((3, 3)).tolist()}, "must be a rotation matrix"),
        ({"distL": [0.1, 0, 0, 0]}, "fisheye's or a pinhole's"),
        ({"cameraMatrixL": [1, 2]}, "Field cameraMatrixL must have length 9, not 2, got '1 2'"),
        ({"cameraMatrixL": np.transpose(PLAIN_YAML_FIELDS["cameraMatrixL"]).tolist()}, "transposed"),
    ],
)
def test_load_rejects_invalid_fields(tmp_path, overrides, message):
    with pytest.raises(DdeError, match=rf"stereo\.yml: .*{message}"):
        load_plain_yaml(tmp_path, overrides, unit="mm")


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xd8", b"a: [", b"<a>", b"[" * 9999, b"dde_rig: &a [*a]", b" " * 10**6], ids=len
)
def test_load_rejects_malformed_file(tmp_path, content):
    (tmp_path / "rig.yaml").write_bytes(content)
    with pytest.raises(DdeError, match=r"rig\.yaml"):
        Calibration.load(tmp_path / "rig.yaml")
