"""Autograd functions for the kernels of the Match operator. Every rounding uses the straight-through estimator."""

from typing import Any

import torch
from torch import Tensor

from densedisp_edge.mrf import batch_kernels
from densedisp_edge.mrf.constants import PENALTIES_PER_AXIS
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.mrf.sweep import Backpointers
from densedisp_edge.nn import cuda


def _run_correlation_kernel(name: str, left: Tensor, right: Tensor, volume: Tensor, *grads: Tensor) -> None:
    """Run "correlate" or "correlate_backward" on the device of `left`."""
    if cuda.is_on_gpu(left):
        cuda.launch_kernel(name, left, right, volume, *grads, tuple(volume.shape), left.shape[2])
    else:
        getattr(batch_kernels, name)(*(tensor.detach().numpy() for tensor in (left, right, volume, *grads)))


class _CorrelationFunction(torch.autograd.Function):
    """Maps two feature tensors [N, H, C, W] to costs [N, H, W, L]."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, label_count: int) -> Tensor:
        batch_size, rows, _, columns = left.shape
        costs = left.new_empty(batch_size, rows, columns, label_count)
        _run_correlation_kernel("correlate", left, right, costs)
        context.save_for_backward(left, right)
        return costs

    @staticmethod
    def backward(context: Any, costs_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right = context.saved_tensors
        left_grad, right_grad = torch.empty_like(left), torch.empty_like(right)
        _run_correlation_kernel("correlate_backward", left, right, costs_grad.contiguous(), left_grad, right_grad)
        return left_grad, right_grad, None


class _PenaltyMessagesFunction(torch.autograd.Function):
    """Maps costs [N, H, W, L] and penalties [axis, 3, pixel] to beliefs, on the CPU."""

    @staticmethod
    def forward(context: Any, costs: Tensor, penalties: Tensor, schedule: Schedule) -> Tensor:
        beliefs = torch.empty_like(costs)
        backpointers = batch_kernels.pass_messages(
            costs.numpy(force=True), penalties.numpy(force=True), beliefs.numpy(), schedule
        )
        context.save_for_backward(*map(torch.from_numpy, backpointers))
        context.schedule, context.penalties_shape = schedule, penalties.shape
        return beliefs

    @staticmethod
    def backward(context: Any, beliefs_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        costs_grad, penalties_grad = (
            beliefs_grad.new_empty(beliefs_grad.shape),
            beliefs_grad.new_zeros(context.penalties_shape),
        )
        backpointers = Backpointers(*(tensor.numpy() for tensor in context.saved_tensors))
        batch_kernels.pass_messages_backward(
            beliefs_grad.contiguous().numpy(),
            costs_grad.numpy(),
            penalties_grad.numpy(),
            backpointers,
            context.schedule,
        )
        return costs_grad, penalties_grad, None


def round_straight_through(values: Tensor) -> Tensor:
    """Round `values` to the nearest integers, with the gradient of the identity."""
    return values.detach().round() + (values - values.detach())


def correlate(left: Tensor, right: Tensor, label_count: int) -> Tensor:
    """Return the matching costs [N, H, W, L] of two integer-valued float32 feature tensors [N, C, H, W]."""
    return _CorrelationFunction.apply(
        left.transpose(1, 2).contiguous(), right.transpose(1, 2).contiguous(), label_count
    )


def pass_messages(costs: Tensor, penalties: Tensor, schedule: Schedule) -> Tensor:
    """Return the beliefs [N, H, W, L], which are `costs` plus all messages.

    Args:
        costs: Integer-valued float32 [N, H, W, L].
        penalties: Integer-valued float32 [N, 3 * axes, H, W]: for each axis, the penalties of a label change of +1,
            of -1 and of any size, at each edge's second pixel.
        schedule: The order of the sweeps.
    """
    if cuda.is_on_gpu(costs):
        return cuda.pass_messages(costs, penalties.split(PENALTIES_PER_AXIS, 1), None, schedule)
    axis_penalties = penalties.transpose(0, 1).reshape(schedule.axes, PENALTIES_PER_AXIS, -1)
    return _PenaltyMessagesFunction.apply(costs.contiguous(), axis_penalties.contiguous(), schedule)
