"""`Result`, the output for one stereo pair."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.health.state import Health
from densedisp_edge.errors import InputError
from densedisp_edge.runtime.frame import StereoFrame

VALID_CONFIDENCE = 0.75


@dataclass(frozen=True, eq=False)
class Result:
    """The maps of one pair, in the rectified left view. Later frames never overwrite them.

    If the input images were on the GPU, the maps are `DeviceArray`s. The properties are computed on first access.
    """

    disparity: np.ndarray  # float32 [H,W] in pixels; dense, so it includes invalid estimates
    confidence: np.ndarray  # float32 [H,W] in 0..1
    image: np.ndarray  # uint8 [H,W,3], BGR
    calibration: Calibration | None = None
    captured_at: float | None = None  # from a `Stream`, in seconds; for a live source, on the time.monotonic() clock
    precomputed_maps: Mapping[str, np.ndarray] = field(
        default_factory=dict, repr=False
    )  # maps that the backend has computed
    frame: StereoFrame | None = field(default=None, repr=False)  # from a `Stream`: the unrectified input
    health: Health = Health()  # noqa: RUF009 - it is immutable

    def _get_map(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        return self.precomputed_maps[name] if name in self.precomputed_maps else compute()

    @cached_property
    def valid(self) -> np.ndarray:
        """bool [H,W]: whether the confidence is at least VALID_CONFIDENCE."""
        return self._get_map("valid", lambda: self.confidence >= VALID_CONFIDENCE)

    @property
    def trusted_disparity(self) -> np.ndarray:
        """float32 [H,W] in pixels; NaN where not valid."""
        return self._get_map("trusted_disparity", lambda: np.where(self.valid, self.disparity, np.float32(np.nan)))

    @property
    def intrinsics(self) -> np.ndarray:
        """The [3,3] camera matrix of the rectified left view. It requires a calibration."""
        return self._require_calibration().intrinsics

    @cached_property
    def depth(self) -> np.ndarray:
        """float32 [H,W] in meters; NaN where not valid. It requires a calibration."""
        return self._get_map("depth", lambda: self._require_calibration().depth(self.trusted_disparity))

    @cached_property
    def points(self) -> np.ndarray:
        """float32 [H,W,3] in meters (x right, y down, z forward); NaN where not valid. It requires a calibration."""
        return self._get_map("points", lambda: self._require_calibration().points(self.depth))

    def _require_calibration(self) -> Calibration:
        if self.calibration is None:
            raise InputError(
                "Depth, points and intrinsics need a calibration. "
                "Pass calibration=Calibration.load(...), or run `dde calibrate`."
            )
        return self.calibration
