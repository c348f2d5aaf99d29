"""Random rigs, written as users' OpenCV, NumPy and MATLAB scripts write them."""

import io
import json
import pickle
import struct

import cv2
import numpy as np
import pytest
import yaml
from scipy.io import savemat

from densedisp_edge import Calibration, DdeError
from densedisp_edge.calib.formats import binary
from random_rig import RandomRig

SUFFIXES = (".json", ".yaml", ".yml", ".xml", ".npz", ".mat", "")
# The names of K1, D1, K2, D2, R and T. A slash starts a nested section.
SPELLINGS = [
    "M1 D1 M2 D2 R T",
    "mtxL distL mtxR distR Rot Trns",
    "MLS dLS MRS dRS R T",
    "Kl Dl Kr Dr R t",
    "lmtx ldist rmtx rdist rmat tvec",
    "K0 D0 K1 D1 R T",
    "CM1 DC1 CM2 DC2 RotationVec TranslationVec",
    "KK_left kc_left KK_right kc_right om T",
    "A_left coeffs_left A_right coeffs_right stereo_rotation stereo_translation",
    "cameraMatrix1 distCoeffs1 cameraMatrix2 distCoeffs2 rotationMatrix translationVector",
    "intrinsic_a distortion_a intrinsic_b distortion_b extrinsic_R extrinsic_T",
    "left_camera_matrix left_distortion_coefficients right_camera_matrix right_distortion_coefficients R_lr T_lr",
    "left/K left/D right/K right/D stereo/R stereo/T",
    "cam0/K cam0/dist cam1/K cam1/dist cam1/R cam1/T",
    "K/L D/L K/R D/R R T/value",
    "first/mtx1 first/dist1 second/mtx2 second/dist2 R_left_to_right T_left_to_right",
]


def nest_sections(variables):
    root = {}
    for name, value in variables.items():
        *sections, key = name.split("/")
        section = root
        for section_name in sections:
            section = section.setdefault(section_name, {})
        section[key] = value
    return root


def write_variables(path, variables):
    """Write the format that the suffix of `path` implies. Without a suffix, it is a directory of .npy files."""
    flat = {name.replace("/", "_"): value for name, value in variables.items()}
    if path.suffix in (".json", ".yaml"):
        text = json.dumps(nest_sections(variables), default=np.ndarray.tolist)
        path.write_text(text if path.suffix == ".json" else yaml.safe_dump(json.loads(text)))
    elif path.suffix in (".yml", ".xml"):
        storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
        for name, value in flat.items():
            storage.write(name, np.array(value, float) if isinstance(value, tuple | list) else value)
        storage.release()
    elif path.suffix == ".npz":
        np.savez_compressed(path, **flat)
    elif path.suffix == ".mat":
        savemat(path, nest_sections(variables), do_compression=True, long_field_names=True)
    else:
        path.mkdir()
        for name, value in flat.items():
            np.save(path / name, value)
    return path


def list_variables(rig, spelling=SPELLINGS[0], units_per_meter=1):
    values = rig.matrices[0], rig.distortions[0], rig.matrices[1], rig.distortions[1], rig.rotation
    return dict(zip(spelling.split(), (*values, rig.translation * units_per_meter), strict=True))


def load_variables(tmp_path, variables, suffix=".json", **options):
    """Write and load `variables`, without those that are None."""
    present = {name: value for name, value in variables.items() if value is not None}
    return Calibration.load(write_variables(tmp_path / f"stereo{suffix}", present), **options)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_loads_from_every_container(tmp_path, spelling):
    for index, suffix in enumerate(SUFFIXES):
        rig = RandomRig([SPELLINGS.index(spelling), index], "rational" if index % 2 else "pinhole")
        variables = list_variables(rig, spelling, units_per_meter=1000)
        if index < 3:  # the rectification would also substitute for an unrecognized pose
            variables |= dict(zip(("R1", "R2", "P1", "P2", "Q"), rig.rectify(1000), strict=True))
        variables |= {"E": rig.rng.normal(size=(3, 3)), "roi1": (0, 0, 600, 400), "roi2": (4, 4, 600, 400)}
        variables |= {"board_size": (19, 16), "square_size": 25, "rms": 0.3, "img_size": rig.size[:: (-1) ** index]}
        variables |= {f"new_mtx_{camera}": rig.matrices[0] * (0.9, 0.9, 1) for camera in ("left", "right")}
        calibration = load_variables(tmp_path, variables, suffix, unit="mm")
        assert calibration.size == rig.size
        rig.assert_matches(calibration)


