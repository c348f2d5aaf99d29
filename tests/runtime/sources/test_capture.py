"""Decoding and GStreamer handling. pip's OpenCV has no GStreamer, so a fake replaces its capture here."""

import threading

import cv2
import numpy as np
import pytest

from densedisp_edge import DdeError
from densedisp_edge.runtime.sources import capture
from densedisp_edge.runtime.sources.addresses import parse_address
from densedisp_edge.runtime.sources.capture import CaptureMode, capture_frames
from densedisp_edge.runtime.sources.pixel_formats import DECODERS

WIDTH, HEIGHT = 64, 48
FRAME_COUNT = 20


class StallingPipeline:
    """Delivers FRAME_COUNT frames, then blocks in `grab`. It accepts no open parameter, and has no `set`."""

    def __init__(self):
        self.shape, self.grab_count = (HEIGHT, WIDTH, 3), 0
        self.unblocked, self.released = threading.Event(), threading.Event()

    def open(self, _pipeline, _backend):
        return self

    def isOpened(self):
        return True

    def get(self, property_id):
        return {cv2.CAP_PROP_FRAME_WIDTH: WIDTH, cv2.CAP_PROP_FRAME_HEIGHT: HEIGHT}[property_id]

    def grab(self):
        self.grab_count += 1
        self.unblocked.wait(0.01 if self.grab_count <= FRAME_COUNT else 30)
        return True  # as OpenCV does after its own timeout

    def retrieve(self):
        return True, np.zeros(self.shape, np.uint8)

    def release(self):
        self.released.set()


@pytest.fixture
def pipeline(monkeypatch):
    pipeline = StallingPipeline()
    monkeypatch.setattr(cv2, "VideoCapture", pipeline.open)
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: True)
    yield pipeline
    pipeline.unblocked.set()


@pytest.mark.parametrize("source", ["csi://0", "videotestsrc ! appsink"])
def test_stalled_pipeline_times_out_and_is_released(pipeline, monkeypatch, source):
    monkeypatch.setattr(capture, "READ_TIMEOUT_MS", 1000)
    frames = list(capture_frames(parse_address(source), CaptureMode()))
    assert len(frames) == FRAME_COUNT
    assert any(frames)
    assert not pipeline.released.is_set()  # releasing during `grab` would free memory that is in use
    pipeline.unblocked.set()
    assert pipeline.released.wait(10)


def test_close_releases_pipeline(pipeline):
    frames = capture_frames(parse_address("csi://0"), CaptureMode())
    next(frames)
    frames.close()
    assert pipeline.released.is_set()


@pytest.mark.parametrize(
    "shape", [(HEIGHT * 3 // 2, WIDTH), (HEIGHT, WIDTH, 2), (1, 900)], ids=["NV12", "YUY2", "JPEG"]
)
def test_unconverted_pipeline_is_rejected(pipeline, shape):
    pipeline.shape = shape
    with pytest.raises(DdeError, match="videoconvert"):
        list(capture_frames(parse_address("v4l2src ! appsink"), CaptureMode()))


def test_corrupt_mjpg_frame_is_dropped():
    image = np.full((HEIGHT, WIDTH, 3), (40, 120, 200), np.uint8)
    buffer = cv2.imencode(".jpg", image)[1].reshape(-1)
    np.testing.assert_allclose(DECODERS["MJPG"](buffer, (WIDTH, HEIGHT)), image, atol=3)
    for corrupt_buffer in (buffer[:0], buffer[:100], buffer[:-20], buffer[200:]):
        assert DECODERS["MJPG"](corrupt_buffer, (WIDTH, HEIGHT)) is None
