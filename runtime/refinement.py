"""Offline recalibration: a calibration's relative rotation, fitted to ordinary footage."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from densedisp_edge.calib.calibration import YAW_UNCERTAINTY_KEY, Calibration
from densedisp_edge.calib.camera_model import StereoCameraModel
from densedisp_edge.calib.health import inspection, recalibration, reference
from densedisp_edge.calib.health.inspection import (
    DRIFTED_ROW_ERROR_PX,
    RECALIBRATE_HINT,
    Inspection,
)
from densedisp_edge.calib.health.recalibration import NO_CORRECTION, Correction
from densedisp_edge.calib.health.rotation_fit import PITCH, ROLL, YAW
from densedisp_edge.calib.health.state import describe_depth_limit
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.data.images import convert_pair_to_bgr8, validate_pair
from densedisp_edge.errors import InputError
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.units import format_size

Pair = tuple[np.ndarray, np.ndarray]

MAX_READ_COUNT, MAX_PAIR_COUNT = 10_000, 24  # the pairs that are kept are spread evenly over those that are read
MIN_INSPECTION_COUNT = 12  # fewer pairs are each inspected at several sets of points
MAX_OUTLIER_FRACTION = 0.25

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Refinement:
    """The result of `refine_calibration`.

    Attributes:
        calibration: The new calibration, at the size of the footage. Its `origin` has the yaw reference.
        correction: The rotation that was applied.
        row_errors_px: The median row error before and after it.
        pair_count: The number of pairs that were measured.
    """

    calibration: Calibration
    correction: Correction
    row_errors_px: tuple[float, float]
    pair_count: int

    def __str__(self) -> str:
        before, after = self.row_errors_px
        measured = f"on {self.pair_count} pair{'s' * (self.pair_count != 1)}"
        if self.correction is NO_CORRECTION:
            return f"The rig needs no correction: its row error is {before:.2f} px {measured}."
        change = f"The row error went from {before:.2f} to {after:.2f} px {measured}."
        return f"Corrected the rotation by {self.correction}. {change}"


def _sample_pairs(pairs: Iterable[Any]) -> list[Pair]:
    """Return up to MAX_PAIR_COUNT evenly spaced pairs as uint8 BGR, without holding the others."""
    if not isinstance(pairs, Iterable):
        raise InputError(f"pairs must be an iterable of (left, right) images, got {type(pairs).__name__}.")
    kept, step = list[Pair](), 1
    for index, pair in enumerate(islice(pairs, MAX_READ_COUNT)):
        if not isinstance(pair, Sequence | np.ndarray) or len(pair) != 2:
            raise InputError(f"Item {index} of pairs is not two images. For one pair, pass [(left, right)].")
        size = validate_pair(*pair)
        if kept and size != kept[0][0].shape[1::-1]:
            raise InputError(f"Pair {index} is {format_size(size)}, unlike the first. Give footage of one camera mode.")
        if index % step == 0:
            first, second = convert_pair_to_bgr8(*pair)
            kept.append((first.copy(), second.copy()))  # the caller may reuse its buffers
        if len(kept) > MAX_PAIR_COUNT:
            kept, step = kept[::2], 2 * step
    if not kept:
        raise InputError("pairs is empty. Give at least one pair of a textured scene.")
    return kept


def _inspect_pairs(pairs: Sequence[Pair], rectifier: Rectifier) -> list[Inspection]:
    """Return the inspections that have a fit. Raise InputError unless most have one."""
    inspections = []
    for seed in range(max(len(pairs), MIN_INSPECTION_COUNT)):
        pair = InputPair(*pairs[seed % len(pairs)], rectifier)
        inspections.append(
            inspection.inspect_pair(pair.get_rectified(), pair.rectify_reversed, seed=seed, is_dense=True)
        )
    usable = [result for result in inspections if result.fit]
    if len(usable) < len(inspections) * MAX_OUTLIER_FRACTION:
        [(message, _)] = Counter(result.health.message for result in inspections if not result.fit).most_common(1)
        cause = message or "The views have too few points in common. Give footage of a textured scene from this rig."
        raise InputError(f"Cannot refine the calibration. {cause}")
    return usable


def _create_samples(inspections: Sequence[Inspection]) -> list[reference.YawSample]:
    return [reference.create_sample(result.fit, result.left) for result in inspections if result.fit]


def _estimate_yaw(
    yaw_reference: Sequence[reference.YawSample], inspections: Sequence[Inspection]
) -> tuple[float, float]:
    changes, deviations = reference.estimate_yaw_change(yaw_reference, _create_samples(inspections))
    return float(changes[-1]), float(deviations[-1])


def _compute_row_error(inspections: Sequence[Inspection]) -> float:
    return float(np.median([result.health.row_error_px or 0 for result in inspections]))


def _apply_correction(calibration: Calibration, correction: Correction) -> Calibration:
    (left_lens, left), (right_lens, right) = (
        (lens, extra @ rotation)
        for (lens, rotation), extra in zip(calibration.cameras.lenses_and_rotations, correction.rotations, strict=True)
    )
    model = StereoCameraModel.from_pose(left_lens, right_lens, right.T @ left, right.T @ (-calibration.baseline, 0, 0))
    corrected = Calibration.from_camera_model(
        model.swap_cameras() if calibration.is_swapped else model, calibration.size
    )
    return replace(corrected, origin=calibration.origin)


def _fit_common_rotation(
    inspections: Sequence[Inspection], rig: Calibration, yaw_reference: Sequence[reference.YawSample]
) -> tuple[np.ndarray, bool]:
    """Return the median rotation, and whether it is the left camera's. Raise InputError if it does not fit."""
    fits, rotates_left = recalibration.fit_moved_camera([result.matches for result in inspections], rig, yaw_reference)
    rotations = np.array([fit.rotation for fit in fits])
    rotation = np.median(rotations, 0)
    row_spreads_px = rig.focal_px * np.abs(rotations - rotation)[:, [PITCH, ROLL]] @ (1, 0.5)
    if np.mean(row_spreads_px > DRIFTED_ROW_ERROR_PX) > MAX_OUTLIER_FRACTION:
        raise InputError(
            f"The rows of the pairs differ by up to {row_spreads_px.max():.1f} px from each other. Give synchronized "
            "footage in which the cameras do not move relative to each other."
        )
    residual_px = np.median([fit.residual_px for fit in fits])
    if residual_px > DRIFTED_ROW_ERROR_PX or np.linalg.norm(rotation) > recalibration.MAX_CORRECTION:
        raise InputError(
            f"No rotation of up to {math.degrees(recalibration.MAX_CORRECTION):g} degrees aligns the rows, so a lens "
            f"or the camera mode has changed, or the footage is from another rig. {RECALIBRATE_HINT}"
        )
    return rotation, rotates_left


