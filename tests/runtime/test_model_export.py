from pathlib import Path

import cv2
import onnx
import pytest

from densedisp_edge import DdeError, Stereo
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.runtime import model_export
from densedisp_edge.runtime.backends.parity import TOLERANCES, compute_agreement
from densedisp_edge.runtime.gpu_probe import probe_gpu
from densedisp_edge.runtime.model_export import export_model


def write_pairs(directory, pairs):
    for index, pair in enumerate(pairs):
        for view_name, image in zip(("left", "right"), pair, strict=True):
            (directory / view_name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(directory / view_name / f"{index:03d}.png"), image)


@pytest.mark.parametrize(
    ("file_name", "arguments", "expected_message"),
    [
        ("a.pt", {}, r"End the name with \.onnx or \.engine\."),
        ("a.engine", {"trtexec": True}, r"End the name with \.onnx\."),
        ("a.onnx", {"precision": "int8"}, "requires calibration images.*--images"),
        ("a.onnx", {"image_paths": [Path("pairs")]}, "Add --precision int8"),
    ],
)
def test_export_rejects_conflicting_arguments(tmp_path, file_name, arguments, expected_message):
    with pytest.raises(DdeError, match=expected_message):
        export_model(tmp_path / file_name, "fast", **arguments)
    assert not list(tmp_path.iterdir())


def test_int8_export_needs_no_torch_and_runs(dde, tmp_path, scene):
    write_pairs(tmp_path / "pairs", [(scene.left, scene.right)])
    output = dde("export a.onnx --model fast --max-disparity 64 --precision INT8 --images pairs", without=("torch",))
    assert output.startswith("Exporting fast\n")
    assert "int8) for images of any size" in output
    actual, expected = (
        Stereo(model, max_disparity=64, backend="cpu")(scene.left, scene.right)
        for model in (tmp_path / "a.onnx", "fast")
    )
    tolerance = TOLERANCES["int8"]
    assert compute_agreement(expected, actual.disparity, actual.confidence, tolerance) >= tolerance.min_agreement

    exported, _ = export_model(tmp_path / "b.onnx", tmp_path / "a.onnx", size=(320, 240), trtexec=True)
    assert (exported.precision, exported.size) == ("int8", (320, 240))
    assert {"Match", "QuantizeLinear"} <= {node.op_type for node in onnx.load(tmp_path / "b.onnx").graph.node}


def test_int8_calibration_samples_pairs_evenly(tmp_path, monkeypatch, scene):
    write_pairs(tmp_path, [(scene.left * 0 + index, scene.right) for index in range(7)])
    monkeypatch.setattr(model_export, "MAX_CALIBRATION_PAIRS", 3)
    monkeypatch.setattr(model_export, "measure_activation_ranges", lambda _, pairs: [left.max() for left, _ in pairs])
    assert model_export._calibrate_int8(load_model("fast"), [tmp_path]) == [0, 2, 4]


@pytest.mark.skipif(bool(probe_gpu().name), reason="requires a machine without a GPU")
def test_engine_without_gpu_fails_unless_cpu_is_requested(tmp_path):
    engine_path = tmp_path / "a.engine"
    with pytest.raises(DdeError, match="no NVIDIA driver"):
        export_model(engine_path, "fast")
    assert not list(tmp_path.iterdir())
    engine_path.touch()
    with pytest.raises(DdeError, match=r"needs a\.engine\.onnx in the same directory"):
        Stereo(engine_path)
    onnx.save(load_model("fast").specialize((64, 48), 64).proto, tmp_path / "a.engine.onnx")
    for model, backend in ((engine_path, "auto"), ("fast", "torch"), ("fast", "cuda")):
        with pytest.raises(DdeError, match="no NVIDIA driver"):
            Stereo(model, backend=backend)
    assert Stereo(engine_path, backend="cpu").backend.name == "cpu"
