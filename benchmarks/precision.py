"""The effect of each precision, emulated on the CPU: python benchmarks/precision.py DATA

The tolerances in runtime/backends/parity.py come from the agreement that this prints.
"""

import argparse
import copy
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from densedisp_edge import Stereo
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.evaluation.metrics import compute_score
from densedisp_edge.export.quantization import convert_precision, measure_activation_ranges
from densedisp_edge.graph.model_file import DOMAIN, PRECISIONS, Model
from densedisp_edge.graph.model_lookup import list_shipped_models, load_model
from densedisp_edge.runtime.backends.parity import TOLERANCES, compute_agreement, generate_check_pair
from densedisp_edge.runtime.result import VALID_CONFIDENCE

SIZES_AND_MAX_DISPARITIES = (((160, 120), 32), ((320, 240), 64), ((322, 181), 64), ((640, 480), 128), ((752, 480), 96))
CALIBRATION_SETS = ("kitti2015", "eth3d", "middeval3")
FP16_BITS = 11
ACCUMULATION_LOSS_BITS = 3  # some of TensorRT's layers also sum in fp16, over hundreds of terms
MAX_DISPARITY = 128


def create_emulating_session(model: Model, bits: int) -> onnxruntime.InferenceSession:
    """onnxruntime would compute fp16 layers in float32, so each of their results is rounded by Veltkamp's split."""
    proto, nodes, fp16_tensors = copy.deepcopy(model.proto), [], set()
    for tensor in proto.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    proto.graph.initializer.append(numpy_helper.from_array(np.float32(2 ** (24 - bits) + 1), "split"))
    for node in copy.deepcopy(proto.graph).node:
        is_fp16 = node.domain != DOMAIN and bool(fp16_tensors & set(node.input))
        if node.op_type == "Cast":
            is_fp16, node.attribute[0].i = node.attribute[0].i == TensorProto.FLOAT16, TensorProto.FLOAT
        nodes.append(node)
        if is_fp16:
            fp16_tensors.add(name := node.output[0])
            exact, scaled, rest = (f"{name}/{part}" for part in ("exact", "scaled", "rest"))
            node.output[0] = exact
            steps = (
                ("Mul", [exact, "split"], [scaled]),
                ("Sub", [scaled, exact], [rest]),
                ("Sub", [scaled, rest], [name]),
            )
            nodes += [helper.make_node(*step) for step in steps]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def run_session(session: onnxruntime.InferenceSession, left: np.ndarray, right: np.ndarray) -> list[np.ndarray]:
    return [values[0] for values in session.run(None, {"left": left[None], "right": right[None]})]


def measure_precision(name: str, precision: str, data_directory: Path) -> tuple[str, ...]:
    model, agreements, activation_ranges = load_model(name), [], [None]
    if precision == "int8":
        scenes = (
            [pair.load() for pair in find_pairs(data_directory / directory)[:4]] for directory in CALIBRATION_SETS
        )
        activation_ranges = [
            measure_activation_ranges(model, ((item.left, item.right) for item in scene_subset))
            for scene_subset in scenes
        ]
    for (size, max_disparity), ranges in product(SIZES_AND_MAX_DISPARITIES, activation_ranges):
        converted, views = (
            convert_precision(model.specialize(None, max_disparity), precision, ranges),
            generate_check_pair(size, max_disparity),
        )
        expected = Stereo(converted, backend="cpu")(*views)
        actual = run_session(create_emulating_session(converted, FP16_BITS - ACCUMULATION_LOSS_BITS), *views)
        agreements.append(compute_agreement(expected, *actual, TOLERANCES[precision]))
    session, scores = (
        create_emulating_session(
            convert_precision(model.specialize(None, MAX_DISPARITY), precision, activation_ranges[0]), FP16_BITS
        ),
        [],
    )
    for pair in find_pairs(data_directory / CALIBRATION_SETS[0])[4::3]:
        disparity, confidence = run_session(session, (scene := pair.load()).left, scene.right)
        scores.append(compute_score(disparity, confidence >= VALID_CONFIDENCE, scene, pair.dataset.rule))
    bad, valid = (np.mean([getattr(item, field) for item in scores]) for field in ("bad_percent", "valid_percent"))
    return (
        name,
        precision,
        f"{min(agreements):.2%}",
        f"{TOLERANCES[precision].min_agreement:.0%}",
        f"{bad:.2f}%",
        f"{valid:.1f}%",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", action="append")
    options = parser.parse_args()
    rows = [
        measure_precision(*case, options.data) for case in product(options.model or list_shipped_models(), PRECISIONS)
    ]
    print_table(
        ("Model", "Precision", "Minimum agreement", "Required", "KITTI 2015 bad", "Valid"), rows, text_columns=2
    )


if __name__ == "__main__":
    main()
