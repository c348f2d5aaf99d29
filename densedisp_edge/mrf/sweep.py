"""The sweep kernel of ISGMR and TRWP: message passing along the scanlines of one axis, in both directions.

Notation. A scanline visits the pixels i = 0, 1, ..., n - 1. `base[i]` is the cost vector of pixel i plus its messages
from the other axes. A step computes the message across one edge from the belief h of the sending pixel:

    step(h)[l] = t[l] - min(t),   where t[l] = min over k of (h[k] + V(k, l))

The kernel computes the forward messages f, which it buffers, and then the reverse messages r:

    f[0] = 0        f[i + 1] = step(base[i] + f[i])
    r[n - 1] = 0    r[i - 1] = step(base[i] + r[i])
    sink[i] = base[i] + f[i] + r[i]                      (`SweepBuffers` selects other sums)

With reweighting (TRWP with rho = 0.5), a belief h becomes (h + o) / 2 - o before the step, where o is the message of
the opposite direction: r from the previous iteration in the forward phase, and f in the reverse phase.

The kernel is specialized on the classes of three NamedTuple arguments, whose methods replace the `@overridable`
functions below:

    source   provides the costs           `Volume`, `correlation.CorrelationSource`
    sink     receives the sums            `Volume`, `selection.WinnerTakesAllSink`
    step     implements V                 `penalty_steps.PenaltyStep`, and the three classes in `table_steps`

Backpropagation runs the same kernel on gradients, with a transposed step: `penalty_steps.PenaltyGradientStep` or
`table_gradient.TableGradientStep`.

Layout. A volume is a C-contiguous array [pixel, lane] of int16, float32 or float64. Pixels are in raster order, and
the lanes are the labels plus padding. A *group* of scanlines advances in lockstep, because each step of a single
scanline would stall on the latency of the previous step's minimum. A *visit index* numbers the pixels in the order of
the forward phase: by group, then by position along the scanline, then by scanline.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from densedisp_edge.cpu.simd import (
    CACHE_LINE_BYTES,
    Vector,
    VectorWidth,
    broadcast,
    get_vector_width,
    inlined,
    iterate_blocks,
    kernel,
    load,
    overridable,
    prefetch,
    store,
)
from densedisp_edge.mrf.grid import Scanlines

Step: TypeAlias = Any  # a NamedTuple that overrides `compute_messages`, and optionally `reweight_belief`

PREFETCH_DISTANCE = 2  # in steps along a scanline
_WIDTH_1 = get_vector_width(1)


class Volume(NamedTuple):
    """A source or sink that is read from or written to memory."""

    values: np.ndarray  # [pixel, lane]


class Wavefront(NamedTuple):
    """One thread's state for the current pixel of each scanline in a group. A step maps `beliefs` to `messages`."""

    beliefs: np.ndarray  # [line, lane]; a banded step reads infinite margins before and after each row
    messages: np.ndarray  # [line, lane]
    scratch: np.ndarray  # [lane]


class EdgeBatch(NamedTuple):
    """The edges that a wavefront crosses next, one for each active scanline.

    An edge's weight or penalties are stored at its second pixel along the axis, whichever direction is swept.
    """

    line_starts: np.ndarray  # [line]: index of each scanline's first pixel
    pixel_offset: int  # from a scanline's first pixel to the edge's second pixel
    is_reverse: bool  # whether messages travel against the axis
    visit_index: int  # of the second pixel of the first scanline's edge; the other scanlines follow consecutively
    pixel_stride: int  # from this edge to the next; used only for prefetching


class Backpointers(NamedTuple):
    """The argmins of the forward pass, which are all that backpropagation needs.

    Both arrays are uint8, or uint16 above 256 lanes. The shapes below are those of one sweep, where direction 0 is
    along the axis and 1 against it. Outside the kernel, both have two more leading axes, [iteration, axis].
    """

    sources: np.ndarray  # [direction, visit, lane]: the minimizing k for each label l, or a transition code
    argmins: np.ndarray  # [direction, visit]: the label at which the message is 0


