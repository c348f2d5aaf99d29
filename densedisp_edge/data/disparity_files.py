"""Readers and writers for disparity maps. In memory, a map is float32 [H,W] in pixels, with NaN where unknown."""

import io
import re
from pathlib import Path
from tokenize import TokenError

import numpy as np

from densedisp_edge.data.images import read_raw_image, write_image
from densedisp_edge.errors import InputError
from densedisp_edge.files import write_atomically
from densedisp_edge.limits import MAX_IMAGE_BYTES, check_size

DISPARITY_SUFFIXES = {".npy", ".pfm", ".png"}
KITTI_SCALE = 256  # the stored value of 1 px of disparity
KITTI_MAX_DISPARITY = 256
_PFM_HEADER = re.compile(rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?)[\d.eE+-]+[ \t]*\r?\n")


def _read_pfm(path: Path) -> np.ndarray:
    """Use only the sign of the header's scale. OpenCV divides by the scale, which corrupts MiddEval3's values."""
    with path.open("rb") as file:
        content = file.read(min(path.stat().st_size, MAX_IMAGE_BYTES))
    header = _PFM_HEADER.match(content)
    if header is None:
        raise InputError(f"{path} has no PFM header. Check that it is a disparity map.")
    channel_count = 3 if header[1] == b"F" else 1
    width, height = int(header[2]), int(header[3])
    check_size((width, height), str(path))
    value_count = width * height * channel_count
    if len(content) - header.end() < 4 * value_count:
        raise InputError(f"{path} is truncated: its header declares {width}x{height} pixels. Copy it again.")
    values = np.frombuffer(content, "<f4" if header[4] == b"-" else ">f4", value_count, header.end())
    return values.reshape(height, width, channel_count)[::-1, :, 0]


def _read_npy(path: Path) -> np.ndarray:
    try:
        values = np.lib.format.open_memmap(path, "r")
    except (OverflowError, SyntaxError, TokenError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a valid NPY array ({error}). Save it with numpy.save.") from error
    if values.ndim != 2 or values.dtype.kind != "f":
        raise InputError(f"{path} is {values.dtype} {values.shape}. Save disparity as [H,W] floats, in pixels.")
    check_size(values.shape[::-1], str(path))
    return values


def _read_integer_image(path: Path, scale: float | None) -> np.ndarray:
    values = read_raw_image(path)
    if scale is None and (values.dtype != np.uint16 or values.ndim != 2):
        raise InputError(
            f"{path} is not a 16-bit grayscale image, so its scale is unknown. "
            f"Save disparity as PFM, NPY or 16-bit PNG times {KITTI_SCALE}."
        )
    return np.atleast_3d(np.where(values > 0, values / np.float32(scale or KITTI_SCALE), np.nan))[..., 0]


def read_disparity(path: Path, scale: float | None = None) -> np.ndarray:
    """Read a PFM file, an NPY file or an integer image. Infinite and negative values, and an image's zeros, become NaN.

    Args:
        path: The file, whose suffix selects the format.
        scale: The stored value of 1 px of disparity in an integer image. None requires a 16-bit KITTI PNG.

    Raises:
        InputError: The file is malformed or too large, or its scale is unknown.
    """
    reader = {".pfm": _read_pfm, ".npy": _read_npy}.get(path.suffix.lower())
    values = np.array(reader(path) if reader else _read_integer_image(path, scale), np.float32)
    values[~np.isfinite(values) | (values < 0)] = np.nan
    return values


def write_disparity(path: Path, disparity: np.ndarray) -> None:
    """Write `disparity` atomically, in the format that the suffix of `path` selects.

    An unknown value is infinity in PFM, NaN in NPY, and 0 in a KITTI PNG, which saturates at KITTI_MAX_DISPARITY.
    """
    is_known = np.isfinite(disparity)
    if path.suffix == ".pfm":
        header = f"Pf\n{disparity.shape[1]} {disparity.shape[0]}\n-1\n".encode()
        write_atomically(path, header + np.where(is_known, disparity, np.inf)[::-1].astype("<f4").tobytes())
    elif path.suffix == ".npy":
        buffer = io.BytesIO()
        np.save(buffer, disparity)
        write_atomically(path, buffer.getvalue())
    else:
        write_image(path, np.where(is_known, np.clip(np.rint(disparity * KITTI_SCALE), 1, 65535), 0).astype(np.uint16))