@pytest.mark.parametrize("suffix", [".yml", ".json", ".npz"])
@pytest.mark.parametrize(
    "names", ["cam_left cam_right pose", "c0 c1 stereo", "left/calib right/calib R_T", "LeftCam r extrinsics"]
)
def test_three_files_load_in_any_order(tmp_path, names, suffix):
    rig = RandomRig(0)
    contents = [{"mtx": rig.matrices[index], "dist": rig.distortions[index]} for index in (0, 1)]
    contents.append({"R": rig.rotation_vector, "T": rig.translation})
    paths = [tmp_path / f"{name}{suffix}" for name in names.split()]
    for path, content in zip(paths, contents, strict=True):
        path.parent.mkdir(exist_ok=True)
        write_variables(path, content)
    rig.assert_matches(Calibration.load(paths[::-1], unit="m"))
    if "/" not in names:
        rig.assert_matches(Calibration.load(tmp_path, unit="m"))


def test_stacked_arrays_load(tmp_path):
    rig = RandomRig(0)
    variables = {"K": np.array(rig.matrices), "D": np.array(rig.distortions), "R": rig.rotation, "T": rig.translation}
    rig.assert_matches(load_variables(tmp_path, variables, ".npz", unit="m"))


@pytest.mark.parametrize(("suffix", "delimiter"), [(".txt", " "), (".csv", ",")])
def test_text_arrays_load(tmp_path, suffix, delimiter):
    for name, array in list_variables(rig := RandomRig(0)).items():
        np.savetxt(tmp_path / f"{name}{suffix}", array, delimiter=delimiter)
    rig.assert_matches(Calibration.load(tmp_path, unit="m"))


@pytest.mark.parametrize("brackets", ["", "[]"])
def test_printed_arrays_load(tmp_path, brackets):
    variables = list_variables(rig := RandomRig(0))
    text = "\n\n".join(f"Array ({name}):\n{np.atleast_2d(array)}" for name, array in variables.items())
    (tmp_path / "stereo.dat").write_text("\n".join(line.strip(f" {brackets}") for line in text.splitlines()))
    rig.assert_matches(Calibration.load(tmp_path, unit="m"))


def test_camera_matrix_of_four_numbers_loads(tmp_path):
    rig = RandomRig(0)
    matrices = {f"M{index + 1}": list(rig.get_intrinsics(index).values()) for index in (0, 1)}
    rig.assert_matches(load_variables(tmp_path, list_variables(rig) | matrices, unit="m"))


def test_padded_fisheye_coefficients_load(tmp_path):
    rig = RandomRig(0, "fisheye")
    padded = {f"D{index + 1}": np.append(rig.distortions[index], 0) for index in (0, 1)}
    variables = list_variables(rig) | padded | {"model": "distortion.kannala_brandt4"}
    rig.assert_matches(load_variables(tmp_path, variables, unit="m"))


def test_unit_of_baseline_does_not_scale_translation(tmp_path):
    rig = RandomRig(0)
    baseline = {"baseline": np.linalg.norm(rig.translation) * 100, "baseline_unit": "cm"}
    rig.assert_matches(load_variables(tmp_path, list_variables(rig, units_per_meter=1000) | baseline, unit="mm"))


