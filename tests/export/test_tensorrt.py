"""The TensorRT graph, and the builder on the real TensorRT-RTX, which needs no GPU but loads no plugins."""

import onnxruntime
import pytest
from onnx import helper

from densedisp_edge import Stereo
from densedisp_edge.errors import SetupError
from densedisp_edge.export.quantization import convert_precision, measure_activation_ranges
from densedisp_edge.export.tensorrt_builder import TensorRtBuilder
from densedisp_edge.export.tensorrt_graph import build_tensorrt_graph, find_plugin_nodes
from densedisp_edge.genotype import EdgeGenotype, LayerGene, PaperGenotype
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.runtime.backends.parity import generate_check_pair, require_agreement
from densedisp_edge.training.weights import convert_to_model, create_network

SIZE, MAX_DISPARITY = (75, 45), 32
GENOTYPES = {
    "stride 4": EdgeGenotype(stride=4),
    "paper": PaperGenotype((LayerGene("valid", 11, 32),) * 3 + (LayerGene("valid", 7, 32),)),
}


def create_specialized_model(name):
    model = convert_to_model(create_network(GENOTYPES[name], 0)) if name in GENOTYPES else load_model(name)
    return model.specialize(SIZE, MAX_DISPARITY)


@pytest.mark.parametrize("name", ["accurate", *GENOTYPES])
def test_tensorrt_graph_agrees_with_cpu_backend(name):
    model, views = create_specialized_model(name), generate_check_pair(SIZE, MAX_DISPARITY)
    session = onnxruntime.InferenceSession(build_tensorrt_graph(model, with_plugin=False).SerializeToString())
    disparity, confidence = session.run(None, {"left": views[0][None], "right": views[1][None]})
    assert require_agreement(Stereo(model, backend="cpu")(*views), disparity[0], confidence[0], "onnxruntime") >= 0.99


def test_tensorrt_graph_has_plugin_nodes_and_no_unsupported_constructs():
    proto = build_tensorrt_graph(create_specialized_model("accurate"))
    assert [node.op_type for node in find_plugin_nodes(proto.graph)] == ["Match"] * 2
    assert not proto.functions
    assert {node.op_type for node in proto.graph.node if {"left", "right"} & set(node.input)} == {"Cast"}
    assert not {node.op_type for node in proto.graph.node} & {"Shape", "Scan", "Range"}


@pytest.fixture(scope="module")
def builder():
    return TensorRtBuilder(pytest.importorskip("tensorrt_rtx"))


@pytest.mark.parametrize(
    ("name", "precision"),
    [("fast", "fp16"), ("fast", "int8"), ("balanced", "fp32"), ("accurate", "fp16"), ("paper", "fp16")],
)
def test_build_without_plugin_replaces_damaged_timing_cache(builder, tmp_path, name, precision):
    model = create_specialized_model(name)
    ranges = measure_activation_ranges(model, [generate_check_pair()]) if precision == "int8" else None
    (cache_path := tmp_path / "timing.cache").write_bytes(b"truncated")
    assert builder.build_engine(
        build_tensorrt_graph(convert_precision(model, precision, ranges), with_plugin=False), cache_path
    )
    assert cache_path.read_bytes() != b"truncated"


def test_build_rejects_function_that_shadows_plugin(builder, tmp_path):
    proto = build_tensorrt_graph(create_specialized_model("fast"))
    [match_node] = find_plugin_nodes(proto.graph)
    del match_node.attribute[:]
    body = [helper.make_node("ReduceSum", ["a", "axes"], ["d"]), helper.make_node("Concat", ["a", "b"], ["e"], axis=1)]
    body.insert(0, helper.make_node("Constant", [], ["axes"], value_ints=[1]))
    proto.functions.append(helper.make_function("dde", "Match", [*"abc"], [*"de"], body, proto.opset_import[:1]))
    with pytest.raises(SetupError, match="it has 0 of 1"):
        builder.build_engine(proto, tmp_path / "timing.cache")


def test_build_names_missing_plugin(builder, tmp_path):
    with pytest.raises(SetupError, match=r"could not read the graph.*Match"):
        builder.build_engine(build_tensorrt_graph(create_specialized_model("fast")), tmp_path / "timing.cache")
