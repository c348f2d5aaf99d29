"""An operator and a sink that are added as docs/extending.md describes."""

import numpy as np
import pytest
import torch

from densedisp_edge import DdeError, Stereo, Stream, tracing
from densedisp_edge.export.onnx_exporter import OPERATOR_EXPORTS, OperatorExport, export_network
from densedisp_edge.graph import operators
from densedisp_edge.runtime import pipeline
from densedisp_edge.runtime.backends.cpu.operators import KERNEL_FACTORIES
from densedisp_edge.runtime.backends.parity import verify_with_executor
from densedisp_edge.runtime.sinks.base import Sink, SinkContext
from densedisp_edge.runtime.sinks.registry import SINK_TYPES, SinkType
from densedisp_edge.training.weights import convert_to_verified_model, load_network
from streams import SyntheticSource

SCALE_CONFIDENCE = operators.OperatorSchema(
    op_type="ScaleConfidence",
    stage_group=tracing.REFINEMENT,
    input_names=("disparity", "confidence"),
    output_count=2,
    infer_shapes=lambda context: ([context.image[:2]] * 2, [context.image[:2]] * 2),
    attribute_names=("factor",),
)


class ScaleConfidence(torch.nn.Module):
    factor = 0.5

    def forward(self, disparity, confidence):
        return disparity, confidence * self.factor


def build_scale_confidence(graph, genotype, disparity, confidence):
    return [graph.Identity(disparity), confidence * graph.read_attribute("factor", is_float=True)]


def create_scale_confidence(node, genotype, pool):
    return lambda disparity, confidence: (disparity, confidence * np.float32(node.attributes["factor"]))


@pytest.fixture
def network(monkeypatch):
    export = OperatorExport(SCALE_CONFIDENCE, build_scale_confidence, lambda module: (module.factor,))
    monkeypatch.setitem(operators.SCHEMAS, SCALE_CONFIDENCE.op_type, SCALE_CONFIDENCE)
    monkeypatch.setitem(OPERATOR_EXPORTS, ScaleConfidence, export)
    monkeypatch.setitem(KERNEL_FACTORIES, SCALE_CONFIDENCE, create_scale_confidence)
    network = load_network("fast")
    network.confidence_filter = ScaleConfidence()
    return network


def test_new_operator_agrees_in_torch_onnx_and_cpu_backend(network, scene):
    model = convert_to_verified_model(network, 64)
    assert verify_with_executor(model.specialize((96, 64), 64)) >= 0.99
    assert 0.45 < Stereo(model, backend="cpu")(scene.left, scene.right).confidence.max() <= 0.5


def test_missing_attribute_value_is_named(network, monkeypatch):
    monkeypatch.setitem(OPERATOR_EXPORTS, ScaleConfidence, OperatorExport(SCALE_CONFIDENCE, build_scale_confidence))
    with pytest.raises(DdeError, match=r"get_attributes of ScaleConfidence .* \('factor',\)"):
        export_network(network)


class FrameLogSink(Sink):
    def list_paths(self, directory, frame_names):
        return [directory / "frames.txt"]

    def write(self, result):
        with (self.context.output_directory / "frames.txt").open("a") as file:
            print(result.frame.index, file=file)


def test_new_sink_writes_and_replaces_its_file(tmp_path, monkeypatch):
    monkeypatch.setitem(SINK_TYPES, "log", SinkType("frame_log:FrameLogSink"))
    monkeypatch.setattr(pipeline, "resolve_name", lambda path: FrameLogSink)
    for frame_count, expected in ((3, "0\n1\n2\n"), (2, "0\n1\n")):
        stream = Stream(SyntheticSource(frame_count), "fast", max_disparity=64, backend="cpu")
        with pipeline.Pipeline(SinkContext(stream, tmp_path / "out"), ["log"], overwrite=True) as run:
            run.run()
        assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [("frames.txt", expected)]