@pytest.mark.parametrize("template", ["{camera}/{name}", "{name}_{camera}", "cameras/{camera}/lens/{name}"])
@pytest.mark.parametrize(("model", "names"), [("pinhole", "k1 k2 p1 p2 k3"), ("fisheye", "k1 k2 k3 k4")])
def test_separate_parameters_load(tmp_path, template, model, names):
    rig = RandomRig(0, model)
    variables = {"R": rig.rotation, "T": rig.translation}
    for index, camera in enumerate(("left", "right")):
        parameters = rig.get_intrinsics(index) | rig.get_coefficients(index, names)
        variables |= {template.format(camera=camera, name=name): value for name, value in parameters.items()}
    rig.assert_matches(load_variables(tmp_path, variables, unit="m"))


def test_list_of_cameras_is_ordered_by_name(tmp_path):
    rig = RandomRig(0)
    cameras = [
        {"name": name, "K": rig.matrices[index], "D": rig.distortions[index]}
        for index, name in ((1, "right"), (0, "left"))
    ]
    rig.assert_matches(load_variables(tmp_path, {"cameras": cameras, "extrinsics": rig.pose}, unit="m"))


@pytest.mark.parametrize(
    ("name", "is_inverse"),
    [
        ("RT", False),
        ("T_left_to_right", False),
        ("T_right_to_left", True),
        ("T_cam0_from_cam1", True),
        ("T_lr", True),
        ("right_pose", True),
    ],
)
def test_transform_direction_follows_name_and_geometry(tmp_path, name, is_inverse):
    rig = RandomRig(0)
    variables = list_variables(rig) | {"R": None, "T": None, name: np.linalg.inv(rig.pose) if is_inverse else rig.pose}
    rig.assert_matches(load_variables(tmp_path, variables, unit="m"))


@pytest.mark.parametrize("direction", [(1, 0), (-1, 0), (0, 1)])
def test_rectification_gives_missing_pose(tmp_path, direction):
    rig = RandomRig(0, direction=direction)
    variables = list_variables(rig) | dict(zip(("R1", "R2", "P1", "P2"), rig.rectify(), strict=False))
    rig.assert_matches(load_variables(tmp_path, variables | {"R": None, "T": None}, unit="m"))


@pytest.mark.parametrize(
    ("extra", "units_per_meter"),
    [({"units": "Millimetres"}, 1000), ({"meta/length_unit": "cm"}, 100), ({"T_unit": "m"}, 1), ({"unit": "25mm"}, 40)],
)
def test_unit_field_sets_scale(tmp_path, extra, units_per_meter):
    rig = RandomRig(0)
    for suffix in (".json", ".npz", ".mat"):
        rig.assert_matches(
            load_variables(tmp_path, list_variables(rig, units_per_meter=units_per_meter) | extra, suffix)
        )


def test_unit_in_name_sets_scale(tmp_path):
    rig = RandomRig(0)
    rig.assert_matches(load_variables(tmp_path, list_variables(rig, "K1 D1 K2 D2 R T_mm", 1000)))
    baseline = {"baseline_mm": np.linalg.norm(rig.translation) * 1000}
    rig.assert_matches(load_variables(tmp_path, list_variables(rig) | baseline))
    with pytest.raises(DdeError, match="--unit"):  # squares of 25 mm, which are not inches
        load_variables(tmp_path, list_variables(rig, units_per_meter=40) | baseline)


@pytest.mark.parametrize(
    ("model", "extra", "options"),
    [
        ("fisheye", {"is_fisheye": True}, {}),
        ("fisheye", {"model": "opencv_fisheye"}, {}),
        ("fisheye", {"camera_model": "pinhole", "distortion_model": "equidistant"}, {}),
        ("fisheye", {}, {"lens": "fisheye"}),
        ("radtan", {}, {"lens": "pinhole"}),
        ("radtan", {"fisheye": False}, {}),
    ],
)
def test_stated_model_resolves_four_coefficients(tmp_path, model, extra, options):
    rig = RandomRig(0, model)
    rig.assert_matches(load_variables(tmp_path, list_variables(rig) | extra, unit="m", **options))


