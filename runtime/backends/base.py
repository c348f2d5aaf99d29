"""The interface that every backend implements, and its input."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from densedisp_edge.calib.health.state import Health
from densedisp_edge.calib.rectification import RectifiedPair, Rectifier
from densedisp_edge.data.images import convert_pair_to_bgr8
from densedisp_edge.runtime.result import Result

HealthCheck = Callable[[RectifiedPair], Health]


class InputPair:
    """Two validated, unrectified images and their rectifier. Each backend rectifies on its own processor.

    Args:
        first, second: NumPy arrays or `DeviceArray`s of one size, in the order of the calibration's cameras.
        rectifier: None if the images are already rectified.
    """

    def __init__(self, first: Any, second: Any, rectifier: Rectifier | None = None) -> None:
        self.first, self.second = first, second
        self.size = first.shape[1], first.shape[0]
        self.rectifier = rectifier or Rectifier(None, self.size)
        self._rectified: RectifiedPair | None = None
        self.rectification_ms = 0.0

    def get_rectified(self) -> RectifiedPair:
        """Return the pair rectified on the CPU. It is cached, so another thread can compute it in advance."""
        if self._rectified is None:
            start = time.perf_counter()
            self._rectified = self.rectifier(*convert_pair_to_bgr8(self.first, self.second))
            self.rectification_ms = 1000 * (time.perf_counter() - start)
        return self._rectified

    def rectify_reversed(self) -> RectifiedPair:
        """Return the pair rectified on the CPU as if the sources were in the opposite order."""
        first, second = (view if isinstance(view, np.ndarray) else view.numpy() for view in (self.first, self.second))
        return self.rectifier(*convert_pair_to_bgr8(second, first))


class Backend(Protocol):
    """Executes one model at one disparity range. It reuses its buffers, so calls must not overlap.

    `registry.BACKENDS` lists the implementations. A constructor raises SetupError if its backend is unavailable.
    """

    name: str  # its key in `BACKENDS`
    precision: str  # of its convolutions: fp32, fp16 or int8
    gpu_bytes: int  # the GPU memory that the last `compile_network` allocated

    def compile_network(self, size: tuple[int, int]) -> None:
        """Prepare for images of `size` (width, height). A repeated call with the same size does nothing.

        Raises:
            SetupError: The backend cannot run the model on this machine.
        """

    def __call__(self, pair: InputPair, check_health: HealthCheck | None = None, /) -> Result:
        """Rectify and match `pair`. `check_health` gets the rectified views, and its verdict limits what is valid."""
