"""Two cameras that fail and reconnect."""

import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from densedisp_edge import DdeError
from densedisp_edge.runtime.sources import camera_store
from densedisp_edge.runtime.sources.cameras import CameraSource
from densedisp_edge.runtime.sources.capture import CaptureMode
from servers import wait_until

MODE = CaptureMode((320, 180), 10, "GREY")
TIMEOUT_SECONDS = 30


@contextmanager
def start_cameras(vivid, mode=MODE):
    addresses = camera_store.resolve_cameras([vivid.left.get_path(), vivid.right.get_path()])
    with CameraSource(addresses, mode, None) as cameras:
        yield cameras, iter(cameras)


def read_new_frame(cameras, frames):
    requested_at = time.monotonic()
    wait_until(lambda: not cameras.get_statistics().warnings, TIMEOUT_SECONDS)
    return next(frame for frame in frames if frame.timestamp > requested_at)


def test_unsupported_size_is_rejected(vivid):
    with pytest.raises(DdeError, match="gives 320x180, not 300x200"), start_cameras(vivid, CaptureMode((300, 200))):
        pass


def test_streaming_error_reopens_camera(vivid):
    with start_cameras(vivid) as (cameras, frames):
        first_frame = read_new_frame(cameras, frames)
        vivid.left.set_controls(inject_fatal_streaming_error=1)
        time.sleep(0.2)  # for the frame that was already dequeued
        assert read_new_frame(cameras, frames).size == first_frame.size


def test_reconnected_cameras_keep_their_order(vivid, caplog):
    def connect_cameras():
        vivid.right.set_controls(horizontal_flip=1)  # its white bar is on the right
        vivid.left.create_port_link()
        vivid.right.create_port_link()

    connect_cameras()
    old_left_path = vivid.left.get_path()
    with start_cameras(vivid) as (cameras, frames), ExitStack() as stack:
        read_new_frame(cameras, frames)
        stack.enter_context(Path(old_left_path).open("rb"))  # an open descriptor keeps the old number allocated
        vivid.unbind()
        wait_until(lambda: len(cameras.get_statistics().warnings) == 2, TIMEOUT_SECONDS)
        vivid.bind()
        assert vivid.left.get_path() != old_left_path
        connect_cameras()
        frame = read_new_frame(cameras, frames)
        assert frame.first[-1, 0, 0] > 150 > 50 > frame.second[-1, 0, 0]
        assert f"Camera {old_left_path} is back." in caplog.messages
