"""Validation of the values and memory needs of a grid MRF, and its conversion to the layout of the kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from densedisp_edge.cgroups import get_available_memory
from densedisp_edge.cpu.simd import VectorWidth, broadcast, iterate_blocks, kernel, load, minimum, reduce_min, where
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_MAGNITUDE
from densedisp_edge.mrf.buffers import allocate_aligned, allocate_wavefront, estimate_working_bytes
from densedisp_edge.mrf.grid import GridShape, get_edge_slices
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.mrf.sweep import Step, Wavefront
from densedisp_edge.mrf.sweep_executor import SweepExecutor
from densedisp_edge.mrf.tables import PEAK_BYTES_PER_ENTRY, PreparedTable, choose_lane_layout, prepare_table

# After each iteration, a solver yields a function that returns its current output costs [pixel, lane]. The function
# lets TRWS skip its decoding in the iterations whose output is not needed.
SolverIterator = Iterator[Callable[[], np.ndarray]]


def _compute_max_magnitude(values: np.ndarray) -> float:
    """Return the largest absolute value, or NaN if any value is NaN."""
    return float(np.maximum(-float(values.min(initial=0)), float(values.max(initial=0))))


def _compute_max_edge_cost(pairwise: np.ndarray, weight_maps: list[np.ndarray] | None) -> float:
    """Return an upper bound of |weight * pairwise|. Raise `InputError` if it or a factor exceeds MAX_MAGNITUDE."""
    max_weight = (
        _compute_max_magnitude(np.array(list(map(_compute_max_magnitude, weight_maps)))) if weight_maps else 1.0
    )
    max_entry = _compute_max_magnitude(pairwise)
    for name, magnitude in (
        ("pairwise", max_entry),
        ("edge_weights", max_weight),
        ("pairwise times edge_weights", max_entry * max_weight),
    ):
        if not magnitude <= MAX_MAGNITUDE:
            raise InputError(
                f"{name} contains {magnitude:g}. Pass finite values of magnitude at most {MAX_MAGNITUDE:g}."
            )
    return max_entry * max_weight


def _choose_dtype(unary: np.ndarray, max_message_sum: float) -> np.dtype:
    """Return the solver's dtype. For integer costs, it is the narrowest float that represents every belief exactly."""
    if unary.dtype.kind == "f":
        return np.promote_types(unary.dtype, np.float32)
    max_belief = _compute_max_magnitude(unary) + max_message_sum
    for dtype in (np.float32, np.float64):
        if max_belief < 2 ** np.finfo(dtype).nmant:
            return np.dtype(dtype)
    raise InputError(
        f"Sums of the integer costs in unary and pairwise reach {max_belief:.3g}, above 2^52, and would lose "
        "precision. Scale them down, or pass float64 costs with inf for a forbidden label."
    )


def _has_kernel_layout(volume: np.ndarray, dtype: np.dtype) -> bool:
    return volume.dtype == dtype and volume.shape[3] == choose_lane_layout(volume.shape[3])[0] and volume.flags.carray


def pad_volume(volume: np.ndarray, dtype: np.dtype, padding_value: float, thread_pool: ThreadPool) -> np.ndarray:
    """Return `volume` [N, H, W, L] as a C-contiguous array [pixel, lane] of `dtype`. It is a view where possible."""
    label_count = volume.shape[3]
    if _has_kernel_layout(volume, dtype):
        return volume.reshape(-1, label_count)
    padded = allocate_aligned(dtype, *volume.shape[:3], choose_lane_layout(label_count)[0])

    def copy_rows(worker: int, start: int, stop: int) -> None:
        padded[:, start:stop, :, :label_count] = volume[:, start:stop]
        padded[:, start:stop, :, label_count:] = padding_value

    thread_pool.run_partitioned(volume.shape[1], copy_rows)
    return padded.reshape(-1, padded.shape[3])


@kernel
def _find_invalid_pixel(start: int, stop: int, costs: np.ndarray, width: VectorWidth) -> int:
    """Return the first pixel in the range that has a NaN or whose lowest cost is out of range, or -1 if none does."""
    for pixel in range(start, stop):
        minima = broadcast(costs, np.inf, width)
        for lane in iterate_blocks(costs, width):
            values = load(costs, (pixel, lane), width)
            minima = minimum(minima, where(values == values, values, -np.inf))
        if abs(reduce_min(minima)) > MAX_MAGNITUDE:
            return pixel
    return -1


def _check_costs(costs: np.ndarray, shape: GridShape, width: VectorWidth, thread_pool: ThreadPool) -> None:
    results: list[int] = []
    thread_pool.run_partitioned(
        len(costs), lambda _, start, stop: results.append(_find_invalid_pixel(start, stop, costs, width))
    )
    if invalid_pixels := [pixel for pixel in results if pixel >= 0]:
        sample, y, x = np.unravel_index(min(invalid_pixels), shape)
        location = f"row {y}, column {x}" + (f" of sample {sample}" if shape[0] > 1 else "")
        if np.isnan(min_cost := costs[min(invalid_pixels)].min()):
            raise InputError(
                f"unary contains NaN at {location}. Use equal costs for missing data, or inf to forbid a label."
            )
        if min_cost == np.inf:
            raise InputError(f"unary forbids every label at {location}. Leave at least one cost finite.")
        raise InputError(
            f"The minimum of unary at {location} is {min_cost:g}. Keep it within {MAX_MAGNITUDE:g} of zero."
        )


