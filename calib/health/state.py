"""`Health`, the verdict on a rig that every result carries."""

import math
from dataclasses import dataclass

from densedisp_edge.calib.calibration import Calibration

# A `drifted` rig keeps the depth that its yaw uncertainty allows. These states leave nothing valid.
FAILED_STATES = frozenset({"unrectified", "swapped", "duplicate", "blocked", "frozen", "unsynchronized"})
MAX_DEPTH_ERROR = 0.1  # the relative error that the yaw uncertainty may cause at a valid pixel
MIN_PARALLAX_PX = 0.01  # keeps every valid depth finite


@dataclass(frozen=True)
class Health:
    """The state of a rig at one frame.

    Attributes:
        state: `good`, `drifted`, one of FAILED_STATES, or `unknown` if the views have too little texture to tell.
        row_error_px: The median vertical distance between matched points, or None if it was not measured.
        message: The problem, its effect and its remedy, or None if there is no problem.
        yaw_uncertainty_px: The error that an unverified yaw may add to every disparity. Infinite if it has no bound.
        correction_deg: The pitch, yaw and roll that online recalibration has added to the relative rotation.
        offset_frames: The number of frames by which the second source lags the first, as measured from the images.
    """

    state: str = "unknown"
    row_error_px: float | None = None
    message: str | None = None
    yaw_uncertainty_px: float = 0.0
    correction_deg: tuple[float, ...] = (0.0, 0.0, 0.0)
    offset_frames: float = 0.0

    @property
    def invalidates_depth(self) -> bool:
        """Whether no pixel may be reported as valid."""
        return self.state in FAILED_STATES or self.yaw_uncertainty_px == math.inf

    def compute_min_parallax(self, calibration: Calibration | None) -> float:
        """Return the smallest disparity plus disparity offset that may be valid, which is infinite if none may.

        That holds at the principal point. A yaw shifts the normalized column x further, by the factor `1 + x^2`.
        """
        if self.invalidates_depth:
            return math.inf
        if calibration is None:
            return -math.inf
        return max(self.yaw_uncertainty_px / MAX_DEPTH_ERROR, MIN_PARALLAX_PX)


def describe_depth_limit(yaw_uncertainty_px: float, calibration: Calibration) -> str:
    """Return a clause that states the depth beyond which `yaw_uncertainty_px` leaves nothing valid."""
    max_depth_m = calibration.focal_px * calibration.baseline * MAX_DEPTH_ERROR / yaw_uncertainty_px
    return f"depth beyond {max_depth_m:.1f} m is not valid"
