"""Capturing timestamped images from one camera with OpenCV."""

import logging
import math
import os
import re
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

import cv2
import numpy as np

from densedisp_edge.errors import InputError, SetupError
from densedisp_edge.limits import check_size
from densedisp_edge.runtime.frame import DEFAULT_FRAME_RATE
from densedisp_edge.runtime.sources import devices
from densedisp_edge.runtime.sources.addresses import Address, AddressKind
from densedisp_edge.runtime.sources.frame_timing import STALE_PERIODS, STALE_SECONDS, BacklogDetector
from densedisp_edge.runtime.sources.pixel_formats import DECODERS, Decoder, filter_supported_formats
from densedisp_edge.runtime.sources.timeout import iterate_with_timeout

OPEN_TIMEOUT_MS, READ_TIMEOUT_MS = 8000, 3000
CLOCK_TOLERANCE_SECONDS = 1.0
USB_BANDWIDTH_HINT = (
    "Two USB cameras often exceed one controller's bandwidth: "
    "use --pixel-format MJPG, a smaller --size or --fps, or a port on another controller."
)
DEFAULT_CSI_SIZE = (1280, 720)
# Keys of a calibration file's `origin`.
SIZE_KEY, RATE_KEY, PIXEL_FORMAT_KEY = "capture_size", "capture_rate", "pixel_format"
_UNSUPPORTED_RATE = 10_000
_RATE_TOLERANCE = 0.02  # relative; 29.97 counts as 30

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaptureMode:
    """The requested (width, height), frames per second and FOURCC pixel format. None selects the default."""

    size: tuple[int, int] | None = None
    rate: float | None = None
    pixel_format: str | None = None

    def __post_init__(self) -> None:
        if self.size:
            check_size(self.size, "The capture size")
        if self.rate is not None and not 0.1 <= self.rate <= 2000:
            raise InputError(f"rate (--fps) must be from 0.1 to 2000 frames/s, got {self.rate}.")
        if self.pixel_format is not None and not re.fullmatch("[A-Z0-9]{3,4}", self.fourcc):
            raise InputError(f"pixel_format must be a FOURCC code, such as MJPG or YUYV, got '{self.pixel_format}'.")

    @property
    def fourcc(self) -> str:
        """The pixel format as an upper-case FOURCC code without padding. MJPG is the default."""
        return (self.pixel_format or "MJPG").strip().upper().replace("MJPEG", "MJPG")

    def to_metadata(self) -> dict[str, str]:
        """Return the fields that are set, as entries for a calibration's `origin`."""
        size = self.size and "{}x{}".format(*self.size)
        metadata = {SIZE_KEY: size, RATE_KEY: self.rate, PIXEL_FORMAT_KEY: self.pixel_format}
        return {key: str(value) for key, value in metadata.items() if value}

    def fill_from_metadata(self, metadata: Mapping[str, str]) -> "CaptureMode":
        """Return a copy whose unset fields come from the output of `to_metadata`. Unparsable entries are ignored."""
        size, rate = self.size, self.rate
        with suppress(KeyError, ValueError):
            width, height = map(int, metadata[SIZE_KEY].split("x"))
            size = size or (width, height)
        with suppress(KeyError, ValueError):
            rate = rate or float(metadata[RATE_KEY])
        return CaptureMode(size, rate, self.pixel_format or metadata.get(PIXEL_FORMAT_KEY))


def build_csi_pipeline(address: Address, mode: CaptureMode) -> str:
    """Return the GStreamer pipeline that delivers BGR images from a Jetson's CSI camera."""
    width, height = mode.size or DEFAULT_CSI_SIZE
    return (
        f"nvarguscamerasrc sensor-id={address.target.removeprefix('csi://')} ! "
        f"video/x-raw(memory:NVMM),width={width},height={height},format=NV12,"
        f"framerate={round(mode.rate or DEFAULT_FRAME_RATE)}/1 ! "
        "nvvidconv ! video/x-raw,format=BGRx ! videoconvert ! video/x-raw,format=BGR ! "
        "appsink max-buffers=1 drop=true sync=false"
    )


def _select_pixel_format(address: Address, requested: str | None) -> str:
    offered_formats = devices.require_camera(address).pixel_formats
    supported = filter_supported_formats(offered_formats)
    if requested is None or requested in supported:
        return requested or supported[0]
    cause = "cannot be converted to an image" if requested in offered_formats else f"is not offered by camera {address}"
    raise SetupError(f"Pixel format {requested} {cause}. Set --pixel-format to one of {', '.join(supported)}.")


def _set_rate(capture: cv2.VideoCapture, address: Address, rate: float | None) -> None:
    """Set the rate even if `rate` is None: OpenCV would keep the maximum rate of the mode that it opened first."""
    # OpenCV skips a request equal to the denominator of the current frame interval, such as 25 at 2/25 s.
    if sys.platform == "linux":
        capture.set(cv2.CAP_PROP_FPS, _UNSUPPORTED_RATE)
    capture.set(cv2.CAP_PROP_FPS, max(rate or DEFAULT_FRAME_RATE, 1))
    actual_rate = capture.get(cv2.CAP_PROP_FPS)
    if rate and actual_rate > 0 and not math.isclose(actual_rate, rate, rel_tol=_RATE_TOLERANCE):
        logger.warning(
            f"Camera {address} runs at {actual_rate:g} frames/s, as it does not offer {rate:g} in this mode."
        )