class SweepBuffers(NamedTuple):
    """The optional inputs and outputs of one sweep. An array with no rows is skipped.

    base = source + other_messages
    sink = f + r + (base if adds_base) + sink_addend
    """

    other_messages: np.ndarray  # input [pixel, lane]: other axes' messages from the previous iteration
    sink_addend: np.ndarray  # input [pixel, lane]; may be the sink's own volume
    adds_base: bool
    axis_messages: np.ndarray  # output [pixel, lane]: f + r
    is_reweighted: bool
    reverse_input: np.ndarray  # input [visit, lane]: r from the previous iteration, for reweighting
    reverse_output: np.ndarray  # output [visit, lane]: r; may be the same array as `reverse_input`


@overridable
def compute_costs(source: Any, start_line: int, stop_line: int, width: VectorWidth) -> None:
    """Fill `source.values` for a group of scanlines immediately before it is swept. The default does nothing."""


@overridable
def write_beliefs(sink: Any, pixel: int, stride: int, lane: int, beliefs: Vector, width: VectorWidth) -> None:
    """Consume the block of a pixel's output that starts at `lane`. The default stores it in `sink.values`."""
    store_with_prefetch(sink.values, pixel, stride, lane, beliefs, width)


@overridable
def reweight_belief(step: Step, belief: Vector, opposite: Vector) -> Vector:
    """Return TRWP's reweighted belief for rho = 0.5. `belief` excludes the `opposite` direction's message."""
    return (belief + opposite) * 0.5 - opposite


@overridable
def compute_messages(
    step: Step, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers | None, width: VectorWidth
) -> None:
    """Fill `wavefront.messages` from `wavefront.beliefs` for the scanlines of `edges`. Every step overrides this."""
    raise NotImplementedError


@inlined
def load_with_prefetch(volume: np.ndarray, pixel: int, stride: int, lane: int, width: VectorWidth) -> Vector:
    """Load the vector at `volume[pixel, lane]`, and prefetch that of a later step. A step advances `stride` pixels."""
    prefetch(volume, (pixel + PREFETCH_DISTANCE * stride, lane), width)
    return load(volume, (pixel, lane), width)


@inlined
def store_with_prefetch(
    volume: np.ndarray, pixel: int, stride: int, lane: int, values: Vector, width: VectorWidth
) -> None:
    """Store `values` at `volume[pixel, lane]`, and prefetch the destination of a later step."""
    prefetch(volume, (pixel + PREFETCH_DISTANCE * stride, lane), width)
    store(volume, (pixel, lane), values)


@inlined
def _load_base(
    costs: np.ndarray, buffers: SweepBuffers | None, pixel: int, stride: int, lane: int, width: VectorWidth
) -> Vector:
    base = load_with_prefetch(costs, pixel, stride, lane, width)
    if buffers is not None and buffers.other_messages.size:
        return base + load_with_prefetch(buffers.other_messages, pixel, stride, lane, width)
    return base


@inlined
def locate_edge(plane: np.ndarray, edges: EdgeBatch, line: int) -> np.uintp:
    """Return the index of a scanline's edge in `plane` [pixel], and prefetch the entry of a later edge."""
    pixel = edges.line_starts[np.uintp(line)] + edges.pixel_offset
    prefetch(plane, (pixel + PREFETCH_DISTANCE * edges.pixel_stride,), _WIDTH_1)
    return np.uintp(pixel)  # an unsigned index spares Numba's wraparound test for negative indices


@inlined
def prefetch_backpointers(backpointers: Backpointers, direction: np.uintp, edges: EdgeBatch, line: int) -> None:
    """Prefetch the backpointers that a later step of this scanline reads."""

    visit = (
        edges.visit_index
        + line
        + (-PREFETCH_DISTANCE if edges.is_reverse else PREFETCH_DISTANCE) * len(edges.line_starts)
    )
    for lane in range(0, backpointers.sources.shape[2], CACHE_LINE_BYTES):
        prefetch(backpointers.sources, (direction, visit, lane), _WIDTH_1)


@inlined
def count_active_lines(lengths: np.ndarray, position: int, count: int) -> int:
    """Return how many of the descending `lengths` exceed `position`, searching from the previous `count`."""
    while count and lengths[np.uintp(count - 1)] <= position:
        count -= 1
    while count < len(lengths) and lengths[np.uintp(count)] > position:
        count += 1
    return count


