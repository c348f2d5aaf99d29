"""Classification of a pairwise table, and its memory layout for the fastest step that is exact for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from densedisp_edge.cpu.simd import VectorWidth, get_vector_width
from densedisp_edge.mrf.buffers import allocate_aligned, round_up
from densedisp_edge.mrf.table_steps import BandedStep, DenseStep, LinearStep, compute_stage_offsets

MAX_NARROW_RADIUS = 2  # up to this band radius, `BandedStep` is faster than the distance transform of `LinearStep`
DENSE_ROWS_PER_DIAGONAL = 2  # one diagonal in `BandedStep` takes as long as this many table rows in `DenseStep`
PEAK_BYTES_PER_ENTRY = 50  # temporary memory of `prepare_table`, per table entry
LINEAR_TOLERANCE_ULPS = 4  # permitted deviation of an entry from slope * distance, in ULPs of the largest entry


@dataclass(frozen=True)
class PreparedTable:
    """A pairwise table in the layout of its step."""

    form: str  # potts, banded, linear or dense
    create_step: Callable[[np.ndarray], DenseStep | BandedStep | LinearStep]  # takes one axis's weights [pixel]
    width: VectorWidth  # with which the step must be run
    margin: int = 0  # number of lanes that the step reads beyond each end of a belief


def stack_directions(table: np.ndarray, lane_count: int) -> np.ndarray:
    """Return `table` [L, L] and its transpose as [direction, k, lane].

    The padding lanes repeat the last label, so they never lower a message's minimum.
    """
    return np.pad(np.stack([table, table.T]), ((0, 0), (0, 0), (0, lane_count - len(table))), "edge")


def _evaluate_linear(slopes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return slope * |offset|, with `slopes[0]` for a positive offset l - k and `slopes[1]` for a negative one."""
    return slopes[(offsets < 0).astype(np.intp)] * abs(offsets)


def _compute_tolerance(pairwise: np.ndarray, dtype: np.dtype) -> float:
    """Return the relative rounding error that `pairwise` may have as `dtype`; 0 for exactly representable integers."""
    narrowest = min(pairwise.dtype, dtype, key=lambda option: option.itemsize) if pairwise.dtype.kind == "f" else dtype
    mantissa_bits = np.finfo(np.promote_types(narrowest, np.float32)).nmant
    is_exact = max(-float(pairwise.min()), float(pairwise.max())) < 2**mantissa_bits and (pairwise % 1 == 0).all()
    return 0.0 if is_exact else LINEAR_TOLERANCE_ULPS * 0.5**mantissa_bits


def _fit_slopes(table: np.ndarray, offsets: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Return the two slopes if `table` is a constant plus a truncated linear function of `offsets`, otherwise None."""
    constant = float(table[0, 0])
    excess = table.astype(np.float64) - constant
    # The farthest untruncated entry of the first row and column gives the slope with the lowest rounding error.
    samples = [(line, max(int((line < excess.max()).sum()) - 1, 1)) for line in (excess[0], excess[:, 0])]
    slopes = np.array([line[distance] / distance for line, distance in samples])
    errors = abs(excess - np.minimum(_evaluate_linear(slopes, offsets), excess.max()))
    # Each triangle has its own tolerance, so that very large entries in one cannot mask errors in the other.

    is_linear = all(
        errors[region].max() <= tolerance * (excess[region].max() + abs(constant))
        for region in (offsets > 0, offsets < 0, offsets == 0)
    )
    return slopes if is_linear and slopes.min() >= 0 else None


def _extract_diagonals(table: np.ndarray, radius: int, lane_count: int) -> np.ndarray:
    """Return V(l + tap - radius, l) as [tap, lane]. Entries outside the table equal its maximum."""
    padded = np.pad(table, ((radius, radius + lane_count), (0, lane_count)), constant_values=table.max())
    lanes = np.arange(lane_count)
    return padded[lanes + np.arange(2 * radius + 1)[:, None], lanes]


def choose_lane_layout(label_count: int) -> tuple[int, VectorWidth]:
    """Return the padded number of labels and the vector width: one vector up to 32 labels, then blocks of 16 or 32."""
    lane_count = round_up(label_count, 8 if label_count <= 32 else 16)
    block_size = lane_count if lane_count <= 32 else 16 if lane_count % 32 else 32
    return lane_count, get_vector_width(block_size, lane_count == block_size)


def prepare_table(
    pairwise: np.ndarray, dtype: np.dtype, *, has_negative_weights: bool = False, stores_backpointers: bool = False
) -> PreparedTable:
    """Classify a table, and convert it for the fastest step that is exact for it.

    Args:
        pairwise: V(k, l) as [L, L], in the caller's dtype.
        dtype: The dtype of the solver, float32 or float64.
        has_negative_weights: Whether any edge weight is negative. That forces the dense step, because the others
            assume that the largest entry gives the highest cost.
        stores_backpointers: Whether the step will record backpointers.
    """
    table = pairwise.astype(dtype)
    label_count, max_penalty = len(table), table.max()
    lane_count, width = choose_lane_layout(label_count)
    offsets = np.arange(label_count) - np.arange(label_count)[:, None]
    radius = int(np.abs(offsets)[table < max_penalty].max(initial=0))
    if not has_negative_weights:
        if (
            radius > MAX_NARROW_RADIUS
            and (slopes := _fit_slopes(table, offsets, _compute_tolerance(pairwise, dtype))) is not None
        ):
            stage_costs = np.stack([_evaluate_linear(slopes, sign * compute_stage_offsets()) for sign in (1, -1)])
            return PreparedTable(
                "linear", partial(LinearStep, stage_costs.astype(dtype), max_penalty - table[0, 0]), width
            )
        if radius <= MAX_NARROW_RADIUS or (2 * radius + 1) * DENSE_ROWS_PER_DIAGONAL <= label_count:
            diagonals = np.stack([_extract_diagonals(oriented, radius, lane_count) for oriented in (table, table.T)])
            return PreparedTable(
                "banded" if radius else "potts",
                partial(BandedStep, allocate_aligned(dtype, *diagonals.shape, initial=diagonals), max_penalty),
                width,
                radius,
            )
    if stores_backpointers and width.lane_count == 32:
        width = get_vector_width(16, False)  # tracking the source labels doubles the register pressure
    tiles = stack_directions(table, lane_count).reshape(2, label_count, -1, width.lane_count).swapaxes(1, 2)
    return PreparedTable("dense", partial(DenseStep, allocate_aligned(dtype, *tiles.shape, initial=tiles)), width)
