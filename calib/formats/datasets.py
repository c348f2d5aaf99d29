"""The calibration files of the Middlebury, ETH3D and KITTI datasets."""

from dataclasses import replace

from densedisp_edge.calib.camera_model import (
    CalibrationRecord,
    RectifiedGeometry,
    StereoCameraModel,
    compute_translation,
)
from densedisp_edge.calib.formats.fields import Fields
from densedisp_edge.calib.lens import Lens
from densedisp_edge.units import METERS_PER_UNIT


def read_middlebury(fields: Fields) -> CalibrationRecord:
    """Read a Middlebury or ETH3D calib.txt, whose baseline is in millimeters."""
    left = Lens.from_matrix(fields.get_matrix((3, 3), "cam0"))
    rectified = RectifiedGeometry(
        focal_px=left.focal_px[0],
        center_px=left.center_px,
        baseline_m=fields.get_number("baseline") * METERS_PER_UNIT["mm"],
        disparity_offset_px=fields.get_number("doffs"),
    )
    return CalibrationRecord(rectified.to_camera_model(), fields.get_size(), rectified)


def _read_rectified_model(fields: Fields, *projection_names: str) -> StereoCameraModel:
    first, second = (fields.get_matrix((3, 4), name) for name in projection_names)
    lenses = Lens.from_matrix(first[:, :3]), Lens.from_matrix(second[:, :3])
    return StereoCameraModel.from_pose(*lenses, (0, 0, 0), compute_translation(first, second))


def read_kitti_projections(fields: Fields) -> CalibrationRecord:
    """Read the color pair (cameras 2 and 3) from a KITTI object or odometry file, which states no image size."""
    return CalibrationRecord.from_camera_model(_read_rectified_model(fields, "P2", "P3"), None)


def read_kitti_cameras(fields: Fields) -> CalibrationRecord:
    """Read the rectified color pair from calib_cam_to_cam.txt. The raw frames, of another size, are a second mode."""
    record = CalibrationRecord.from_camera_model(
        _read_rectified_model(fields, "P_rect_02", "P_rect_03"), fields.get_size("S_rect_02")
    )
    if not fields.contains("K_02"):
        return record
    left, right = (
        Lens.from_matrix(fields.get_matrix((3, 3), f"K_{camera}"), fields.get_numbers(f"D_{camera}"))
        for camera in ("02", "03")
    )
    rotation = fields.get_matrix((3, 3), "R_03") @ fields.get_matrix((3, 3), "R_02").T
    translation = fields.get_numbers("T_03", count=3) - rotation @ fields.get_numbers("T_02", count=3)
    raw_model = StereoCameraModel.from_pose(left, right, rotation, translation)
    return replace(record, other_modes=(CalibrationRecord.from_camera_model(raw_model, fields.get_size("S_02")),))
