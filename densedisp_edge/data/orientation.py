"""The EXIF orientation tag. It is applied as cv2.imread applies it, so both give the same pixels."""

import io
import struct

import cv2
import numpy as np

from densedisp_edge.data.image_integrity import TIFF_SIGNATURES

ORIENTATION_TAG = 0x0112
DEFAULT_ORIENTATION = 1
EXIF_MARKERS = (b"Exif\0\0", b"eXIf", b"EXIF")  # of JPEG, PNG and WebP
ORIENTATION_NAMES = {
    1: "none",
    2: "mirror horizontally",
    3: "rotate 180 degrees",
    4: "mirror vertically",
    5: "transpose",
    6: "rotate 90 degrees clockwise",
    7: "transpose and rotate 180 degrees",
    8: "rotate 90 degrees counterclockwise",
}


def parse_orientation(content: bytes) -> int:
    """Return the orientation tag of the image file `content`, or DEFAULT_ORIENTATION if it has no valid one."""
    if not content.startswith(TIFF_SIGNATURES) and not any(marker in content for marker in EXIF_MARKERS):
        return DEFAULT_ORIENTATION
    from PIL import Image

    try:
        orientation = Image.open(io.BytesIO(content)).getexif().get(ORIENTATION_TAG)
    except (OSError, SyntaxError, ValueError, struct.error):
        return DEFAULT_ORIENTATION
    return orientation if orientation in ORIENTATION_NAMES else DEFAULT_ORIENTATION


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return `pixels` [H,W] or [H,W,C] as displayed under the EXIF `orientation`, which is from 1 to 8."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip_code = (None, 1, -1, 0)[(orientation - 1) % 4]
    return pixels if flip_code is None else cv2.flip(pixels, flip_code)
