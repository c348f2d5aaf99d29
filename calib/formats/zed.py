"""The factory calibration of a ZED camera. Its modes crop the sensor differently, so each has its own parameters."""

import logging
from dataclasses import replace

import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord, StereoCameraModel
from densedisp_edge.calib.formats.fields import Fields
from densedisp_edge.calib.formats.lenses import get_coefficients, order_coefficients, read_named_lens
from densedisp_edge.calib.lens import Lens
from densedisp_edge.errors import InputError
from densedisp_edge.units import METERS_PER_UNIT

logger = logging.getLogger(__name__)

MODE_SIZES = {
    "HD": (1280, 720),
    "2K": (2208, 1242),
    "FHD": (1920, 1080),
    "VGA": (672, 376),
    "FHD1200": (1920, 1200),
    "SVGA": (960, 600),
    "4K": (3840, 2160),
    "QHDPLUS": (3200, 1800),
}


def is_factory_file(fields: Fields) -> bool:
    """Return whether `fields` has the camera section of any mode."""
    return fields.contains(*(f"LEFT_CAM_{mode}" for mode in MODE_SIZES))


def _read_lens(fields: Fields, camera: str, mode: str) -> Lens:
    """Read one lens. A [*_DISTO] section, which all modes share, supersedes the mode's own coefficients."""
    section = fields.get_section(f"{camera}_CAM_{mode}")
    shared = get_coefficients(fields.get_section(f"{camera}_DISTO")) if fields.contains(f"{camera}_DISTO") else {}
    if not (coefficients := shared if any(shared.values()) else get_coefficients(section) or shared):
        raise InputError(f"The distortion coefficients are missing from [{camera}_CAM_{mode}] and [{camera}_DISTO].")
    return read_named_lens(section, *order_coefficients(coefficients))


def _has_pose_component(stereo: Fields, name: str) -> bool:
    return stereo.contains(name, *(f"{name}_{mode}" for mode in MODE_SIZES))


def _read_pose_component(stereo: Fields, name: str, mode: str) -> float:
    """Return a component of the pose. One that all modes omit is zero, as in Stereolabs' own samples."""
    return stereo.get_number(f"{name}_{mode}", name) if _has_pose_component(stereo, name) else 0.0


def _read_mode(fields: Fields, mode: str) -> CalibrationRecord:
    stereo = fields.get_section("STEREO")
    rx, ry, rz, ty, tz = (_read_pose_component(stereo, name, mode) for name in ("RX", "CV", "RZ", "TY", "TZ"))
    left, right = (_read_lens(fields, camera, mode) for camera in ("LEFT", "RIGHT"))
    translation_m = np.array([-stereo.get_number("Baseline"), ty, tz]) * METERS_PER_UNIT["mm"]
    return CalibrationRecord.from_camera_model(
        StereoCameraModel.from_pose(left, right, [rx, ry, rz], translation_m), MODE_SIZES[mode]
    )


def read_factory_file(fields: Fields) -> CalibrationRecord:
    """Read every mode of an SN*.conf file. The first that it has, in the order of `MODE_SIZES`, is the main mode."""
    modes = [_read_mode(fields, mode) for mode in MODE_SIZES if fields.contains(f"LEFT_CAM_{mode}")]
    if missing := [name for name in ("RX", "CV", "RZ") if not _has_pose_component(fields.get_section("STEREO"), name)]:
        logger.warning(
            "%s: [STEREO] has no %s, so that rotation is read as 0. If the file is truncated, download it again.",
            fields.source,
            " or ".join(missing),
        )
    return replace(modes[0], other_modes=tuple(modes[1:]))