def _open_device(address: Address, mode: CaptureMode) -> tuple[cv2.VideoCapture, Decoder | None]:
    """Open a device with the pixel format, the size and the frame rate of `mode`.

    Returns:
        The capture, and the decoder for its raw buffers, or None if OpenCV converts them to images.

    Raises:
        SetupError: The device is missing or busy, or does not support the pixel format.
    """
    pixel_format = mode.pixel_format and mode.fourcc
    decoder = None
    if sys.platform == "linux":
        pixel_format = _select_pixel_format(address, pixel_format)
        decoder = DECODERS[pixel_format]
        capture = cv2.VideoCapture(str(devices.get_device_path(address.target).resolve()), cv2.CAP_V4L2)
    else:
        capture = cv2.VideoCapture(int(address.target) if address.target.isdigit() else address.target)
    if not capture.isOpened():
        raise SetupError(f"Camera {address} is in use, or gives no video. Stop any other program that reads it.")
    # The order matters: the format determines the sizes, and both determine the rates.
    capture.set(cv2.CAP_PROP_FOURCC, fourcc := cv2.VideoWriter.fourcc(*(pixel_format or "MJPG").ljust(4)))
    if mode.size:
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, mode.size[0])
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, mode.size[1])
    if pixel_format and capture.get(cv2.CAP_PROP_FOURCC) != fourcc:
        capture.release()
        raise SetupError(
            f"Camera {address} rejects pixel format {pixel_format} at this size. "
            "`v4l2-ctl --list-formats-ext` lists its modes."
        )
    _set_rate(capture, address, mode.rate)
    if decoder:
        capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
    return capture, decoder


def _open_capture(address: Address, mode: CaptureMode) -> tuple[cv2.VideoCapture, Decoder | None]:
    # FFmpeg and OpenCV would log the URL with its password, and a warning for each attempt to reopen.
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # it is cv2.setLogLevel in JetPack 6's OpenCV 4.8
    if address.kind == AddressKind.DEVICE:
        return _open_device(address, mode)
    if address.kind == AddressKind.NETWORK:
        timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, OPEN_TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, READ_TIMEOUT_MS]
        # Each additional decoder thread adds one frame of latency.
        capture = cv2.VideoCapture(address.target, cv2.CAP_FFMPEG, [*timeouts, cv2.CAP_PROP_N_THREADS, 1])
        hint = "Check its address and login, and that it is powered on."
    elif not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        raise SetupError(
            f"Camera {address} needs GStreamer, which this OpenCV lacks, as pip's always does. Uninstall it, and use "
            "the system's or JetPack's in an environment made with --system-site-packages."
        )
    else:
        pipeline = build_csi_pipeline(address, mode) if address.kind == AddressKind.CSI else address.target
        # In OpenCV 4.8, open parameters and `set` stop the pipeline, so `capture_frames` applies the timeout.
        capture = cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER)
        hint = "Check that gst-launch-1.0 can run it, at this size and rate."
    if not capture.isOpened():
        raise SetupError(f"Cannot open camera {address}. {hint}")
    return capture, None


def _retrieve_image(capture: cv2.VideoCapture, address: Address, decoder: Decoder | None) -> np.ndarray | None:
    is_read, image = capture.retrieve()
    if not is_read or image is None:
        return None
    width, height = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
    if decoder:
        return decoder(image.reshape(-1).view(np.uint8), (width, height))
    # An appsink also accepts JPEG and YUV, which OpenCV returns unconverted: NV12 looks like a taller gray image.
    if address.kind == AddressKind.PIPELINE and (
        image.shape[2:] == (2,) or (image.ndim == 2 and 0 < height != len(image))
    ):
        raise SetupError(
            f"Camera {address} delivers JPEG or YUV buffers, not images. "
            "End the pipeline with `videoconvert ! video/x-raw,format=BGR ! appsink`, after jpegdec for JPEG."
        )
    return image


def _read_frames(
    capture: cv2.VideoCapture, address: Address, decoder: Decoder | None
) -> Generator[tuple[float, np.ndarray] | None, None, None]:
    backlog_detector, start_time = BacklogDetector(), time.monotonic()
    try:
        while True:
            grab_time, grab_cpu_time = time.monotonic(), time.thread_time()
            if not capture.grab():
                break
            now = time.monotonic()
            timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 if address.kind == AddressKind.DEVICE else -math.inf
            # Most V4L2 drivers use CLOCK_MONOTONIC. A timestamp outside the streaming interval is on another clock.
            if start_time - CLOCK_TOLERANCE_SECONDS < timestamp < now + CLOCK_TOLERANCE_SECONDS:
                is_current = now - timestamp < STALE_SECONDS + STALE_PERIODS * (now - grab_time)
            else:
                blocked_seconds = now - grab_time - (time.thread_time() - grab_cpu_time)
                timestamp, is_current = now, backlog_detector.is_current(now, blocked_seconds)
            image = _retrieve_image(capture, address, decoder) if is_current else None
            yield None if image is None else (min(timestamp, now), image)
    finally:
        capture.release()


def capture_frames(address: Address, mode: CaptureMode) -> Iterator[tuple[float, np.ndarray] | None]:
    """Yield (time.monotonic() timestamp, image), or None for a stale or corrupt frame, until the camera fails.

    Raises:
        SetupError: The camera cannot be opened, sends no frame, or sends buffers that are not images.
    """
    capture, decoder = _open_capture(address, mode)
    frames = _read_frames(capture, address, decoder)
    if address.kind in (AddressKind.CSI, AddressKind.PIPELINE):
        frames = iterate_with_timeout(frames, OPEN_TIMEOUT_MS / 1000, READ_TIMEOUT_MS / 1000)
    has_received_frame = False
    with closing(frames):
        for frame in frames:
            has_received_frame = True
            yield frame
    if not has_received_frame:
        raise SetupError(
            f"Camera {address} opens, but sends no frames. "
            + (USB_BANDWIDTH_HINT if address.kind == AddressKind.DEVICE else "Check that it is streaming.")
        )
