"""`dde run` and `dde calibrate` on data sets' layouts, EXIF tags and file names that are not UTF-8."""

import os

import numpy as np
import pytest
import yaml
from PIL import Image

from densedisp_edge import Calibration, Stream
from densedisp_edge.data.disparity_files import read_disparity
from densedisp_edge.data.images import read_raw_image, write_image
from rendered_rig import BASELINE_M, RenderedRig


def write_rotated_jpeg(path, image, orientation):
    """Store `image` so that the EXIF `orientation`, 3 or 6, restores it."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.rot90(image, {3: 2, 6: 1}[orientation])).save(path, exif=exif, quality=95)


def test_calibrate_and_run_handle_exif_and_latin_1_names(dde, start_dde, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8:strict")  # as in any UTF-8 locale but C.UTF-8
    rig, prefix = RenderedRig("pinhole"), os.fsdecode(b"cam\xe9ra")
    for index, views in enumerate([*rig.render_targets(14), rig.render_wall(0.6)]):
        for side, view in zip("LR", views, strict=True):
            directory = tmp_path / ("boards" if index < 14 else "wall")
            write_rotated_jpeg(directory / f"{prefix}{side}{index}.jpg", view, 3 if index == 2 else 6)
    (tmp_path / f"boards/{prefix}R5.jpg").unlink()
    output = dde(f"calibrate boards --square 3cm --lens pinhole --out {prefix}.yaml")
    assert "EXIF orientation applied: rotate 90 degrees clockwise" in output
    assert "raL2.jpg: its EXIF orientation (rotate 180 degrees) differs" in output
    assert "raL5.jpg<td>it has no partner" in (tmp_path / f"{prefix}-report.html").read_text("utf-8")
    assert Calibration.load(tmp_path / f"{prefix}.yaml").baseline == pytest.approx(BASELINE_M, rel=0.01)

    process = start_dde(f"run wall --calib {prefix}.yaml --save depth,video --out {prefix}")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "rotate 90 degrees clockwise" in errors
    assert read_raw_image(tmp_path / prefix / f"{prefix}L14-depth.png")[180, 240] == pytest.approx(600, rel=0.02)


def test_euroc_sequence_provides_calibration_and_timestamps(dde, tmp_path, scene):
    timestamps = [1403715273262142976, 1403715273312143104]
    for index, view in enumerate((scene.left, scene.right)):
        directory, pose = tmp_path / f"sequence/mav0/cam{index}", np.eye(4)
        for timestamp in timestamps:
            write_image(directory / f"data/{timestamp}.png", view)
        pose[0, 3] = 0.1 * index
        sensor = {"T_BS": {"data": pose.ravel().tolist()}, "resolution": [203, 117], "intrinsics": [200, 200, 101, 58]}
        sensor |= {"distortion_model": "radial-tangential", "distortion_coefficients": [0, 0, 0, 0]}
        (directory / "sensor.yaml").write_text(yaml.safe_dump(sensor))
    dde("run sequence")
    depth_mm = read_raw_image(tmp_path / f"dde-out/{timestamps[1]}-depth.png")
    assert np.median((depth_mm * scene.disparity)[depth_mm > 0]) == pytest.approx(200 * 100, rel=0.03)
    stream = Stream(tmp_path / "sequence/mav0")
    assert [result.captured_at for result in stream] == [timestamp / 10**9 for timestamp in timestamps]
    assert stream.source.frame_rate == pytest.approx(20, rel=1e-4)


def test_real_euroc_gives_depth(dde, tmp_path, real_data):
    dde(f"run {real_data}/sequences/euroc --frames 1")
    depth_mm = read_raw_image(tmp_path / "dde-out/1403715273262142976-depth.png")
    assert (depth_mm > 0).mean() > 0.7
    assert 1500 < np.median(depth_mm) < 3000


def test_real_names_with_device_numbers_are_paired(dde, tmp_path, real_data):
    dde(f"run {real_data}/user_files/pair-names-a/left {real_data}/user_files/pair-names-a/right")
    medians = [np.nanmedian(read_disparity(path)) for path in tmp_path.glob("dde-out/*.pfm")]
    assert medians == pytest.approx([6, 6], abs=0.2)
