"""Device layouts that vivid cannot produce, on a generated /sys and /dev. tests/v4l2 runs the real ioctls."""

from pathlib import Path

import pytest

from densedisp_edge import DdeError
from densedisp_edge.runtime.sources import devices, v4l2
from densedisp_edge.runtime.sources.addresses import parse_address
from densedisp_edge.runtime.sources.capture import CaptureMode, capture_frames
from densedisp_edge.runtime.sources.v4l2 import CaptureNode

WEBCAM = CaptureNode("uvcvideo", ("YUYV", "MJPG"))
CSI_BAYER = CaptureNode("tegra-video", ("RG10",))
CSI_YUV = CaptureNode("tegra-video", ("UYVY", "NV16"))
DEPTH_SENSOR = CaptureNode("uvcvideo", ("Z16",))
METADATA = None


@pytest.fixture
def create_nodes(tmp_path, monkeypatch):
    def create_nodes(*nodes):
        def query_capture_node(path):
            if isinstance(node := nodes[int(path.name.removeprefix("video"))], OSError):
                raise node
            return node

        for index in range(len(nodes)):
            (entry := tmp_path / f"sys/class/video4linux/video{index}").mkdir(parents=True)
            (entry / "name").write_text(f"Camera {index}\n")
            (entry / "index").write_text(f"{index}\n")
        monkeypatch.setattr(v4l2, "query_capture_node", query_capture_node)

    return create_nodes


def test_list_cameras_returns_usable_sources(create_nodes, tmp_path):
    create_nodes(WEBCAM, METADATA, CSI_BAYER, CSI_BAYER, CSI_YUV, DEPTH_SENSOR, FileNotFoundError())
    assert devices.list_cameras(tmp_path) == {
        "/dev/video0": "Camera 0",
        "csi://0": "Camera 2",
        "csi://1": "Camera 3",
        "/dev/video4": "Camera 4",
    }


def test_describe_cameras_reports_denied_permission(create_nodes, tmp_path):
    create_nodes(PermissionError())
    assert "/dev/video0 (permission denied: join the group video)" in devices.describe_cameras(tmp_path)


@pytest.mark.parametrize(
    ("node", "pixel_format", "message"),
    [
        (CSI_BAYER, None, "RG10.*csi://N"),
        (CSI_BAYER, "RG10", "RG10.*csi://N"),
        (DEPTH_SENSOR, None, "Z16.*another node"),
        (CaptureNode("uvcvideo", ("GREY", "Y8I")), "y8i", "Y8I cannot be converted.* one of GREY"),
        (METADATA, None, "not a video capture node"),
        (PermissionError(), None, "group video"),
    ],
)
def test_unusable_node_is_rejected_with_hint(create_nodes, monkeypatch, node, pixel_format, message):
    create_nodes(node)
    monkeypatch.setattr(devices, "describe_cameras", str)
    monkeypatch.setattr(devices.os, "access", lambda *_: True)
    with pytest.raises(DdeError, match=message):
        list(capture_frames(parse_address("0"), CaptureMode(pixel_format=pixel_format)))


def test_persistent_path_identifies_port(tmp_path):
    (tmp_path / "dev/v4l/by-path").mkdir(parents=True)
    for index in range(4):
        (tmp_path / f"dev/v4l/by-path/usb-{index // 2}-index{index % 2}").symlink_to(f"../../video{index}")
    for target in ("2", "/dev/video2"):
        assert devices.find_persistent_path(target, tmp_path).name == "usb-1-index0"


def test_non_video_device_is_not_capture_node():
    assert v4l2.query_capture_node(Path("/dev/null")) is None
