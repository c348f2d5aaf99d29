"""The settings files of ORB-SLAM2 and ORB-SLAM3, in meters."""

import math

import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord, StereoCameraModel, compute_translation
from densedisp_edge.calib.formats.fields import Fields, get_common_size
from densedisp_edge.calib.formats.lenses import (
    LENS_MODELS,
    create_lens,
    get_coefficients,
    order_coefficients,
    read_named_lens,
)
from densedisp_edge.calib.formats.poses import create_model_from_poses, create_model_from_rectification
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens
from densedisp_edge.errors import InputError

CAMERA_TYPES = {"pinhole": PINHOLE, "rectified": PINHOLE, "kannalabrandt8": FISHEYE}
POSE_NAMES = ("Stereo.T_c1_c2", "Tlr")  # both map the second camera's frame to the first's
BASELINE_TOLERANCE = 0.01


def is_settings_file(fields: Fields) -> bool:
    """Return whether `fields` has ORB-SLAM's dotted names, and not a script's raw cameras beside the rectified one."""
    if fields.contains("R") and fields.contains("T") and not fields.contains("LEFT.K", *POSE_NAMES):
        return False
    return any(str(name).lower() in ("camera.fx", "camera1.fx", "left.p") for name in fields.values)


def _read_lens(fields: Fields, name: str) -> Lens:
    camera, model = fields.get_dotted_section(name), fields.get_choice(CAMERA_TYPES, "Camera.type", default="pinhole")
    is_rectified = fields.get_text("Camera.type") == "rectified"  # ORB-SLAM3 then ignores the coefficients
    return read_named_lens(camera, *order_coefficients({} if is_rectified else get_coefficients(camera), model))


def _read_rectification(fields: Fields) -> CalibrationRecord:
    """Read the LEFT and RIGHT blocks, which describe the raw images. The Camera block describes the rectified ones."""
    cameras = left, right = fields.get_dotted_section("LEFT"), fields.get_dotted_section("RIGHT")
    translation = compute_translation(left.get_matrix((3, 4), "P"), right.get_matrix((3, 4), "P"))
    if fields.contains("Camera.bf"):
        baseline_m = fields.get_number("Camera.bf") / left.get_matrix((3, 4), "P")[0, 0]
        if not translation.any():
            translation[0] = -abs(baseline_m)
        if not math.isclose(baseline_m, projected_m := float(np.linalg.norm(translation)), rel_tol=BASELINE_TOLERANCE):
            raise InputError(
                f"Camera.bf gives a baseline of {baseline_m:.4g} m, but RIGHT.P gives {projected_m:.4g} m. "
                "Correct the one that is wrong."
            )
    # ORB-SLAM rectifies with the pinhole model, but modified versions have a fisheye's 4 coefficients here.
    model = fields.get_choice(CAMERA_TYPES | LENS_MODELS, "distortion_model", "Camera.type", default="pinhole")
    lenses = [create_lens(camera.get_matrix((3, 3), "K"), camera.get_numbers("D"), model) for camera in cameras]
    rotations = [camera.get_matrix((3, 3), "R") for camera in cameras]
    return CalibrationRecord.from_camera_model(
        create_model_from_rectification(lenses, rotations, translation),
        get_common_size(left, right) or fields.get_dotted_section("Camera").get_size(),
    )


def _read_rectified_model(fields: Fields, lens: Lens) -> StereoCameraModel:
    if fields.contains("DepthMapFactor", "RGBD.DepthMapFactor") or not fields.contains("Stereo.b", "Camera.bf"):
        raise InputError("These settings are for a monocular or RGB-D camera. Pass the settings for stereo.")
    if lens.model != PINHOLE or any(lens.distortion) or fields.contains("Camera2.fx"):
        raise InputError("The cameras are not rectified, but the fields Stereo.T_c1_c2, Tlr and LEFT.K are missing.")
    name = "Stereo.b" if fields.contains("Stereo.b") else "Camera.bf"
    if (baseline_m := fields.get_number(name) / (1 if name == "Stereo.b" else lens.focal_px[0])) <= 0:
        raise fields.create_error((name,), "be positive")
    return StereoCameraModel.from_pose(lens, lens, (0, 0, 0), (-baseline_m, 0, 0))


def read_settings(fields: Fields) -> CalibrationRecord:
    """Read stereo settings: with rectification matrices, with a relative pose, or for rectified images."""
    # ORB-SLAM3 ignores the LEFT block if it has raw cameras and their pose, so that block may be another rig's.
    has_raw_pose = fields.contains(*POSE_NAMES) and any(_read_lens(fields, "Camera2").distortion)
    if fields.contains("LEFT.K") and not has_raw_pose:
        return _read_rectification(fields)
    first = _read_lens(fields, "Camera1" if fields.contains("Camera1.fx") else "Camera")
    if fields.contains(*POSE_NAMES):
        poses = [fields.get_transform(*POSE_NAMES), np.eye(4)]
        camera_model = create_model_from_poses([first, _read_lens(fields, "Camera2")], poses)
    else:
        camera_model = _read_rectified_model(fields, first)
    return CalibrationRecord.from_camera_model(camera_model, fields.get_dotted_section("Camera").get_size())
