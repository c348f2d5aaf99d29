import numpy as np
import pytest
from onnx import helper, numpy_helper

from densedisp_edge import DdeError, Stereo
from densedisp_edge.genotype import EdgeGenotype, serialize_genotype
from densedisp_edge.graph.model_file import Model, read_metadata
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.mrf.constants import RESIDUAL_UNIT
from densedisp_edge.runtime.backends.parity import verify_with_executor


@pytest.fixture
def model():
    return load_model("fast").specialize((64, 32), 64)


def reparse_model(model, metadata=()):
    """Serialize `model` with `metadata` overriding its own, and parse the result."""
    helper.set_model_props(model.proto, read_metadata(model.proto) | dict(metadata))
    return Model.parse(model.proto.SerializeToString(), "model.onnx")


def test_parse_restores_specialization(model):
    parsed = reparse_model(model)
    assert parsed.genotype == load_model("fast").genotype
    assert (parsed.size, parsed.max_disparity, parsed.is_exported) == ((64, 32), 64, True)


def test_specialized_model_rejects_other_size_or_range_with_hint(model):
    with pytest.raises(DdeError, match=r"64x32 images.*--size 10x20"):
        Stereo(model, backend="cpu")(*np.zeros((2, 20, 10), np.uint8))
    with pytest.raises(DdeError, match=r"64 disparities.*--max-disparity 96"):
        Stereo(model, max_disparity=96, backend="cpu")


def test_parse_rejects_later_format(model):
    with pytest.raises(DdeError, match=r"format 4\. Upgrade"):
        reparse_model(model, {"dde.format": "4"})


def test_parse_rejects_external_data(model):
    model.proto.graph.initializer[0].external_data.add(key="location", value="other")
    with pytest.raises(DdeError, match="external data"):
        reparse_model(model)


def test_stereo_rejects_genotype_that_mismatches_graph(model):
    mismatched = reparse_model(model, {"dde.genotype": serialize_genotype(EdgeGenotype(channels=32))})
    with pytest.raises(DdeError, match=r"damaged.*input shapes"):
        Stereo(mismatched, backend="cpu")(*np.zeros((2, 32, 64), np.uint8))


def test_verification_detects_modified_function(model):
    refine_function = next(function for function in model.proto.functions if function.name == "Refine")
    residual_unit = next(
        attribute.t
        for node in refine_function.node
        for attribute in node.attribute
        if attribute.name == "value" and numpy_helper.to_array(attribute.t).tolist() == RESIDUAL_UNIT
    )
    residual_unit.CopyFrom(numpy_helper.from_array(np.array(30, np.float32)))
    with pytest.raises(DdeError, match="agree on only"):
        verify_with_executor(model)
