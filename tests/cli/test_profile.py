"""No test here depends on how fast anything is. benchmarks/reports.py compares the figures with an external timer."""

import json
import shutil

import cv2
import pytest

from densedisp_edge import Calibration, DdeError
from densedisp_edge.graph.cost import count_flops
from densedisp_edge.graph.model_lookup import load_model, locate_model
from densedisp_edge.report.latency_report import render_page
from densedisp_edge.runtime.profiling.regression import Baseline, find_budget_violations
from densedisp_edge.runtime.system_info import PowerMeter
from densedisp_edge.training.weights import load_network

UNSAFE_MODEL_NAME = "<b>modèle 1.onnx"
REPORT_KEYS = "version measured_at board images budget_ms against tolerance_percent failures runs"
RUN_KEYS = (
    "model backend precision size max_disparity threads is_calibrated frames latency_ms histogram over_time stages "
    "cold_start_s frames_per_second peak_memory_mb gpu_memory_mb flops watts joules_per_frame celsius sgbm"
)
STAGE_GROUPS = "Rectification,Transfers,Features,Guide,Correlation,Message passing,Refinement,Depth"


@pytest.fixture
def input_arguments(tmp_path, scene):
    for view in ("left", "right"):
        (directory := tmp_path / "mes vues é" / view).mkdir(parents=True)
        for index in range(5):
            cv2.imwrite(str(directory / f"{index}.png"), getattr(scene, view))
    Calibration(size=(203, 117), focal_px=200, centre_px=(101, 58), baseline=0.1).save(tmp_path / "rig.yaml")
    return "'mes vues é' --calib rig.yaml --max-disparity 32"


def test_report_over_budget_is_written_and_usable_as_baseline(start_dde, tmp_path, input_arguments, browser):
    shutil.copy(locate_model("accurate"), tmp_path / UNSAFE_MODEL_NAME)
    models = f"--model fast --model '{UNSAFE_MODEL_NAME}'"
    command = f"profile {input_arguments} {models} --backend cpu --seconds 0.05 --budget 0.001ms"
    stdout, stderr = (process := start_dde(command, without=("torch", "matplotlib"))).communicate()
    assert (process.returncode, stderr.count("over the budget"), "p50" in stdout) == (1, 2, True), stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert " ".join(report) == REPORT_KEYS
    for run, name in zip(report["runs"], ("fast", "accurate"), strict=True):
        assert list(run["latency_ms"].values()) == sorted(
            run["latency_ms"][key] for key in ("p50", "p95", "p99", "max")
        )
        assert {stage["group"] for stage in run["stages"]} == set(STAGE_GROUPS.split(","))
        layers = {key.removesuffix(".weight") for key in load_network(name).state_dict() if key.endswith(".weight")}
        assert layers <= {stage["name"] for stage in run["stages"] if stage["ms"] > 0}
        assert run["flops"] == count_flops(load_model(name).genotype, (203, 117), 32).total
        assert (sum(run["histogram"]["frames"]), bool(run["sgbm"])) == (run["frames"], True)
        assert (run["watts"] is None) == (PowerMeter().read_watts() is None)
        assert " ".join(run) == RUN_KEYS

    browser.goto((tmp_path / "report.html").as_uri())
    assert browser.locator("#runs a").all_inner_texts() == ["fast", UNSAFE_MODEL_NAME]
    assert (browser.locator("svg").count(), browser.locator("[src], link, script").count()) == (4, 0)

    baseline, slower = Baseline(tmp_path / "report.json"), json.loads(json.dumps(report))
    slower["runs"][0]["latency_ms"]["p50"] *= 1.2
    assert not [*baseline.find_regressions(slower, 25), *find_budget_violations(report["runs"], 1e9)]
    [failure] = baseline.find_regressions(slower, 10)
    assert "fast on cpu in fp32 at 203x117 with 32 disparities is 20% slower" in failure
    slower["runs"][0]["size"] = [64, 48]
    assert "has no run of" in next(baseline.find_regressions(slower, 25))
    slower["board"]["power_mode"] = "7W"
    assert "was measured on" in next(baseline.find_regressions(slower, 25))
    report["runs"][0] |= {"watts": 7.25, "joules_per_frame": 0.031, "celsius": 61.0}
    assert "7.2 W, 31 mJ a frame" in render_page(report)


def test_live_run_reports_capture_to_depth(dde, tmp_path, input_arguments):
    dde(f"run {input_arguments} --model fast --save raw --out first")
    dde("run --camera first/raw --model fast --max-disparity 32 --profile --budget 100s --out live")
    [run] = json.loads((tmp_path / "live" / "report.json").read_text())["runs"]
    assert run["live"]["latency_ms"]["max"] >= run["latency_ms"]["p50"]
    assert "From capture to depth" in (tmp_path / "live" / "report.html").read_text()


def test_overwrite_replaces_stale_report_but_no_input(dde, tmp_path, input_arguments):
    (tmp_path / "report.json").write_text("{}")
    (tmp_path / "small.onnx").write_bytes(load_model("fast").specialize((64, 48), 32).proto.SerializeToString())
    assert "exported for 64x48" in dde("profile --model small.onnx --size 80x48 --overwrite", fails=True)
    assert json.loads((tmp_path / "report.json").read_text())["failures"]
    (tmp_path / "rig.yaml").rename(tmp_path / "rig.json")
    assert "is an input" in dde("profile --calib rig.json --out rig.html --overwrite", fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile --out report.txt", ".html"),
        ("profile --budget 33", "such as 15ms"),
        ("profile --backend cpu --precision fp16", "--precision selects the precision of a TensorRT engine"),
        ("profile --seconds nan", "--seconds"),
        ("run a.png b.png --budget 3ms", "Add --profile"),
    ],
)
def test_invalid_options_are_rejected(dde, arguments, message):
    assert message in dde(arguments, fails=True)


@pytest.mark.parametrize("content", ["<html>", "[]", '{"version": 1, "runs": [{}]}', "[" * 100_000])
def test_baseline_rejects_invalid_report(tmp_path, content):
    (path := tmp_path / "old.json").write_text(content)
    with pytest.raises(DdeError, match="not the JSON of a latency report"):
        Baseline(path)
