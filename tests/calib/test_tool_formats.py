"""Random rigs, written in the conventions of each tool, must triangulate correctly."""

import json
import re

import cv2
import numpy as np
import pytest
import yaml

from densedisp_edge import Calibration, DdeError
from random_rig import RandomRig

SEEDS = range(3)
PINHOLE_NAMES, FISHEYE_NAMES = "k1 k2 p1 p2 k3 k4 k5 k6", "k1 k2 k3 k4"


def write_json(path, content):
    path.write_text(json.dumps(content, default=np.ndarray.tolist))
    return path


def write_yaml(path, *documents):
    path.write_text(
        yaml.safe_dump_all(json.loads(json.dumps(documents, default=np.ndarray.tolist)), explicit_start=True)
    )
    return path


def write_opencv_yaml(path, content):
    """Write OpenCV's dialect, including names with dots, which cv2.FileStorage reads but does not write."""
    lines = ["%YAML:1.0"]
    for name, value in content.items():
        if isinstance(value, np.ndarray):
            rows, columns = np.atleast_2d(value).shape
            value = f"!!opencv-matrix\n  rows: {rows}\n  cols: {columns}\n  dt: d\n  data:{value.ravel().tolist()}"
        lines.append(f"{name}: {value}")
    path.write_text("\n".join(lines))
    return path


def add_prefix(prefix, values):
    return {f"{prefix}.{name}": value for name, value in values.items()}


def get_size_fields(rig):
    return {"width": rig.size[0], "height": rig.size[1]}


def get_named_parameters(rig, index):
    return rig.get_intrinsics(index) | rig.get_coefficients(
        index, FISHEYE_NAMES if rig.model == "fisheye" else PINHOLE_NAMES
    )


def write_zed(path, rig, layout):
    sections = {}
    for index, camera in enumerate(("LEFT", "RIGHT")):
        parameters = get_named_parameters(rig, index)
        sections[f"{camera}_CAM_VGA"] = rig.get_intrinsics(index) if layout != "mode" else parameters
        if layout != "mode":
            sections[f"{camera}_DISTO"] = {name: value for name, value in parameters.items() if name[0] in "kp"}
        if layout == "both":
            sections[f"{camera}_CAM_VGA"] |= {"k1": -0.06, "k2": 0.04, "p1": 0, "p2": 0, "k3": 0}
    pose = [*rig.translation * (-1000, 1000, 1000), *rig.rotation_vector]
    sections["STEREO"] = dict(zip(("Baseline", "TY", "TZ", "RX_VGA", "CV_VGA", "RZ_VGA"), pose, strict=True))
    lines = [
        line
        for name, values in sections.items()
        for line in (f"[{name}]", *(f"{key} = {value}" for key, value in values.items()))
    ]
    path.write_text("\n".join(lines))
    return path


def list_messages(rig):
    rectification = rig.rectify()
    return [
        {
            **get_size_fields(rig),
            "distortion_model": {"fisheye": "equidistant", "rational": "rational_polynomial"}.get(
                rig.model, "plumb_bob"
            ),
            "D": rig.distortions[index],
            "K": rig.matrices[index].ravel(),
            "R": rectification[index].ravel(),
            "P": rectification[2 + index].ravel(),
        }
        for index in (0, 1)
    ]


def write_ros2_dumps(path, rig, _variant):
    left, right = ({name.lower(): value for name, value in message.items()} for message in list_messages(rig))
    return [write_yaml(path.with_name("a"), right, right, None), write_yaml(path, left, left, left)]


def write_ost(path, rig, _variant):
    lines = []
    for message in list_messages(rig):
        lines += ["# oST version 5.0 parameters", "[image]", "width", rig.size[0], "height", rig.size[1], "[stereo]"]
        for name, key in (("camera matrix", "K"), ("distortion", "D"), ("rectification", "R"), ("projection", "P")):
            lines += ["", name, *message[key]]
    path.write_text("\n".join(map(str, lines)))
    return path


