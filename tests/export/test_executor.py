"""Verifying and calibrating models without onnxruntime. Results from onnxruntime are the expected values."""

import numpy as np
import pytest

from densedisp_edge import DdeError
from densedisp_edge.export import executor
from densedisp_edge.export.quantization import convert_precision, measure_activation_ranges
from densedisp_edge.genotype import EdgeGenotype, LayerGene, MrfGenes, PaperGenotype
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.runtime.backends.parity import generate_check_pair, verify_with_executor
from densedisp_edge.training.weights import convert_to_model, create_network

PAPER_NODES = (LayerGene("norm"), LayerGene("valid", 31, 32), LayerGene("same", 3, 32), LayerGene("valid", 7, 32))
GENOTYPES = {
    "diagonal TRWP": EdgeGenotype(mrf=MrfGenes("trwp", 2, 0.5, 8)),
    "paper with median": PaperGenotype(PAPER_NODES, median=True, mrf=MrfGenes()),
}


@pytest.fixture
def replace_onnxruntime(tmp_path, monkeypatch):
    """Return a function after which importing onnxruntime in a subprocess executes `source`."""

    def install_module(source="raise ImportError('libgomp.so.1 is missing')"):
        (tmp_path / "onnxruntime.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        executor.get_onnxruntime_error.cache_clear()

    yield install_module
    executor.get_onnxruntime_error.cache_clear()


@pytest.mark.parametrize(
    ("source", "expected_cause"),
    [("import os; os.abort()", "crashes (Abort"), ("raise OSError('no libgomp')", "fails (OSError: no libgomp)")],
)
def test_broken_onnxruntime_selects_reference_evaluator(replace_onnxruntime, source, expected_cause):
    assert executor.get_executor_name() == "stock onnxruntime"
    replace_onnxruntime(source)
    assert expected_cause in executor.get_onnxruntime_error()
    assert executor.get_executor_name() == "ONNX's reference evaluator"


@pytest.mark.parametrize("name", ["fast", "balanced", "accurate", *GENOTYPES])
def test_reference_evaluator_agrees_with_onnxruntime(replace_onnxruntime, name):
    model = convert_to_model(create_network(GENOTYPES[name], 0)) if name in GENOTYPES else load_model(name)
    proto, (left, right) = model.specialize(None, 32).proto, generate_check_pair((75, 37), 32)
    inputs = {"left": left[None], "right": right[None]}
    expected_outputs = executor.create_executor(proto)(inputs)
    replace_onnxruntime()
    for actual, expected in zip(executor.create_executor(proto)(inputs), expected_outputs, strict=True):
        assert actual.shape == expected.shape
        assert np.isclose(actual, expected, atol=0.05).mean() >= 0.99


def test_int8_is_calibrated_and_verified_without_onnxruntime(replace_onnxruntime):
    model, pairs = load_model("fast").specialize((160, 96), 64), [generate_check_pair((160, 96))]
    expected_ranges = measure_activation_ranges(model, pairs)
    replace_onnxruntime()
    ranges = measure_activation_ranges(model, pairs)
    assert ranges == pytest.approx(expected_ranges, rel=1e-4)
    assert verify_with_executor(convert_precision(model, "int8", ranges)) >= 0.85


def test_reference_evaluator_detects_modified_function(replace_onnxruntime):
    model = load_model("fast").specialize((160, 96), 64)
    match_function = next(function for function in model.proto.functions if function.name == "Match")
    next(node for node in match_function.node if node.op_type == "ArgMin").op_type = "ArgMax"
    replace_onnxruntime()
    with pytest.raises(DdeError, match="ONNX's reference evaluator agree on only"):
        verify_with_executor(model)