def test_omnidir_parameters_load(tmp_path):
    rig = RandomRig(0, "omni")
    (xi1, *first), (xi2, *second) = rig.distortions
    rig.assert_matches(
        load_variables(tmp_path, list_variables(rig) | {"xi1": xi1, "xi2": xi2, "D1": first, "D2": second}, unit="m")
    )


@pytest.mark.parametrize(
    "size_fields", [{"image_shape": (480, 640, 3)}, {"w": 480, "h": 640}, {"resolution": "640x480"}]
)
def test_size_order_follows_principal_point(tmp_path, size_fields):
    assert load_variables(tmp_path, list_variables(RandomRig(0)) | size_fields, unit="m").size == (640, 480)


def test_contradicted_size_needs_option(tmp_path):
    variables = list_variables(RandomRig(0)) | {"image_size": (1280, 960)}
    with pytest.raises(DdeError, match=r"does not confirm the stated image size 1280x960.*--calib-size"):
        load_variables(tmp_path, variables, unit="m")
    RandomRig(0).assert_matches(load_variables(tmp_path, variables, unit="m", size=(640, 480)))


@pytest.mark.parametrize("suffix", [".mat", ".json"])
@pytest.mark.parametrize("matrix_name", ["IntrinsicMatrix", "K", "FocalLength"])
@pytest.mark.parametrize(
    "pose_names", ["RotationOfCamera2 TranslationOfCamera2", "PoseCamera2/R PoseCamera2/Translation"]
)
def test_matlab_struct_loads(tmp_path, suffix, matrix_name, pose_names):
    rig = RandomRig(0)
    rotation = rig.rotation if "Pose" in pose_names else rig.rotation.T
    variables = dict(zip(pose_names.split(), (rotation, rig.translation * 1000), strict=True))
    for index, (matrix, distortion) in enumerate(zip(rig.matrices, rig.distortions, strict=True)):
        matrix = matrix + np.array([[0, 0, 1], [0, 0, 1], [0, 0, 0]])
        camera = {
            matrix_name: {"IntrinsicMatrix": matrix.T, "K": matrix, "FocalLength": matrix.diagonal()[:2]}[matrix_name],
            "PrincipalPoint": matrix[:2, 2],
            "RadialDistortion": distortion[[0, 1, 4]],
            "TangentialDistortion": distortion[2:4],
            "NumRadialDistortionCoefficients": 3,
            "EstimateTangentialDistortion": 1,
            "RotationVectors": rig.rng.normal(size=(4, 3)),
            "TranslationVectors": rig.rng.normal(size=(4, 3)),
            "ImageSize": rig.size[::-1],
            "WorldUnits": "millimeters",
        }
        variables |= {f"CameraParameters{index + 1}/{name}": value for name, value in camera.items()}
    calibration = load_variables(tmp_path, {f"stereoParams/{name}": value for name, value in variables.items()}, suffix)
    assert calibration.size == rig.size
    rig.assert_matches(calibration)


def pack_mat_element(element_type, content):
    return struct.pack("<II", element_type, len(content)) + content + bytes(-len(content) % 8)


def pack_mat_value(value):
    stream = io.BytesIO()
    savemat(stream, {"v": value}, long_field_names=True)
    return stream.getvalue()[binary.MAT_HEADER_BYTES :]


def pack_mat_array(array_class, *elements):
    return pack_mat_element(14, pack_mat_element(6, struct.pack("<II", array_class, 0)) + b"".join(elements))


def pack_mat_object(name, class_name, value):
    return pack_mat_array(
        17, *(pack_mat_element(1, text) for text in (name, b"MCOS", class_name)), pack_mat_value(value)
    )