@kernel
def sweep(
    scanlines: Scanlines,
    start_line: int,
    stop_line: int,
    source: Any,
    sink: Any,
    buffers: SweepBuffers | None,
    step: Step,
    backpointers: Backpointers | None,
    wavefront: Wavefront,
    forward_messages: np.ndarray,
    width: VectorWidth,
) -> None:
    """Pass messages in both directions along a range of scanlines, by the recurrence in the module docstring.

    Args:
        scanlines: All scanlines of the axis.
        start_line: First scanline to sweep; a multiple of the group size.
        stop_line: End of the range of scanlines, exclusive.
        source: Provides the costs as `source.values` [pixel, lane].
        sink: Receives each pixel's sum. It may write to the source's volume.
        buffers: Optional inputs and outputs. With None, the sink receives source + f + r, and the branches for the
            other cases are not compiled.
        step: Computes the messages across an edge.
        backpointers: Written by a forward step unless None, and read by a gradient step.
        wavefront: This thread's state. Its number of lines is the group size.
        forward_messages: This thread's scratch [visit, lane] for f, with a row for each pixel of a group.
        width: Vector width in which the lanes are processed.
    """
    beliefs, messages, stride = wavefront.beliefs, wavefront.messages, scanlines.pixel_stride
    for group_start in range(start_line, stop_line, len(messages)):
        group_stop = min(group_start + len(messages), stop_line)
        starts, lengths = scanlines.starts[group_start:group_stop], scanlines.lengths[group_start:group_stop]
        first_visit = scanlines.visit_offsets[group_start]
        compute_costs(source, group_start, group_stop, width)

        # Forward phase. `visit` is relative to the group.
        messages[:] = 0
        active_count, visit = len(starts), 0
        for position in range(lengths[0]):
            for line in range(active_count):
                pixel = starts[np.uintp(line)] + position * stride
                for lane in iterate_blocks(messages, width):
                    message = load(messages, (line, lane), width)
                    store(forward_messages, (visit, lane), message)
                    belief = _load_base(source.values, buffers, pixel, stride, lane, width) + message
                    if buffers is not None and buffers.is_reweighted:
                        opposite = broadcast(messages, 0, width)
                        if buffers.reverse_input.size:
                            opposite = load(buffers.reverse_input, (first_visit + visit, lane), width)
                        belief = reweight_belief(step, belief, opposite)
                    store(beliefs, (line, lane), belief)
                visit += 1
            active_count = count_active_lines(lengths, position + 1, active_count)
            edges = EdgeBatch(starts[:active_count], (position + 1) * stride, False, first_visit + visit, stride)
            compute_messages(step, wavefront, edges, backpointers, width)

        # Reverse phase, which also writes the outputs.
        messages[:] = 0
        for position in range(lengths[0] - 1, -1, -1):
            active_count = count_active_lines(lengths, position, active_count)
            visit -= active_count
            for line in range(active_count):
                pixel = starts[np.uintp(line)] + position * stride
                for lane in iterate_blocks(messages, width):
                    base = _load_base(source.values, buffers, pixel, -stride, lane, width)
                    opposite = load_with_prefetch(forward_messages, visit + line, -active_count, lane, width)
                    message = load(messages, (line, lane), width)
                    belief = base + message
                    if buffers is None:
                        store(beliefs, (line, lane), belief)
                        write_beliefs(sink, pixel, -stride, lane, belief + opposite, width)
                        continue
                    store(
                        beliefs,
                        (line, lane),
                        reweight_belief(step, belief, opposite) if buffers.is_reweighted else belief,
                    )
                    if buffers.reverse_output.size:
                        store(buffers.reverse_output, (first_visit + visit + line, lane), message)
                    output = opposite + message
                    if buffers.axis_messages.size:
                        store_with_prefetch(buffers.axis_messages, pixel, -stride, lane, output, width)
                    if buffers.adds_base:
                        output = output + base
                    if buffers.sink_addend.size:
                        output = output + load_with_prefetch(buffers.sink_addend, pixel, -stride, lane, width)
                    write_beliefs(sink, pixel, -stride, lane, output, width)
            if position:
                edges = EdgeBatch(starts[:active_count], position * stride, True, first_visit + visit, -stride)
                compute_messages(step, wavefront, edges, backpointers, width)
