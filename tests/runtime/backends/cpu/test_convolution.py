"""The CPU convolution kernel against torch, on random networks."""

from types import FunctionType

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from densedisp_edge import DdeError, Stereo
from densedisp_edge.genotype import EdgeGenotype, HourglassGenes
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.training.weights import convert_to_model, create_network

hourglasses = st.builds(
    HourglassGenes,
    st.lists(st.integers(1, 9), min_size=1, max_size=4).map(tuple),
    st.integers(0, 2),
    st.booleans(),
    st.sampled_from([1, 3, 5]),
    st.sampled_from([1, 3]),
    st.integers(1, 8),
)


@settings(max_examples=40)
@given(hourglasses, hourglasses, hourglasses, st.tuples(st.integers(1, 90), st.integers(1, 230)), st.integers(1, 5))
def test_segments_match_torch(features, penalty_network, head, shape, thread_count):
    network = create_network(
        EdgeGenotype(features=features, channels=5, penalty_network=penalty_network, head=head), 0
    ).requires_grad_(False)
    for tensor in network.parameters():
        tensor += 0.1 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    stereo, rng = Stereo(convert_to_model(network), backend="cpu", threads=thread_count), np.random.default_rng(shape)
    stereo(*rng.integers(0, 256, (2, *shape), np.uint8))  # leaves stale values in the arena
    first_segment, second_segment = (
        call for call in stereo.backend.kernel_calls if isinstance(call.kernel, FunctionType)
    )
    grid = tuple(map(network.genotype.compute_grid_size, shape))
    left, right, cues = (rng.standard_normal((count, *grid), np.float32) for count in (4, 4, 8))

    (left_features, hidden), (right_features, _) = (
        network.features(torch.tensor(view)[None]) for view in (left, right)
    )
    penalties, context = network.penalty_network(hidden)
    logits, _ = network.head(torch.tensor(cues)[None], context)
    actual_outputs = [*map(np.copy, first_segment.kernel(left, right)), *second_segment.kernel(cues)]
    for actual, expected in zip(
        actual_outputs, (left_features, right_features, penalties.sigmoid(), logits), strict=True
    ):
        np.testing.assert_allclose(actual, expected[0], atol=1e-4 * max(float(expected.abs().max()), 1))


def find_node(model, op_type):
    return next(node for node in model.proto.graph.node if node.op_type == op_type)


def assert_rejected(model):
    with pytest.raises(DdeError, match="damaged"):
        Stereo(model, backend="cpu")(*np.zeros((2, 32, 64), np.uint8))


@pytest.mark.parametrize(
    ("name", "value"),
    [("pads", [40] * 4), ("pads", [1, 1, 0, 1]), ("strides", [3, 3]), ("dilations", [-1, -1]), ("group", 2)],
)
def test_unsupported_conv_attribute_is_rejected(name, value):
    model = load_model("fast")
    next(attribute for attribute in find_node(model, "Conv").attribute if attribute.name == name).CopyFrom(
        helper.make_attribute(name, value)
    )
    assert_rejected(model)


def test_wrong_input_channel_count_is_rejected():
    model = load_model("fast")
    filters = model.proto.graph.initializer[0]
    filters.CopyFrom(numpy_helper.from_array(np.zeros((filters.dims[0], 99, 3, 3), np.float32), filters.name))
    assert_rejected(model)


def test_nonfinite_weight_is_rejected():
    model = load_model("fast")
    filters = model.proto.graph.initializer[0]
    filters.CopyFrom(numpy_helper.from_array(np.full(filters.dims, np.nan, np.float32), filters.name))
    assert_rejected(model)


def test_unknown_node_is_rejected():
    model = load_model("fast")
    find_node(model, "Relu").op_type = "Tanh"
    assert_rejected(model)
