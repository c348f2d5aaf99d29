"""Stereo depth for robots. The public names are imported lazily, so that the CLI starts quickly."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# In a checkout's root, this directory shadows the installed package, which contains the other subpackages.
__path__ = extend_path(__path__, __name__)
__version__ = "0.6.0"
__all__ = ["Calibration", "DdeError", "Result", "Stereo", "Stream", "mrf"]

if TYPE_CHECKING:
    from densedisp_edge import mrf
    from densedisp_edge.calib.calibration import Calibration
    from densedisp_edge.errors import DdeError
    from densedisp_edge.runtime.result import Result
    from densedisp_edge.runtime.stereo import Stereo
    from densedisp_edge.runtime.stream import Stream

_MODULE_BY_NAME = {
    "Calibration": "calib.calibration",
    "DdeError": "errors",
    "Result": "runtime.result",
    "Stereo": "runtime.stereo",
    "Stream": "runtime.stream",
}


def __getattr__(name: str) -> Any:
    if name == "mrf":
        return import_module(f"{__name__}.mrf")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
