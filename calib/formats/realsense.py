"""The calibration table that RealSense Viewer saves for a D400 camera, in millimeters."""

import re
from dataclasses import replace

from densedisp_edge.calib.camera_model import CalibrationRecord, StereoCameraModel
from densedisp_edge.calib.formats.fields import Fields
from densedisp_edge.calib.formats.lenses import read_named_lens
from densedisp_edge.calib.lens import Size
from densedisp_edge.errors import InputError
from densedisp_edge.units import METERS_PER_UNIT


def _list_mode_indices(fields: Fields) -> list[int]:
    return sorted(int(match[1]) for name in fields.values if (match := re.fullmatch(r"rectified\.(\d{1,3})\.fx", name)))


def is_calibration_table(fields: Fields) -> bool:
    """Return whether `fields` has the intrinsics of any rectified mode."""
    return bool(_list_mode_indices(fields))


def read_calibration_table(fields: Fields) -> CalibrationRecord:
    """Read every mode of the rectified infrared streams. Unused rows of the table have a zero focal length or size."""
    translation_m = (-abs(fields.get_number("baseline")) * METERS_PER_UNIT["mm"], 0, 0)
    modes: dict[Size | None, CalibrationRecord] = {}
    for index in _list_mode_indices(fields):
        mode = fields.get_dotted_section(f"rectified.{index}")
        if mode.get_number("fx") and mode.get_number("width"):
            lens, size = read_named_lens(mode), mode.get_size()
            camera_model = StereoCameraModel.from_pose(lens, lens, (0, 0, 0), translation_m)
            modes.setdefault(size, CalibrationRecord.from_camera_model(camera_model, size))
    if not modes:
        raise InputError("Every rectified.N.fx or rectified.N.width is 0. Save the calibration table again.")
    main_mode, *other_modes = modes.values()
    return replace(main_mode, other_modes=tuple(other_modes))
