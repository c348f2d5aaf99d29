"""Kalibr camera chains and EuRoC sensor.yaml files. They describe a camera with the same fields, in meters."""

import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord
from densedisp_edge.calib.formats.fields import Fields, get_common_size
from densedisp_edge.calib.formats.lenses import LENS_MODELS
from densedisp_edge.calib.formats.poses import create_model_from_poses
from densedisp_edge.calib.lens import PINHOLE, Lens
from densedisp_edge.calib.projections import DOUBLE_SPHERE, EXTENDED_UNIFIED, FIELD_OF_VIEW, OMNI

# For each camera_model: the lens model, and the count of its parameters that precede fx in `intrinsics`.
CAMERA_MODELS = {"pinhole": (PINHOLE, 0), "omni": (OMNI, 1), "ds": (DOUBLE_SPHERE, 2), "eucm": (EXTENDED_UNIFIED, 2)}
DISTORTION_NAMES = ("distortion_coeffs", "distortion_coefficients")


def is_camera_chain(fields: Fields) -> bool:
    """Return whether `fields` is from Kalibr. Scripts also name their cameras cam0 and cam1."""
    return fields.contains("cam0") and any(
        isinstance(camera, dict) and Fields(camera, fields.source).contains("T_cn_cnm1", "T_cam_imu", "T_imu_cam")
        for camera in fields.values.values()
    )


def _read_lens(fields: Fields) -> Lens:
    model, parameter_count = fields.get_choice(CAMERA_MODELS, "camera_model", default="pinhole")
    *parameters, fx, fy, cx, cy = fields.get_numbers("intrinsics", count=parameter_count + 4).tolist()
    is_undistorted = fields.get_text("distortion_model") == "none" and not fields.contains(*DISTORTION_NAMES)
    coefficients = [] if is_undistorted else fields.get_numbers(*DISTORTION_NAMES).tolist()
    distortion_model = fields.get_choice(LENS_MODELS | {"fov": FIELD_OF_VIEW}, "distortion_model")
    if model == PINHOLE:
        model = distortion_model
    elif distortion_model != PINHOLE or (model != OMNI and any(coefficients)):
        raise fields.create_error(("distortion_model",), f"be {'radtan or none' if model == OMNI else 'none'}")
    coefficients = [] if model in (DOUBLE_SPHERE, EXTENDED_UNIFIED) else coefficients or [0.0] * 4
    return Lens((fx, fy), (cx, cy), (*parameters, *coefficients), model)


def _read_camera_from_body(fields: Fields) -> np.ndarray:
    """Return the transform [4,4] from the body (IMU) frame to the camera frame."""
    if fields.contains("T_cam_imu"):
        return fields.get_transform("T_cam_imu")
    return np.linalg.pinv(fields.get_transform("T_BS", "T_imu_cam"))


def read_camera_pair(first: Fields, second: Fields) -> CalibrationRecord:
    """Read two EuRoC sensor files or two Kalibr camera sections, in the order of the sources."""
    if second.contains("T_cn_cnm1"):
        poses = [np.eye(4), second.get_transform("T_cn_cnm1")]
    else:
        poses = [_read_camera_from_body(first), _read_camera_from_body(second)]
    return CalibrationRecord.from_camera_model(
        create_model_from_poses([_read_lens(first), _read_lens(second)], poses),
        get_common_size(first, second, "resolution"),
    )


def read_camera_chain(fields: Fields) -> CalibrationRecord:
    """Read `cam0` and `cam1` of a Kalibr camera chain."""
    return read_camera_pair(fields.get_section("cam0"), fields.get_section("cam1"))
