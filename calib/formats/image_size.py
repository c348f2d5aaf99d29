"""Verification of a file's image size against its principal points. A wrong size would rescale every depth."""

from dataclasses import replace

import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord
from densedisp_edge.calib.lens import Size
from densedisp_edge.errors import InputError
from densedisp_edge.units import format_size

# The offset of the mean principal point from the image center, as a fraction of the width or height.
MAX_STATED_SIZE_OFFSET = 0.2
MAX_TRANSPOSED_OFFSET_RATIO = 0.5  # a size is read as (height, width) if that reduces the offset by this factor


def verify_size(record: CalibrationRecord, known_size: Size | None) -> CalibrationRecord:
    """Return `record` with its size in the order (width, height).

    Args:
        record: The calibration, with the size as the file states it.
        known_size: The size that the caller states. It replaces a size that the principal points contradict.

    Raises:
        InputError: The principal points confirm neither order, and `known_size` is None.
    """
    model, size = record.camera_model, record.size
    if size is None:
        return record
    center = np.mean([model.first.center_px, model.second.center_px], 0)
    offset, transposed_offset = (np.abs(center / candidate - 0.5).max() for candidate in (size, size[::-1]))
    if transposed_offset < min(offset, MAX_STATED_SIZE_OFFSET) * MAX_TRANSPOSED_OFFSET_RATIO:
        known_size = size if known_size == size else size[::-1]
    elif model.is_rectified or offset <= min(transposed_offset, MAX_STATED_SIZE_OFFSET):
        return record  # rectified images may be cropped anywhere
    elif known_size is None:
        raise InputError(
            f"The principal point ({center[0]:.0f}, {center[1]:.0f}) does not confirm the stated image size "
            f"{format_size(size)}. Pass the calibrated size with --calib-size (size= in Python)."
        )
    return replace(record, size=known_size, rectified=model.compute_rectified_geometry(known_size))
