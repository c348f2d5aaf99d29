"""`Stereo`, which computes a `Result` from one pair of images."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.health.inspection import add_stored_uncertainty, inspect_pair
from densedisp_edge.calib.health.state import Health
from densedisp_edge.calib.rectification import RectifiedPair, Rectifier
from densedisp_edge.cpu.thread_pool import get_default_thread_count
from densedisp_edge.data.images import validate_pair
from densedisp_edge.errors import InputError, ModelError
from densedisp_edge.forking import ProcessLocal
from densedisp_edge.graph.model_file import Model
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.limits import MAX_THREADS, check_count, check_max_disparity
from densedisp_edge.models import DEFAULT_MODEL
from densedisp_edge.runtime.backends.base import Backend, HealthCheck, InputPair
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray, as_device_array
from densedisp_edge.runtime.backends.registry import AUTO, BACKENDS
from densedisp_edge.runtime.backends.selector import BackendSelector
from densedisp_edge.runtime.result import Result


class Stereo:
    """Matches stereo pairs. It keeps no state between pairs, and concurrent calls on one object are serialized.

    Args:
        model: A shipped name, a file from `dde export`, or a directory from `dde train` or `dde search`.
        max_disparity: The disparity range in pixels. The default is the model's, which is 128 for a shipped one.
        calibration: Enables depth and points. If it has a camera model, the images are rectified first.
        backend: "auto" or a name from docs/gpu.md. `stereo.backend.name` is the one in use.
        threads: The number of CPU threads. The default is the number of cores, up to 4.
        check_health: Whether each pair is checked for faults of the rig. If not, `result.health.state` is `unknown`.

    Raises:
        InputError: An argument is invalid.
        ModelError: The model cannot be read, or was exported for another `max_disparity`.
        SetupError: The named backend is unavailable.
    """

    _verifies_gpu = True  # against the CPU before the first frame; timing an untrained network turns this off

    def __init__(
        self,
        model: str | Path | Model = DEFAULT_MODEL,
        *,
        max_disparity: int | None = None,
        calibration: Calibration | None = None,
        backend: str = AUTO,
        threads: int | None = None,
        check_health: bool = True,
    ) -> None:
        if not isinstance(calibration, Calibration | None):
            raise InputError(f"calibration must be a Calibration or None, got {type(calibration).__name__}.")
        if not isinstance(model, str | Path | Model):
            raise InputError(f"model must be a shipped name or a path, got {type(model).__name__}.")
        self.model = model if isinstance(model, Model) else load_model(model)
        self.max_disparity = self.model.max_disparity if max_disparity is None else max_disparity
        self.threads = get_default_thread_count() if threads is None else threads
        check_max_disparity(self.max_disparity)
        check_count(self.threads, "threads", 1, MAX_THREADS)
        if self.model.is_exported and self.max_disparity != self.model.max_disparity:
            raise self._create_mismatch_error(
                f"{self.model.max_disparity} disparities", f"--max-disparity {self.max_disparity}"
            )
        self.calibration, self._checks_health = calibration, check_health
        self._selector = BackendSelector(
            backend, self.model, int(self.max_disparity), int(self.threads), self._verifies_gpu
        )
        self._get_rectifier = lru_cache(1)(Rectifier)
        self._lock = ProcessLocal(threading.RLock)

    @property
    def backend(self) -> Backend:
        """The backend in use. Under `auto`, it changes if one fails to compile the network."""
        return self._selector.backend

    def _create_mismatch_error(self, exported_for: str, option: str) -> ModelError:
        return ModelError(
            f"{self.model.name} was exported for {exported_for}. Export it again with {option}, "
            "or use the shipped name or the directory that it came from."
        )

    def __call__(self, left: Any, right: Any) -> Result:
        """Match one pair.

        Args:
            left, right: Gray [H,W], BGR [H,W,3] or BGRA [H,W,4] images of one size, as uint8 or uint16. They are NumPy
                arrays, or GPU arrays with `__cuda_array_interface__`.

        Returns:
            The maps of the rectified left view, on the GPU if the images were.
        """
        left, right = as_device_array(left), as_device_array(right)
        size = validate_pair(left, right, array_types=(np.ndarray, DeviceArray))
        pair = InputPair(left, right, self._get_rectifier(self.calibration, size))

        def check_health(rectified: RectifiedPair) -> Health:
            return add_stored_uncertainty(inspect_pair(rectified, pair.rectify_reversed).health, rectified.calibration)

        return self.match(pair, check_health if self._checks_health else None)

    def plan(self, size: tuple[int, int]) -> Backend:
        """Compile the network for `size` (width, height) ahead of the first call, and return the backend in use."""
        if self.model.size not in (None, size):
            raise self._create_mismatch_error(
                "{}x{} images".format(*self.model.size or ()), "--size {}x{}".format(*size)
            )
        with self._lock.get():
            return self._selector.compile_network(size)

    def match(self, pair: InputPair, check_health: HealthCheck | None = None) -> Result:
        """Match an already validated `pair`. `check_health` is as for `Backend`."""
        with self._lock.get():
            backend = self.plan(pair.size)
            if not BACKENDS[backend.name].uses_gpu and DeviceArray in (type(pair.first), type(pair.second)):
                raise InputError(f"The images are on a GPU, but backend is {backend.name}. Copy them, or use a GPU.")
            return backend(pair, check_health)
