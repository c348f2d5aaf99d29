"""The table of backends. Importing it loads none of them, so the command line can list their names quickly."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from densedisp_edge.errors import InputError

AUTO = "auto"


@dataclass(frozen=True)
class BackendSpec:
    """One backend. It is available if its class can be constructed; otherwise that raises SetupError."""

    class_path: str  # "module:Class" in this package: a `Backend`, or for a GPU the `Runner` that `GpuBackend` wraps
    uses_gpu: bool
    supports_paper_networks: bool

    def load_class(self) -> Any:
        """Import and return the class that `class_path` names."""
        return resolve_name(f"{__package__}.{self.class_path}")


# In the order in which `auto` tries them.
BACKENDS = {
    "native": BackendSpec("gpu.native_runner:NativeRunner", uses_gpu=True, supports_paper_networks=False),
    "tensorrt": BackendSpec("gpu.tensorrt_runner:TensorRtRunner", uses_gpu=True, supports_paper_networks=True),
    "torch": BackendSpec("gpu.torch_runner:TorchRunner", uses_gpu=True, supports_paper_networks=False),
    "cuda": BackendSpec("gpu.onnxruntime_runner:OnnxRuntimeRunner", uses_gpu=True, supports_paper_networks=False),
    "cpu": BackendSpec("cpu.backend:CpuBackend", uses_gpu=False, supports_paper_networks=True),
}
GPU_BACKENDS = tuple(name for name, spec in BACKENDS.items() if spec.uses_gpu)
BACKEND_CHOICES = (AUTO, *BACKENDS)


def check_backend_name(name: object) -> None:
    """Raise InputError unless `name` is "auto" or a key of `BACKENDS`."""
    if not isinstance(name, str) or name not in BACKEND_CHOICES:
        raise InputError(f"backend must be one of {', '.join(BACKEND_CHOICES)}, got {name!r}.")
