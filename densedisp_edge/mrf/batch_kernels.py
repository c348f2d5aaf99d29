"""The CPU kernels of the Match operator for training batches, which `nn.functions` wraps for autograd.

All arrays are C-contiguous float32. Features are [N, H, C, W], volumes are [N, H, W, L], and penalties are
[axis, 3, N * H * W]. Outputs are written to arrays that the caller provides.
"""

from functools import cache

import numpy as np

from densedisp_edge.cpu.simd import get_vector_width
from densedisp_edge.cpu.thread_pool import ThreadPool, count_available_cores
from densedisp_edge.mrf import correlation
from densedisp_edge.mrf.buffers import allocate_backpointers
from densedisp_edge.mrf.penalty_steps import PenaltyGradientStep, PenaltyStep
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.mrf.sweep import Backpointers
from densedisp_edge.mrf.sweep_executor import SweepExecutor


@cache
def _get_thread_pool() -> ThreadPool:
    return ThreadPool(count_available_cores())


def _mirror_and_pad(right: np.ndarray, label_count: int) -> np.ndarray:
    return np.pad(right[..., ::-1], ((0, 0), (0, 0), (0, label_count)))


def correlate(left: np.ndarray, right: np.ndarray, costs: np.ndarray) -> None:
    """Fill `costs` from the quantized features of both views."""

    def process_sample(worker: int, sample: int) -> None:
        correlation.correlate(
            left[sample],
            _mirror_and_pad(right[sample], costs.shape[-1]),
            costs[sample],
            get_vector_width(costs.shape[-1]),
        )

    _get_thread_pool().run_tasks(len(left), process_sample)


def correlate_backward(
    left: np.ndarray, right: np.ndarray, costs_grad: np.ndarray, left_grad: np.ndarray, right_grad: np.ndarray
) -> None:
    """Fill `left_grad` and `right_grad` from `costs_grad`."""
    columns, label_count = costs_grad.shape[-2:]

    def process_sample(worker: int, sample: int) -> None:
        mirrored = _mirror_and_pad(right[sample], label_count)
        mirrored_grad = np.zeros_like(mirrored)
        correlation.correlate_backward(
            left[sample], mirrored, costs_grad[sample], left_grad[sample], mirrored_grad, get_vector_width(label_count)
        )
        right_grad[sample] = mirrored_grad[..., :columns][..., ::-1]

    _get_thread_pool().run_tasks(len(left), process_sample)


def _create_executor(volume: np.ndarray, schedule: Schedule) -> SweepExecutor:
    return SweepExecutor(
        volume.shape[:3], volume.shape[3], volume.dtype, get_vector_width(volume.shape[3]), schedule, _get_thread_pool()
    )


def _flatten_pixels(volume: np.ndarray) -> np.ndarray:
    return volume.reshape(-1, volume.shape[-1])


def pass_messages(costs: np.ndarray, penalties: np.ndarray, beliefs: np.ndarray, schedule: Schedule) -> Backpointers:
    """Fill `beliefs` with `costs` plus all messages, and return the backpointers for `pass_messages_backward`."""
    backpointers = allocate_backpointers(costs.shape[:3], costs.shape[3], schedule)
    _create_executor(costs, schedule).run_forward(
        _flatten_pixels(costs), _flatten_pixels(beliefs), list(map(PenaltyStep, penalties)), backpointers
    )
    return backpointers


def pass_messages_backward(
    beliefs_grad: np.ndarray,
    costs_grad: np.ndarray,
    penalties_grad: np.ndarray,
    backpointers: Backpointers,
    schedule: Schedule,
) -> None:
    """Fill `costs_grad` from `beliefs_grad`, and accumulate into `penalties_grad`."""
    steps = [PenaltyGradientStep(axis_grad, schedule.rho) for axis_grad in penalties_grad]
    _create_executor(beliefs_grad, schedule).run_backward(
        _flatten_pixels(beliefs_grad), _flatten_pixels(costs_grad), lambda axis, _: steps[axis], backpointers
    )