def write_stereo_parameters(path, rig, camera_ids):
    """Write a stereoParameters object as MATLAB's `save` does. The cameras are stored in the order of their IDs."""
    references = {index: np.array([0xDD000000, 2, 1, 1, index, 1], np.uint32) for index in (1, *camera_ids)}
    cameras = [
        {
            "IntrinsicMatrix": matrix.T + np.array([[0, 0, 0], [0, 0, 0], [1, 1, 0]]),
            "RadialDistortion": distortion[[0, 1, 4]],
            "TangentialDistortion": distortion[2:4],
            "ImageSize": rig.size[::-1],
            "WorldUnits": "mm",
        }
        for matrix, distortion in zip(rig.matrices, rig.distortions, strict=True)
    ]
    stereo = {f"CameraParameters{index + 1}": references[camera_ids[index]] for index in (0, 1)}
    stereo |= {"RotationOfCamera2": rig.rotation.T, "TranslationOfCamera2": rig.translation * 1000}
    cells = np.array([np.zeros(8), *(cameras[index % 2] for index in np.argsort(camera_ids)), stereo], object)
    unnamed_scalar = pack_mat_element(5, struct.pack("<ii", 1, 1)), pack_mat_element(1, b"")
    field_names = struct.pack("<HHi", 5, 4, 8), pack_mat_element(1, b"MCOS\0\0\0\0")
    subsystem = b"\0\1IM\0\0\0\0" + pack_mat_array(
        2, *unnamed_scalar, *field_names, pack_mat_object(b"", b"FileWrapper__", cells)
    )
    dimensions = pack_mat_element(5, struct.pack("<ii", 1, len(subsystem)))
    path.write_bytes(
        b"MATLAB 5.0 MAT-file".ljust(124)
        + b"\0\1IM"
        + pack_mat_object(b"stereoParams", b"stereoParameters", references[1])
        + pack_mat_array(9, dimensions, pack_mat_element(1, b""), pack_mat_element(2, subsystem))
    )
    return path


@pytest.mark.parametrize("camera_ids", [(2, 3), (5, 4)])
def test_matlab_object_loads(tmp_path, camera_ids):
    calibration = Calibration.load(write_stereo_parameters(tmp_path / "a.mat", rig := RandomRig(0), camera_ids))
    assert calibration.size == rig.size
    rig.assert_matches(calibration)


def test_matlab_object_beside_third_camera_is_rejected(tmp_path):
    with pytest.raises(DdeError, match="toStruct"):
        Calibration.load(write_stereo_parameters(tmp_path / "a.mat", RandomRig(0), (3, 4, 2)))


def test_bouguet_toolbox_result_loads(tmp_path):
    rig = RandomRig(0)
    variables = list_variables(rig, "KK_left kc_left KK_right kc_right R T", 1000) | {"om": rig.rotation_vector}
    for matrix, side in zip(rig.matrices, ("left", "right"), strict=True):
        variables |= {f"fc_{side}": matrix.diagonal()[:2], f"cc_{side}": matrix[:2, 2]}
        variables |= {f"est_dist_{side}": [1, 1, 1, 1, 0], f"kc_{side}_error": [0.01] * 5}
    rig.assert_matches(load_variables(tmp_path, variables | {"nx": 640, "ny": 480}, ".mat", unit="mm"))


def test_matlab_output_for_opencv_is_not_converted_again(tmp_path):
    spelling = "intrinsicMatrix1 distortionCoefficients1 intrinsicMatrix2 distortionCoefficients2 rotationOfCamera2 T"
    RandomRig(0).assert_matches(load_variables(tmp_path, list_variables(RandomRig(0), spelling), ".mat", unit="m"))


