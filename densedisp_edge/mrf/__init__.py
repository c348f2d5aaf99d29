"""Message passing on a grid MRF: `solve` for arbitrary costs, and the CPU kernels of the Match operator.

To follow the implementation, read `grid` (scanlines), `sweep` (the kernel and its recurrence) and `sweep_executor`
(the order of the sweeps). `solver`, `differentiable`, `matcher` and `batch_kernels` are the four callers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from densedisp_edge.mrf.grid import AXES

__all__ = ["AXES", "Solution", "energy", "solve"]

if TYPE_CHECKING:
    from densedisp_edge.mrf.energy_function import energy
    from densedisp_edge.mrf.solver import Solution, solve

_MODULE_BY_ATTRIBUTE = {"Solution": "solver", "energy": "energy_function", "solve": "solver"}


def __getattr__(name: str) -> Any:
    """Import the solver on first use, so that it does not add to the startup time of `Stereo`."""
    if name not in _MODULE_BY_ATTRIBUTE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_ATTRIBUTE[name]}"), name)
