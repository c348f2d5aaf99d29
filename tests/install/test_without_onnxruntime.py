"""The base installation on Python 3.15. `make test-python315` installs it from a git URL and runs this file."""

import json
import platform
import re
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from densedisp_edge import Calibration, Stereo
from densedisp_edge.data.disparity_files import read_disparity
from densedisp_edge.data.images import read_raw_image, write_image
from kernel_assembly import run_and_get_assembly
from rendered_rig import BASELINE_M, RenderedRig


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, scene):
    """Run `dde run` on a procedural pair, and share the compiled kernels with the other tests."""
    directory = tmp_path_factory.mktemp("first-run")
    for view_name in ("left", "right"):
        write_image(directory / "pairs" / view_name / "0.png", getattr(scene, view_name))
    arguments = ["run", directory / "pairs/left", directory / "pairs/right", "--model", "fast", "--backend", "cpu"]
    _, assembly = run_and_get_assembly(sys.executable, [*arguments, "--out", directory / "out"], directory / "numba")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(directory / "numba"))
        yield directory, assembly


pytestmark = pytest.mark.usefixtures("first_run")


def compute_bad_fraction(disparity, truth):
    is_scored = np.isfinite(disparity) & np.isfinite(truth)
    assert is_scored.sum() > 0.5 * np.isfinite(truth).sum()
    return (np.abs(disparity - truth)[is_scored] > 3).mean()


def test_onnxruntime_and_torch_are_absent():
    assert (find_spec("onnxruntime"), find_spec("torch")) == (None, None)


def test_run_matches_ground_truth(first_run, scene):
    visible_truth = np.where(scene.visible, scene.disparity, np.nan)
    assert compute_bad_fraction(read_disparity(first_run[0] / "out/0-disparity.pfm"), visible_truth) < 0.1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="matches x86-64 instructions")
def test_kernels_are_vectorized(first_run):
    assert re.search(r"vpminsw\s.*%[yz]mm", first_run[1]["sweep"])
    assert re.search(r"vfmadd\d+ps\s.*%[yz]mm", first_run[1]["run_bands"])


def test_run_on_kitti(dde, tmp_path, real_data):
    directory = real_data.absolute() / "kitti2015/training"
    dde(f"run '{directory}/image_2' '{directory}/image_3' --model fast --save disparity")
    bad_fractions = [
        compute_bad_fraction(read_disparity(tmp_path / f"dde-out/{path.stem}-disparity.pfm"), read_disparity(path))
        for path in (directory / "disp_noc_0").iterdir()
    ]
    assert np.mean(bad_fractions) < 0.03


def test_run_on_euroc(dde, tmp_path, real_data):
    directory = real_data.absolute() / "sequences/euroc"
    dde(f"run '{directory}' --model fast --save depth")
    depths_mm = np.array([read_raw_image(path) for path in (tmp_path / "dde-out").glob("*-depth.png")])
    assert len(depths_mm) == len(list(directory.glob("mav0/cam0/data/*.png")))
    assert (depths_mm > 0).mean() > 0.5
    assert 1000 < np.median(depths_mm[depths_mm > 0]) < 6000  # an indoor scene


def test_calibrate_recovers_baseline(dde, tmp_path):
    for index, views in enumerate(RenderedRig("pinhole").render_targets(12)):
        for view_name, view in zip(("left", "right"), views, strict=True):
            write_image(tmp_path / view_name / f"{index}.png", view)
    dde("calibrate left right --board 9x6 --square 3cm")
    assert Calibration.load(tmp_path / "rig.yaml").baseline == pytest.approx(BASELINE_M, rel=0.01)


def test_profile_measures_latency(dde, tmp_path):
    dde("profile --model fast --size 160x120 --seconds 0.05")
    assert json.loads((tmp_path / "report.json").read_text())["runs"][0]["latency_ms"]["p50"] > 0


def test_doctor_reports_missing_onnxruntime(dde, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = dde("doctor")
    assert re.search(r"onnxruntime +absent +onnxruntime is not installed", output)
    assert re.search(r"CPU backend +ok .* reference evaluator", output)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_export_names_its_verifier(dde, tmp_path, first_run, precision):
    images = f"--images '{first_run[0]}/pairs'" if precision == "int8" else ""
    output = dde(f"export model.onnx --model fast --size 203x117 --precision {precision} {images}")
    assert "ONNX's reference evaluator agrees with our runtime" in output
    assert Stereo(tmp_path / "model.onnx").model.precision == precision
