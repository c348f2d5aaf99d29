"""Every Python name, command and option in the README, docs and examples of release 0.5.0 still works."""

import inspect
import json
import time
from pathlib import Path

import numpy as np
import pytest
import typer.main

import densedisp_edge
from compatibility.stored_outputs import RELEASED, generate_pair, run_dde
from densedisp_edge import Calibration, DdeError, Result, Stereo, Stream, mrf
from densedisp_edge.cli import app

CAPTURE_OPTIONS = "--camera --size --fps --pixel-format --max-skew --view --view-host --view-port"
CALIBRATION_OPTIONS = "--calib --unit --calib-size"
REGRESSION_OPTIONS = "--budget --against --tolerance"
COMMAND_OPTIONS = {
    "": "--version",
    "run": f"{CAPTURE_OPTIONS} {CALIBRATION_OPTIONS} {REGRESSION_OPTIONS} --model --out --save --format --dense "
    "--max-disparity --min-depth --frames --backend --threads --profile --overwrite",
    "calibrate": f"{CAPTURE_OPTIONS} --board --square --marker --dictionary --lens --out --format --print-board "
    "--views --overwrite",
    "search": "--device --data --size --max-disparity --max-latency --trials --patience --trial-steps --final-steps "
    "--space --sampler --scenario --median --error-weight --latency-weight --flops-weight --out --storage --study "
    "--worker --seed --backend --threads --overwrite",
    "train": "--data --out --model --genotype --steps --batch --crop --max-disparity --learning-rate "
    "--procedural-share --textures --seed --device --overwrite",
    "export": "--model --size --max-disparity --precision --images --trtexec --device --overwrite",
    "profile": f"{CALIBRATION_OPTIONS} {REGRESSION_OPTIONS} --out --model --backend --precision --size "
    "--max-disparity --device --threads --seconds --overwrite",
    "doctor": "--device",
    "demo": "--out --trials --steps --overwrite",
    "eval": "--data --model --baseline --json --pictures --max-disparity --backend --threads --overwrite",
    "camera add": "--overwrite",
    "camera list": "",
    "camera remove": "",
    "device add": "--python --port --ssh-config --overwrite",
    "device list": "",
    "device remove": "",
    "plugin build": "--arch --out --overwrite",
}


@pytest.mark.parametrize("command_name", COMMAND_OPTIONS)
def test_command_has_documented_options(command_name):
    command = typer.main.get_command(app)
    for name in command_name.split():
        command = command.commands[name]
    options = {option for parameter in command.params for option in parameter.opts}
    assert set(COMMAND_OPTIONS[command_name].split()) - options == set()


def test_run_writes_documented_files(workspace):
    run_dde(
        "run pairs/left pairs/right --model fast --backend cpu --threads 2 --calib rectified.yaml --min-depth 0.3m "
        "--save picture,disparity,confidence,depth,points,video,raw --format png --dense --out results"
    )
    assert {path.name for path in Path("results").iterdir()} == {
        *(f"0-{kind}.png" for kind in ("picture", "disparity", "confidence", "depth")),
        *("0-points.ply", "video.mp4", "raw"),
    }


def test_small_commands_run(workspace):
    assert run_dde("--version").strip() == densedisp_edge.__version__
    run_dde("calibrate --print-board board.svg --board 5x7 --square 30mm --marker 22mm --dictionary 4X4_50")
    assert "<svg" in Path("board.svg").read_text()
    run_dde("camera add front rtsp://127.0.0.1:8554/front")
    run_dde("camera remove front")
    assert "8554" not in run_dde("camera list")


def test_stereo_has_documented_names():
    rig = Calibration(size=(96, 64), focal_px=80, centre_px=(47.5, 31.5), baseline=0.1)
    stereo = Stereo(model="fast", max_disparity=32, calibration=rig, backend="cpu", threads=2)
    stereo.plan((96, 64))
    result = stereo(*generate_pair())
    assert stereo.backend.name == "cpu"
    assert isinstance(result, Result)
    for name in ("disparity", "confidence", "valid", "trusted_disparity", "depth"):
        assert getattr(result, name).shape == (64, 96)
    assert (result.points.shape, result.image.shape, result.intrinsics.shape) == ((64, 96, 3), (64, 96, 3), (3, 3))
    assert np.nanmedian(result.depth) == pytest.approx(2, rel=0.05)
    with pytest.raises(DdeError):
        stereo(None, None)


def test_calibration_has_documented_names(tmp_path):
    rig = Calibration.load(RELEASED / "0.5.0/rigs/opencv.yaml", unit="mm", size=(320, 240))
    rig.save(tmp_path / "rig.xml", "opencv")
    assert Calibration.load(tmp_path / "rig.xml").baseline == pytest.approx(rig.baseline)
    assert (rig.size, len(rig.centre_px), rig.disparity_offset_px) == ((320, 240), 2, 0)


def test_stream_has_documented_names(workspace):
    keywords = "cameras calibration max_disparity backend threads min_depth size rate pixel_format max_skew"
    assert set(keywords.split()) <= inspect.signature(Stream).parameters.keys()
    started = time.monotonic()
    with Stream([str(RELEASED / "0.5.0/recording")], "fast", min_depth=0.3, backend="cpu") as stream:
        for result in stream:
            stream.stop()
            assert np.nanmin(result.depth) > 0
        status = stream.status
    assert started < result.captured_at < time.monotonic()
    fields = "rate latency_ms latency_p99_ms skew_ms skipped unpaired health troubles"
    assert [name for name in fields.split() if not hasattr(status, name)] == []


@pytest.mark.parametrize("method", ["trwp", "isgmr", "sgm", "mean_field", "trws"])
def test_mrf_has_documented_names(method):
    unary = np.random.default_rng(0).random((6, 7, 8), np.float32)
    problem = {"unary": unary, "pairwise": 0.1 * (1 - np.eye(8)), "edge_weights": np.ones((2, 6, 7))}
    solution = mrf.solve(**problem, method=method, directions=4, iterations=2, threads=1, trace=True)
    assert (solution.labels.shape, solution.costs.shape) == ((6, 7), (6, 7, 8))
    assert (solution.form, len(solution.history)) == ("potts", 2)
    assert mrf.energy(**problem, labels=solution.labels) == pytest.approx(solution.energy)
    assert isinstance(solution, mrf.Solution)
    assert list(mrf.AXES[:4]) == [(0, 1), (1, 0), (1, 1), (1, -1)]


def test_message_passing_has_documented_names():
    import torch

    from densedisp_edge.nn import MessagePassing

    layer = MessagePassing("trwp", directions=4, iterations=2, threads=1)
    logits = torch.randn(1, 8, 6, 7, requires_grad=True)
    layer(-logits, 1 - torch.eye(8), edge_weights=torch.rand(1, 2, 6, 7)).softmax(1)[:, 0].mean().backward()
    assert logits.grad.abs().sum() > 0


def test_export_runs_in_onnxruntime(workspace):
    onnxruntime = pytest.importorskip("onnxruntime", exc_type=ModuleNotFoundError)
    run_dde(f"export model.onnx --model '{RELEASED / '0.5.0/multiscale'}' --size 96x64 --max-disparity 32")
    left, right = generate_pair()
    session = onnxruntime.InferenceSession("model.onnx")
    disparity, confidence = session.run(None, {"left": left[None], "right": right[None]})
    assert disparity.shape == confidence.shape == (1, 64, 96)
    genotype = json.loads(session.get_modelmeta().custom_metadata_map["dde.genotype"])
    assert (genotype["colour"], genotype["reaches"], genotype["guide"]["widths"]) == (True, [3, 1], [4])
