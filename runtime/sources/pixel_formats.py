"""The V4L2 pixel formats that can be captured, and decoders for those that OpenCV's backend converts incorrectly."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

# Takes the driver's buffer as flat uint8, and (width, height). Returns None for a corrupt frame.
Decoder = Callable[[np.ndarray, tuple[int, int]], np.ndarray | None]


def _decode_jpeg(buffer: np.ndarray, _size: tuple[int, int]) -> np.ndarray | None:
    """The backend ignores a decoding error, and returns the previous image with the new timestamp."""
    is_complete = b"\xff\xd9" in buffer.tobytes()  # the end-of-image marker; OpenCV 4 fills a truncated frame with gray
    return cv2.imdecode(buffer, cv2.IMREAD_COLOR) if is_complete else None


def _decode_gray16(buffer: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The backend keeps the high byte of Y16, which is nearly 0 for a 10-bit or 12-bit sensor."""
    width, height = size
    return buffer[: 2 * width * height].view("<u2").reshape(height, width)


def _convert_to_bgr(conversion: int, bits_per_pixel: int, buffer: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The backend swaps red and blue: for NV12 and NV21 before OpenCV 4.11, and for Bayer formats in OpenCV 4.8."""
    width, height = size
    row_count = height * bits_per_pixel // 8
    return cv2.cvtColor(buffer[: row_count * width].reshape(row_count, width), conversion)


_OPENCV_VERSION = tuple(map(int, cv2.__version__.split(".")[:2]))

# In order of preference. None leaves the conversion to the backend, which copies any unlisted format as if it were BGR.
# MJPG is first, as two uncompressed cameras often exceed the bandwidth of one USB controller.
DECODERS: dict[str, Decoder | None] = {
    "MJPG": _decode_jpeg,
    **dict.fromkeys(("BGR3", "RGB3", "YV12", "YU12", "411P", "YUYV", "UYVY")),
    "NV12": partial(_convert_to_bgr, cv2.COLOR_YUV2BGR_NV12, 12),
    "NV21": partial(_convert_to_bgr, cv2.COLOR_YUV2BGR_NV21, 12),
    "BA81": partial(_convert_to_bgr, cv2.COLOR_BayerBGGR2BGR, 8),
    "GBRG": partial(_convert_to_bgr, cv2.COLOR_BayerGBRG2BGR, 8),
    **({"GRBG": None} if _OPENCV_VERSION >= (4, 10) else {}),
    **dict.fromkeys(("XR24", "AR24", "S910")),
    "JPEG": _decode_jpeg,
    **dict.fromkeys(("Y16", "Y12", "Y10"), _decode_gray16),
    "GREY": None,
}


def filter_supported_formats(pixel_formats: Sequence[str]) -> list[str]:
    """Return the supported members of `pixel_formats`, in order of preference."""
    return [pixel_format for pixel_format in DECODERS if pixel_format in pixel_formats]
