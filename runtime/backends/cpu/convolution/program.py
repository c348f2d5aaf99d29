"""All convolutions of a model at one image size, encoded as the tables that the kernel interprets."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from densedisp_edge import tracing
from densedisp_edge.cpu.simd import get_vector_width
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.graph.layers import Layer
from densedisp_edge.mrf.buffers import allocate_aligned
from densedisp_edge.runtime.backends.cpu.convolution import kernel
from densedisp_edge.runtime.backends.cpu.convolution.arena import ArenaLayout, TensorLayout
from densedisp_edge.runtime.backends.cpu.convolution.schedule import (
    Pass,
    ScheduledSegment,
    Step,
    TensorKey,
    get_export_key,
)

# Estimates that decide whether a segment is long enough to run on several threads.
MULTIPLY_ADD_NANOSECONDS = 0.02
STORE_NANOSECONDS = 0.3
ABSENT_TENSOR = TensorLayout(0, 0, 0, 1, 0)


def _pack_weights(layer: Layer) -> np.ndarray:
    """Return the bias and filters of `layer` in the order in which the kernel reads them."""
    rows = np.column_stack([layer.bias, layer.filters.transpose(0, 2, 1, 3).reshape(len(layer.bias), -1)])
    if not layer.is_depthwise:
        padded_rows = np.pad(rows, ((0, -len(rows) % kernel.CHANNEL_BLOCK), (0, 0)))
        rows = padded_rows.reshape(-1, kernel.CHANNEL_BLOCK, rows.shape[1]).transpose(0, 2, 1)
    return rows.astype(np.float32).ravel()


def _encode_step(step: Step, layouts: Mapping[TensorKey, TensorLayout], weight_offset: int) -> tuple[object, ...]:
    """Return `step` as a record of the kernel's STEP_DTYPE. The layer fields of an import or export are zero."""
    layer = step.layer
    source, addend = (layer.source, layer.addend) if layer else (next(iter(step.input_halos), None), None)
    fields = {
        "kind": step.kind,
        "lead": step.lead,
        "lag": step.lag,
        "output_channels": step.shape[0],
        "width": step.shape[2],
        "weight_offset": weight_offset,
        "source": layouts[source] if source else ABSENT_TENSOR,
        "addend": layouts[addend] if addend else ABSENT_TENSOR,
        "target": layouts[step.output],
    }
    if layer:
        fields |= {
            "input_channels": layer.filters.shape[1],
            "kernel_size": layer.filters.shape[2],
            "stride": layer.stride,
            "dilation": layer.dilation,
            "padding": layer.padding,
            "activation": layer.activation,
            "addend_scale": bool(addend) + layer.is_addend_upsampled,
        }
    return tuple(fields.get(name, 0) for name in kernel.STEP_DTYPE.names or ())


def _count_taps(step: Step) -> int:
    return step.layer.filters[0].size if step.layer else 0


def _estimate_nanoseconds(steps: Sequence[Step]) -> float:
    return sum(
        math.prod(step.shape) * (_count_taps(step) * MULTIPLY_ADD_NANOSECONDS + STORE_NANOSECONDS) for step in steps
    )


