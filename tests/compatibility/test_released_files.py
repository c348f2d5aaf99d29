"""Files that a release stored still open, and give the values that the release computed from them."""

import json
import platform
import shutil
from pathlib import Path

import cv2
import numpy as np
import optuna
import pytest
from typer.testing import CliRunner

from compatibility.stored_outputs import (
    RELEASED,
    SEARCH,
    TRAIN_WITH_CHECKPOINT,
    generate_pair,
    run_dde,
    summarize_model,
    summarize_weights,
)
from densedisp_edge import Calibration, DdeError, Stream
from densedisp_edge.cli import app

SAMPLES = RELEASED / "0.5.0"
EXPECTED_VALUES = json.loads((SAMPLES / "values.json").read_bytes())
MATCHING = "--model fast --max-disparity 32 --backend cpu"


def find_sample(name):
    return RELEASED / name if name.startswith("search-") else SAMPLES / name


def assert_summaries_match(actual, expected):
    assert actual["disparity"] == pytest.approx(expected["disparity"], abs=0.01)
    assert actual["confidence"] == pytest.approx(expected["confidence"], abs=0.003)


def copy_study(name, device_kind):
    """Copy a stored search to dde-search/, as if it had been timed on this machine."""
    shutil.copytree(find_sample(name), "dde-search")
    study = optuna.load_study(study_name="search", storage=f"sqlite:///{Path('dde-search/study.db').absolute()}")
    if "board" in (settings := study.user_attrs["settings"]):
        study.set_user_attr("settings", settings | {"board": device_kind})
    return study


def assert_subset(stored, current):
    """Assert that `current` has every key and value of `stored`. The exceptions legitimately change on resuming."""
    for key in stored.keys() - {"version", "pareto", "export"}:
        if isinstance(stored[key], dict):
            assert_subset(stored[key], current[key])
        else:
            assert current[key] == stored[key], key


@pytest.mark.parametrize("name", EXPECTED_VALUES["graphs"])
def test_graph_gives_recorded_values(name):
    assert_summaries_match(summarize_model(find_sample(name)), EXPECTED_VALUES["graphs"][name])


@pytest.mark.parametrize("name", EXPECTED_VALUES["weights"])
def test_weights_give_recorded_values(workspace, name):
    assert_summaries_match(summarize_weights(find_sample(name)), EXPECTED_VALUES["weights"][name])


@pytest.mark.parametrize("name", ["search-0.1.0", "search-0.2.0", "search-0.3.0", "search-0.4.0"])
def test_graph_exports(workspace, name):
    run_dde(f"export model.onnx --model '{find_sample(name)}' --max-disparity 32")
    assert_summaries_match(summarize_model("model.onnx"), EXPECTED_VALUES["graphs"][name])


@pytest.mark.parametrize(
    ("name", "scoring"), [("search-0.2.0", (2, 0.3)), ("search-0.3.0", (1, 0.15)), ("search-0.4.0", (1, 0.15))]
)
def test_worker_extends_study(workspace, device_kind, failing_measurement, name, scoring):
    study = copy_study(name, device_kind)
    stored_trials = study.get_trials()
    output = run_dde(f"{SEARCH} --trials 3 --overwrite --worker")
    assert "Trial 3" in output
    assert "Trial 2" not in output
    settings = study.user_attrs["settings"]
    assert (settings["tolerance_px"], settings["latency_weight"]) == scoring
    assert study.get_trials()[:-1] == stored_trials


@pytest.mark.parametrize(("name", "scoring"), [("search-0.1.0", (2, 0.3)), ("search", (1, 0.15))])
def test_study_resumes_to_final_model(workspace, device_kind, name, scoring):
    """Training is slow, so this covers only the oldest and the newest format."""
    copy_study(name, device_kind)
    stored_trials = json.loads(Path("dde-search/search.json").read_bytes())["trials"]
    trial_count = len(stored_trials) + 1
    output = run_dde(f"{SEARCH} --trials {trial_count} --overwrite")
    assert f"Trial {trial_count}" in output
    assert f"Trial {trial_count - 1}" not in output
    search = json.loads(Path("dde-search/search.json").read_bytes())
    assert (search["settings"]["tolerance_px"], search["settings"]["latency_weight"]) == scoring
    *earlier_trials, new_trial = search["trials"]
    for stored, current in zip(stored_trials, earlier_trials, strict=True):
        assert_subset(stored, current)
    assert new_trial["genotype"] not in [trial["genotype"] for trial in earlier_trials]