@pytest.mark.parametrize(
    ("model", "map_type", "names", "suffix"),
    [
        ("pinhole", cv2.CV_16SC2, "stereoMapL_x stereoMapL_y stereoMapR_x stereoMapR_y", ".xml"),
        ("pinhole", cv2.CV_32FC1, "map1x map1y map2x map2y", ".yml"),
        ("fisheye", cv2.CV_16SC2, "left_map1 left_map2 right_map1 right_map2", ".npz"),
        (
            "rational",
            cv2.CV_32FC1,
            "undistortion_map_left rectification_map_left undistortion_map_right rectification_map_right",
            "",
        ),
        ("pinhole", cv2.CV_32FC1, "Left_Stereo_Map Right_Stereo_Map", ".npz"),
        ("pinhole", cv2.CV_32FC1, "map11 map12 map21 map22", ".json"),
    ],
)
def test_maps_and_q_give_distances(tmp_path, model, map_type, names, suffix):
    rig = RandomRig(0, model, size=(96, 72))
    *rectification, reprojection = rig.rectify(100)
    create_maps = (cv2.fisheye if model == "fisheye" else cv2).initUndistortRectifyMap
    maps = [
        component
        for arguments in zip(rig.matrices, rig.distortions, rectification[:2], rectification[2:], strict=True)
        for component in create_maps(*arguments, rig.size, map_type)
    ]
    variables = dict(zip(names.split(), maps if names.count(" ") == 3 else (maps[:2], maps[2:]), strict=True))
    rig.assert_matches(load_variables(tmp_path, variables | {"Q": reprojection}, suffix, unit="cm"), tolerance_m=0.01)


def test_maps_that_fit_no_lens_are_rejected(tmp_path):
    rig = RandomRig(0, size=(16, 12))
    maps = {name: rig.rng.uniform(0, 12, (12, 16, 2)) for name in ("left_map", "right_map")}
    with pytest.raises(DdeError, match="No lens model reproduces"):
        load_variables(tmp_path, maps | {"Q": rig.rectify()[4]}, ".npz", unit="m")


RIG = RandomRig(0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"K1": RIG.matrices[1], "K2": RIG.matrices[0]}, "M1/M2 and K1/K2 give different values"),
        ({"D1": None, "D2": None, "D1_FE": [0.1] * 4, "D2_FE": [0.1] * 4, "model": "pinhole"}, "is a fisheye's"),
        ({"M1": [480, 320, 480, 240], "M2": [480, 320, 480, 240]}, "intrinsics .* are missing"),
        ({"tvec": -RIG.translation}, "T and tvec give different values"),
        ({"D1": None, "D2": None}, "distortion coefficients .* are missing"),
        ({"M1": None, "M2": None, "north": RIG.matrices[0], "south": RIG.matrices[1]}, "do not identify"),
        (
            dict(zip(("R1", "R2", "P1", "P2", "Q"), RIG.rectify(), strict=True)) | {"R": RIG.rotation.T},
            "may be transposed",
        ),
        ({"R": None, "T": None, "T_12": np.linalg.inv(RIG.pose)}, "direction of T_12 is ambiguous"),
        ({"R": None, "T": None, "left_to_right": np.linalg.inv(RIG.pose)}, "direction of left_to_right is ambiguous"),
        ({"R": None, "rotation_deg": [1, 0, 0]}, "extrinsics .* are missing"),
        ({"size": (640, 480), "resolution": (320, 240)}, "image sizes must be equal"),
    ],
)
def test_ambiguous_variables_are_rejected(tmp_path, overrides, message):
    with pytest.raises(DdeError, match=message):
        load_variables(tmp_path, list_variables(RIG) | overrides, unit="m")


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    pickled = np.array(CreatesFileWhenUnpickled(marker := tmp_path / "marker"))
    RIG.assert_matches(load_variables(tmp_path, list_variables(RIG) | {"notes": pickled}, ".npz", unit="m"))
    np.save(tmp_path / "a.npy", pickled)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(pickled))
    for name in ("a.npy", "a.pkl"):
        with pytest.raises(DdeError, match="never loaded"):
            Calibration.load(tmp_path / name)
    assert not marker.exists()


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_oversized_or_truncated_binary_file_is_rejected(tmp_path, monkeypatch, suffix):
    path = write_variables(tmp_path / f"a{suffix}", list_variables(RIG) | {"padding": np.zeros(10_000)})
    with monkeypatch.context() as patch:
        patch.setattr(binary, "MAX_CALIBRATION_BYTES", 50_000)
        with pytest.raises(DdeError, match="must decompress to at most"):
            Calibration.load(path, unit="m")
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DdeError, match="damaged"):
        Calibration.load(path, unit="m")
