"""A rig's health over time, and the rectification that follows its online recalibration."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.health.inspection import add_stored_uncertainty, inspect_pair
from densedisp_edge.calib.health.recalibration import NO_CORRECTION, Recalibrator
from densedisp_edge.calib.health.reference import YawSample, get_reference_path, load_reference, save_reference
from densedisp_edge.calib.health.state import Health, describe_depth_limit
from densedisp_edge.calib.lens import Size
from densedisp_edge.calib.rectification import RectifiedPair, Rectifier
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.sequence_monitor import FrameContext

T = TypeVar("T")

RIG_STATES = ("good", "drifted", "unrectified", "swapped", "duplicate")  # they hold while a view has no texture
CHECK_INTERVAL_FRAMES, JOLT_CHECK_FRAMES = 8, 12  # every frame is checked for that long after a jolt
OFFSET_DETECTION_CHECKS = 100
RECOVERY_CHECK_COUNT = 20  # a problem is logged again only after this many good checks

logger = logging.getLogger(__name__)


def _run_in_background(function: Callable[[], T]) -> Future[T]:
    """Call `function` on a thread that ends with it."""
    executor = ThreadPoolExecutor(1, "dde-health")
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future


class HealthMonitor:
    """Checks the frames of one size, and logs each new problem and each correction.

    Args:
        calibration: The rig's calibration at any size, or None.
        is_sequence: Whether the frames may be compared with each other and with those of earlier runs.
        is_live: Whether `get_rectifier` must not wait for a correction.
        is_corrective: Whether a rotation of a camera is corrected.

    Attributes:
        size: The frame size.
        health: That of the latest frame.
        rectifier: The one in use.
    """

    def __init__(
        self, calibration: Calibration | None, size: Size, *, is_sequence: bool, is_live: bool, is_corrective: bool
    ) -> None:
        self.size, self._is_live = size, is_live
        self.rectifier = self._base_rectifier = Rectifier(calibration, size)
        self.health = self._rig_health = Health()
        self._recalibrator, self._stored_reference = None, list[YawSample]()
        if is_sequence and calibration and (rig := self.rectifier.calibration):
            # A cropped frame also misaligns the rows of a rescaled calibration, and aligning them would hide that.
            self._recalibrator = Recalibrator(
                rig, load_reference(rig), is_corrective=is_corrective, requires_reference=not calibration.has_mode(size)
            )
            self._stored_reference = [*self._recalibrator.reference]
        self._correction = NO_CORRECTION
        self._correction_deg = self._correction.degrees
        self._pending_rectifier: Future[Rectifier] | None = None
        self._pending_save: Future[None] | None = None
        self._save_lock, self._can_save = threading.Lock(), True
        self._sample_indices: list[int] = []  # the checks at which this run extended the reference
        self._check_count = self._good_count = self._checked_index = 0
        self._has_been_good = False
        self._logged_problems = set[str]()

    def close(self) -> None:
        """Wait until the reference is stored. A later `check` still works."""
        if self._pending_save:
            self._pending_save.result()

    def get_rectifier(self) -> Rectifier:
        """Return the rectifier for the next frame, with the latest correction whose maps are ready."""
        if self._pending_rectifier and (self._pending_rectifier.done() or not self._is_live):
            self.rectifier, self._pending_rectifier = self._pending_rectifier.result(), None
            self._correction_deg = self._correction.degrees
            message = f"Corrected the rig's rotation by {self._correction} in all"
            if self._recalibrator and (uncertainty_px := self._recalibrator.yaw_uncertainty_px):
                message += (
                    f"; for its uncertainty, {describe_depth_limit(uncertainty_px, self._recalibrator.calibration)}"
                )
            logger.warning(f"{message}.")
        return self.rectifier

    def _is_check_due(self, context: FrameContext) -> bool:
        """Return false for most frames of a video whose rig is good, and whose views move alike."""
        frame, recalibrator = context.frame, self._recalibrator
        return (
            frame.timestamp is None
            or not 0 < frame.index - self._checked_index < CHECK_INTERVAL_FRAMES
            or frame.index - context.last_jolt_index < JOLT_CHECK_FRAMES
            or (self.health.state, context.health.state) != ("good", "unknown")
            or context.health.offset_frames != self.health.offset_frames
            or bool(recalibrator and recalibrator.needs_dense_matches)
        )

    def check(self, pair: InputPair, context: FrameContext, rectified: RectifiedPair) -> Health:
        """Return the health of the next frame.

        Args:
            pair: The frame, with the rectifier from `get_rectifier`.
            context: What the sequence shows of it.
            rectified: Its rectified views.
        """
        if not self._is_check_due(context):
            return self.health
        frame, sequence_health, self._checked_index = context.frame, context.health, context.frame.index
        name = frame.name if frame.timestamp is None else ""  # each still pair has its own verdict and message
        if round(sequence_health.offset_frames) != round(self.health.offset_frames):
            self._restart_recalibration()
        recalibrator = self._recalibrator
        # Sources do not change their order during a run, so a rig that has been good is never swapped.
        was_good = self._has_been_good and not name
        inspection = inspect_pair(
            rectified,
            None if was_good else pair.rectify_reversed,
            seed=self._check_count,
            is_dense=bool(recalibrator and recalibrator.needs_dense_matches),
        )
        self._check_count += 1
        health = inspection.health
        if sequence_health.state != "unknown" and health.state not in ("blocked", "duplicate"):
            health = sequence_health
        elif self._pending_rectifier and health.state != "blocked":
            health = self._rig_health
        elif recalibrator and health.state != "unknown":
            source = context.jolted_source
            health = recalibrator.update(inspection, None if source is None else source == self.rectifier.is_swapped)
            self._follow_recalibrator(recalibrator)
        if health.state in RIG_STATES:
            self._rig_health = health
        elif health.state == "unknown" and (recalibrator or not name):
            health = self._rig_health
        self.health = replace(
            add_stored_uncertainty(health, rectified.calibration),
            correction_deg=self._correction_deg,
            offset_frames=sequence_health.offset_frames,
        )
        self._log_change(name)
        return self.health

    def _restart_recalibration(self) -> None:
        """Discard what was learned while a time offset may have been undetected: in motion, it imitates a rotation."""
        if recalibrator := self._recalibrator:
            recent_count = sum(index > self._check_count - OFFSET_DETECTION_CHECKS for index in self._sample_indices)
            recalibrator.restart(len(recalibrator.reference) - recent_count)
            self._sample_indices.clear()
            self._follow_recalibrator(recalibrator)

    def _follow_recalibrator(self, recalibrator: Recalibrator) -> None:
        if recalibrator.correction is not self._correction:
            self._correction = recalibrator.correction
            self._pending_rectifier = _run_in_background(
                partial(self._base_rectifier.rotate, self._correction.rotations)
            )
        added_count = len(recalibrator.reference) - len(self._stored_reference)
        if added_count and recalibrator.is_reference_trusted:
            self._sample_indices += [self._check_count] * added_count
            self._stored_reference = [*recalibrator.reference]
            self._pending_save = _run_in_background(partial(self._save_reference, recalibrator.calibration))

    def _save_reference(self, calibration: Calibration) -> None:
        with self._save_lock:
            try:
                if self._can_save:
                    save_reference(calibration, self._stored_reference)
            except OSError as error:
                self._can_save = False
                logger.warning(
                    f"Cannot store {get_reference_path(calibration)} ({error.strerror}), so a camera that turns "
                    "between runs cannot be corrected. Set DDE_STATE to a writable directory."
                )

    def _log_change(self, name: str) -> None:
        message, is_good = self.health.message, self.health.state == "good"
        self._good_count = self._good_count + 1 if is_good else 0
        self._has_been_good |= is_good
        if message and name:
            logger.warning(f"{name}: {message}")
        elif message and (problem := re.sub(r"[0-9]", "", message)) not in self._logged_problems:
            self._logged_problems.add(problem)
            logger.warning(message)
        elif self._good_count >= RECOVERY_CHECK_COUNT and self._logged_problems:
            self._logged_problems.clear()
            logger.warning("The rig is healthy again.")
