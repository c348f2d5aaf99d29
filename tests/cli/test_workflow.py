"""Whole workflows through the command line: search, train, export, run and evaluate."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from skimage.data import stereo_motorcycle
from typer.testing import CliRunner

from densedisp_edge import DdeError, Stereo
from densedisp_edge.cli import app
from densedisp_edge.data.images import read_raw_image
from densedisp_edge.genotype import EdgeGenotype, MrfGenes, serialize_genotype
from densedisp_edge.runtime.profiling.latency import Latency
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.system_info import read_system_info

SEARCH = "search --size 160x96 --max-disparity 64 --trial-steps 3 --final-steps 3 --data data --backend cpu"


@pytest.fixture
def run_dde(tmp_path, monkeypatch, isolated_user_directories):
    """Like the `dde` fixture, but in this process, which imports torch only once.

    Latency is simulated in proportion to the size of the graph. test_demo.py and test_remote.py measure it for real.
    """

    def simulate_latency(_device, model, *_):
        median_ms = len(model) / 1e4
        return Latency(median_ms, 1.1 * median_ms, 40, True, "cpu", 2, read_system_info().power_mode, None, None)

    def run(arguments, *, fails=False):
        result = CliRunner().invoke(app, arguments, catch_exceptions=fails)
        if not fails:
            assert result.exit_code == 0, result.output
            return result.stdout
        assert isinstance(result.exception, DdeError), result.exception
        assert "\n" not in str(result.exception)
        return str(result.exception)

    monkeypatch.setattr(Device, "measure_latency", simulate_latency)
    monkeypatch.chdir(tmp_path)
    return run


def test_exported_model_runs_in_onnxruntime(dde, tmp_path):
    assert "balanced, the shipped default" in dde("export model.onnx", without=("torch",))
    left, right = (np.ascontiguousarray(view[..., ::-1]) for view in stereo_motorcycle()[:2])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    disparity, confidence = session.run(["disparity", "confidence"], {"left": left[None], "right": right[None]})
    expected = Stereo(tmp_path / "model.onnx", backend="cpu")(left, right)
    assert (np.abs(disparity[0] - expected.disparity) <= 0.5).mean() >= 0.99
    assert np.abs(confidence[0] - expected.confidence).mean() < 0.01


def test_search_resumes_exports_and_runs(dde, run_dde, tmp_path, pairs):
    assert "Trial 2" in run_dde(f"{SEARCH} --trials 2")
    assert "--overwrite" in run_dde(f"{SEARCH} --trials 3", fails=True)
    assert "seed was 0" in run_dde(f"{SEARCH} --seed 1 --overwrite", fails=True)
    resumed = run_dde(f"{SEARCH} --trials 3 --overwrite")
    assert "Trial 2" not in resumed
    assert "Trial 3" in resumed
    summary = json.loads((tmp_path / "dde-search/search.json").read_text())
    assert summary["pick"]["number"] == min(summary["trials"], key=lambda trial: trial["energy"])["number"]
    assert [trial["parent"] for trial in summary["trials"][:2]] == [None, 1]
    dde(summary["trials"][1]["export"].removeprefix("dde "), without=("torch",))
    assert (
        json.loads(serialize_genotype(Stereo(tmp_path / "trial2.onnx").model.genotype))
        == summary["trials"][1]["genotype"]
    )

    assert "is an input" in run_dde("export dde-search/model.onnx --overwrite", fails=True)
    assert "holds a search" in run_dde("train --out dde-search --overwrite", fails=True)
    assert "dde-search, the latest search" in run_dde("export model.onnx --size 203x117")
    exported = Stereo(tmp_path / "model.onnx")
    assert json.loads(serialize_genotype(exported.model.genotype)) == summary["pick"]["genotype"]
    assert exported.max_disparity == 64
    assert "2 pairs" in run_dde("run data/left data/right --model model.onnx --backend cpu")

    (pairs / "disparity/a.pfm").write_bytes((pairs / "disparity/b.pfm").read_bytes())
    assert "fingerprint" in run_dde(f"{SEARCH} --trials 4 --overwrite", fails=True)


def test_unreachable_budget_writes_report_without_model(run_dde, tmp_path, pairs):
    message = run_dde(f"{SEARCH} --trials 2 --max-latency 0.001ms", fails=True)
    trials = json.loads((tmp_path / "dde-search/search.json").read_text())["trials"]
    assert f"the nearest is trial {min(trials, key=lambda trial: trial['p95_ms'])['number']}" in message
    assert [trial["bad_percent"] for trial in trials] == [None, None]
    assert trials[1]["flops"] < trials[0]["flops"] / 2
    assert not (tmp_path / "dde-search/model.onnx").exists()
    assert "No final model" in (tmp_path / "dde-search/report.html").read_text()


def test_custom_mrf_genotype_trains_exports_and_runs(dde, run_dde, tmp_path, pairs):
    genotype = EdgeGenotype(mrf=MrfGenes("trwp", 2, 0.5, 8))
    (tmp_path / "genes.json").write_text(serialize_genotype(genotype))
    run_dde("train --genotype genes.json --data data --steps 3 --crop 100x50 --out trained")
    run_dde("export model.onnx --model trained --size 203x117")
    assert Stereo(tmp_path / "model.onnx").model.genotype == genotype
    assert "2 pairs" in dde("run data/left data/right --model model.onnx --backend cpu", without=("torch",))


def test_fine_tuned_model_evaluates(run_dde, tmp_path, pairs):
    run_dde("train --model balanced --data data --steps 3 --crop 100x50 --out tuned")
    assert sorted(path.name for path in (tmp_path / "tuned").iterdir()) == ["model.onnx", "weights.safetensors"]
    table = run_dde("eval --data data --model tuned --baseline sgbm --json scores.json --pictures errors")
    scores = json.loads((tmp_path / "scores.json").read_text())
    [data_set] = scores["sets"]
    mean = np.mean([pair["model"]["bad_percent"] for pair in data_set["pairs"]])
    assert f"{mean:.2f}%" in table
    assert scores["error_ratio"] == pytest.approx(mean / data_set["mean"]["sgbm"]["bad_percent"])
    assert scores["error_ratio"] < 1
    assert read_raw_image(tmp_path / "errors/b-errors.png").shape[1] > 2 * 203


@pytest.mark.parametrize("command", ["train", "search", "demo"])
def test_missing_extra_is_named(dde, command):
    assert "pip install '.[train]'" in dde(command, fails=True, without=("torch",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval --data .", "holds no stereo pairs"),
        ("train --data .", "holds no stereo pairs"),
        ("search --data .", "holds no stereo pairs"),
        ("search --device jetson", "dde device add jetson user@host"),
        ("search --scenario 2", "--space paper"),
        ("search --median", "--space paper"),
        ("search --max-latency=", "with its unit"),
        ("search --sampler grid", "got 'grid'"),
        ("search --flops-weight nan", "from 0 to 1000"),
        ("search --storage mysql://host/db", "postgresql://"),
        ("device add ../up me@host", "cannot name a device"),
        ("device add board -- -oProxyCommand=id", "not user@host"),
        ("device add board me@host:22", "--port"),
        ("device remove board", "No device is named board"),
        ("search --max-latency 15", "with its unit"),
        ("export model.pt", ".onnx or .engine"),
        ("export model.onnx --size 640", "not a size"),
        ("train --steps 0", "--steps"),
        ("search --space other", "--space must be one of edge, paper"),
        ("search --final-steps 0", "--final-steps"),
        ("search --study other", "requires --storage"),
    ],
)
def test_invalid_arguments_fail_without_output(run_dde, tmp_path, arguments, message):
    assert message in run_dde(arguments, fails=True)
    assert not list(tmp_path.iterdir())


def test_help_imports_no_heavy_module():
    code = "import sys, densedisp_edge.cli; print(*{'numpy', 'cv2', 'numba', 'onnx', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
