"""Basalt's calibration.json, in meters."""

import math

import cv2
import numpy as np

from densedisp_edge.calib.camera_model import ORTHOGONALITY_TOLERANCE, CalibrationRecord
from densedisp_edge.calib.formats.fields import Fields, get_common_size
from densedisp_edge.calib.formats.lenses import FISHEYE_COEFFICIENTS, PINHOLE_COEFFICIENTS, read_named_lens
from densedisp_edge.calib.formats.poses import create_model_from_poses, create_transform
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens
from densedisp_edge.calib.projections import DOUBLE_SPHERE, EXTENDED_UNIFIED, FIELD_OF_VIEW
from densedisp_edge.errors import InputError

# For each camera_type: the lens model, the fields of its parameters, and the fixed parameters that follow them.
CAMERA_TYPES = {
    "pinhole": (PINHOLE, (), (0.0,) * 5),
    "pinhole-radtan8": (PINHOLE, PINHOLE_COEFFICIENTS[:8], ()),
    "kb4": (FISHEYE, FISHEYE_COEFFICIENTS, ()),
    "ds": (DOUBLE_SPHERE, ("xi", "alpha"), ()),
    "eucm": (EXTENDED_UNIFIED, ("alpha", "beta"), ()),
    "ucm": (EXTENDED_UNIFIED, ("alpha",), (1.0,)),
    "fov": (FIELD_OF_VIEW, ("w",), ()),
}


def is_calibration_file(fields: Fields) -> bool:
    """Return whether `fields` is Basalt's, with or without the root element of its serializer."""
    return fields.contains("value0") or (fields.contains("T_imu_cam") and fields.contains("intrinsics"))


def _read_lens(fields: Fields) -> Lens:
    model, names, fixed_parameters = fields.get_choice(CAMERA_TYPES, "camera_type")
    intrinsics = fields.get_section("intrinsics")
    return read_named_lens(intrinsics, (*map(intrinsics.get_number, names), *fixed_parameters), model)


def _read_camera_from_imu(fields: Fields) -> np.ndarray:
    """Invert an element of T_imu_cam, which is a position and a Hamilton quaternion."""
    *axis, w = quaternion = [fields.get_number(name) for name in ("qx", "qy", "qz", "qw")]
    if abs(math.hypot(*quaternion) - 1) > ORTHOGONALITY_TOLERANCE:
        raise InputError(f"The quaternions of T_imu_cam must have length 1, got {quaternion}.")
    half_sine = math.hypot(*axis)
    rotation = cv2.Rodrigues(np.array(axis) * 2 * math.atan2(half_sine, w) / (half_sine or 1))[0]
    return np.linalg.inv(create_transform(rotation, [fields.get_number(name) for name in ("px", "py", "pz")]))


def read_calibration(fields: Fields) -> CalibrationRecord:
    """Read the first two cameras."""
    fields = fields.get_section("value0") if fields.contains("value0") else fields
    lenses, poses = (fields.get_sections(name)[:2] for name in ("intrinsics", "T_imu_cam"))
    sizes = [Fields({"resolution": size}, fields.source) for size in fields.get_list("resolution")[:2]]
    if (camera_count := min(map(len, (lenses, poses, sizes)))) < 2:
        raise InputError(f"intrinsics, T_imu_cam and resolution must each list two cameras, got {camera_count}.")
    return CalibrationRecord.from_camera_model(
        create_model_from_poses(list(map(_read_lens, lenses)), list(map(_read_camera_from_imu, poses))),
        get_common_size(sizes[0], sizes[1], "resolution"),
    )
