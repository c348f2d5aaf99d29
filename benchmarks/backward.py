"""Time both passes of `MessagePassing` against autograd through the same recurrence: python benchmarks/backward.py"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from densedisp_edge.cli.terminal import print_table
from densedisp_edge.mrf.schedule import Schedule, add_messages
from densedisp_edge.nn import MessagePassing
from densedisp_edge.runtime.profiling.timing import time_calls

GRID_SHAPE = 256, 512
ROUND_COUNT = 9
CASES = [  # method, directions, iterations, label count, table form
    *(("trwp", 4, 1, label_count, "random") for label_count in (16, 32, 96)),
    ("isgmr", 4, 1, 96, "random"),
    *((method, 16, 2, 32, "random") for method in ("trwp", "isgmr")),
    *(("trwp", 4, 1, label_count, table) for label_count in (21, 96) for table in ("linear", "banded", "potts")),
    ("trwp", 4, 5, 21, "potts"),
]


def create_inputs(directions: int, label_count: int, form: str) -> list[Tensor]:
    """Return unary costs, a table and edge weights, all of which require gradients."""
    torch.manual_seed(0)
    distance = (torch.arange(label_count) - torch.arange(label_count)[:, None]).abs()
    truncation = {"linear": 8, "banded": 2, "potts": 1}.get(form)
    table = 0.1 * distance.clamp(max=truncation) if truncation else torch.rand(label_count, label_count)
    tensors = (
        torch.rand(1, *GRID_SHAPE, label_count).permute(0, 3, 1, 2),
        table,
        0.5 + torch.rand(1, directions // 2, *GRID_SHAPE),
    )
    return [tensor.requires_grad_() for tensor in tensors]


def pass_messages_in_torch(schedule: Schedule, unary: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """Run 4 directions on one sample in torch operations, each of which is vectorized over all scanlines."""

    def sweep(base: Tensor, opposite: Tensor | None, axis: int, is_reverse: bool) -> Tensor:
        opposite = torch.zeros_like(base) if opposite is None else opposite
        bases, opposites, edge_weights = (tensor.unbind(1 - axis) for tensor in (base, opposite, weights[0, axis]))
        messages = [torch.zeros_like(bases[0])]
        for sender in range(len(bases) - 1, 0, -1) if is_reverse else range(len(bases) - 1):
            belief = bases[sender] + messages[-1]
            if schedule.is_reweighted:
                belief = (belief + opposites[sender]) / 2 - opposites[sender]
            tables = edge_weights[sender + 1 - is_reverse][:, None, None] * (table.T if is_reverse else table)
            message = (belief[:, :, None] + tables).min(1).values
            messages.append(message - message.min(1, keepdim=True).values)
        return torch.stack(messages[::-1] if is_reverse else messages, 1 - axis)

    return add_messages(unary[0].permute(1, 2, 0), sweep, schedule).permute(2, 0, 1)[None]


def time_forward_and_backward(
    call: Callable[[], Tensor], tensors: list[Tensor], output_grad: Tensor
) -> tuple[Tensor, list[str]]:
    start_time = time.perf_counter()
    costs = call()
    forward_end_time = time.perf_counter()
    torch.autograd.grad(costs, tensors, output_grad)
    return costs, [
        f"{1000 * seconds:.0f} ms"
        for seconds in (forward_end_time - start_time, time.perf_counter() - forward_end_time)
    ]


def measure_case(method: str, directions: int, iterations: int, label_count: int, form: str) -> list[str]:
    tensors = create_inputs(directions, label_count, form)
    forward = partial(MessagePassing(method, directions, iterations, threads=1), *tensors)
    costs = forward()
    output_grad = torch.randn(1, *GRID_SHAPE, label_count).permute(0, 3, 1, 2)
    calls = {
        "forward": forward,
        "backward": partial(torch.autograd.grad, costs, tensors, output_grad, retain_graph=True),
    }
    forward_ms, backward_ms = map(statistics.median, time_calls(calls, ROUND_COUNT).values())
    autograd_cells = ["", ""]
    if directions == 4 and form == "random":
        run_reference = partial(pass_messages_in_torch, Schedule.from_method(method, directions, iterations), *tensors)
        expected, autograd_cells = time_forward_and_backward(run_reference, tensors, output_grad)
        torch.testing.assert_close(costs, expected, rtol=1e-3, atol=1e-3)
    layer_cells = f"{forward_ms:.0f} ms", f"{backward_ms:.0f} ms", f"{backward_ms / forward_ms:.2f}"
    return [f"{method}-{directions} x{iterations}", form, str(label_count), *layer_cells, *autograd_cells]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("One sample of {}x{} in float32 on one thread, with all three gradients".format(*GRID_SHAPE))
    header = "Layer", "Table", "Labels", "Forward", "Backward", "Ratio", "Autograd forward", "Autograd backward"
    print_table(header, [measure_case(*case) for case in CASES], text_columns=2)
