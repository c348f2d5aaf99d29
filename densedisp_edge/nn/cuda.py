"""Differentiable message passing on CUDA tensors, with one kernel launch for each direction."""

import logging
from collections.abc import Sequence
from ctypes import CDLL
from functools import cache
from typing import Any

import torch
from torch import Tensor

from densedisp_edge.errors import SetupError
from densedisp_edge.mrf.grid import AXES
from densedisp_edge.mrf.schedule import Schedule, add_messages
from densedisp_edge.trt_mrf.bindings import KernelLaunch, SweepDirection, VolumeShape, load_library
from densedisp_edge.trt_mrf.build import get_cached_library

logger = logging.getLogger(__name__)


def is_on_gpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is in device memory. The tests' emulated GPU replaces this function."""
    return tensor.is_cuda


@cache
def _load_device_library(device: torch.device) -> CDLL:
    major, minor = torch.cuda.get_device_capability(device)
    return load_library(get_cached_library(10 * major + minor))


@cache
def has_kernels(device: torch.device) -> bool:
    """Return whether the kernels can be built and loaded for `device`. If not, log the cause once."""
    try:
        _load_device_library(device)
    except SetupError as error:
        logger.warning("Message passing runs on the CPU, and not on %s. %s", device, error)
        return False
    return True


def launch_kernel(name: str, first_tensor: Tensor, *other_arguments: Any) -> None:
    """Enqueue the C function dde_`name` on torch's current stream for the device of `first_tensor`.

    Tensors must be contiguous. A tuple, such as a tensor's `shape`, is passed as a `VolumeShape`.
    """
    arguments = [VolumeShape(*value) if isinstance(value, tuple) else value for value in other_arguments]
    with torch.cuda.device(first_tensor.device):
        library = _load_device_library(first_tensor.device)
        KernelLaunch(library, name, first_tensor, *arguments, stream=torch.cuda.current_stream().cuda_stream)()


class _Sweep(torch.autograd.Function):
    """`dde_sweep` and `dde_sweep_backward`, whose parameters dde_mrf.h documents."""

    @staticmethod
    def forward(
        context: Any,
        base: Tensor,
        opposite: Tensor | None,
        edges: Tensor | None,
        table: Tensor | None,
        direction: SweepDirection,
        needs_grad: bool,
    ) -> Tensor:
        messages = torch.empty_like(base)
        backpointers = (
            (base.new_empty(base.shape, dtype=torch.uint8), base.new_empty(base.shape[:3], dtype=torch.int16))
            if needs_grad
            else (None, None)
        )
        launch_kernel("sweep", base, opposite, edges, table, messages, *backpointers, base.shape, direction)
        context.save_for_backward(edges, table, *backpointers)
        context.direction = direction
        return messages

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved_tensors, base_grad = context.saved_tensors, grad.new_empty(grad.shape)
        pairwise_grads = [None if tensor is None else torch.zeros_like(tensor) for tensor in saved_tensors[:2]]
        launch_kernel(
            "sweep_backward",
            grad.contiguous(),
            *saved_tensors,
            base_grad,
            *pairwise_grads,
            grad.shape,
            context.direction,
        )
        return base_grad, -base_grad if context.needs_input_grad[1] else None, *pairwise_grads, None, None


def pass_messages(costs: Tensor, edges: Sequence[Tensor | None], table: Tensor | None, schedule: Schedule) -> Tensor:
    """Return the beliefs [N,H,W,L]: `costs` plus the messages of all directions.

    Args:
        costs: float32 [N,H,W,L].
        edges: One entry for each axis. With a `table`, it is weights [N,H,W], or None for ones. Without, it is
            integer-valued penalties [N,3,H,W].
        table: Pairwise costs [L,L], or None.
        schedule: The order and number of sweeps.
    """
    edges = [None if values is None else values.contiguous() for values in edges]
    tables = (None, None) if table is None else (table.contiguous(), table.T.contiguous())
    needs_grad = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (costs, table, *edges)
    )

    def sweep(base: Tensor, opposite: Tensor | None, axis: int, is_reverse: bool) -> Tensor:
        direction = SweepDirection(*AXES[axis], is_reverse, schedule.is_reweighted)
        return _Sweep.apply(base.contiguous(), opposite, edges[axis], tables[is_reverse], direction, needs_grad)

    return add_messages(costs, sweep, schedule)