def write_kalibr(path, rig, pose_name):
    cameras = {}
    for index in (0, 1):
        count = {"omni": 1, "ds": 2, "eucm": 2}.get(rig.model, 0)
        cameras[f"cam{index}"] = {
            "camera_model": rig.model if count else "pinhole",
            "intrinsics": [*rig.distortions[index][:count], *rig.get_intrinsics(index).values()],
            "distortion_model": {"fisheye": "equidistant", "fov": "fov"}.get(
                rig.model, "none" if count == 2 else "radtan"
            ),
            "distortion_coeffs": rig.distortions[index][count:],
            "resolution": rig.size,
            pose_name: rig.pose if pose_name == "T_cn_cnm1" else np.linalg.inv(rig.body_from_cameras[index]),
        }
    return write_yaml(path, cameras)


def write_basalt(path, rig, camera_type):
    names = {"ds": "xi alpha", "eucm": "alpha beta", "ucm": "alpha", "fov": "w", "kb4": FISHEYE_NAMES}
    content = {"T_imu_cam": [], "intrinsics": [], "resolution": [rig.size] * 2}
    for index, pose in enumerate(rig.body_from_cameras):
        angle = np.linalg.norm(vector := cv2.Rodrigues(pose[:3, :3])[0].ravel())
        quaternion = np.append(vector / angle * np.sin(angle / 2), np.cos(angle / 2)) * (-1) ** index
        content["T_imu_cam"].append(
            dict(zip(("px", "py", "pz", "qx", "qy", "qz", "qw"), [*pose[:3, 3], *quaternion], strict=True))
        )
        intrinsics = rig.get_intrinsics(index) | rig.get_coefficients(index, names.get(camera_type, PINHOLE_NAMES))
        content["intrinsics"].append({"camera_type": camera_type, "intrinsics": intrinsics})
    return write_json(path, {"value0": content})


def write_orbslam(path, rig, variant):
    content = add_prefix("Camera", get_size_fields(rig))
    focal_px, baseline_m = rig.matrices[0][0, 0], np.linalg.norm(rig.translation)
    if variant == "LEFT":
        for name, message in zip(("LEFT", "RIGHT"), list_messages(rig), strict=True):
            content |= add_prefix(name, message)
        content["Camera.bf"] = -message["P"][3]
    elif variant in ("Camera.bf", "Stereo.b"):
        content |= add_prefix("Camera" if variant == "Camera.bf" else "Camera1", get_named_parameters(rig, 0))
        content[variant] = baseline_m * (focal_px if variant == "Camera.bf" else 1)
    else:
        content["Camera.type"] = '"KannalaBrandt8"' if rig.model == "fisheye" else '"PinHole"'
        content |= add_prefix("Camera" if variant == "Tlr" else "Camera1", get_named_parameters(rig, 0))
        content |= add_prefix("Camera2", get_named_parameters(rig, 1))
        content[variant] = np.linalg.inv(rig.pose)[: 3 if variant == "Tlr" else 4]
    return write_opencv_yaml(path, content)


def write_vins(path, rig, model_type):
    config = {"estimate_extrinsic": 0}
    for index in (0, 1):
        fx, fy, cx, cy = rig.get_intrinsics(index).values()
        camera = {"model_type": model_type, "image_width": rig.size[0], "image_height": rig.size[1]}
        if model_type == "KANNALA_BRANDT":
            projection = {"mu": fx, "mv": fy, "u0": cx, "v0": cy} | rig.get_coefficients(index, "k2 k3 k4 k5")
        elif model_type == "MEI":
            projection = {"gamma1": fx, "gamma2": fy, "u0": cx, "v0": cy}
            camera["distortion_parameters"] = rig.get_coefficients(index, "xi k1 k2 p1 p2")
            camera["mirror_parameters"] = {"xi": camera["distortion_parameters"].pop("xi")}
        else:
            projection = rig.get_intrinsics(index)
            camera["distortion_parameters"] = rig.get_coefficients(index, PINHOLE_NAMES)
        write_yaml(path.with_name(f"Eye{index}.yaml"), camera | {"projection_parameters": projection})
        config |= {f"cam{index}_calib": f'"Eye{index}.yaml"', f"body_T_cam{index}": rig.body_from_cameras[index]}
    return write_opencv_yaml(path, config)


