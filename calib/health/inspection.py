"""The faults that one pair can show: a blocked lens, a duplicate or swapped camera, and a rotated one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from densedisp_edge.calib.calibration import YAW_UNCERTAINTY_KEY, Calibration
from densedisp_edge.calib.health.matching import (
    MIN_COARSE_SIDE_PX,
    MIN_CONTRAST,
    Matches,
    Pyramid,
    convert_to_gray,
    match_views,
)
from densedisp_edge.calib.health.rotation_fit import PITCH, ROLL, YAW, RotationFit, compute_median, fit_rotation
from densedisp_edge.calib.health.state import Health, describe_depth_limit
from densedisp_edge.calib.rectification import RectifiedPair

CELL_COUNT, DENSE_CELL_COUNT = 80, 320
NARROW_ROW_RADIUS, WIDE_ROW_RADIUS = 1, 7
MIN_MATCH_COUNT = 16
CONCLUSIVE_MATCH_COUNT = 24  # with fewer, a denser search follows
MIN_MATCHED_FRACTION = 0.12  # of the corners; with less, the true matches may lie in other rows
DRIFTED_ROW_ERROR_PX, UNRECTIFIED_ROW_ERROR_PX = 0.8, 2.0  # beyond the second, many confident pixels are wrong
CONSENSUS_FRACTION, UNRECTIFIED_FRACTION, NEGLIGIBLE_FRACTION = 0.75, 0.6, 0.03  # of the matches
MIN_SIGNED_PARALLAX_PX = 1.5  # a smaller parallax is no evidence of its sign
BEYOND_INFINITY_FRACTION = 0.3  # repeating patterns give fewer false matches than this
GROUND_CORRELATION = 0.25  # of disparity with the row: the lower part of most scenes is nearer
DUPLICATE_MEDIAN_PX = 0.25
BLOCKED_CONTRAST_RATIO = 0.25
BLANK_DEVIATION = 2  # in gray levels
# The error of a lens model imitates a yaw of up to this angle, as on KITTI 2012's rig.
MAX_FALSE_YAW = math.radians(0.65)
SIGNIFICANT_DEVIATIONS = 4
RECALIBRATE_HINT = "Calibrate it again with `dde calibrate`."


@dataclass(frozen=True)
class Inspection:
    """What one pair shows of its rig.

    Attributes:
        health: The verdict without any history.
        left: The left view.
        matches: The matches between the views.
        fit: The rotation of the right camera, or None without a calibration or if a rotation is not the fault.
    """

    health: Health
    left: Pyramid
    matches: Matches
    fit: RotationFit | None = None


def get_origin_angle(calibration: Calibration, key: str) -> float | None:
    """Return the angle that `calibration.origin` holds in degrees, in radians, or None if it is absent or invalid."""
    try:
        angle = math.radians(float(calibration.origin[key]))
    except (KeyError, TypeError, ValueError):
        return None
    return angle if math.isfinite(angle) else None


def is_yaw_implausible(fit: RotationFit) -> bool:
    """Return whether the fitted yaw is more than a lens model's error can explain."""
    return bool(
        abs(fit.rotation[YAW]) - SIGNIFICANT_DEVIATIONS * math.hypot(fit.yaw_noise, fit.yaw_bias) > MAX_FALSE_YAW
    )


def bound_yaw(rotation: np.ndarray) -> float:
    """Return a bound on the true yaw of a camera that has moved, from its fitted `rotation` and no reference.

    The true yaw is the fitted one minus the lens model's false yaw. A knock can hide behind the false yaw only as far
    as it is large itself, which its pitch and roll indicate.
    """
    return float(abs(rotation[YAW]) + min(math.hypot(rotation[PITCH], rotation[ROLL]), MAX_FALSE_YAW))


@lru_cache(1)
def _guess_calibration(shape: tuple[int, int]) -> Calibration:
    """Return an ordinary camera, which is enough to tell whether a rotation explains the rows."""
    return Calibration(size=None, focal_px=max(shape), centre_px=(shape[1] / 2, shape[0] / 2), baseline=1)


def _compute_row_error(matches: Matches) -> float:
    return compute_median(np.abs(matches.left_px[:, 1] - matches.right_px[:, 1]))


def _is_well_matched(matches: Matches) -> bool:
    return len(matches) >= max(MIN_MATCH_COUNT, MIN_MATCHED_FRACTION * matches.corner_count)