@dataclass(frozen=True)
class Problem:
    """A validated MRF in the layout of the kernels, with the schedule and threads that solve it."""

    shape: GridShape
    costs: np.ndarray  # float32 or float64 [pixel, lane]; inf in the padding lanes; may alias the caller's array
    pairwise: np.ndarray  # [L, L], in the dtype of `costs`
    table: PreparedTable
    weights: np.ndarray  # [axis, pixel], or [axis, 0] if all weights are 1
    steps: tuple[Step, ...]  # one for each axis
    schedule: Schedule
    thread_pool: ThreadPool

    @classmethod
    def from_arrays(
        cls,
        unary: np.ndarray,
        pairwise: np.ndarray,
        weight_maps: list[np.ndarray] | None,
        schedule: Schedule,
        thread_pool: ThreadPool,
        *,
        volume_count: int,
        stores_backpointers: bool = False,
    ) -> "Problem":
        """Validate the values of arrays whose shapes have been checked, and convert them.

        Args:
            unary: Costs [N, H, W, L].
            pairwise: Table [L, L].
            weight_maps: For each axis, the weights of the existing edges, broadcastable to [N, H - dy, W - |dx|].
            schedule: The axes and iterations.
            thread_pool: Threads for the conversion and the solver.
            volume_count: Number of volumes that the solver will allocate.
            stores_backpointers: Whether the solver will record backpointers.

        Raises:
            InputError: A value is NaN or out of range, or the solver would need more memory than is available.
        """
        shape, label_count = unary.shape[:3], unary.shape[3]
        lane_count, width = choose_lane_layout(label_count)

        def check_memory(dtype: np.dtype) -> None:
            total_volumes = volume_count if _has_kernel_layout(unary, dtype) else volume_count + 1  # a padded copy
            required_bytes = PEAK_BYTES_PER_ENTRY * lane_count**2 + estimate_working_bytes(
                shape, lane_count, dtype, schedule, thread_pool.count, total_volumes, stores_backpointers
            )
            if required_bytes > (available_bytes := get_available_memory()):
                raise InputError(
                    f"A grid of {'x'.join(map(str, shape if shape[0] > 1 else shape[1:]))} with {label_count} labels "
                    f"needs {required_bytes / 2**30:.1f} GB of memory, and {available_bytes / 2**30:.1f} GB are "
                    "available. Use a smaller grid, fewer labels or directions, or iterations=1."
                )

        check_memory(np.dtype(np.float32))  # before `unary` is read, as it may be a huge broadcast view
        dtype = _choose_dtype(unary, 2 * schedule.axes * _compute_max_edge_cost(pairwise, weight_maps))
        check_memory(dtype)
        costs = pad_volume(unary, dtype, np.inf, thread_pool)
        _check_costs(costs, shape, width, thread_pool)
        weights = np.zeros((schedule.axes, *shape) if weight_maps else (schedule.axes, 0), dtype)
        for axis, weight_map in enumerate(weight_maps or ()):
            weights[(axis, ..., *get_edge_slices(axis, *shape[1:])[1])] = weight_map
        table = prepare_table(
            pairwise, dtype, has_negative_weights=bool((weights < 0).any()), stores_backpointers=stores_backpointers
        )
        weights = weights.reshape(schedule.axes, weights[0].size)
        return cls(
            shape,
            costs,
            pairwise.astype(dtype),
            table,
            weights,
            tuple(map(table.create_step, weights)),
            schedule,
            thread_pool,
        )

    def allocate_volume(self) -> np.ndarray:
        """Return an uninitialized array with the shape and dtype of `costs`."""
        return allocate_aligned(self.costs.dtype, *self.costs.shape, use_pool=True)

    def allocate_wavefront(self, line_count: int) -> Wavefront:
        """Return a wavefront of `line_count` scanlines, with the margins that the step needs."""
        return allocate_wavefront(self.costs.dtype, line_count, self.costs.shape[1], self.table.margin)

    def create_executor(self) -> SweepExecutor:
        """Return an executor that runs ISGMR or TRWP on this problem."""
        return SweepExecutor(
            self.shape,
            self.costs.shape[1],
            self.costs.dtype,
            self.table.width,
            self.schedule,
            self.thread_pool,
            self.table.margin,
        )

    def remove_padding(self, volume: np.ndarray) -> np.ndarray:
        """Return a view [N, H, W, L] of `volume` [pixel, lane]."""
        return volume.reshape(*self.shape, -1)[..., : len(self.pairwise)]
