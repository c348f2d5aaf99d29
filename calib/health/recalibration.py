"""Online recalibration: deciding from a sequence of inspections when and how to correct a rig's rotation."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.health import inspection as single_pair
from densedisp_edge.calib.health.inspection import DRIFTED_ROW_ERROR_PX, RECALIBRATE_HINT, Inspection
from densedisp_edge.calib.health.matching import Matches
from densedisp_edge.calib.health.reference import (
    INITIAL_SAMPLE_COUNT,
    MAX_SAMPLE_COUNT,
    YAW_KEY,
    YawSample,
    create_sample,
    estimate_yaw_change,
    get_reference_path,
    is_informative,
)
from densedisp_edge.calib.health.rotation_fit import PITCH, ROLL, YAW, RotationFit, fit_rotation
from densedisp_edge.calib.health.state import Health, describe_depth_limit

ALARM_DEVIATIONS, CONSISTENT_DEVIATIONS, UNCERTAINTY_DEVIATIONS = 5, 3, 2
SUSPICION_DEVIATIONS = 3.5  # over all recent frames; it limits the depth, but is too weak for a correction
IMMEDIATE_ALARM_DEVIATIONS = 15  # a weaker alarm must hold for two frames, as the errors have heavy tails
MIN_ALARM_PX = 0.4
HYSTERESIS = 0.75  # of the row threshold, after a frame has exceeded it
CONFIRMATION_FRAME_COUNT = 6  # consecutive frames that must agree on a rotation
MAX_ROW_SPREAD_PX = 0.4  # among those frames; vibration and a time offset exceed it
MAX_CORRECTION = math.radians(5)
TUNING_SAMPLE_COUNTS = (4, INITIAL_SAMPLE_COUNT, 16, MAX_SAMPLE_COUNT)  # the yaw is estimated again at these counts
MIN_TUNING_PX = 0.1
LEFT_RESIDUAL_RATIO = 0.85  # the left camera is rotated if that leaves less than this fraction of the residual

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Correction:
    """The rotations that follow the calibration's rectifying rotations.

    Attributes:
        rotations: Those of the left and of the right camera, each [3,3].
    """

    rotations: tuple[np.ndarray, np.ndarray] = (np.eye(3), np.eye(3))

    @property
    def degrees(self) -> tuple[float, ...]:
        """The pitch, yaw and roll of the right camera relative to the left one."""
        return tuple(np.degrees(cv2.Rodrigues(self.rotations[0].T @ self.rotations[1])[0]).ravel().tolist())

    def compose(self, rotation: np.ndarray, rotates_left: bool) -> "Correction":
        """Return this correction followed by `rotation` of the right camera, or by its inverse of the left one."""
        (left, right), step = self.rotations, cv2.Rodrigues(rotation)[0]
        return Correction((step.T @ left, right) if rotates_left else (left, step @ right))

    def __str__(self) -> str:
        return "pitch {:+.2f}, yaw {:+.2f} and roll {:+.2f} degrees".format(*self.degrees)


NO_CORRECTION = Correction()


def fit_moved_camera(
    matches: Sequence[Matches], calibration: Calibration, reference: Sequence[YawSample], is_left: bool | None = None
) -> tuple[list[RotationFit], bool]:
    """Find the camera that has moved. The two cases differ only in the rows of near points, so the right is preferred.

    Args:
        is_left: The answer, if the images have shown which camera moved.

    Returns:
        The fit of each frame, with its rotation as for `Correction.compose`, and whether it is the left camera.
    """
    right_fits, left_fits = (
        [fit_rotation(frame, calibration, rotates_left=rotates_left) for frame in matches]
        for rotates_left in (False, True)
    )
    right_residual, left_residual = (np.mean([fit.residual_px for fit in fits]) for fits in (right_fits, left_fits))
    reference_residual = np.mean([sample.residual_px for sample in reference] or 0)
    if is_left is None:
        is_left = bool(max(left_residual, reference_residual) < LEFT_RESIDUAL_RATIO * right_residual)
    if is_left:
        return [replace(fit, rotation=-fit.rotation) for fit in left_fits], True
    return right_fits, False


class Recalibrator:
    """Tracks one rig at one frame size. Every inspection must be of a pair that was rectified with `correction`.

    Args:
        calibration: The calibration at the frame size.
        reference: The yaw samples of earlier runs. It is extended in place while the rig is as it was calibrated.
        is_corrective: If it is false, a rotation withdraws depth but is not corrected.
        requires_reference: Whether a misalignment from before the first good frame may be other than a rotation.

    Attributes:
        correction: The current correction. Each change creates a new object.
        is_reference_trusted: Whether `reference` was taken while the rig was as calibrated, and may be stored.
    """

    def __init__(
        self,
        calibration: Calibration,
        reference: list[YawSample],
        *,
        is_corrective: bool = True,
        requires_reference: bool = False,
    ) -> None:
        self.calibration, self.reference = calibration, reference
        self.correction, self.is_reference_trusted = NO_CORRECTION, True
        self._is_corrective, self._requires_reference = is_corrective, requires_reference
        self._has_seen_good_rig = False
        self.restart(len(reference))

    def restart(self, reference_length: int) -> None:
        """Discard the correction and the history, and keep the first `reference_length` samples of the reference."""
        del self.reference[reference_length if self.is_reference_trusted else 0 :]
        self.correction, self.is_reference_trusted = NO_CORRECTION, True
        self._recent_samples = deque[YawSample](maxlen=MAX_SAMPLE_COUNT)  # the newest is first
        self._suspects = deque[tuple[Matches, YawSample]](maxlen=CONFIRMATION_FRAME_COUNT)
        self._suspect_count = 0
        self._tuning_samples: list[YawSample] | None = None  # the frames since a correction of the yaw
        self._rotates_left = self._is_alarmed = False
        self._unverified_yaw = self._suspected_yaw = self._yaw_deviation = 0.0

    @property
    def needs_dense_matches(self) -> bool:
        """Whether the next frame will enter an estimate that is kept."""
        samples = self.reference if self._tuning_samples is None else self._tuning_samples
        return bool(self._suspects) or self._is_alarmed or len(samples) < INITIAL_SAMPLE_COUNT

    @property
    def yaw_uncertainty_px(self) -> float:
        """The error that the yaw may add to every disparity, once `correction` is applied."""
        deviation = UNCERTAINTY_DEVIATIONS * self._yaw_deviation
        return float(self.calibration.focal_px * (self._unverified_yaw + max(self._suspected_yaw, deviation)))

    def update(self, inspection: Inspection, is_left_jolted: bool | None = None) -> Health:
        """Take the next frame, and return its health. If `correction` changes, it applies from the next frame on.

        Args:
            is_left_jolted: Whether it was the left camera that moved alone recently, or None if neither did.
        """
        health, fit = inspection.health, inspection.fit
        if fit is None:
            return health
        sample = create_sample(fit, inspection.left)
        self._recent_samples.appendleft(sample)
        is_rotated, window_length, is_consistent = self._test_yaw(fit)
        is_misaligned = fit.row_shift_px > (HYSTERESIS if self._suspects else 1) * DRIFTED_ROW_ERROR_PX
        if is_rotated or is_misaligned:
            self._suspects.append((inspection.matches, sample))
            self._suspect_count += 1
            if len(self._suspects) == CONFIRMATION_FRAME_COUNT and self._is_corrective:
                self._correct(0 if is_misaligned else window_length, is_left_jolted)
            return self._describe_rotated_rig(health)
        self._suspects.clear()
        self._suspect_count = 0
        if health.invalidates_depth or single_pair.measure_parallax_deficit(inspection.matches, self.calibration):
            return health
        self._has_seen_good_rig |= is_consistent
        if self._tuning_samples is not None:
            self._tune_yaw(sample)
        elif is_consistent and is_informative(sample, self.reference):
            self.reference.append(self._recent_samples.popleft())
        return self._describe_aligned_rig(health)

    def _test_yaw(self, fit: RotationFit) -> tuple[bool, int, bool]:
        """Return whether the yaw has changed, the number of frames that show it best, and whether it surely has not."""
        if not self.reference:
            return single_pair.is_yaw_implausible(fit), 0, True
        changes, deviations = estimate_yaw_change(self.reference, self._recent_samples)
        scores, was_alarmed = np.abs(changes) / deviations, self._is_alarmed
        if was_alarmed and len(scores) > 1 and scores[0] < CONSISTENT_DEVIATIONS:
            latest, previous = self._recent_samples[0], self._recent_samples[1]
            if abs(previous.yaw - latest.yaw) > CONSISTENT_DEVIATIONS * previous.noise:  # a vibration or an outlier
                self._recent_samples, scores = deque([latest], MAX_SAMPLE_COUNT), scores[:1]
        best = int(scores.argmax())
        is_suspected = len(scores) >= CONFIRMATION_FRAME_COUNT and scores[-1] > SUSPICION_DEVIATIONS
        self._suspected_yaw = abs(changes[-1]) + deviations[-1] if is_suspected and self._is_large(changes[-1]) else 0.0
        self._is_alarmed = scores[best] > ALARM_DEVIATIONS and self._is_large(changes[best])
        is_rotated = self._is_alarmed and (was_alarmed or scores[0] > IMMEDIATE_ALARM_DEVIATIONS)
        return is_rotated, best + 1, scores[best] < UNCERTAINTY_DEVIATIONS

    def _is_large(self, yaw: float) -> bool:
        return abs(yaw) * self.calibration.focal_px > MIN_ALARM_PX

    def _is_reference_doubtful(self, samples: Sequence[YawSample]) -> bool:
        """Return whether the rig has no yaw now, and had one in the reference, which only an earlier run vouches for.

        Either a knock has just canceled the lens's false yaw, or that run was the knocked one.
        """
        if self._has_seen_good_rig or YAW_KEY in self.calibration.origin:
            return False
        yaws, deviations = estimate_yaw_change([], samples)
        return bool(abs(yaws[-1]) < UNCERTAINTY_DEVIATIONS * deviations[-1])

    def _correct(self, window_length: int, is_left_jolted: bool | None) -> None:
        """Apply the rotation of the suspect frames, if they agree on one that aligns their rows."""
        focal_px = self.calibration.focal_px
        fits, rotates_left = fit_moved_camera(
            [matches for matches, _ in self._suspects], self.calibration, self.reference, is_left_jolted
        )
        rotations = np.array([fit.rotation for fit in fits])
        rotation = np.median(rotations, 0)
        row_spread_px = focal_px * np.abs(rotations - rotation)[:, [PITCH, ROLL]] @ (1, 0.5)
        max_yaw_spread = ALARM_DEVIATIONS * np.array([math.hypot(fit.yaw_noise, fit.yaw_bias) for fit in fits])
        if (
            row_spread_px.max() > MAX_ROW_SPREAD_PX
            or (np.abs(rotations - rotation)[:, YAW] > max_yaw_spread).any()
            or np.median([fit.residual_px for fit in fits]) > DRIFTED_ROW_ERROR_PX
            or np.linalg.norm(np.radians(self.correction.degrees) + rotation) > MAX_CORRECTION
            or (self._requires_reference and not self.reference)
        ):
            return
        samples = [
            sample._replace(yaw=fit.rotation[YAW]) for (_, sample), fit in zip(self._suspects, fits, strict=True)
        ]
        if self.reference and window_length and self._is_reference_doubtful(samples):
            self._unverified_yaw = abs(estimate_yaw_change(self.reference, samples)[0][-1])
            path = get_reference_path(self.calibration)
            self.reference[:], self.is_reference_trusted, rotation[YAW] = samples, False, 0
            logger.warning(f"The rig contradicts its yaw reference. If it is as calibrated, delete {path}.")
        elif self.reference:
            # A small change takes many frames to show. They all precede the suspect frames.
            older_samples = [*self._recent_samples][len(samples) : window_length]
            changes, deviations = estimate_yaw_change(self.reference, samples + older_samples)
            rotation[YAW], self._yaw_deviation = changes[-1], deviations[-1]
            self._tuning_samples = []
        else:
            self._unverified_yaw, self.is_reference_trusted = single_pair.bound_yaw(rotation), False
            self.reference.extend(samples)  # later rotations are measured from here
            rotation[YAW] = 0
        self._rotates_left = rotates_left
        self.correction = self.correction.compose(rotation, rotates_left)
        self._recent_samples.clear()
        self._suspects.clear()
        self._suspect_count, self._is_alarmed, self._suspected_yaw = 0, False, 0.0

    def _tune_yaw(self, sample: YawSample) -> None:
        """Improve the yaw of the last correction as more frames and scenes are seen."""
        if (samples := self._tuning_samples) is None or not is_informative(sample, samples):
            return
        samples.append(sample)
        if len(samples) in TUNING_SAMPLE_COUNTS:
            change, self._yaw_deviation = (values[-1] for values in estimate_yaw_change(self.reference, samples))
            if abs(change) * self.calibration.focal_px > MIN_TUNING_PX:
                self.correction = self.correction.compose(np.array([0, change, 0]), self._rotates_left)
                self._tuning_samples = [sample._replace(yaw=sample.yaw - change) for sample in samples]
                self._recent_samples.clear()

    def _describe_rotated_rig(self, health: Health) -> Health:
        if not self._is_corrective or self._suspect_count > CONFIRMATION_FRAME_COUNT:
            remedy = f"No pixel is valid. {RECALIBRATE_HINT}"
        else:
            remedy = "No pixel is valid until that is corrected."
        state = "unrectified" if health.state == "unrectified" else "drifted"
        return Health(state, health.row_error_px, f"A camera has turned since the calibration. {remedy}", math.inf)

    def _describe_aligned_rig(self, health: Health) -> Health:
        """Replace the single pair's guess about the yaw by what the reference shows."""
        uncertainty_px = self.yaw_uncertainty_px
        if self._unverified_yaw or self._suspected_yaw:
            cause = "has turned, and no reference verifies its yaw" if self._unverified_yaw else "may have turned"
            limit = describe_depth_limit(uncertainty_px, self.calibration)
            return Health(
                "drifted", health.row_error_px, f"A camera {cause}, so {limit}. {RECALIBRATE_HINT}", uncertainty_px
            )
        if (health.row_error_px or 0) > DRIFTED_ROW_ERROR_PX:
            return replace(health, yaw_uncertainty_px=max(health.yaw_uncertainty_px, uncertainty_px))
        return Health("good", health.row_error_px, yaw_uncertainty_px=uncertainty_px)
