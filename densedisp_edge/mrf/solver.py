"""`solve`: approximate energy minimization on one grid MRF, by ISGMR, TRWP or one of three baselines."""

import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from densedisp_edge.cpu.simd import VectorWidth, kernel
from densedisp_edge.mrf import mean_field, sgm, trws
from densedisp_edge.mrf.arguments import (
    EdgeWeights,
    check_options,
    check_shapes,
    create_thread_pool,
    parse_edge_weights,
    to_real_array,
)
from densedisp_edge.mrf.buffers import count_message_volumes
from densedisp_edge.mrf.energy_function import compute_energy
from densedisp_edge.mrf.problem import Problem, SolverIterator
from densedisp_edge.mrf.schedule import SWEEP_METHODS, Schedule
from densedisp_edge.mrf.table_steps import find_first_label, find_row_min

# Each baseline's generator, and the number of volumes that it allocates.
BASELINES = {
    "sgm": (sgm.run_iterations, 2),
    "mean_field": (mean_field.run_iterations, 2),
    "trws": (trws.run_iterations, 5),
}
METHODS = (*SWEEP_METHODS, *BASELINES)


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`.

    Attributes:
        labels: int64 [H, W]: the argmin of `costs`; the lowest label on a tie.
        costs: float32 or float64 [H, W, L]. For ISGMR and TRWP, the unary costs plus all messages.
        energy: The energy of `labels` on the 4-connected grid, for any number of directions.
        form: The classification of the pairwise table: "potts", "banded", "linear" or "dense".
        history: With `trace=True`, the elapsed seconds and the energy after each iteration; otherwise empty.
    """

    labels: np.ndarray
    costs: np.ndarray
    energy: float
    form: str
    history: list[tuple[float, float]] = field(repr=False)


def _run_sweep_iterations(problem: Problem) -> SolverIterator:
    """Run ISGMR or TRWP."""
    executor, beliefs = problem.create_executor(), problem.allocate_volume()
    for iteration in range(problem.schedule.iterations):
        executor.run_forward(problem.costs, beliefs, problem.steps, iterations=[iteration])
        yield lambda: beliefs


@kernel
def _select_labels(start: int, stop: int, costs: np.ndarray, labels: np.ndarray, width: VectorWidth) -> None:
    """Fill `labels[start:stop]` with the first argmin of each row of `costs` [pixel, lane]."""
    for pixel in range(start, stop):
        labels[pixel] = find_first_label(costs, pixel, find_row_min(costs, pixel, costs, width), costs, width)


def solve(
    unary: ArrayLike,
    pairwise: ArrayLike,
    method: str = "trwp",
    directions: int = 4,
    iterations: int = 50,
    threads: int | None = None,
    *,
    edge_weights: EdgeWeights | None = None,
    trace: bool = False,
) -> Solution:
    """Approximately minimize the energy of a pairwise MRF on a pixel grid.

    The energy is the sum of `unary[y, x, label]` over the pixels, plus the sum of
    `weight * pairwise[first label, second label]` over the edges. An edge runs from its first pixel to its second
    along one of the offsets (dy, dx) in `AXES[: directions // 2]`.

    Args:
        unary: Costs [H, W, L], integer or float. An infinite cost forbids its label. The array is not modified.
        pairwise: Finite table [L, L], which need not be symmetric.
        method: "trwp", "isgmr", "sgm", "mean_field" or "trws".
        directions: 4, 8 or 16. "trws" supports only 4.
        iterations: Number of iterations. "sgm" stops after 10.
        threads: Maximum number of threads; by default one per core. It does not affect the result.
        edge_weights: One map for each axis; by default all ones. A map is either [H, W], with each weight at its
            edge's second pixel, or [H - dy, W - |dx|].
        trace: Whether to record the energy after each iteration in `Solution.history`.

    Raises:
        InputError: An argument is invalid, or the problem needs more memory than is available.
    """
    start_time = time.perf_counter()
    check_options(method, METHODS, directions, iterations, threads)
    unary, pairwise = to_real_array(unary, "unary"), to_real_array(pairwise, "pairwise")
    check_shapes(unary.shape, pairwise.shape, "HWL")
    schedule, thread_pool = (
        Schedule.from_method(method, directions, iterations),
        create_thread_pool(unary.size, threads),
    )
    weight_maps = None if edge_weights is None else parse_edge_weights(edge_weights, schedule.axes, *unary.shape[:2])
    run_iterations, volume_count = BASELINES.get(
        method, (_run_sweep_iterations, 1 + sum(count_message_volumes(schedule)))
    )
    problem = Problem.from_arrays(unary[None], pairwise, weight_maps, schedule, thread_pool, volume_count=volume_count)

    def build_solution(costs: np.ndarray) -> Solution:
        labels = np.empty(problem.shape[1:], np.int64)
        thread_pool.run_partitioned(
            len(costs), lambda _, start, stop: _select_labels(start, stop, costs, labels.ravel(), problem.table.width)
        )
        energy = compute_energy(unary, pairwise, labels, weight_maps, thread_pool)
        return Solution(labels, problem.remove_padding(costs)[0], energy, problem.table.form, history)

    history: list[tuple[float, float]] = []
    for get_costs in run_iterations(problem):
        if trace:
            pause_time = time.perf_counter()
            history.append((pause_time - start_time, build_solution(get_costs()).energy))
            start_time += time.perf_counter() - pause_time  # exclude the time to compute the energy
    return build_solution(get_costs())
