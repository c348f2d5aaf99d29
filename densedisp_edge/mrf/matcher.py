"""The Match operator for CPU inference, in int16: quantization, correlation, message passing and label selection."""

import numpy as np

from densedisp_edge import tracing
from densedisp_edge.cpu.simd import get_vector_width, kernel
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.genotype import MrfGenes
from densedisp_edge.mrf.buffers import allocate_aligned, count_message_volumes, round_up
from densedisp_edge.mrf.constants import CUES, PENALTIES_PER_AXIS, count_penalty_channels, get_max_penalty
from densedisp_edge.mrf.correlation import CorrelationSource, quantize_row
from densedisp_edge.mrf.penalty_steps import PenaltyStep
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.mrf.selection import WinnerTakesAllSink, compute_disparity_and_cues
from densedisp_edge.mrf.sweep import Volume
from densedisp_edge.mrf.sweep_executor import SweepExecutor

LANE_MULTIPLE = 16  # label counts are padded to a multiple of this, which limits the number of kernel specializations
WINDOW_LANES = 4  # costs around the winning label that are recomputed for the cues
# Estimated single-thread durations, which decide whether a stage is parallelized.
SWEEP_NANOSECONDS = 0.5  # per cost and axis
FEATURE_NANOSECONDS = 1.2  # per feature value, for quantization; computing the cues takes about as long


@kernel
def _quantize_inputs(
    start_row: int,
    stop_row: int,
    left_features: np.ndarray,
    right_features: np.ndarray,
    penalty_fractions: np.ndarray,
    max_penalty: int,
    scratch: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    penalties: np.ndarray,
) -> None:
    """Quantize a range of rows of the three float32 inputs into the int16 arrays `left`, `right` and `penalties`."""
    for y in range(start_row, stop_row):
        quantize_row(left_features, y, False, scratch, left[y])
        quantize_row(right_features, y, True, scratch, right[y])
        for channel in range(penalty_fractions.shape[0]):
            input_row, output_row = penalty_fractions[channel, y], penalties[channel, y]
            for x in range(input_row.size):
                fraction = min(max(input_row[x], np.float32(0)), np.float32(1))
                output_row[x] = np.int32(np.rint(fraction * np.float32(max_penalty)))


def _needs_belief_volume(genes: MrfGenes) -> bool:
    """Return whether the costs are read again after the first sweep, so that the beliefs cannot overwrite them."""
    return genes.method == "isgmr" or genes.iterations > 1


def compute_volume_bytes(rows: int, columns: int, label_count: int, genes: MrfGenes | None) -> int:
    """Return the total size of the volumes that a `LabelSolver` with these arguments allocates."""
    volume_count = (
        1 + _needs_belief_volume(genes) + sum(count_message_volumes(Schedule.from_genes(genes))) if genes else 1
    )
    return volume_count * rows * columns * round_up(label_count, LANE_MULTIPLE) * 2


class LabelSolver:
    """An int16 cost volume, and the MRF that selects its labels. If `genes` is None, it only provides `costs`.

    Attributes:
        costs: int16 [rows * columns, lane], where the lanes are `label_count` rounded up to LANE_MULTIPLE. The padding
            lanes must be filled with `correlation.PADDING_COST`.
        penalties: int16 [3 * axes, rows, columns], which the caller fills with values up to `get_max_penalty`.
    """

    def __init__(
        self, rows: int, columns: int, label_count: int, genes: MrfGenes | None, thread_pool: ThreadPool
    ) -> None:
        lane_count, pixel_count = round_up(label_count, LANE_MULTIPLE), rows * columns
        self.costs = allocate_aligned(np.int16, pixel_count, lane_count)
        if genes:
            self.penalties = allocate_aligned(np.int16, count_penalty_channels(genes.directions), rows, columns)
            self._steps = list(map(PenaltyStep, self.penalties.reshape(-1, PENALTIES_PER_AXIS, pixel_count)))
            self._beliefs = (
                allocate_aligned(np.int16, pixel_count, lane_count) if _needs_belief_volume(genes) else self.costs
            )
            self._executor = SweepExecutor(
                (1, rows, columns),
                lane_count,
                np.int16,
                get_vector_width(lane_count),
                Schedule.from_genes(genes),
                thread_pool.limit_for_duration(SWEEP_NANOSECONDS * pixel_count * lane_count),
            )
            self._sink = WinnerTakesAllSink(allocate_aligned(np.int16, pixel_count, 4), label_count)

    def __call__(self, source: CorrelationSource | Volume) -> np.ndarray:
        """Pass messages, and return the winner records that `selection` describes, as int16 [pixel, 4].

        `source` holds or computes `costs`, which the sweeps may overwrite. The next call overwrites the result.
        """
        self._executor.run_forward(self.costs, self._beliefs, self._steps, first_source=source, last_sink=self._sink)
        return self._sink.winners


