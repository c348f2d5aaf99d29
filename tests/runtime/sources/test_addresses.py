import cv2
import pytest

from densedisp_edge import DdeError, Stream
from densedisp_edge.runtime.sources import camera_store
from densedisp_edge.runtime.sources.addresses import AddressKind, parse_address, split_sources

PIPELINE = "v4l2src device=/dev/video0 ! image/jpeg,width=640,height=480 ! jpegdec ! appsink drop=true"
SOURCES = {
    "0": AddressKind.DEVICE,
    "/dev/v4l/by-path/pci-0000:00:14.0-usb-0:1:1.0-video-index0": AddressKind.DEVICE,
    "csi://1": AddressKind.CSI,
    "rtsp://me:a,b!c@cam.local:554/one": AddressKind.NETWORK,
    "http://cam.local/?action=stream": AddressKind.NETWORK,
    "my left.mp4": AddressKind.FILE,
    PIPELINE: AddressKind.PIPELINE,
}


@pytest.mark.parametrize(("source", "kind"), SOURCES.items())
def test_source_is_parsed_alone_and_in_pair(source, kind):
    assert parse_address(source).kind == kind
    assert split_sources(source) == [source]
    for other_source in (source, "left", "2"):
        assert split_sources(f"{source},{other_source}") == [source, other_source]
        assert split_sources(f"{other_source}, {source}") == [other_source, source]


@pytest.mark.parametrize(
    "source",
    [
        "rtsp://me:s3cret@cam/one",
        "rtsp://me:p@s3cret/!#?@cam/one",
        "http://cam/video?user=me&pwd=s3cret",
        "http://cam/video?a=b@c&key=s3cret",
        "rtsp://cam/user=me&password=s3cret&channel=1.sdp",
        "rtsp://cam/user=me&passwd=s3cret",
        "rtsp://cam/user=me_password=s3cret_channel=1",
        'rtspsrc location=rtsp://cam user-pw="a s3cret" ! appsink',
        "rtspsrc location=rtsp://me:s3cret@cam ! appsink",
    ],
)
def test_address_hides_password(source):
    address = parse_address(source)
    assert str(address).startswith(source[:7])
    assert "s3cret" not in f"{address} {address!r} {address.redacted_target}"


@pytest.mark.parametrize(
    ("cameras", "message"),
    [
        ("0,/dev/video0", "one camera"),
        ("cam:81/video.cgi?pwd=s3cret", "^A source looks like a URL"),
        ("0,1,2", "3 sources"),
        ("0,", "empty source"),
        ("997,998", "not plugged in"),
        ("a.mp4,0", "two files or two cameras"),
        ("ftp://me:s3cret@cam", r"ftp://\*\*\*@cam"),
    ],
)
def test_invalid_source_raises(isolated_user_directories, cameras, message):
    with pytest.raises(DdeError, match=message):
        next(Stream(cameras, backend="cpu"))


def test_missing_gstreamer_is_reported():
    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        pytest.skip("this OpenCV has GStreamer")
    with pytest.raises(DdeError, match="needs GStreamer"):
        next(Stream("csi://0,csi://1", backend="cpu"))


def test_camera_directory_is_private(isolated_user_directories):
    camera_store.save_camera("left", parse_address("rtsp://me:s3cret@cam"))
    assert camera_store.CAMERA_STORE.directory.stat().st_mode & 0o077 == 0
    assert camera_store.resolve_cameras("left")[0].target == "rtsp://me:s3cret@cam"