def write_luxonis(path, rig, links):
    """Write the sockets 1 (left), 2 (right) and 0 (color). `links` maps a socket to the one that it refers to."""
    body_from_cameras = dict(enumerate([np.eye(4), *rig.body_from_cameras]))
    cameras = []
    for socket, body_from_camera in body_from_cameras.items():
        pose = np.linalg.inv(body_from_cameras[links.get(socket, 0)]) @ body_from_camera
        distortion = rig.distortions[socket - 1]
        extrinsics = {
            "rotationMatrix": pose[:3, :3] if socket in links else [],
            "translation": dict(zip("xyz", pose[:3, 3] * 100, strict=True)),
            "toCameraSocket": links.get(socket, -1),
        }
        camera = {
            "cameraType": int(rig.model == "fisheye"),
            "intrinsicMatrix": rig.matrices[socket - 1],
            "distortionCoeff": np.pad(distortion, (0, 14 - len(distortion))),
            "extrinsics": extrinsics,
        }
        cameras.append([socket, camera | get_size_fields(rig)])
    return write_json(
        path, {"cameraData": cameras, "stereoRectificationData": {"leftCameraSocket": 1, "rightCameraSocket": 2}}
    )


def write_realsense(path, rig, convert):
    mode = dict(zip(("fx", "fy", "ppx", "ppy"), rig.get_intrinsics(0).values(), strict=True)) | get_size_fields(rig)
    content = {"baseline": rig.translation[0] * 1000} | add_prefix("rectified.2", mode)
    content |= add_prefix("rectified.0", mode | {"fx": 0}) | add_prefix(
        "rectified.10", mode | {"width": 0, "height": 0}
    )
    return write_json(path, {name: convert(value) for name, value in content.items()})


CASES = [
    *(
        (write_zed, model, layout)
        for model in ("pinhole", "rational", "fisheye")
        for layout in ("mode", "disto", "both")
    ),
    *((write_ros2_dumps, model, None) for model in ("pinhole", "rational", "fisheye")),
    *((write_ost, model, None) for model in ("pinhole", "rational")),
    *((write_kalibr, model, "T_cn_cnm1") for model in ("radtan", "fisheye", "omni", "ds", "eucm", "fov")),
    (write_kalibr, "ds", "T_cam_imu"),
    *((write_basalt, model, model) for model in ("ds", "eucm", "ucm", "fov")),
    (write_basalt, "fisheye", "kb4"),
    (write_basalt, "rational", "pinhole-radtan8"),
    (write_basalt, "ideal", "pinhole"),
    *((write_orbslam, model, name) for model in ("pinhole", "fisheye") for name in ("Tlr", "Stereo.T_c1_c2")),
    (write_orbslam, "radtan", "LEFT"),
    *((write_orbslam, "ideal", name) for name in ("Camera.bf", "Stereo.b")),
    (write_vins, "radtan", "PINHOLE"),
    (write_vins, "rational", "PINHOLE_FULL"),
    (write_vins, "fisheye", "KANNALA_BRANDT"),
    (write_vins, "omni", "MEI"),
    *((write_luxonis, "rational", links) for links in ({1: 2, 2: 0}, {2: 1}, {1: 0, 0: 2}, {1: 0, 2: 0})),
    (write_luxonis, "fisheye", {1: 2}),
    *((write_realsense, "ideal", convert) for convert in (float, str)),
]


