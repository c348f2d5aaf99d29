import os
import struct

import av
import cv2
import numpy as np
import pytest

from densedisp_edge.errors import InputError
from densedisp_edge.runtime.sources.files import VideoFileSource
from densedisp_edge.runtime.sources.video_reader import VideoReader

RATE, FRAME_COUNT = 20, 30
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (96, 256, 3), np.uint8), (3, 3), 0)


def encode_video(path, codec, indices=range(FRAME_COUNT)):
    """The brightness of each frame's top rows encodes its index."""
    with av.open(str(path), "w") as container:
        container.metadata["title"] = "TITLE"
        pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = container.add_stream(codec, RATE, width=128, height=96, pix_fmt=pixel_format, gop_size=10)
        for index in indices:
            image = TEXTURE[:, 3 * index : 3 * index + 128].copy()
            image[:16] = 8 * index
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def get_frame_index(image):
    return round(image[:8].mean() / 8)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mjpeg"), ("a.avi", "libx264"), ("a.mp4", "libx264"), ("a.ts", "mpeg2video")]
)
def test_frames_have_timestamps(tmp_path, name, codec):
    timestamps, images = zip(*VideoReader(encode_video(tmp_path / name, codec)).read_frames(), strict=True)
    assert list(map(get_frame_index, images)) == list(range(FRAME_COUNT))
    np.testing.assert_allclose(timestamps, np.arange(FRAME_COUNT) / RATE, atol=1e-6)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mjpeg"), ("a.mp4", "mpeg4"), ("a.ts", "libx264")])
def test_corrupt_frame_raises(tmp_path, name, codec):
    path = encode_video(tmp_path / name, codec)
    expected = [image for _, image in VideoReader(path).read_frames()]
    content = path.read_bytes()
    middle, length = len(content) // 2, len(content) // 12
    path.write_bytes(content[:middle] + bytes(length) + content[middle + length :])
    with pytest.raises(InputError, match=r"corrupt after \d+ frames"):
        for (_, image), intact in zip(VideoReader(path).read_frames(), expected, strict=True):
            np.testing.assert_array_equal(image, intact)


def test_truncated_video_logs_warning(tmp_path, caplog):
    content = (path := encode_video(tmp_path / "a.avi", "mjpeg")).read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    assert 10 < len(list(VideoReader(path).read_frames())) < FRAME_COUNT
    assert "cut short" in caplog.messages[0]


def test_lost_frame_does_not_shift_pairs(tmp_path, caplog):
    paths = [
        encode_video(tmp_path / f"{lost_index}.mkv", "mjpeg", [index for index in range(12) if index != lost_index])
        for lost_index in (3, 7)
    ]
    frames = list(VideoFileSource(paths))
    expected = [(index, index) for index in range(12) if index not in (3, 7)]
    assert [(get_frame_index(frame.first), get_frame_index(frame.second)) for frame in frames] == expected
    assert [frame.index for frame in frames] == [0, 1, 2, 3, 4, 5, 7, 8, 9, 10]
    assert caplog.messages == [
        f"Skipped the frame at 0.150 s of {paths[1]}: it has no partner.",
        f"Skipped the frame at 0.350 s of {paths[0]}: it has no partner.",
    ]


def test_latin_1_name_and_tag_are_read(tmp_path):
    content = encode_video(tmp_path / "a.avi", "mjpeg").read_bytes()
    (path := tmp_path / os.fsdecode(b"cam\xe9ra.avi")).write_bytes(content.replace(b"TITLE", b"\xe9t\xe9 1"))
    assert len(list(VideoReader(path).read_frames())) == FRAME_COUNT


def test_display_rotation_is_applied(tmp_path):
    _, stored = next(VideoReader(path := encode_video(tmp_path / "a.mp4", "mpeg4")).read_frames())
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(content)
    np.testing.assert_array_equal(next(VideoReader(path).read_frames())[1], cv2.rotate(stored, cv2.ROTATE_90_CLOCKWISE))