def _encode_bands(passes: Sequence[Pass], inputs: Sequence[TensorKey], thread_count: int) -> Iterator[tuple[int, ...]]:
    """Yield records of BAND_DTYPE. Adjacent bands both compute the halo between them, so there are few of them."""
    first_step = preceding_band_count = 0
    for steps in passes:
        height = steps[0].shape[1]
        input_index = inputs.index(steps[0].output) if steps[0].kind == kernel.IMPORT else 0
        band_count = min(thread_count, height, 1 + height // (1 + max(step.lead + step.lag for step in steps)))
        for index in range(band_count):
            rows = height * index // band_count, height * (index + 1) // band_count
            yield first_step, first_step + len(steps), *rows, preceding_band_count, input_index
        first_step, preceding_band_count = first_step + len(steps), preceding_band_count + band_count


def _sum_ticks_by_stage(steps: Sequence[Step], step_ticks: np.ndarray) -> Counter[tracing.Stage]:
    """Attribute each step's time to its layer. An import or export counts with a layer that reads or writes it."""
    layers, stage_ticks = [step.layer for step in steps if step.layer], Counter[tracing.Stage]()
    layer_names = {key: layer.name for layer in layers for key in (*layer.inputs, get_export_key(layer.output))}
    for step, ticks in zip(steps, step_ticks.tolist(), strict=True):
        stage_ticks[tracing.get_stage(step.layer.name if step.layer else layer_names[step.output])] += ticks
    return stage_ticks


class ConvolutionProgram:
    """Owns the arena and the packed weights that all of a model's `segments` share."""

    def __init__(self, segments: Sequence[ScheduledSegment], pool: ThreadPool) -> None:
        self._pool, self._layout = pool, ArenaLayout(segments, pool.count)
        self._arena = allocate_aligned(np.float32, self._layout.size)
        self._arena[:] = 0
        steps = [step for segment in segments for pass_steps in segment.passes for step in pass_steps]
        packed = {step: _pack_weights(step.layer) for step in steps if step.layer}
        self._weights = np.concatenate([*packed.values()])
        self._weight_offsets = dict(zip(packed, accumulate(map(len, packed.values()), initial=0), strict=False))
        self._tap_offsets = [allocate_aligned(np.int64, max(map(_count_taps, steps))) for _ in range(pool.count)]

    def _get_exported_array(self, step: Step) -> np.ndarray:
        return self._arena[self._layout.tensors[0][step.output].offset :][: math.prod(step.shape)].reshape(step.shape)

    def compile_segment(
        self, segment: ScheduledSegment
    ) -> tuple[list[str], list[str], Callable[..., list[np.ndarray]]]:
        """Return the names of the segment's inputs and outputs, and the function between them.

        The tensors are float32 [C,H,W]. The outputs are views of the arena, which the next frame overwrites.
        """
        steps = [step for pass_steps in segment.passes for step in pass_steps]
        input_names = [str(step.output) for step in steps if step.kind == kernel.IMPORT]
        if len(input_names) not in (1, 2):
            raise ValueError(f"a convolution segment must have 1 or 2 inputs, got {len(input_names)}")
        step_tables = [
            np.array(
                [_encode_step(step, layouts, self._weight_offsets.get(step, 0)) for step in steps], kernel.STEP_DTYPE
            )
            for layouts in self._layout.tensors
        ]
        pool = self._pool.limit_for_duration(_estimate_nanoseconds(steps))
        bands = np.array([*_encode_bands(segment.passes, input_names, pool.count)], kernel.BAND_DTYPE)
        exported_arrays = {step.output: self._get_exported_array(step) for step in steps if step.kind == kernel.EXPORT}
        outputs = [exported_arrays[get_export_key(name)] for name in segment.export_lifetimes]
        vector_widths = get_vector_width(kernel.TILE_WIDTH), get_vector_width(kernel.MARGIN)

        def run_segment(*inputs: np.ndarray) -> list[np.ndarray]:
            counters, timer = np.zeros(kernel.FINISHED_BANDS + 1, np.int64), tracing.get_current_timer()
            step_ticks = np.zeros((pool.count, len(steps) if timer else 0), np.int64)

            def run_thread(thread_index: int, *_: int) -> None:
                kernel.run_bands(
                    bands, counters, step_tables[thread_index], (inputs[0], inputs[-1]), self._arena, self._weights,
                    self._tap_offsets[thread_index], step_ticks[thread_index], *vector_widths,
                )  # fmt: skip

            pool.run_partitioned(pool.count, run_thread)
            if timer:
                timer.distribute(timer.read_and_restart(), _sum_ticks_by_stage(steps, step_ticks.sum(0)))
                timer.read_and_restart()  # excludes this bookkeeping from the frame
            return outputs

        return input_names, list(segment.export_lifetimes), run_segment
