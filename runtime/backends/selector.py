"""Selecting the backend that runs a model, with a fallback to the next one under `auto`."""

import logging
from functools import cache
from pathlib import Path

from densedisp_edge.errors import SetupError
from densedisp_edge.genotype import PaperGenotype
from densedisp_edge.graph.model_file import Model
from densedisp_edge.runtime.backends.base import Backend
from densedisp_edge.runtime.backends.registry import AUTO, BACKENDS, check_backend_name
from densedisp_edge.runtime.gpu_probe import probe_gpu
from densedisp_edge.runtime.system_info import is_jetson

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)


def is_gpu_expected() -> bool:
    """Return whether the machine has a GPU that CUDA_VISIBLE_DEVICES does not hide, even if its driver fails."""
    probe = probe_gpu()
    return bool(probe.name) or (not probe.is_hidden and (is_jetson() or Path("/proc/driver/nvidia").exists()))


def _list_auto_backends(model: Model) -> list[str]:
    if model.is_engine:
        return ["tensorrt"]
    has_gpu, is_paper_network = is_gpu_expected(), isinstance(model.genotype, PaperGenotype)
    return [
        name
        for name, spec in BACKENDS.items()
        if (has_gpu or not spec.uses_gpu) and (spec.supports_paper_networks or not is_paper_network)
    ]


class BackendSelector:
    """Holds the current `backend`. A named backend works or raises; `auto` falls back to the next in the registry.

    Args:
        name: "auto" or a key of `BACKENDS`.
        verifies_gpu: Whether a GPU backend is compared with the CPU before its first frame.
    """

    def __init__(self, name: str, model: Model, max_disparity: int, threads: int, verifies_gpu: bool) -> None:
        check_backend_name(name)
        self._backend_arguments, self._verifies_gpu = (model, max_disparity, threads), verifies_gpu
        self._remaining_names = _list_auto_backends(model) if name == AUTO else [name]
        self._name_by_error: dict[str, str] = {}  # backends that fail for one cause are reported once
        self.backend = self._create_next_backend()

    def _create_backend(self, name: str) -> Backend:
        if BACKENDS[name].uses_gpu:
            from densedisp_edge.runtime.backends.gpu.backend import GpuBackend

            return GpuBackend(name, *self._backend_arguments, verifies=self._verifies_gpu)
        if self._name_by_error:
            causes = " ".join(f"{failed_name}: {error}" for error, failed_name in self._name_by_error.items())
            _warn_once(f"The GPU is idle, and matching runs on the CPU. {causes}")
        return BACKENDS[name].load_class()(*self._backend_arguments)

    def _create_next_backend(self) -> Backend:
        while True:
            try:
                return self._create_backend(name := self._remaining_names.pop(0))
            except SetupError as error:
                if not self._remaining_names:
                    raise
                self._name_by_error.setdefault(str(error), name)

    def compile_network(self, size: tuple[int, int]) -> Backend:
        """Return the first backend that compiles the network for `size` (width, height)."""
        while True:
            try:
                self.backend.compile_network(size)
                return self.backend
            except SetupError as error:
                if not self._remaining_names:
                    raise
                failed_name, self.backend = self.backend.name, self._create_next_backend()
                logger.warning(f"Using the {self.backend.name} backend, as {failed_name} failed. {error}")
