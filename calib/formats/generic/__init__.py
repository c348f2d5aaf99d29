"""The files of users' own OpenCV, NumPy and MATLAB scripts, which follow no schema.

Matrices are recognized by their structure, and cameras by the differences between names. If two readings remain, that
is an error.
"""

from collections.abc import Sequence

import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord, StereoCameraModel
from densedisp_edge.calib.formats.binary import PICKLE_HINT, PICKLED_VALUE
from densedisp_edge.calib.formats.fields import Fields
from densedisp_edge.calib.formats.generic.extrinsics import TRANSLATION_NAME, find_extrinsics
from densedisp_edge.calib.formats.generic.intrinsics import find_intrinsics
from densedisp_edge.calib.formats.generic.maps import find_maps, fit_camera
from densedisp_edge.calib.formats.generic.metadata import find_meters_per_unit, find_size
from densedisp_edge.calib.formats.generic.rectification import find_rectified_cameras
from densedisp_edge.calib.formats.generic.variables import Variable, list_variables
from densedisp_edge.calib.formats.poses import create_model_from_rectification
from densedisp_edge.errors import InputError


def _read_maps(variables: Sequence[Variable], maps: list[np.ndarray], unit: str | None) -> CalibrationRecord:
    if (cameras := find_rectified_cameras(variables)) is None:
        raise InputError(
            "The file has rectification maps but no baseline or focal length, so it cannot give depth. Also save Q, or "
            "the camera matrices, the distortion, R and T. For disparity only, remap the images yourself."
        )
    scale = find_meters_per_unit(variables, "", float(np.linalg.norm(cameras.translation)), unit)
    lenses, rotations = zip(*map(fit_camera, maps, cameras.lenses), strict=True)
    return CalibrationRecord.from_camera_model(
        create_model_from_rectification(lenses, rotations, cameras.translation * scale),
        find_size(variables) or (maps[0].shape[1], maps[0].shape[0]),
    )


def _explain_missing_fields(variables: Sequence[Variable], has_intrinsics: bool) -> str:
    if pickled := [variable.name for variable in variables if variable.text == PICKLED_VALUE]:
        return f"The calibration is incomplete without {', '.join(pickled)}. {PICKLE_HINT}"
    if has_intrinsics or any(TRANSLATION_NAME.search(variable.key_words) for variable in variables):
        missing = "extrinsics (fields R and T)" if has_intrinsics else "intrinsics (fields M1, D1, M2 and D2)"
        return f"The {missing} are missing. Also pass the file that contains them."
    return (
        "The calibration format is not recognized, or a camera is missing. Pass all files of the rig: a rig file, or "
        "those from OpenCV, NumPy, MATLAB, ROS, Kalibr, EuRoC, Basalt, ORB-SLAM, VINS-Fusion, KITTI, Middlebury, ZED, "
        "Luxonis or RealSense."
    )


def read_calibration(documents: Sequence[Fields], unit: str | None) -> CalibrationRecord:
    """Read intrinsics and extrinsics from the variables of all `documents`, or else rectification maps.

    Args:
        documents: The parsed files, in any order.
        unit: The unit of the translation. A unit that the files state takes precedence.
    """
    variables = list_variables(documents)
    intrinsics = find_intrinsics(variables)
    extrinsics = find_extrinsics(variables, intrinsics) if intrinsics else None
    if intrinsics is None or extrinsics is None:
        if maps := find_maps(variables):
            return _read_maps(variables, maps, unit)
        raise InputError(_explain_missing_fields(variables, has_intrinsics=intrinsics is not None))
    (first, second), rotation, translation = (
        intrinsics.lenses,
        extrinsics.transform[:3, :3],
        extrinsics.transform[:3, 3],
    )
    scale = find_meters_per_unit(variables, extrinsics.translation_words, float(np.linalg.norm(translation)), unit)
    camera_model = StereoCameraModel.from_pose(first, second, rotation, translation * scale)
    return CalibrationRecord.from_camera_model(camera_model, find_size(variables))
