"""The order in which ISGMR and TRWP sweep the axes of a grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from densedisp_edge.genotype import MrfGenes

Value = TypeVar("Value", bound=Any)
SWEEP_METHODS = ("isgmr", "trwp")


@dataclass(frozen=True)
class Schedule:
    """The parameters that distinguish the variants of ISGMR and TRWP.

    Attributes:
        axes: Number of axes, which is half the number of directions.
        iterations: Number of times that all axes are swept.
        is_sequential: Whether a sweep reads the messages of earlier axes in the same iteration (TRWP), rather than only
            those of the previous iteration (ISGMR).
        is_reweighted: Whether beliefs are scaled by rho = 0.5 before each step.
    """

    axes: int
    iterations: int
    is_sequential: bool
    is_reweighted: bool

    @classmethod
    def from_genes(cls, genes: MrfGenes) -> "Schedule":
        """Return the schedule of a stereo model."""
        return cls(genes.directions // 2, genes.iterations, genes.method == "trwp", genes.is_reweighted)

    @classmethod
    def from_method(cls, method: str, directions: int, iterations: int) -> "Schedule":
        """Return the schedule of `method` as published, in which TRWP is always reweighted."""
        return cls(
            int(directions) // 2, int(iterations), is_sequential=method == "trwp", is_reweighted=method == "trwp"
        )

    @property
    def rho(self) -> float:
        """The factor by which a belief is scaled before a step."""
        return 0.5 if self.is_reweighted else 1.0


def add_messages(costs: Value, sweep: Callable[[Value, Value | None, int, bool], Value], schedule: Schedule) -> Value:
    """Return the costs plus all messages, without in-place updates, as torch autograd and ONNX graphs require.

    Args:
        costs: The unary cost volume, as any value that supports `+`.
        sweep: `sweep(base, opposite, axis, is_reverse)` returns the messages of one direction. `base` is the costs
            plus the messages of the other axes. `opposite` is the latest messages of the opposite direction, or None
            if there are none yet or the schedule is not reweighted, in which case they cancel.
        schedule: The order of the sweeps.
    """
    axis_messages: dict[int, Value] = {}
    reverse_messages: dict[int, Value] = {}
    for _ in range(schedule.iterations):
        input_messages = axis_messages if schedule.is_sequential else dict(axis_messages)
        for axis in range(schedule.axes):
            base = sum((messages for index, messages in input_messages.items() if index != axis), costs)
            forward_messages = sweep(base, reverse_messages.get(axis) if schedule.is_reweighted else None, axis, False)
            reverse_messages[axis] = sweep(base, forward_messages if schedule.is_reweighted else None, axis, True)
            axis_messages[axis] = forward_messages + reverse_messages[axis]
    return base + axis_messages[axis] if schedule.is_sequential else sum(axis_messages.values(), costs)