@pytest.mark.parametrize(("write", "model", "variant"), CASES)
def test_random_rig_triangulates(tmp_path, write, model, variant):
    for seed in SEEDS:
        rig = RandomRig(seed, model, size=(672, 376))
        calibration = Calibration.load(write(tmp_path / "calibration", rig, variant))
        assert calibration.size == rig.size
        rig.assert_matches(calibration)


@pytest.mark.parametrize(
    ("write", "model", "variant", "old", "new", "message"),
    [
        (write_zed, "fisheye", "mode", "k3 =", "p1 =", "must be a fisheye's"),
        (write_zed, "rational", "disto", "_DISTO", "_OTHER", "distortion coefficients are missing"),
        (write_orbslam, "radtan", "LEFT", "Camera.bf: ", "Camera.bf: 1", "Camera.bf gives a baseline"),
        (write_orbslam, "ideal", "Camera.bf", "Camera.k3", "DepthMapFactor", "RGB-D"),
        (write_orbslam, "pinhole", "Tlr", "Tlr:", "Camera.bf: 30\nOther:", "not rectified"),
        (write_kalibr, "omni", "T_cn_cnm1", "radtan", "equidistant", "must be radtan or none"),
        (write_basalt, "ds", "ds", '"alpha": 0', '"alpha": 1', "alpha of the ds lens model must be 0 to 1"),
        (write_basalt, "ds", "ds", '"qw": 0', '"qw": 1', "must have length 1"),
        (write_luxonis, "rational", {1: 2}, '"toCameraSocket": 2', '"toCameraSocket": 1', "No toCameraSocket links"),
        (write_vins, "radtan", "PINHOLE", "Eye1", "Eye2", "Eye2.yaml is not a file"),
        (write_ost, "radtan", None, "", "", "may be a fisheye's or a pinhole's"),
    ],
)
def test_inconsistent_file_is_rejected(tmp_path, write, model, variant, old, new, message):
    path = write(tmp_path / "calibration", RandomRig(0, model, size=(672, 376)), variant)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DdeError, match=message):
        Calibration.load(path)


def test_ros_message_applies_roi_and_binning(tmp_path):
    rig = RandomRig(0)
    capture_mode = {
        "binning_x": 2,
        "binning_y": 2,
        "roi": {"x_offset": 40, "y_offset": 20, "width": 560, "height": 400},
    }
    calibration = Calibration.load(
        write_yaml(tmp_path / "a", *(message | capture_mode for message in list_messages(rig)))
    )
    points = np.array([[0.3, -0.2, 2.0]])
    pixels = [(full - (40, 20) + 0.5) / 2 - 0.5 for full in rig.project_pair(points)]
    np.testing.assert_allclose(calibration.triangulate_points(*pixels, size=(280, 200)), points, atol=1e-5)


def test_monocular_ros_files_combine_with_extrinsics(tmp_path):
    rig = RandomRig(0)
    for index, name in enumerate(("left", "right")):
        matrix = rig.matrices[index]
        content = {"camera_matrix": matrix, "distortion_coefficients": rig.distortions[index]}
        content |= {"rectification_matrix": np.eye(3), "projection_matrix": matrix @ np.eye(3, 4)}
        write_yaml(tmp_path / f"{name}.yaml", content)
    write_yaml(tmp_path / "pose.yaml", {"R": rig.rotation, "T": rig.translation})
    rig.assert_matches(Calibration.load(tmp_path.iterdir(), unit="m"))


def test_luxonis_length_unit_sets_scale(tmp_path):
    path = write_luxonis(tmp_path / "a.json", rig := RandomRig(0, "rational"), {1: 2})
    path.write_text(path.read_text().replace('"toCameraSocket"', '"lengthUnit": 2, "toCameraSocket"'))
    assert Calibration.load(path).baseline == pytest.approx(np.linalg.norm(rig.translation) / 10)


def test_vins_warns_about_estimated_extrinsics(tmp_path, caplog):
    path = write_vins(tmp_path / "config.yaml", RandomRig(0, "radtan"), "PINHOLE")
    path.write_text(path.read_text().replace("estimate_extrinsic: 0", "estimate_extrinsic: 1"))
    Calibration.load(tmp_path)
    assert "initial guesses" in caplog.text


