import re

import pytest

from densedisp_edge.errors import CandidateError
from densedisp_edge.runtime import diagnostics
from densedisp_edge.runtime.backends.registry import GPU_BACKENDS
from densedisp_edge.runtime.system_info import read_system_info


def test_doctor_passes_without_gpu(dde, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    stdout = dde("doctor", without=("torch",))
    for line in (
        r"onnxruntime +ok",
        r"CPU backend +ok .* stock onnxruntime",
        r"GPU +absent +Matching runs on the CPU",
        r"Engine +skipped",
        r"Versions .* numba",
    ):
        assert re.search(f"^{line}", stdout, re.MULTILINE), stdout


def test_conflicting_opencv_packages_fail_with_hint(start_dde, tmp_path, monkeypatch):
    (distribution := tmp_path / "opencv_contrib_python-4.9.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: opencv-contrib-python\nVersion: 4.9\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stdout, stderr = (process := start_dde("doctor")).communicate()
    assert re.search(r"OpenCV +FAILED .* overwrite each other\. Uninstall", stdout)
    assert (process.returncode, stderr) == (1, "Error: These checks failed: OpenCV. Each line above has a hint.\n")


def test_crashed_check_fails_and_its_dependents_are_skipped():
    def run_check(name):
        if name == "Plugin":
            raise CandidateError("it crashed")
        return diagnostics.CheckResult(name, "ok", "")

    states = {result.name: result.state for result in diagnostics.run_all_checks(read_system_info(), run_check)}
    assert (states["Plugin"], states["Engine"]) == ("FAILED", "skipped")
    assert all(states[f"{name} backend"] == "ok" for name in set(GPU_BACKENDS) - {"native", "tensorrt"})


def test_gstreamer_is_required_only_on_jetson(monkeypatch):
    monkeypatch.setattr("cv2.videoio_registry.hasBackend", lambda _: False)
    assert diagnostics.run_check("GStreamer").state == "absent"
    monkeypatch.setattr(diagnostics, "is_jetson", lambda: True)
    assert diagnostics.run_check("GStreamer").state == "FAILED"


def test_cpu_is_verified_when_onnxruntime_import_aborts(dde, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = dde("doctor")
    assert re.search(r"onnxruntime +absent +Importing onnxruntime crashes \(Abort.*power mode", output)
    assert re.search(r"CPU backend +ok +fast agrees with ONNX's reference evaluator", output)
    assert re.search(r"GPU +absent", output)


@pytest.mark.parametrize(
    ("version", "expected_state"),
    [("3.4.18", "FAILED"), ("4.5.4", "FAILED"), ("4.8.0-dev", "ok"), ("4.10.0", "ok"), ("5.0.0", "ok")],
)
def test_opencv_minimum_version_is_enforced(monkeypatch, version, expected_state):
    monkeypatch.setattr("cv2.__version__", version)
    result = diagnostics.run_check("OpenCV")
    assert result.state == expected_state
    assert version in result.message
    assert ("pip install 'opencv-python-headless>=4.8'" in result.message) == (expected_state == "FAILED")
