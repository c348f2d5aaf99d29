"""The function bodies of the operators of the `edge` search space."""

from functools import partial

import numpy as np
from onnx import TensorProto

from densedisp_edge.export.onnx_builder import GraphBuilder, Value
from densedisp_edge.genotype import ALIGNMENT, STRIDE, EdgeGenotype, MrfGenes
from densedisp_edge.graph.operators import LABELS_ATTRIBUTE
from densedisp_edge.mrf import constants
from densedisp_edge.mrf.grid import AXES
from densedisp_edge.mrf.schedule import Schedule, add_messages

INFINITE_COST = 16384.0  # exceeds every belief


def _convert_to_planes(graph: GraphBuilder, image: Value) -> Value:
    """Convert `image` from uint8 [1,H,W,3] to float32 [1,3,H,W]."""
    return graph.Transpose(graph.Cast(image, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])


def standardize_image(graph: GraphBuilder, image: Value) -> Value:
    """Convert `image` from uint8 [1,H,W,3] to standardized float32 [1,3,H,W]."""

    def compute_mean(values: Value) -> Value:
        return graph.ReduceMean(graph.ReduceMean(values, [3]))  # rows first, as one long float32 sum loses precision

    planes = _convert_to_planes(graph, image)
    centered = planes - compute_mean(planes)
    return centered / (graph.Sqrt(compute_mean(centered * centered)) + constants.CONTRAST_EPSILON)


