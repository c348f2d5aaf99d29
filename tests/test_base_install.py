"""The base installation, without any extra."""

import json
from pathlib import Path

import cv2

from densedisp_edge.trt_mrf import build


def test_run_profile_and_export_need_no_extras(dde, tmp_path, scene):
    for view in ("left", "right"):
        cv2.imwrite(str(tmp_path / f"{view} é.png"), getattr(scene, view))
    hidden_modules = ("torch", "skimage", "matplotlib", "scipy")
    dde("export 'modèle 1.onnx' --model fast --max-disparity 64 --precision fp16", without=hidden_modules)
    assert "valid" in dde(
        "run 'left é.png' 'right é.png' --model 'modèle 1.onnx' --backend cpu --out 'é 1'", without=hidden_modules
    )
    dde("profile --model 'modèle 1.onnx' --size 160x120 --seconds 0.05 --backend cpu", without=hidden_modules)
    assert json.loads((tmp_path / "report.json").read_text())["runs"][0]["latency_ms"]["p50"] > 0


def test_export_needs_no_onnxruntime(dde):
    output = dde("export model.onnx --model fast --size 160x96 --max-disparity 64", without=("onnxruntime",))
    assert "ONNX's reference evaluator agrees" in output


def list_sources(directory):
    return {
        path.relative_to(directory) for path in directory.rglob("*") if path.suffix in (".cu", ".cuh", ".h", ".cpp")
    }


def test_gpu_sources_are_installed():
    checkout = Path(__file__).parents[1] / "plugins" / "trt_mrf"
    expected = list_sources(checkout)
    assert expected
    assert expected <= list_sources(build.SOURCE_DIRECTORY)
