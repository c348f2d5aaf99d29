"""The public API accepts each unambiguous spelling of an argument, and raises DdeError for any other value."""

from contextlib import suppress
from inspect import signature
from pathlib import Path

import numpy as np
import pytest

from densedisp_edge import Calibration, DdeError, Stereo, Stream
from densedisp_edge.data.images import write_image
from densedisp_edge.runtime.sources.addresses import AddressKind
from streams import write_video

FIELDS = {"size": (203, 117), "focal_px": 200.0, "centre_px": (100.0, 60.0), "baseline": 0.1}
RIG = Calibration(**FIELDS)
VALUES = [None, True, 0, -1, 1.5, np.nan, np.inf, 10**400, "", "x", "a\0", b"x", Path("x"), [], [1], ["a", "b"]]
VALUES += [[None, None], (1, 2, 3), {"a": 1}, object(), 1j]
ARRAYS = [np.zeros(2), np.zeros((2, 2)), np.array(1)]
STEREO_PARAMETERS = ("model", "calibration", "max_disparity", "backend", "threads")
STREAM_PARAMETERS = ("cameras", "min_depth", "size", "rate", "pixel_format", "max_skew", *STEREO_PARAMETERS)
CALLS = [
    *((Stream, {"cameras": "a.mp4", "model": "fast", "calibration": RIG}, name) for name in STREAM_PARAMETERS),
    *((Stereo, {"model": "fast"}, name) for name in STEREO_PARAMETERS),
    *((Calibration, FIELDS, name) for name in signature(Calibration).parameters),
    *(
        (lambda path="rig.yaml", **options: Calibration.load(path, **options), {}, name)
        for name in ("path", "unit", "size")
    ),
    *((RIG.save, {"path": "saved.yaml"}, name) for name in ("path", "format")),
    (RIG.at_size, {}, "size"),
]


@pytest.mark.parametrize(("function", "defaults", "name"), CALLS)
def test_invalid_argument_raises_dde_error(isolated_user_directories, tmp_path, monkeypatch, function, defaults, name):
    monkeypatch.chdir(tmp_path)
    RIG.save("rig.yaml")
    with pytest.raises(DdeError):
        function(**defaults | {name: object()})
    for value in VALUES + ARRAYS:
        with suppress(DdeError):
            function(**defaults | {name: value})


def test_calibration_accepts_list_and_units(tmp_path):
    RIG.save(tmp_path, "ros")
    assert Calibration.load([tmp_path / "left.yaml", str(tmp_path / "right.yaml")], size="203x117") == RIG
    assert Calibration(size=[203.0, 117], focal_px="200", centre_px=np.array([100, 60]), baseline="10cm") == RIG


@pytest.mark.parametrize("cameras", [0, np.int64(0), [0], Path("/dev/video0")])
def test_stream_accepts_device(cameras):
    assert [address.kind for address in Stream(cameras, "fast", backend="cpu").source.addresses] == [AddressKind.DEVICE]


def test_stream_accepts_paths_and_units(tmp_path, monkeypatch, scene):
    monkeypatch.chdir(tmp_path)
    write_video(video := Path("take 1, both.mkv"), [np.hstack([scene.left, scene.right])[:116]] * 3)
    Calibration(**FIELDS | {"size": (203, 116)}).save("rig.yaml")
    with Stream(video, "fast", calibration="rig.yaml", min_depth="0.4m", max_skew="5ms", backend="cpu") as stream:
        assert np.isfinite(next(stream).depth).any()
        assert stream.stereo.max_disparity == 64
        assert stream.source.synchronizer.max_skew == 0.005


@pytest.mark.parametrize("cameras", [Path("take"), "take/left,take/right", ["take/left", Path("take/right")]])
def test_stream_pairs_image_directories(tmp_path, monkeypatch, caplog, scene, cameras):
    monkeypatch.chdir(tmp_path)
    for name in ("left/10.000.png", "left/10.050.png", "left/10.100.png", "right/10.002.png", "right/10.101.png"):
        write_image(tmp_path / "take" / name, scene.left if name.startswith("left") else scene.right)
    assert [result.frame.name for result in Stream(cameras, "fast", backend="cpu")] == ["10.000", "10.100"]
    assert "Skipped take/left/10.050.png: it has no partner" in caplog.text