def build_prepare(graph: GraphBuilder, genotype: EdgeGenotype, image: Value) -> list[Value]:
    """Build the Prepare operator, whose pixel unshuffle and color conversion are one strided convolution."""
    planes = standardize_image(graph, image)
    padding = graph.Mod(graph.Neg(graph.Shape(planes, start=2)), ALIGNMENT)
    padded = graph.Pad(planes, graph.Concat([0] * 6, padding, axis=0), mode="edge")
    filters = np.zeros((6, 3, STRIDE, STRIDE))
    for phase in range(4):
        filters[phase, :, phase // 2, phase % 2] = (0.25, 0.5, 0.25)
    filters[4, 0], filters[5, 2], filters[4:, 1] = 0.25, 0.25, -0.25  # the cell's mean B-G and R-G
    return [graph.Conv(padded, filters[: genotype.plane_count], strides=[STRIDE, STRIDE])]


def _compute_costs(graph: GraphBuilder, left: Value, right: Value, right_columns: Value) -> Value:
    """Return the cost volume [H,W,L] of features [1,C,H,W]. `right_columns` [W,L] holds x - label."""

    def quantize_features(features: Value) -> Value:
        gain = constants.FEATURE_SCALE / graph.Sqrt(graph.ReduceSumSquare(features, [1]) + constants.FEATURE_EPSILON)
        return graph.Squeeze(graph.Round(features * gain), [0])

    clamped_columns = graph.Max(right_columns, 0)

    def correlate_row(body: GraphBuilder, left_row: Value, right_row: Value) -> list[Value]:
        return [body.GatherElements(body.MatMul(left_row, right_row), clamped_columns, axis=1)]

    rows = [
        graph.Transpose(quantize_features(left), perm=[1, 2, 0]),
        graph.Transpose(quantize_features(right), perm=[1, 0, 2]),
    ]
    products = graph.add_scan(correlate_row, [], rows)
    costs = float(constants.UNCORRELATED_COST) - graph.Floor(products * 0.5**constants.COST_SHIFT)
    return graph.Where(graph.Less(right_columns, 0), float(constants.OUT_OF_VIEW_COST), costs)


def _shift_tensor(graph: GraphBuilder, values: Value, *offsets: int) -> Value:
    """Shift `values` toward higher indices by one offset per axis, filling with zeros."""
    if not any(offsets):
        return values
    padded = graph.Pad(values, [max(sign * offset, 0) for sign in (1, -1) for offset in offsets])
    starts = [max(-offset, 0) for offset in offsets]
    return graph.Slice(padded, starts, graph.Shape(values) + starts)


def compute_beliefs(graph: GraphBuilder, costs: Value, penalty_fractions: Value, genes: MrfGenes) -> Value:
    """Return the beliefs [H,W,L] after message passing on `costs` [H,W,L] with `penalty_fractions` [1,3*axes,H,W]."""
    max_penalty = float(constants.get_max_penalty(genes.directions))
    penalties = graph.Round(graph.Clip(penalty_fractions, 0.0, 1.0) * max_penalty)
    channels = constants.count_penalty_channels(genes.directions)
    planes = graph.Split(graph.Transpose(penalties, perm=[1, 2, 3, 0]), axis=0, num_outputs=channels, outputs=channels)
    planes = [graph.Squeeze(plane, [0]) for plane in planes]

    def build_step(line_step: int, lateral_step: int, body: GraphBuilder, *values: Value) -> list[Value]:
        """Process one image line. The states are the messages to this line and to the next `line_step - 1` lines."""
        message, *pending_messages = values[:line_step]
        unary, increment_penalty, decrement_penalty, jump_penalty, *opposite = values[line_step:]
        belief = unary + message
        if genes.is_reweighted:
            opposite_message = opposite[0] if opposite else 0.0
            belief = body.Floor((belief + opposite_message) * 0.5) - opposite_message
        normalized = belief - body.ReduceMin(belief, [1])
        padded = body.Pad(normalized, [0, 1, 0, 1], INFINITE_COST)
        next_message = body.Min(
            normalized,
            jump_penalty,
            body.slice_axis(padded, 1, 0, -2) + increment_penalty,
            body.slice_axis(padded, 1, 2) + decrement_penalty,
        )
        return [*pending_messages, _shift_tensor(body, next_message, lateral_step, 0), message]

    def sweep_axis(unary: Value, opposite: Value | None, axis: int, reverse: bool) -> Value:
        """Return the messages of one direction. The Scan iterates over rows, or over columns for a horizontal axis."""
        dy, dx = AXES[axis]
        increment, decrement, jump = planes[constants.PENALTIES_PER_AXIS * axis :][: constants.PENALTIES_PER_AXIS]
        # A step needs the penalties of its outgoing edge. In a forward sweep, those are stored at the next pixel.
        edge_penalties = (
            [decrement, increment, jump]
            if reverse
            else [_shift_tensor(graph, plane, -dy, -dx, 0) for plane in (increment, decrement, jump)]
        )
        sequences = [unary, *edge_penalties, *([opposite] if opposite else [])]
        line_step, lateral_step = (dy, -dx if reverse else dx) if dy else (1, 0)
        if not dy:
            sequences = [graph.Transpose(sequence, perm=[1, 0, 2]) for sequence in sequences]
        *_, messages = graph.add_scan(
            partial(build_step, line_step, lateral_step),
            [graph.ConstantOfShape(graph.Shape(sequences[0], start=1))] * line_step,
            sequences,
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_directions=[int(reverse)],
        )
        return messages if dy else graph.Transpose(messages, perm=[1, 0, 2])

    return add_messages(costs, sweep_axis, Schedule.from_genes(genes))


def build_match(
    graph: GraphBuilder, genotype: EdgeGenotype, left: Value, right: Value, penalty_fractions: Value
) -> list[Value]:
    """Build the Match operator, in float32 arithmetic on integer values."""
    label_count = graph.read_attribute(LABELS_ATTRIBUTE)
    labels = graph.Range(0, label_count, 1)
    columns = graph.Unsqueeze(graph.Range(0, graph.get_dimension(left, 3), 1), [1])
    costs = _compute_costs(graph, left, right, columns - labels)
    beliefs = compute_beliefs(graph, costs, penalty_fractions, genotype.mrf)

    label = graph.ArgMin(beliefs, axis=2)  # [H,W,1], like each per-pixel value below
    float_label = graph.Cast(label, to=TensorProto.FLOAT)
    window = graph.Clip(label + [-1, 0, 1], 0, label_count - 1)  # noqa: RUF005
    lower_belief, min_belief, upper_belief = graph.Split(
        graph.GatherElements(beliefs, window, axis=2), axis=2, num_outputs=3, outputs=3
    )
    is_interior = graph.And(graph.Greater(label, 0), graph.Less(label, label_count - 1))
    offset = (lower_belief - upper_belief) / (2.0 * (graph.Max(lower_belief, upper_belief) - min_belief) + 2.0)
    offset = graph.Where(is_interior, offset, 0.0)
    disparity = float_label + offset

    def apply_softsign(difference: Value) -> Value:
        return difference / (1.0 + constants.STEP_SOFTNESS * graph.Abs(difference))

    def compute_step_cue(axis: int) -> Value:
        previous = graph.Concat(
            graph.slice_axis(disparity, axis, 0, 1), graph.slice_axis(disparity, axis, 0, -1), axis=axis
        )
        return apply_softsign(disparity - previous)

    second_min_belief = graph.ReduceMin(
        graph.ScatterElements(beliefs, window, graph.Expand(INFINITE_COST, graph.Shape(window)), axis=2), [2]
    )
    window_costs = graph.GatherElements(costs, window, axis=2) / constants.COST_UNIT
    lower_cost, cost, upper_cost = graph.Split(window_costs, axis=2, num_outputs=3, outputs=3)
    right_column = graph.Max(columns - label, 0)
    # TensorRT cannot scatter a maximum, so each right pixel gathers the labels of all left pixels that could map to it.
    float_labels = graph.Cast(labels, to=TensorProto.FLOAT)
    left_columns = graph.Min(columns + labels, graph.get_dimension(left, 3))
    candidates = graph.Gather(graph.Pad(graph.Squeeze(float_label, [2]), [0, 0, 0, 1], -1.0), left_columns, axis=1)
    max_label = graph.ReduceMax(graph.Where(graph.Equal(candidates, float_labels), float_labels, 0.0), [2])
    cues = {
        "margin": graph.Min(second_min_belief - min_belief, float(constants.MAX_MARGIN)) / constants.MARGIN_UNIT,
        "cost": cost,
        "slope": lower_cost - upper_cost,
        "curvature": lower_cost + upper_cost - 2.0 * cost,
        "offset": offset,
        "hidden": graph.Where(
            graph.Greater(right_column, 0),
            apply_softsign(graph.GatherElements(max_label, right_column, axis=1) - float_label),
            -1.0,
        ),
        "step_x": compute_step_cue(1),
        "step_y": compute_step_cue(0),
    }
    outputs = [disparity, graph.Concat(*(cues[name] for name in constants.CUES), axis=2)]
    return [graph.Unsqueeze(graph.Transpose(output, perm=[2, 0, 1]), [0]) for output in outputs]


def build_refine(
    graph: GraphBuilder, genotype: EdgeGenotype, disparity: Value, logits: Value, image: Value
) -> list[Value]:
    """Build the Refine operator, with one unrolled mixing round per dilation."""
    weights = graph.Relu(1.0 + logits / float(constants.WEIGHT_POWER))
    for _ in range(constants.WEIGHT_SQUARINGS):
        weights = weights * weights

    def compute_neighbor_differences(center: Value, dilation: int) -> list[Value]:
        padded = graph.Pad(center, [0, 0, dilation, dilation] * 2, mode="edge")
        origins = ([dilation * (1 + dy), dilation * (1 + dx)] for dy, dx in constants.NEIGHBOR_OFFSETS)
        return [
            graph.Slice(padded, origin, graph.Shape(center, start=2) + origin, [2, 3]) - center for origin in origins
        ]

    def slice_channels(planes: Value, start: int, count: int) -> Value:
        return graph.slice_axis(planes, 1, start, start + count)

    disparity = disparity + constants.RESIDUAL_UNIT * slice_channels(logits, constants.RESIDUAL_CHANNEL, 1)
    for index, dilation in enumerate(genotype.dilations):
        weight = slice_channels(weights, constants.MIXING_CHANNEL + 4 * index, 4)
        update = graph.ReduceSum(weight * graph.Concat(*compute_neighbor_differences(disparity, dilation), axis=1), [1])
        disparity = disparity + update / (1.0 + graph.ReduceSum(weight, [1]))

    disparity = float(STRIDE) * disparity
    left, right, up, down = compute_neighbor_differences(disparity, 1)
    differences_x = graph.Concat(left, right, left, right, axis=1)
    differences_y = graph.Concat(up, up, down, down, axis=1)
    weights_x, weights_y = (slice_channels(weights, constants.UPSAMPLING_CHANNEL + start, 4) for start in (0, 4))
    weight_sum = 1.0 + weights_x + weights_y
    shift = (weights_x * differences_x + weights_y * differences_y) / weight_sum
    variance = (
        weights_x * differences_x * differences_x + weights_y * differences_y * differences_y
    ) / weight_sum - shift * shift
    odds = slice_channels(weights, constants.CONFIDENCE_CHANNEL, 1)
    max_disparity = graph.Cast(graph.read_attribute(LABELS_ATTRIBUTE) * STRIDE, to=TensorProto.FLOAT)
    disparity = graph.Clip(disparity + shift, 0.0, max_disparity)
    confidence = odds / (odds + 1.0 + variance * variance)
    confidence = graph.Where(graph.Greater(disparity, max_disparity - constants.RANGE_END_MARGIN), 0.0, confidence)
    size = graph.Shape(image, start=1, end=3)
    return [
        graph.Squeeze(graph.Slice(graph.DepthToSpace(cells, blocksize=STRIDE), [0, 0], size, [2, 3]), [1])
        for cells in (disparity, confidence)
    ]


def build_confidence_filter(
    graph: GraphBuilder, genotype: EdgeGenotype, disparity: Value, confidence: Value
) -> list[Value]:
    """Build the confidence filter, which removes flying pixels and occlusion edges along both axes."""
    for axis in (1, 2):
        size = graph.get_dimension(disparity, axis)
        far_before, before, after, far_after = (
            graph.Gather(
                disparity, graph.Clip(graph.Range(0, size, 1) + step * constants.FILTER_RADIUS, 0, size - 1), axis=axis
            )
            for step in (-2, -1, 1, 2)
        )
        near_gap, far_gap = graph.Max(before, after) - disparity, disparity - graph.Min(before, after)
        is_step = graph.Less(
            graph.Abs(far_after - far_before), constants.FLYING_PIXEL_MAX_SPAN_RATIO * (near_gap + far_gap)
        )
        is_flying = graph.And(graph.Greater(graph.Min(near_gap, far_gap), constants.FLYING_PIXEL_MIN_GAP), is_step)
        confidence = graph.Where(
            graph.Or(is_flying, graph.Greater(near_gap - far_gap, constants.OCCLUSION_EDGE_MIN_STEP)), 0.0, confidence
        )
    confidence = confidence / (confidence + (1.0 - confidence) / constants.FILTERED_ODDS_GAIN)
    return [graph.Identity(disparity), confidence]


def build_downsample(graph: GraphBuilder, genotype: EdgeGenotype, image: Value) -> list[Value]:
    """Build the operator that returns the rounded mean of each 2x2 cell of a uint8 image [1,H,W,3]."""
    planes = _convert_to_planes(graph, image)
    padded = graph.Pad(planes, graph.Concat([0] * 6, graph.Mod(graph.Shape(planes, start=2), 2), axis=0), mode="edge")
    means = graph.Floor(graph.AveragePool(padded, kernel_shape=[2, 2], strides=[2, 2]) + 0.5)
    return [graph.Cast(graph.Transpose(means, perm=[0, 2, 3, 1]), to=TensorProto.UINT8)]


def build_upsample(
    graph: GraphBuilder, genotype: EdgeGenotype, disparity: Value, confidence: Value, image: Value
) -> list[Value]:
    """Build the operator that upsamples both results to the size of `image`, and doubles the disparity."""

    def upsample_map(values: Value) -> Value:
        upsampled = graph.resize_nearest(graph.Unsqueeze(values, [1]), 2.0)
        return graph.Squeeze(graph.Slice(upsampled, [0, 0], graph.Shape(image, start=1, end=3), [2, 3]), [1])

    return [upsample_map(2.0 * disparity), upsample_map(confidence)]