def test_study_rejects_changed_settings(workspace, device_kind):
    copy_study("search-0.4.0", device_kind)
    with pytest.raises(DdeError, match="seed was 0"):
        run_dde(f"{SEARCH} --trials 3 --seed 1 --overwrite")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the checkpoint has a checksum of torch.randn on x86-64")
def test_checkpoint_resumes(workspace):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    shutil.copytree(SAMPLES / "interrupted", "interrupted")
    optimizers = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        run_dde(TRAIN_WITH_CHECKPOINT)
    assert optimizers.count(optimizers[0]) == 2  # the checkpoint is at step 2 of 4
    assert sorted(path.name for path in Path("interrupted").iterdir()) == ["model.onnx", "weights.safetensors"]


@pytest.mark.parametrize("names", [["dde.yaml"], ["opencv.yaml"], ["opencv.xml"], ["ros/left.yaml", "ros/right.yaml"]])
def test_rig_loads(names):
    rig = Calibration.load(*(SAMPLES / "rigs" / name for name in names))
    assert rig.size == (320, 240)
    assert (rig.baseline, rig.focal_px) == pytest.approx((0.079948, 260.06), rel=1e-3)


@pytest.mark.parametrize(
    ("recording", "frame_count", "size", "baseline"),
    [("recording-0.3.0", 2, (64, 48), 0.060008), ("0.5.0/recording", 1, (96, 64), 0.1)],
)
def test_recording_opens_with_its_rig(workspace, recording, frame_count, size, baseline):
    run_dde(f"run '{RELEASED / recording}' {MATCHING} --save depth,raw")
    assert len(list(Path("dde-out").glob("*-depth.png"))) == frame_count
    rig = Calibration.load("dde-out/raw/rig.yaml")
    assert (rig.size, rig.baseline) == (size, pytest.approx(baseline, abs=1e-6))


def test_device_opens_beside_damaged_device(workspace):
    shutil.copytree(SAMPLES / "config", "config")
    Path("config/densedisp-edge/devices/broken.json").write_text("{")
    result = CliRunner().invoke(app, "device list")
    assert ["jetson", "user@jetson.invalid", "2222", "python"] in [line.split() for line in result.output.splitlines()]
    assert "broken.json" in f"{result.output} {result.exception}"


def test_cameras_open_with_their_rig(workspace):
    shutil.copytree(SAMPLES / "config", "config")
    for path in Path("config").rglob("*.*"):
        path.write_text(path.read_text().replace("/videos", str(workspace)))
    for name, view in zip(("left", "right"), generate_pair(), strict=True):
        writer = cv2.VideoWriter(f"{name}.mkv", cv2.VideoWriter.fourcc(*"FFV1"), 10, (320, 240))
        for _ in range(5):
            writer.write(cv2.resize(view, (320, 240)))
        writer.release()
    assert "rtsp://127.0.0.1:8554/front" in run_dde("camera list")
    with Stream("left,right", "fast", max_disparity=64, backend="cpu") as stream:
        depth = next(iter(stream)).depth
    assert np.nanmedian(depth) == pytest.approx(260.2 * 0.08 / (4 * 320 / 96), rel=0.05)


def test_latency_report_serves_as_baseline(workspace):
    """The baseline is read before the measurement, and its device is named if that is not this machine."""
    report = json.loads((SAMPLES / "profile.json").read_bytes())
    report["board"]["model"] = "Another CPU"
    Path("baseline.json").write_text(json.dumps(report))
    CliRunner().invoke(app, f"profile pairs {MATCHING} --size 96x64 --seconds 0.05 --against baseline.json")
    [failure] = json.loads(Path("report.json").read_bytes())["failures"]
    assert "Another CPU" in failure
