"""The forward and backward passes of `nn.MessagePassing` on the CPU, in NumPy arrays."""

import numpy as np

from densedisp_edge.mrf.arguments import create_thread_pool
from densedisp_edge.mrf.buffers import allocate_aligned, allocate_backpointers, count_message_volumes
from densedisp_edge.mrf.grid import get_edge_slices
from densedisp_edge.mrf.problem import Problem, pad_volume
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.mrf.sweep import Backpointers
from densedisp_edge.mrf.sweep_executor import SweepExecutor
from densedisp_edge.mrf.table_gradient import TableGradientStep
from densedisp_edge.mrf.tables import choose_lane_layout, stack_directions

MAX_PARTITIONS = 32
BACKWARD_VOLUMES = 3  # the gradients of the beliefs and of the unary costs, and a running sum


def run_forward(
    unary: np.ndarray,
    pairwise: np.ndarray,
    weights: np.ndarray | None,
    schedule: Schedule,
    threads: int | None,
    *,
    stores_backpointers: bool,
) -> tuple[np.ndarray, Backpointers | None]:
    """Run ISGMR or TRWP on a batch.

    Args:
        unary: Costs [N, H, W, L].
        pairwise: Table [L, L].
        weights: Edge weights [N, axis, H, W], each at its edge's second pixel, or None for ones.
        schedule: The order of the sweeps.
        threads: Maximum number of threads, or None for one per core.
        stores_backpointers: Whether `run_backward` will be called.

    Returns:
        The beliefs [N, H, W, L], which are `unary` plus all messages, and the backpointers or None.

    Raises:
        InputError: A value is NaN or out of range, or there is not enough memory.
    """
    weight_maps = (
        None
        if weights is None
        else [weights[:, axis][(..., *get_edge_slices(axis, *unary.shape[1:3])[1])] for axis in range(schedule.axes)]
    )
    problem = Problem.from_arrays(
        unary,
        pairwise,
        weight_maps,
        schedule,
        create_thread_pool(unary.size, threads),
        volume_count=1 + sum(count_message_volumes(schedule)) + (BACKWARD_VOLUMES if stores_backpointers else 0),
        stores_backpointers=stores_backpointers,
    )
    beliefs = problem.allocate_volume()
    backpointers = allocate_backpointers(problem.shape, beliefs.shape[1], schedule) if stores_backpointers else None
    problem.create_executor().run_forward(problem.costs, beliefs, problem.steps, backpointers)
    return problem.remove_padding(beliefs), backpointers


def _choose_partition_count(pixel_count: int, label_count: int) -> int:
    """Return a power of two. Each partition accumulates a separate gradient of the table.

    The count depends only on the problem size, so the order of summation does not depend on the number of threads.
    """
    max_count = pixel_count // (16 * label_count + 1024) + 1
    return min(2 ** (max_count.bit_length() - 1), MAX_PARTITIONS)


def run_backward(
    beliefs_grad: np.ndarray,
    pairwise: np.ndarray,
    weights: np.ndarray | None,
    backpointers: Backpointers,
    schedule: Schedule,
    threads: int | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Backpropagate `beliefs_grad` [N, H, W, L] through `run_forward`, whose arguments and backpointers it takes.

    Returns:
        The gradients of `unary`, of `pairwise` (in float64) and of `weights` (None if `weights` is None).
    """
    shape, label_count, dtype = beliefs_grad.shape[:3], beliefs_grad.shape[3], beliefs_grad.dtype
    (lane_count, width), thread_pool = choose_lane_layout(label_count), create_thread_pool(beliefs_grad.size, threads)

    padded_grad = pad_volume(beliefs_grad, dtype, 0, thread_pool)
    tables = np.zeros((2, label_count + 1, lane_count), dtype)
    tables[:, :label_count] = stack_directions(pairwise, lane_count)
    tables[:, label_count, :label_count] = pairwise.diagonal()
    tables_grad = allocate_aligned(
        dtype, _choose_partition_count(len(padded_grad), label_count), 2, tables[0].size, initial=0
    )
    axis_weights = (
        np.empty((schedule.axes, 0), dtype)
        if weights is None
        else np.array(weights.swapaxes(0, 1), dtype, order="C").reshape(schedule.axes, -1)
    )
    axis_weights_grad, unary_grad = np.zeros_like(axis_weights), allocate_aligned(dtype, *padded_grad.shape)

    def create_step(axis: int, partition: int) -> TableGradientStep:
        return TableGradientStep(
            table=tables.reshape(2, -1),
            weights=axis_weights[axis],
            table_grad=tables_grad[partition],
            weights_grad=axis_weights_grad[axis],
            rho=dtype.type(schedule.rho),
            scatter_bitmap=allocate_aligned(np.uint8, lane_count // 8),
            scatter_labels=allocate_aligned(np.uint16, lane_count + 8),
        )

    SweepExecutor(shape, lane_count, dtype, width, schedule, thread_pool).run_backward(
        padded_grad, unary_grad, create_step, backpointers, len(tables_grad)
    )
    # The last row of each direction's gradient is that of the diagonal.
    forward_grad, reverse_grad = tables_grad.sum(0, np.float64).reshape(tables.shape)[..., :label_count]
    pairwise_grad = forward_grad[:-1] + reverse_grad[:-1].T + np.diag(forward_grad[-1] + reverse_grad[-1])
    weights_grad = None if weights is None else axis_weights_grad.reshape(-1, *shape).swapaxes(0, 1)
    return unary_grad.reshape(*shape, lane_count)[..., :label_count], pairwise_grad, weights_grad
