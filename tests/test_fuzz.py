"""On seeded mutations of a valid sample, each parser returns a result or raises DdeError."""

import io
import json
import os
import random
import re
import struct
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

from densedisp_edge import Calibration, DdeError
from densedisp_edge.cli import options
from densedisp_edge.data.disparity_files import read_disparity
from densedisp_edge.data.images import read_image
from densedisp_edge.genotype import parse_genotype
from densedisp_edge.graph.model_file import Model
from densedisp_edge.graph.model_lookup import SHIPPED_MODEL_DIRECTORY
from densedisp_edge.graph.shape_inference import GraphPlan
from densedisp_edge.runtime.profiling.regression import Baseline
from densedisp_edge.runtime.remote import device_store
from densedisp_edge.runtime.sources import addresses, camera_store, recording
from densedisp_edge.units import parse_meters, parse_milliseconds, parse_size

RELEASED = Path(__file__).with_name("released")
ROUND_COUNT = int(os.environ.get("DDE_FUZZ_ROUNDS", 60))
REPLACEMENT_TOKENS = [
    b"",
    b"0",
    b"-1",
    b"1e999",
    b"nan",
    b"9" * 30,
    b"null",
    b"[]",
    b"{}",
    b'"',
    b"true",
    b"\xff",
    b"\0",
    b"[[1]]",
    b"1.5",
]


def mutate_bytes(content, rng):
    for _ in range(rng.randint(1, 3)):
        tokens = [match.span() for match in re.finditer(rb"[-\w.]+", content[:5000])] or [(0, 0)]
        start, stop = rng.choice(tokens) if rng.random() < 0.7 else [rng.randint(0, len(content))] * 2
        stop += rng.choice([0, 0, 0, 0, 1, 40])
        other_token = content[slice(*rng.choice(tokens))]
        content = (
            content[:start]
            + rng.choice([*REPLACEMENT_TOKENS, other_token, other_token, rng.randbytes(1)])
            + content[stop:]
        )
    return content


def fuzz_file(path, read):
    original, rng = path.read_bytes(), random.Random(path.name)
    read(path)
    for _ in range(ROUND_COUNT):
        path.write_bytes(mutate_bytes(original, rng))
        with suppress(DdeError):
            read(path)


def copy_file(source, directory):
    (path := directory / source.name).write_bytes(source.read_bytes())
    return path


@pytest.mark.parametrize(
    ("name", "file_format"), [("rig.yaml", "dde"), ("cv.yml", "opencv"), ("cv.xml", "opencv"), ("ros", "ros")]
)
def test_fuzz_written_calibrations(tmp_path, name, file_format):
    Calibration.load(RELEASED / "recording-0.3.0" / "rig.yaml").save(path := tmp_path / name, file_format)
    fuzz_file(path / "right.yaml" if file_format == "ros" else path, lambda _: Calibration.load(path, unit="m"))


@pytest.mark.parametrize(
    "pattern", ["kalibr/cam*", "kitti/calib*", "kitti/object*", "middlebury/*Q*/calib.txt", "zed/*"]
)
def test_fuzz_third_party_calibrations(real_data, tmp_path, pattern):
    fuzz_file(copy_file(min(real_data.glob(f"calib_files/{pattern}")), tmp_path), Calibration.load)


@pytest.mark.parametrize("name", ["a.pfm", "a.npy", "a.png", "a.jpg"])
def test_fuzz_disparity_maps_and_images(tmp_path, name):
    path, values = tmp_path / name, np.arange(48, dtype=np.float32).reshape(6, 8)
    if name == "a.npy":
        np.save(path, values)
    else:
        cv2.imwrite(str(path), values.astype("f4" if name == "a.pfm" else "u1"))
    fuzz_file(path, read_disparity if name in ("a.pfm", "a.npy") else read_image)


def test_fuzz_models(tmp_path):
    fuzz_file(
        copy_file(SHIPPED_MODEL_DIRECTORY / "fast" / "genotype.json", tmp_path),
        lambda path: parse_genotype(path.read_bytes()),
    )
    original, rng = (SHIPPED_MODEL_DIRECTORY / "fast" / "model.onnx").read_bytes(), random.Random(0)
    for _ in range(ROUND_COUNT):
        content = bytearray(original)
        content[rng.choice([rng.randrange(6000), -rng.randrange(1, 9000)])] = rng.randrange(256)
        with suppress(DdeError):
            assert GraphPlan(Model.parse(bytes(content), "model.onnx"), (32, 48, 3), 16).parts


def test_fuzz_settings_reports_and_recordings(tmp_path, isolated_user_directories):
    device_store.save_device(device_store.Device("pi", "me@pi.local", 22))
    fuzz_file(device_store.DEVICE_STORE.get_path("pi"), lambda _: device_store.load_device("pi"))
    camera_store.save_camera("left", addresses.parse_address("rtsp://127.0.0.1/left"))
    fuzz_file(camera_store.CAMERA_STORE.get_path("left"), lambda _: camera_store.load_camera("left"))
    report = json.loads((RELEASED / "0.5.0/profile.json").read_bytes())
    report["runs"] = [{key: value for key, value in run.items() if len(str(value)) < 200} for run in report["runs"]]
    (path := tmp_path / "report.json").write_text(json.dumps(report))
    fuzz_file(path, Baseline)
    for view in recording.VIEW_DIRECTORIES:
        (tmp_path / view).symlink_to(RELEASED / "recording-0.3.0" / view)
    fuzz_file(
        copy_file(RELEASED / "recording-0.3.0" / "times.csv", tmp_path),
        lambda _: list(recording.read_recording(tmp_path)),
    )


@pytest.mark.parametrize(
    ("original", "parse"),
    [
        (b"640x480", parse_size),
        (b"15.5ms", parse_milliseconds),
        (b"10%", options.parse_percent),
        (b"0.4m", parse_meters),
        (
            b"rtsp://me:pw@127.0.0.1:554/a,csi:1",
            lambda text: [*map(addresses.parse_address, addresses.split_sources(text))],
        ),
    ],
)
def test_fuzz_option_values(tmp_path, original, parse):
    (path := tmp_path / "option").write_bytes(original)
    fuzz_file(path, lambda _: parse(os.fsdecode(path.read_bytes().replace(b"\0", b""))))


def test_oversized_headers_are_rejected(dde, tmp_path):
    png = bytearray(cv2.imencode(".png", np.zeros((8, 8), np.uint8))[1])
    png[16:24] = struct.pack(">II", 30000, 30000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(png)
    assert "declares over 40 megapixels" in dde("run a.png b.png", fails=True)
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (9**9,) * 2}
    )
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)) + "M1: *a60\n"
    for name, content, read in (
        ("a.pfm", b"Pf\n999999999 999999999\n-1\n", read_disparity),
        ("a.npy", header.getvalue(), read_disparity),
        ("a.yaml", bomb.encode(), partial(Calibration.load, unit="m")),
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DdeError):
            read(tmp_path / name)
    model = Model.parse((SHIPPED_MODEL_DIRECTORY / "fast" / "model.onnx").read_bytes(), "model.onnx")
    model.proto.graph.initializer[0].dims[:] = [9**9] * 4
    with pytest.raises(DdeError, match="damaged"):
        GraphPlan(model, (32, 48, 3), 16)