class Matcher:
    """The Match operator, with buffers that are allocated once.

    Args:
        feature_shape: (C, H, W) of each view's features.
        label_count: Number of disparities on the feature grid.
        genes: The message passing schedule.
        thread_pool: Threads for all stages.
    """

    def __init__(
        self, feature_shape: tuple[int, ...], label_count: int, genes: MrfGenes, thread_pool: ThreadPool
    ) -> None:
        channels, rows, columns = feature_shape
        self._label_count, self._max_penalty = label_count, get_max_penalty(genes.directions)
        self._thread_pool = thread_pool.limit_for_duration(FEATURE_NANOSECONDS * channels * rows * columns)
        self._left = allocate_aligned(np.int16, rows, channels, columns)
        self._right = allocate_aligned(
            np.int16, rows, channels, columns + round_up(label_count, LANE_MULTIPLE) + WINDOW_LANES, initial=0
        )
        self._solver = LabelSolver(rows, columns, label_count, genes, thread_pool)
        self._cue_scratch = [allocate_aligned(np.int16, WINDOW_LANES * columns) for _ in range(thread_pool.count)]
        self._scale_scratch = [allocate_aligned(np.float32, columns) for _ in range(thread_pool.count)]
        self._disparity = np.zeros((rows, columns), np.float32)
        self._cues = np.zeros((len(CUES), rows, columns), np.float32)

    def __call__(
        self, left: np.ndarray, right: np.ndarray, penalty_fractions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match one pair of feature maps.

        Args:
            left: Features of the left view, float32 [C, H, W].
            right: Features of the right view, float32 [C, H, W].
            penalty_fractions: Penalties as fractions of the maximum, float32 [3 * axes, H, W]; clamped to [0, 1].

        Returns:
            The disparity in labels, float32 [1, H, W], and the cues, float32 [8, H, W]. The next call overwrites both.
        """
        rows = left.shape[1]

        def quantize_rows(worker: int, start: int, stop: int) -> None:
            _quantize_inputs(
                start, stop, left, right, penalty_fractions, self._max_penalty, self._scale_scratch[worker],
                self._left, self._right, self._solver.penalties,
            )  # fmt: skip

        def compute_output_rows(worker: int, start: int, stop: int) -> None:
            compute_disparity_and_cues(
                start, stop, winners.reshape(rows, -1), self._left, self._right, self._label_count,
                self._cue_scratch[worker], self._disparity, self._cues, get_vector_width(WINDOW_LANES),
            )  # fmt: skip

        self._thread_pool.run_partitioned(rows, quantize_rows)
        tracing.end_stage(tracing.CORRELATION, "quantising")  # profile reports store the stage names
        winners = self._solver(CorrelationSource(self._solver.costs, self._left, self._right, self._label_count))
        self._thread_pool.run_partitioned(rows, compute_output_rows)
        tracing.end_stage(tracing.REFINEMENT, "sub-pixel and cues")
        return self._disparity[None], self._cues
