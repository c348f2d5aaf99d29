"""Modes, pixel formats and timestamps of one camera."""

import time
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from densedisp_edge import DdeError
from densedisp_edge.runtime.sources import devices
from densedisp_edge.runtime.sources.addresses import parse_address
from densedisp_edge.runtime.sources.capture import CaptureMode, capture_frames
from densedisp_edge.runtime.sources.pixel_formats import DECODERS

SIZE = (320, 180)
# The default pattern's eight bars at 75% intensity: white, yellow, cyan, green, magenta, red, blue, black.
BARS_BGR = 191 * np.array([[1, 1, 1], [0, 1, 1], [1, 1, 0], [0, 1, 0], [1, 0, 1], [0, 0, 1], [1, 0, 0], [0, 0, 0]])
GRAY_BIT_DEPTHS = {"GREY": 8, "Y10": 10, "Y12": 12, "Y16": 16}
FORMATS_MISSING_FROM_VIVID = {"MJPG", "JPEG", "411P", "S910"}


def open_frames(camera, mode):
    return closing(capture_frames(parse_address(camera.get_path()), mode))


def read_image(camera, mode):
    with open_frames(camera, mode) as frames:
        return next(filter(None, islice(frames, 200)))[1]


def sample_bars(image):
    return image[-10, SIZE[0] // 16 :: SIZE[0] // 8].astype(float)


def test_only_capture_nodes_are_listed(vivid):
    cameras = vivid.left, vivid.right, vivid.multiplanar
    assert devices.list_cameras() == {camera.get_path(): f"{camera.name}-vid-cap" for camera in cameras}


@pytest.mark.parametrize("camera_name", ["left", "multiplanar"])
def test_color_formats_decode_to_pattern(vivid, camera_name):
    for pixel_format in sorted(DECODERS.keys() - GRAY_BIT_DEPTHS.keys() - FORMATS_MISSING_FROM_VIVID):
        image = read_image(getattr(vivid, camera_name), CaptureMode(SIZE, None, pixel_format))
        np.testing.assert_allclose(sample_bars(image), BARS_BGR, atol=12, err_msg=pixel_format)


@pytest.mark.parametrize("camera_name", ["left", "multiplanar"])
def test_gray_formats_keep_bit_depth(vivid, camera_name):
    expected = BARS_BGR @ [0.0722, 0.7152, 0.2126] / 255  # Rec. 709 luma
    for pixel_format, bit_depth in GRAY_BIT_DEPTHS.items():
        image = read_image(getattr(vivid, camera_name), CaptureMode(SIZE, None, pixel_format))
        levels = sample_bars(image).reshape(8, -1)[:, 0] / (2**bit_depth - 1)
        np.testing.assert_allclose(levels, expected, atol=0.01, err_msg=pixel_format)


def test_unusable_format_error_lists_alternatives(vivid):
    for pixel_format, cause in {"RGGB": "cannot be converted", "RG10": "cannot be converted", "MJPG": "is not"}.items():
        with pytest.raises(DdeError, match=f"{pixel_format} {cause}.* one of .*YUYV"):
            read_image(vivid.left, CaptureMode(SIZE, None, pixel_format))


@pytest.mark.parametrize(
    ("size", "rate", "expected_rate"),
    [
        ((320, 180), None, 30),  # OpenCV first opens 640x480, whose maximum is 25
        ((320, 180), 60, 60),
        ((640, 360), 12.5, 12.5),
        ((1280, 720), 30, 12.5),
    ],
)
def test_driver_receives_size_and_rate(vivid, caplog, size, rate, expected_rate):
    with open_frames(vivid.left, CaptureMode(size, rate, "GREY")) as frames:
        next(frames)
        report = vivid.left.run_v4l2_ctl("--get-fmt-video", "--get-parm")
    assert "{}/{}".format(*size) in report
    assert f"Frames per second: {expected_rate:.3f}" in report
    assert (f"runs at {expected_rate} frames/s" in caplog.text) == (rate not in (None, expected_rate))


def test_busy_camera_is_reported(vivid):
    with open_frames(vivid.left, CaptureMode(SIZE)) as frames:
        next(frames)
        with pytest.raises(DdeError, match="in use"):
            read_image(vivid.left, CaptureMode(SIZE))
        assert vivid.left.get_path() in devices.list_cameras()


def test_driver_timestamps_are_used_and_stale_buffers_dropped(vivid):
    vivid.left.set_controls(timestamp_source=1)  # start of exposure
    with open_frames(vivid.left, CaptureMode(SIZE, 10)) as frames:

        def read_queued_frame():
            """Return whether the frame's timestamp precedes the read call, which an arrival time never does."""
            time.sleep(0.12)
            requested_at = time.monotonic()
            return (frame := next(frames)) and frame[0] < requested_at

        assert any(read_queued_frame() for _ in range(30))
        time.sleep(2)
        resumed_at = time.monotonic()
        assert next(frames) is None
        assert next(filter(None, frames))[0] > resumed_at - 1


@pytest.mark.parametrize("controls", [{"timestamp_source": 0}, {"wrap_timestamp": 2}], ids=["ahead", "other_clock"])
def test_timestamps_stay_on_monotonic_clock(vivid, controls):
    """vivid stamps the end of a frame before that time, and wrap_timestamp offsets its clock by decades."""
    vivid.left.set_controls(**controls)
    started_at = time.monotonic()
    with open_frames(vivid.left, CaptureMode(SIZE, 10)) as frames:
        for _ in range(3):
            timestamp, _ = next(filter(None, islice(frames, 100)))
            assert started_at < timestamp <= time.monotonic()
