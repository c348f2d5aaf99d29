"""ISGMR and TRWP as a differentiable torch layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_MAGNITUDE
from densedisp_edge.mrf import differentiable
from densedisp_edge.mrf.arguments import check_options, check_shapes
from densedisp_edge.mrf.schedule import SWEEP_METHODS, Schedule
from densedisp_edge.mrf.sweep import Backpointers
from densedisp_edge.nn import cuda
from densedisp_edge.trt_mrf.bindings import MAX_SWEEP_LABELS


def _to_numpy(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.numpy(force=True)


class _TableMessagesFunction(torch.autograd.Function):
    """Adapts `mrf.differentiable`, whose label axis is last, to CPU tensors [N, L, H, W]."""

    @staticmethod
    def forward(
        context: Any, unary: Tensor, pairwise: Tensor, weights: Tensor | None, schedule: Schedule, threads: int | None
    ) -> Tensor:
        arrays = _to_numpy(unary.permute(0, 2, 3, 1)), _to_numpy(pairwise), _to_numpy(weights)
        beliefs, backpointers = differentiable.run_forward(
            *arrays, schedule, threads, stores_backpointers=any(context.needs_input_grad)
        )
        if backpointers:
            context.save_for_backward(pairwise, weights, *map(torch.from_numpy, backpointers))
            context.schedule, context.threads = schedule, threads
        return torch.from_numpy(np.moveaxis(beliefs, 3, 1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, beliefs_grad: Tensor) -> tuple[Tensor | None, ...]:
        pairwise, weights, *backpointers = map(_to_numpy, context.saved_tensors)
        unary_grad, pairwise_grad, weights_grad = differentiable.run_backward(
            _to_numpy(beliefs_grad.permute(0, 2, 3, 1)),
            pairwise,
            weights,
            Backpointers(*backpointers),
            context.schedule,
            context.threads,
        )
        grads = np.moveaxis(unary_grad, 3, 1), pairwise_grad, weights_grad, None, None
        return tuple(None if grad is None else torch.from_numpy(grad) for grad in grads)


class MessagePassing(nn.Module):
    """Add the messages of ISGMR or TRWP to a batch of unary costs, as `mrf.solve` does for one grid.

    The layer has no parameters, and is differentiable with respect to all three inputs. For the backward pass it stores
    only backpointers: about one byte for each pixel, label, direction and iteration. CUDA float tensors of at most 32
    bits and 256 labels are processed on their GPU, and all other tensors on the CPU.

    Args:
        method: "trwp" or "isgmr".
        directions: 4, 8 or 16.
        iterations: Number of iterations.
        threads: Maximum number of CPU threads; by default one per core. It does not affect the result.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self, method: str = "trwp", directions: int = 4, iterations: int = 5, threads: int | None = None
    ) -> None:
        super().__init__()
        check_options(method, SWEEP_METHODS, directions, iterations, threads)
        self.method, self.directions, self.iterations, self.threads = method, directions, iterations, threads

    def extra_repr(self) -> str:
        """Return the options for the module's `repr`."""
        return f"{self.method!r}, directions={self.directions}, iterations={self.iterations}"

    @torch.compiler.disable  # Dynamo would trace into Numba's compiler
    def forward(self, unary: Tensor, pairwise: Tensor, edge_weights: Tensor | None = None) -> Tensor:
        """Return `unary` plus all messages, as [N, L, H, W]. Half-precision inputs give a float32 result.

        Args:
            unary: Costs [N, L, H, W]. An infinite cost forbids its label.
            pairwise: Finite table [L, L], indexed by the labels of an edge's first and second pixel.
            edge_weights: [N, directions / 2, H, W], with each weight at its edge's second pixel along `mrf.AXES`; by
                default all ones.

        Raises:
            InputError: A type, shape or value is invalid, or there is not enough memory.
        """
        check_options(self.method, SWEEP_METHODS, self.directions, self.iterations, self.threads)
        schedule = Schedule.from_method(self.method, self.directions, self.iterations)
        _check_tensor(unary, "unary")
        _check_tensor(pairwise, "pairwise")
        check_shapes(unary.shape, pairwise.shape, "NLHW")
        if edge_weights is not None:
            _check_tensor(edge_weights, "edge_weights")
            if list(edge_weights.shape) != (expected_shape := [len(unary), schedule.axes, *unary.shape[2:]]):
                raise InputError(
                    f"edge_weights has shape {list(edge_weights.shape)}. Pass {expected_shape}: one map for each axis."
                )
        if _can_run_on_gpu(unary, pairwise, edge_weights):
            return _pass_messages_on_gpu(unary, pairwise, edge_weights, schedule)
        tensors = (None if tensor is None else _move_to_cpu(tensor) for tensor in (unary, pairwise, edge_weights))
        return _TableMessagesFunction.apply(*tensors, schedule, self.threads).to(unary.device)


def _check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} has type {type(value).__name__}. Pass a tensor, or use mrf.solve for arrays.")
    if value.is_complex() or value.is_meta or value.layout != torch.strided:
        raise InputError(
            f"{name} has dtype {value.dtype} and layout {value.layout} on device {value.device}. "
            "Pass a dense tensor of real numbers on a CPU or GPU."
        )


@torch.no_grad()
def _can_run_on_gpu(unary: Tensor, pairwise: Tensor, weights: Tensor | None) -> bool:
    """Return False for invalid values too, so that the validation of the CPU path reports them."""
    if not (
        cuda.is_on_gpu(unary) and unary.is_floating_point() and unary.itemsize <= 4 and cuda.has_kernels(unary.device)
    ):
        return False
    factors = [
        tensor.abs().max().to(unary.device, torch.float64) for tensor in (pairwise, weights) if tensor is not None
    ]
    magnitudes = torch.stack([unary.amin(1).abs().max().double(), *factors, torch.stack(factors).prod()])
    return len(pairwise) <= MAX_SWEEP_LABELS and bool((magnitudes <= MAX_MAGNITUDE).all())


def _pass_messages_on_gpu(unary: Tensor, pairwise: Tensor, weights: Tensor | None, schedule: Schedule) -> Tensor:
    axis_weights = [None] * schedule.axes if weights is None else weights.to(unary.device, torch.float32).unbind(1)
    costs, table = unary.permute(0, 2, 3, 1).float().contiguous(), pairwise.to(unary.device, torch.float32)
    return cuda.pass_messages(costs, axis_weights, table, schedule).permute(0, 3, 1, 2)


def _move_to_cpu(tensor: Tensor) -> Tensor:
    """Return `tensor` on the CPU, in a dtype that NumPy supports."""
    # `needs_input_grad` ignores `torch.no_grad()`, so the input is detached to avoid storing backpointers.
    tensor = tensor if torch.is_grad_enabled() else tensor.detach()
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else None)
