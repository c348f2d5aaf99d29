"""The function bodies of the operators of the `paper` search space."""

import numpy as np
from onnx import TensorProto

from densedisp_edge.export.onnx_builder import GraphBuilder, Value
from densedisp_edge.export.onnx_functions.edge import compute_beliefs, standardize_image
from densedisp_edge.genotype import PATCH_SIZE, PaperGenotype
from densedisp_edge.graph.operators import LABELS_ATTRIBUTE
from densedisp_edge.mrf import constants


def build_standardize(graph: GraphBuilder, genotype: PaperGenotype, image: Value) -> list[Value]:
    """Build the standardization operator, with the zero border that the valid convolutions remove."""
    return [graph.Pad(standardize_image(graph, image), [0, 0, PATCH_SIZE // 2, PATCH_SIZE // 2] * 2)]


def _apply_box_filter(graph: GraphBuilder, planes: Value, window_size: int) -> Value:
    padded = graph.Pad(planes, [0, 0, window_size // 2, window_size // 2] * 2, mode="edge")
    return graph.AveragePool(graph.AveragePool(padded, kernel_shape=[window_size, 1]), kernel_shape=[1, window_size])


def build_argmax(graph: GraphBuilder, genotype: PaperGenotype, left: Value, right: Value) -> list[Value]:
    """Build the Argmax operator, with the genotype's optional MRF and median filter."""
    label_count, width = graph.read_attribute(LABELS_ATTRIBUTE), graph.get_dimension(left, 3)
    labels, columns = graph.Range(0, label_count, 1), graph.Range(0, width, 1)

    def cast_to_float(values: Value) -> Value:
        return graph.Cast(values, to=TensorProto.FLOAT)

    def compute_scores(reference: Value, target: Value, sign: int) -> Value:
        """Return the inner products [H,W,L] of `reference` at x with `target` at x + sign * label."""
        matched_columns = graph.Clip(graph.Unsqueeze(columns, [1]) + sign * labels, 0, width - 1)
        sequences = [
            graph.Transpose(graph.Squeeze(reference, [0]), perm=[1, 2, 0]),
            graph.Transpose(graph.Squeeze(target, [0]), perm=[1, 0, 2]),
        ]
        return graph.add_scan(
            lambda body, *rows: [body.GatherElements(body.MatMul(*rows), matched_columns, axis=1)], [], sequences
        )

    scores = compute_scores(left, right, -1)
    right_label = graph.ArgMax(compute_scores(right, left, 1), axis=2, keepdims=0)
    costs = graph.Min(
        graph.Ceil(constants.SCORE_GAIN * (graph.ReduceMax(scores, [2]) - scores)), float(constants.MAX_COST)
    )
    if genotype.mrf:
        fractions = np.reshape(constants.FIXED_PENALTIES * (genotype.mrf.directions // 2), (1, -1, 1, 1))
        costs = compute_beliefs(graph, costs, graph.Expand(fractions, graph.Shape(left, start=2)), genotype.mrf)
    label = graph.ArgMin(costs, axis=2, keepdims=0)
    if genotype.median:  # the median is the number of thresholds that more than half of the window exceeds
        is_above = cast_to_float(graph.Greater(label, graph.Unsqueeze(labels, [0, 2, 3])))
        is_majority = cast_to_float(graph.Greater(_apply_box_filter(graph, is_above, constants.MEDIAN_WINDOW), 0.5))
        label = graph.Cast(graph.ReduceSum(is_majority, [0, 1], keepdims=0), to=TensorProto.INT64)
    warped_label = graph.GatherElements(right_label, graph.Max(columns - label, 0), axis=1)
    is_in_range = graph.LessOrEqual(label, graph.Min(columns - 1, label_count - int(constants.RANGE_END_MARGIN)))
    is_consistent = graph.Unsqueeze(
        cast_to_float(graph.And(graph.LessOrEqual(graph.Abs(warped_label - label), 1), is_in_range)), [0, 1]
    )
    confidence = graph.Squeeze(is_consistent * _apply_box_filter(graph, is_consistent, constants.AGREEMENT_WINDOW), [1])
    return [graph.Unsqueeze(cast_to_float(label), [0]), confidence]