@pytest.mark.parametrize(("mode", "size"), [("4k", (3840, 2160)), ("QHDPLUS", (3200, 1800))])
def test_zed_4k_modes_load(tmp_path, mode, size):
    path = write_zed(tmp_path / "a.conf", rig := RandomRig(0, "rational", size=size), "disto")
    path.write_text(path.read_text().replace("VGA", mode))
    assert Calibration.load(path).size == size
    rig.assert_matches(Calibration.load(path))


def test_zed_warns_about_missing_rotation(tmp_path, caplog):
    path = write_zed(tmp_path / "a.conf", rig := RandomRig(0, size=(672, 376)), "mode")
    Calibration.load(path)
    assert not caplog.text
    path.write_text(path.read_text().partition("RZ_VGA")[0])
    assert Calibration.load(path).cameras.rotation_vector == pytest.approx((*rig.rotation_vector[:2], 0))
    assert "has no RZ" in caplog.text


def test_ini_file_with_quotes_and_legacy_comment_loads(tmp_path):
    path = write_zed(tmp_path / "a.conf", rig := RandomRig(0, size=(672, 376)), "mode")
    text = re.sub(" = (.*)", r'\t= "\1"', path.read_text())
    path.write_text(f"# Kalibrierung für die Kamera\n{text}\n; Baseline = 1", "cp1252")
    rig.assert_matches(Calibration.load(path))
    path.write_text(text, "utf-16")
    with pytest.raises(DdeError, match="not UTF-8"):
        Calibration.load(path)
    path.write_text(text.replace(".", ","))
    with pytest.raises(DdeError, match="must contain only numbers"):
        Calibration.load(path)


@pytest.mark.parametrize("sign", [-1, 1])
def test_ros_baseline_in_left_camera_loads(tmp_path, sign):
    left, right = list_messages(rig := RandomRig(0, "rational"))
    left["P"][3], right["P"][3] = sign * right["P"][3], 0
    left["header"], right["header"] = ({"frame_id": f"oak_{side}_optical_frame"} for side in ("left", "right"))
    for messages in ((left, right), (right, left)):
        rig.assert_matches(Calibration.load(write_yaml(tmp_path / "a", *messages)))


def test_ros_left_camera_on_the_right_stays_first(tmp_path):
    left, right = list_messages(rig := RandomRig(0, direction=(-1, 0)))
    path = write_yaml(tmp_path / "a", right | {"camera_name": "right"}, left | {"camera_name": "left"})
    rig.assert_matches(Calibration.load(path))


def test_orbslam_raw_cameras_take_precedence_over_rectified_camera(tmp_path):
    rig = RandomRig(0)
    content = add_prefix("Camera", {"fx": 500, "fy": 500, "cx": 320, "cy": 240, "k1": 0, "k2": 0, "bf": 40})
    for index in (0, 1):
        content |= {f"K{index + 1}": rig.matrices[index], f"D{index + 1}": rig.distortions[index]}
    path = write_opencv_yaml(tmp_path / "a.yml", content | {"R": rig.rotation, "T": rig.translation})
    rig.assert_matches(Calibration.load(path, unit="m"))


def test_orbslam_rectification_uses_stated_lens(tmp_path):
    path = write_orbslam(tmp_path / "a.yaml", rig := RandomRig(0, "fisheye"), "LEFT")
    rig.assert_matches(Calibration.load(path, lens="fisheye"))


def test_orbslam_pose_takes_precedence_over_unused_rectification(tmp_path):
    unused = write_orbslam(tmp_path / "a.yaml", RandomRig(1), "LEFT").read_text()
    path = write_orbslam(tmp_path / "a.yaml", rig := RandomRig(0), "Stereo.T_c1_c2")
    path.write_text(f"{unused}\n{path.read_text()}")
    rig.assert_matches(Calibration.load(path))
