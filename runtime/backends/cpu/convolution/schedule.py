"""Scheduling layers as passes. A pass is a run of steps of one resolution that advance down the image together."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from densedisp_edge.graph.layers import Layer, Shape
from densedisp_edge.graph.shape_inference import GraphPlan, OperatorNode
from densedisp_edge.runtime.backends.cpu.convolution.kernel import CONVOLVE, DEPTHWISE, EXPORT, IMPORT

TensorKey = str | tuple[str]  # a tensor's name, or its `get_export_key`


def get_export_key(name: str) -> TensorKey:
    """Return the key of the contiguous [C,H,W] copy of the tensor `name`, which a custom operator reads."""
    return (name,)


@dataclass(eq=False)
class Step:
    """A layer, or the copy of a tensor into (IMPORT) or out of (EXPORT) the arena's padded layout."""

    kind: int
    output: TensorKey
    shape: Shape
    input_halos: dict[TensorKey, tuple[int, int]]  # for each input, the rows read above and below the output row
    layer: Layer | None = None
    lead: int = 0  # rows below the pass's current row that later steps need from this one
    lag: int = 0  # rows above it
    ring_rows: int = 1  # rows of the output that later steps of the pass need at once

    @property
    def is_resampling(self) -> bool:
        """Whether the step is a strided convolution, or a layer without filters that only upsamples."""
        return self.layer is not None and (self.layer.stride > 1 or not self.layer.filters.size)


Pass = list[Step]


class ScheduledSegment(NamedTuple):
    """The passes between two custom operators."""

    passes: list[Pass]
    export_lifetimes: dict[str, int]  # for each exported tensor, the later segments that run before its last reader


def _create_layer_step(layer: Layer) -> Step:
    rows_below = layer.dilation * (layer.filters.shape[-1] - 1) - layer.padding
    halos: dict[TensorKey, tuple[int, int]] = {
        **dict.fromkeys(layer.inputs, (0, 0)),
        layer.source: (layer.padding, rows_below),
    }
    return Step(DEPTHWISE if layer.is_depthwise else CONVOLVE, layer.output, layer.shape, halos, layer)


def _create_steps(layers: Sequence[Layer], imports: dict[str, Shape], exports: Collection[str]) -> Iterator[Step]:
    """Yield the steps of `layers`. A tensor is removed from `imports` at its first use, so it is copied once."""
    for layer in layers:
        for name in layer.inputs:
            if name in imports:
                yield Step(IMPORT, name, imports.pop(name), {})
        yield _create_layer_step(layer)
        if layer.output in exports:
            yield Step(EXPORT, get_export_key(layer.output), layer.shape, {layer.output: (0, 0)})


def _find_pass_to_join(step: Step, passes: list[Pass]) -> Pass | None:
    """Return the last pass that produces an input of `step`, if both have the same resolution."""
    producers = (steps for steps in reversed(passes) if any(other.output in step.input_halos for other in steps))
    producer = next(producers, None)
    return producer if producer and not step.is_resampling and step.shape[1:] == producer[0].shape[1:] else None


def _assign_row_offsets(steps: Pass) -> None:
    """Set each step's `lead`, `lag` and `ring_rows` from the halos of its readers."""
    for index, step in reversed(list(enumerate(steps))):
        readers = [
            (reader, *reader.input_halos[step.output])
            for reader in steps[index + 1 :]
            if step.output in reader.input_halos
        ]
        for reader, rows_above, rows_below in readers:
            step.lead, step.lag = max(step.lead, reader.lead + rows_below), max(step.lag, reader.lag + rows_above)
        step.ring_rows = 1 + max((step.lead - reader.lead + above for reader, above, _ in readers), default=0)


def _group_into_passes(steps: Iterator[Step]) -> list[Pass]:
    passes: list[Pass] = []
    for step in steps:
        if existing_pass := _find_pass_to_join(step, passes):
            existing_pass.append(step)
        else:
            passes.append([step])
    for pass_steps in passes:
        _assign_row_offsets(pass_steps)
    return passes


def schedule_segments(plan: GraphPlan) -> list[ScheduledSegment]:
    """Return the schedule of each convolution segment of `plan`, in order."""
    segment_layers: list[list[Layer]] = []
    imports: dict[str, Shape] = {}
    last_read: dict[str, int] = {}  # the number of segments that precede the last custom operator to read a tensor
    for part in plan.parts:
        if isinstance(part, OperatorNode):
            imports |= zip(part.outputs, part.output_shapes, strict=True)
            last_read |= dict.fromkeys(part.inputs, len(segment_layers))
        else:
            segment_layers.append(part.layers)
    segments = []
    for count, layers in enumerate(segment_layers, 1):
        lifetimes = {layer.output: last_read[layer.output] - count for layer in layers if layer.output in last_read}
        segments.append(ScheduledSegment(_group_into_passes(_create_steps(layers, imports, lifetimes)), lifetimes))
    return segments