def add_reference(calibration: Calibration, pairs: Iterable[Pair]) -> Calibration:
    """Return a new `calibration` with the yaw reference of the `pairs` that it was made from, if they have texture."""
    try:
        images = _sample_pairs(pairs)
        yaw, deviation = _estimate_yaw([], _inspect_pairs(images, Rectifier(calibration, images[0][0].shape[1::-1])))
    except InputError:
        return calibration
    entries = reference.format_origin_entries(yaw, deviation)
    return replace(calibration, origin={**calibration.origin, **entries})


def refine_calibration(calibration: Calibration, pairs: Iterable[Any]) -> Refinement:
    """Correct the rotation between the cameras, as `Calibration.refine` describes."""
    images = _sample_pairs(pairs)
    size = images[0][0].shape[1], images[0][0].shape[0]
    rectifier = Rectifier(calibration, size)
    rig = calibration.at_size(size)
    yaw_reference, before = reference.load_reference(rig), _inspect_pairs(images, rectifier)
    rotation, rotates_left = _fit_common_rotation(before, rig, yaw_reference)
    fits, (yaw, deviation) = [result.fit for result in before if result.fit], _estimate_yaw(yaw_reference, before)
    if yaw_reference:
        is_turned = abs(yaw) > max(
            recalibration.ALARM_DEVIATIONS * deviation, recalibration.MIN_ALARM_PX / rig.focal_px
        )
    else:
        is_turned = bool(np.median([inspection.is_yaw_implausible(fit) for fit in fits]))
    correction, after, origin = NO_CORRECTION, before, dict(rig.origin)
    if is_turned or np.median([fit.row_shift_px for fit in fits]) > DRIFTED_ROW_ERROR_PX:
        if not yaw_reference:
            if not calibration.has_mode(size):
                raise InputError(
                    f"The {format_size(size)} footage is misaligned, and may be a crop of the calibrated image. "
                    + RECALIBRATE_HINT
                )
            earlier_uncertainty = abs(inspection.get_origin_angle(rig, YAW_UNCERTAINTY_KEY) or 0)
            uncertainty = inspection.bound_yaw(rotation) + earlier_uncertainty
            origin[YAW_UNCERTAINTY_KEY] = f"{math.degrees(uncertainty):.3f}"
            logger.warning(
                "There is no reference from before the camera turned, so its yaw is not corrected, and "
                f"{describe_depth_limit(uncertainty * rig.focal_px, rig)}. {RECALIBRATE_HINT} Or verify a long "
                f"distance, and then delete {YAW_UNCERTAINTY_KEY} from the rig file."
            )
        rotation[YAW] = yaw if yaw_reference else 0
        correction = correction.compose(rotation, rotates_left)
        after = _inspect_pairs(images, rectifier.rotate(correction.rotations))
        if yaw_reference:  # the aligned views give the same points as the reference had, so their biases cancel
            correction = correction.compose(np.array([0, _estimate_yaw(yaw_reference, after)[0], 0]), rotates_left)
        rig = _apply_correction(rig, correction)
    if np.median([inspection.measure_parallax_deficit(result.matches, rectifier.calibration) for result in after]):
        raise InputError(f"Far points lie beyond infinity, so a camera's yaw is wrong. {RECALIBRATE_HINT}")
    changes, deviations = reference.estimate_yaw_change([], yaw_reference or _create_samples(after))
    origin |= reference.format_origin_entries(changes[-1], deviations[-1])
    row_errors_px = _compute_row_error(before), _compute_row_error(after)
    return Refinement(replace(rig, origin=origin), correction, row_errors_px, len(images))
