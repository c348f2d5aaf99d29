"""The V4L2 queries that OpenCV does not expose. They are read-only, so they work while another process streams."""

import errno
import itertools
import os
import struct
from dataclasses import dataclass
from pathlib import Path

# From linux/videodev2.h. The values are the same on x86-64 and aarch64.
_VIDEO_MAJOR = 81
_VIDIOC_QUERYCAP, _CAPABILITY = 0x80685600, struct.Struct("16s72xI12x")  # driver, device_caps
_VIDIOC_ENUM_FMT, _FORMAT_DESCRIPTION = 0xC0405602, struct.Struct("II36x4s16x")  # index, type, pixelformat
_BUFFER_TYPES = {0x1: 1, 0x1000: 9}  # V4L2_CAP_VIDEO_CAPTURE and _MPLANE, to the matching V4L2_BUF_TYPE


@dataclass(frozen=True)
class CaptureNode:
    """A V4L2 device node that captures video."""

    driver: str
    pixel_formats: tuple[str, ...]  # FOURCC codes without trailing spaces


def query_capture_node(path: Path) -> CaptureNode | None:
    """Return the driver and the pixel formats of `path`, or None for another type of node, such as a metadata node.

    Raises:
        OSError: `path` cannot be opened or queried.
    """
    import fcntl  # not available on Windows

    if os.major(path.stat().st_rdev) != _VIDEO_MAJOR:
        return None
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as device:
        driver, capabilities = _CAPABILITY.unpack(fcntl.ioctl(device, _VIDIOC_QUERYCAP, bytes(_CAPABILITY.size)))
        buffer_type = next((value for flag, value in _BUFFER_TYPES.items() if capabilities & flag), None)
        if buffer_type is None:
            return None
        pixel_formats = []
        for index in itertools.count():
            try:
                description = fcntl.ioctl(device, _VIDIOC_ENUM_FMT, _FORMAT_DESCRIPTION.pack(index, buffer_type, b""))
            except OSError as error:
                if error.errno != errno.EINVAL:  # EINVAL marks the end of the enumeration
                    raise
                break
            # Bit 31 of a FOURCC marks the big-endian variant of a format.
            fourcc = _FORMAT_DESCRIPTION.unpack(description)[2]
            name = (fourcc[:3] + bytes([fourcc[3] & 0x7F])).decode(errors="replace").strip()
            pixel_formats.append(f"{name}-BE" if fourcc[3] & 0x80 else name)
    return CaptureNode(driver.partition(b"\0")[0].decode(errors="replace"), tuple(pixel_formats))