def _find_matches(left: Pyramid, right: Pyramid, seed: int, is_dense: bool) -> Matches:
    """Search the neighboring rows first, and more rows only if they do not show an aligned rig."""
    for cell_count in (DENSE_CELL_COUNT,) if is_dense else (CELL_COUNT, DENSE_CELL_COUNT):
        matches = match_views(left, right, cell_count, NARROW_ROW_RADIUS, seed)
        if len(matches) >= CONCLUSIVE_MATCH_COUNT:
            break
    if _is_well_matched(matches) and _compute_row_error(matches) <= DRIFTED_ROW_ERROR_PX:
        return matches
    if _is_well_matched(matches := match_views(left, right, DENSE_CELL_COUNT, WIDE_ROW_RADIUS, seed)):
        return matches
    return match_views(left, right, 2 * CELL_COUNT, len(left.quantized) // 5, seed)


def _find_blocked_views(left: Pyramid, right: Pyramid, matches: Matches) -> str | None:
    """Return the subject of a sentence about the blocked views, or None."""
    if len(matches) >= MIN_MATCH_COUNT or min(left.quantized.shape) < MIN_COARSE_SIDE_PX:
        return None
    has_no_texture = max(left.contrast, right.contrast) < MIN_CONTRAST and not matches.corner_count
    if has_no_texture or max(left.deviation, right.deviation) < BLANK_DEVIATION:
        return "Both views are"
    for name, view, other in (("left", left, right), ("right", right, left)):
        is_blurred = view.contrast < BLOCKED_CONTRAST_RATIO * other.contrast and other.contrast > MIN_CONTRAST
        if is_blurred or view.deviation < min(BLANK_DEVIATION, BLOCKED_CONTRAST_RATIO * other.deviation):
            return f"The {name} view is"
    return None


def _is_duplicate(pair: RectifiedPair, matches: Matches) -> bool:
    """Return whether the matched points have the same coordinates in both raw images."""
    if len(matches) < MIN_MATCH_COUNT:
        return False
    left_px, right_px = (
        points if pixel_map is None else cv2.remap(pixel_map, points[None].astype("f4"), None, cv2.INTER_LINEAR)[0]
        for points, pixel_map in zip((matches.left_px, matches.right_px), pair.maps, strict=True)
    )
    distances = np.hypot(*(left_px - right_px).T)
    if compute_median(distances) >= DUPLICATE_MEDIAN_PX:
        return False
    if pair.valid_region_masks:
        return bool(np.mean(distances < MIN_SIGNED_PARALLAX_PX) > CONSENSUS_FRACTION)
    # In views that were already rectified, a distant scene does not move either. A near object's points move alike.
    disparities, row_offsets = (left_px - right_px).T
    near = np.sort(disparities[(disparities > MIN_SIGNED_PARALLAX_PX) & (np.abs(row_offsets) < DRIFTED_ROW_ERROR_PX)])
    return len(near) < MIN_MATCH_COUNT // 2 and not (near[2:] - near[:-2] < MIN_SIGNED_PARALLAX_PX).any()


def _is_misalignment_systematic(matches: Matches, fit: RotationFit, row_error_px: float) -> bool:
    """Distinguish a camera rotation or a lens error, which shifts rows smoothly, from scattered false matches."""
    is_aligned = np.abs(matches.right_px - matches.left_px)[:, 1] < DRIFTED_ROW_ERROR_PX
    return fit.residual_px < DRIFTED_ROW_ERROR_PX + row_error_px / 4 or bool(is_aligned.mean() < NEGLIGIBLE_FRACTION)


def _compute_parallax(matches: Matches, calibration: Calibration | None) -> np.ndarray:
    return matches.left_px[:, 0] - matches.right_px[:, 0] + (calibration.disparity_offset_px if calibration else 0)


def _is_swapped(matches: Matches, calibration: Calibration | None, fit: RotationFit) -> bool:
    """Return whether the disparities are negative, and neither a yaw nor the scene's layout contradicts a swap."""
    disparities = _compute_parallax(matches, None)
    signed_count = max(int(np.count_nonzero(np.abs(disparities) > MIN_SIGNED_PARALLAX_PX)), MIN_MATCH_COUNT)
    if np.count_nonzero(disparities < -MIN_SIGNED_PARALLAX_PX) <= CONSENSUS_FRACTION * signed_count:
        return False
    if calibration and fit.rotation[YAW] * calibration.focal_px < np.percentile(disparities, 10) / 2:
        return False
    # A yaw keeps the order of near and far, and a swap reverses it.
    has_relief = np.ptp(np.percentile(disparities, [10, 90])) > MIN_SIGNED_PARALLAX_PX
    ranks = np.argsort(np.argsort(disparities))
    return not (has_relief and np.corrcoef(matches.left_px[:, 1], ranks)[0, 1] > GROUND_CORRELATION)


def measure_parallax_deficit(matches: Matches, calibration: Calibration | None) -> float:
    """Return the pixels by which far points lie beyond infinity, which only a yaw explains, or 0 if they do not."""
    parallax = _compute_parallax(matches, calibration)
    is_negative = parallax < -MIN_SIGNED_PARALLAX_PX
    if np.count_nonzero(is_negative) < max(BEYOND_INFINITY_FRACTION * len(matches), MIN_MATCH_COUNT):
        return 0.0
    return float(-np.percentile(parallax[is_negative], 20))


def _classify_alignment(matches: Matches, calibration: Calibration | None, fit: RotationFit) -> Health:
    row_error_px, deficit_px = _compute_row_error(matches), measure_parallax_deficit(matches, calibration)
    subject = "The rig has drifted out of row alignment" if calibration else "The pair is unrectified"
    cause = f"{subject}: the row error is {row_error_px:.1f} px"
    hint = RECALIBRATE_HINT if calibration else "Pass --calib, or create a calibration with `dde calibrate`."
    is_misaligned = max(row_error_px, fit.row_shift_px) > DRIFTED_ROW_ERROR_PX
    if is_misaligned:
        if not _is_misalignment_systematic(matches, fit, row_error_px):
            return Health()
        row_offsets = np.abs(matches.left_px - matches.right_px)[:, 1]
        if (
            np.mean(row_offsets > UNRECTIFIED_ROW_ERROR_PX) > UNRECTIFIED_FRACTION
            or fit.row_shift_px > UNRECTIFIED_ROW_ERROR_PX
        ):
            return Health("unrectified", row_error_px, f"{cause}, so no pixel is valid. {hint}")
    uncertainty_px = 2 * deficit_px  # the farthest point in view need not be at infinity
    if calibration and (fit.row_shift_px > DRIFTED_ROW_ERROR_PX or is_yaw_implausible(fit)):
        uncertainty_px = max(uncertainty_px, bound_yaw(fit.rotation) * calibration.focal_px)
    if deficit_px:
        cause = f"A camera has turned: far points lie {deficit_px:.0f} px beyond infinity"
        if compute_median(_compute_parallax(matches, calibration)) < 0:
            return Health("drifted", row_error_px, f"{cause}, so no pixel is valid. {hint}", math.inf)
    elif not is_misaligned:
        if not uncertainty_px:
            return Health("good", row_error_px)
        cause = f"A camera has turned by about {math.degrees(np.linalg.norm(fit.rotation)):.1f} degrees"
    has_limit = calibration and uncertainty_px
    effect = (
        describe_depth_limit(uncertainty_px, calibration) if calibration and has_limit else "depth is less accurate"
    )
    return Health("drifted", row_error_px, f"{cause}, so {effect}. {hint}", uncertainty_px)


def inspect_pair(
    pair: RectifiedPair,
    rectify_reversed: Callable[[], RectifiedPair] | None = None,
    *,
    seed: int = 0,
    is_dense: bool = False,
) -> Inspection:
    """Classify `pair` without any history.

    Args:
        rectify_reversed: Returns the raw images rectified in the opposite order. Swapped images are rectified with
            each other's lens, which misaligns their rows, so only this shows the swap. None rules out a swap.
        seed: Selects the matched points.
        is_dense: Whether to match more points, for a more precise fit.
    """
    calibration, (left_mask, right_mask) = pair.calibration, pair.valid_region_masks or (None, None)
    left, right = Pyramid(convert_to_gray(pair.left), left_mask), Pyramid(convert_to_gray(pair.right), right_mask)
    matches = _find_matches(left, right, seed, is_dense)
    if subject := _find_blocked_views(left, right, matches):
        message = f"{subject} blank, so no pixel is valid. Uncover the lens, and check the exposure."
        return Inspection(Health("blocked", message=message), left, matches)
    # The denser search finds a small object before a distant scene.
    if pair.is_duplicate or (
        _is_duplicate(pair, matches) and _is_duplicate(pair, _find_matches(left, right, seed, True))
    ):
        message = "Both views are from one camera, so no pixel is valid. Give two different cameras."
        return Inspection(Health("duplicate", message=message), left, matches)
    if len(matches) < MIN_MATCH_COUNT:
        return Inspection(Health(), left, matches)
    fit = fit_rotation(matches, calibration or _guess_calibration(pair.left.shape[:2]))
    health = _classify_alignment(matches, calibration, fit)
    row_error_px = health.row_error_px or 0
    is_swapped = rectify_reversed and health.state in ("good", "drifted") and _is_swapped(matches, calibration, fit)
    if not is_swapped and row_error_px > DRIFTED_ROW_ERROR_PX and rectify_reversed and pair.valid_region_masks:
        reverse = inspect_pair(rectify_reversed()).health
        is_swapped = reverse.state == "good" and (reverse.row_error_px or 0) < row_error_px / 2
    if is_swapped:
        message = (
            "The views are swapped, so no pixel is valid. Cover the left lens: if the second source goes dark, pass "
            "the sources in the opposite order. Otherwise a camera has turned, and the rig needs a new calibration."
        )
        return Inspection(Health("swapped", row_error_px, message), left, matches)
    return Inspection(health, left, matches, fit if calibration and health.state != "unknown" else None)


def add_stored_uncertainty(health: Health, calibration: Calibration | None) -> Health:
    """Return `health` with the yaw uncertainty of a calibration that was refined without a reference."""
    if not calibration or not (angle := get_origin_angle(calibration, YAW_UNCERTAINTY_KEY)):
        return health
    return replace(health, yaw_uncertainty_px=health.yaw_uncertainty_px + abs(angle) * calibration.focal_px)
