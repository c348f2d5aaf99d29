import numpy as np
import onnx
import pytest
from onnx import TensorProto

from densedisp_edge import DdeError, Stereo
from densedisp_edge.export.quantization import convert_precision, measure_activation_ranges
from densedisp_edge.graph.model_file import read_metadata
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.runtime.backends.parity import TOLERANCES, compute_agreement, generate_check_pair


def test_int8_quantizes_only_features_with_shared_scales():
    model = load_model("accurate")
    ranges = measure_activation_ranges(model, [generate_check_pair((64, 48))])
    quantized = convert_precision(model, "int8", ranges)
    graph = quantized.proto.graph
    onnx.checker.check_model(quantized.proto, full_check=True)
    scale_names = [node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert all(name.startswith("features") for name in ranges)
    assert len(scale_names) == 4 * len(ranges)
    assert [scale_names.count(f"{name}/input/scale") for name in ranges] == [2, 2]
    data_types = {tensor.data_type for tensor in graph.initializer if tensor.name.startswith(("guide", "head"))}
    assert data_types == {TensorProto.FLOAT16}
    assert quantized.convert_to_float32().proto.graph.node == model.proto.graph.node


def test_int8_requires_ranges():
    with pytest.raises(DdeError, match="ranges is required for int8"):
        convert_precision(load_model("fast"), "int8")


@pytest.mark.parametrize(("precision", "expected_format"), [("fp32", "2"), ("fp16", "3")])
def test_only_reduced_precision_uses_format_3(precision, expected_format):
    assert read_metadata(convert_precision(load_model("fast"), precision).proto)["dde.format"] == expected_format


def test_agreement_compares_pixels_valid_in_either_result(scene):
    reference = Stereo("fast", max_disparity=64, backend="cpu")(scene.left, scene.right)
    tolerance, disparity = TOLERANCES["fp16"], reference.disparity + 5 * ~reference.valid
    assert compute_agreement(reference, disparity, reference.confidence, tolerance) == 1
    all_valid_confidence = np.maximum(reference.confidence, 0.75)
    assert compute_agreement(reference, disparity, all_valid_confidence, tolerance) == pytest.approx(
        reference.valid.mean()
    )
    assert compute_agreement(reference, np.full_like(disparity, np.nan), reference.confidence, tolerance) == 0
