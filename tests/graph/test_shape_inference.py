import numpy as np
import pytest
from onnx import helper, numpy_helper

from densedisp_edge.errors import ModelError
from densedisp_edge.graph import operators
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.graph.shape_inference import GraphPlan, OperatorNode

IMAGE_SHAPE = (45, 75, 3)


@pytest.fixture
def model():
    return load_model("accurate")


def find_node(model, op_type):
    return next(node for node in model.proto.graph.node if node.op_type == op_type)


def test_graph_plan_infers_shapes_and_labels_at_each_level(model):
    nodes = [part for part in GraphPlan(model, IMAGE_SHAPE, 21).parts if isinstance(part, OperatorNode)]
    assert [(node.schema, node.output_shapes, node.label_count) for node in nodes] == [
        (operators.PREPARE, [(6, 24, 40)], 21),
        (operators.PREPARE, [(6, 24, 40)], 21),
        (operators.MATCH, [(1, 12, 20), (8, 12, 20)], 11),
        (operators.MATCH, [(1, 24, 40), (8, 24, 40)], 21),
        (operators.REFINE, [(45, 75), (45, 75)], 21),
        (operators.CONFIDENCE_FILTER, [(45, 75), (45, 75)], 21),
    ]


@pytest.mark.parametrize(
    ("op_type", "replacement", "expected_message"),
    [
        ("Sift", "Blur", r"unknown operator 'Blur'.*Upgrade"),
        ("Relu", "Tanh", "unknown operator 'Tanh'"),
        ("Sift", "Argmax", "Argmax node .* is not in the 'edge' search space"),
        ("Sift", "Enlarge", "Enlarge node .* has the input shapes"),
    ],
)
def test_graph_plan_names_unsupported_operator(model, op_type, replacement, expected_message):
    find_node(model, op_type).op_type = replacement
    with pytest.raises(ModelError, match=expected_message):
        GraphPlan(model, IMAGE_SHAPE, 21)


@pytest.mark.parametrize(
    ("op_type", "attribute", "expected_message"),
    [("Prepare", "level", "unknown attribute 'level'"), ("Conv", "auto_pad", "unsupported kernel shape")],
)
def test_graph_plan_rejects_unknown_attribute(model, op_type, attribute, expected_message):
    find_node(model, op_type).attribute.append(helper.make_attribute(attribute, 1))
    with pytest.raises(ModelError, match=expected_message):
        GraphPlan(model, IMAGE_SHAPE, 21)


def test_graph_plan_rejects_non_finite_weights(model):
    tensor = model.proto.graph.initializer[0]
    tensor.CopyFrom(numpy_helper.from_array(np.full(tensor.dims, np.nan, np.float32), tensor.name))
    with pytest.raises(ModelError, match="weights that are not finite"):
        GraphPlan(model, IMAGE_SHAPE, 21)
