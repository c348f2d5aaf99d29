import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import oracle
from densedisp_edge.errors import ModelError
from densedisp_edge.export.onnx_builder import declare_float_tensors
from densedisp_edge.export.onnx_exporter import OPERATOR_EXPORTS, build_function, export_network
from densedisp_edge.genotype import EdgeGenotype, HourglassGenes, MrfGenes
from densedisp_edge.graph import operators
from densedisp_edge.nn.confidence_filter import ConfidenceFilter
from densedisp_edge.nn.match import Match
from densedisp_edge.runtime.backends.parity import verify_with_executor
from densedisp_edge.training.weights import convert_to_verified_model, create_network

MRF_GENES = [
    MrfGenes("trwp", 1, 1.0),
    MrfGenes("trwp", 2, 0.5),
    MrfGenes("isgmr", 1),
    MrfGenes("isgmr", 3),
    MrfGenes("isgmr", 2, directions=8),
    MrfGenes("trwp", 2, 0.5, 16),
]


class Postprocessor(torch.nn.Module):
    """A replacement for the confidence filter that first applies `transform` to the confidence."""

    def __init__(self, transform):
        super().__init__()
        self.transform = transform
        self.confidence_filter = ConfidenceFilter()

    def forward(self, disparity, confidence):
        return self.confidence_filter(disparity, self.transform(confidence))


@pytest.mark.parametrize("genes", MRF_GENES, ids=str)
@pytest.mark.parametrize(("shape", "label_count"), [((3, 1, 1), 4), ((8, 5, 11), 7), ((5, 2, 3), 9)])
def test_match_function_equals_oracle(genes, shape, label_count):
    input_names, output_names = operators.MATCH.input_names, ["disparity", "cues"]
    node = helper.make_node("Match", input_names, output_names, domain="dde", labels=label_count)
    proto = helper.make_model(
        helper.make_graph(
            [node], "match", declare_float_tensors(input_names, 4), declare_float_tensors(output_names, 4)
        ),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid("dde", 1)],
        functions=[build_function(OPERATOR_EXPORTS[Match], EdgeGenotype(mrf=genes))],
    )
    inputs = oracle.generate_inputs(label_count, *shape, genes.directions)
    batches = {name: array[None] for name, array in zip(input_names, inputs, strict=True)}
    disparity, cues = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, batches)
    expected_disparity, expected_cues = oracle.run_match(*inputs, label_count, genes)
    np.testing.assert_allclose(disparity[0, 0], expected_disparity, atol=1e-5)
    np.testing.assert_allclose(cues[0], expected_cues, atol=1e-5)


@pytest.mark.parametrize(
    "genotype",
    [
        EdgeGenotype(),
        EdgeGenotype(True, HourglassGenes((5, 7), 2, True, 5, 3), 3, mrf=MrfGenes("isgmr", 2), dilations=(2, 5)),
        EdgeGenotype(head=HourglassGenes((4, 6, 8, 10), 2, False, 3, 3), mrf=MrfGenes("trwp", 2, 0.5), dilations=(32,)),
        EdgeGenotype(mrf=MrfGenes(directions=8)),
        EdgeGenotype(features=HourglassGenes((4, 8), 2, True, 3, 1, dilation=2), stride=4, scales=2),
        EdgeGenotype(mrf=MrfGenes("isgmr", directions=16)),
    ],
    ids=str,
)
def test_export_agrees_in_torch_cpu_backend_and_onnxruntime(genotype):
    model = convert_to_verified_model(create_network(genotype, 0)).specialize((97, 51), 60)
    onnx.checker.check_model(model.proto, full_check=True)
    assert verify_with_executor(model) >= 0.99


def test_each_schema_has_one_export():
    assert sorted(export.schema.op_type for export in OPERATOR_EXPORTS.values()) == sorted(operators.SCHEMAS)


@pytest.mark.parametrize(("stride", "resampling_functions"), [(2, []), (4, ["Shrink", "Enlarge"])])
def test_export_writes_only_used_functions(stride, resampling_functions):
    proto = export_network(create_network(EdgeGenotype(stride=stride), 0))
    expected_functions = ["Prepare", "Match", "Refine", "Sift", *resampling_functions]
    assert [function.name for function in proto.functions] == expected_functions


@pytest.mark.parametrize(
    ("transform", "expected_name"),
    [(torch.nn.Softplus(), "Softplus"), (torch.tanh, "tanh"), (lambda values: values.sqrt(), "sqrt")],
)
def test_export_names_unknown_operator(transform, expected_name):
    network = create_network(EdgeGenotype(), 0)
    network.confidence_filter = Postprocessor(transform)
    with pytest.raises(ModelError, match=rf"unknown operator '{expected_name}'.*onnx_exporter\.py\.$"):
        export_network(network)
