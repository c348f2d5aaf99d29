"""Identification of the target that images show, for the case that they do not show the expected one."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from densedisp_edge.calib.chessboard_grid import GridExtent, classify_grid
from densedisp_edge.calib.target import (
    MAX_BOARD_SIDE,
    MIN_BOARD_SIDE,
    MIN_DETECTION_SIDE_PX,
    CalibrationTarget,
    TargetObservation,
    downscale_for_detection,
)
from densedisp_edge.calib.verdict import Problem, Verdict
from densedisp_edge.units import format_size

MIN_VOTE_COUNT = 2
MIN_MARKER_COUNT = 6
MAX_LAYOUT_ERROR_SQUARES = 0.15  # the RMS distance of the markers' centers from those of a layout
MARKER_RATIO_TOLERANCE = 0.1  # of the marker's side over the square's
# The smaller dictionaries of a family are prefixes of the largest.
DICTIONARY_FAMILIES = ("4X4", "5X5", "6X6", "7X7")
DICTIONARY_SIZES = (50, 100, 250, 1000)


def _identify_chessboard(gray: np.ndarray, expected: CalibrationTarget) -> CalibrationTarget | None:
    is_found, corners, metadata = cv2.findChessboardCornersSBWithMeta(gray, (MIN_BOARD_SIDE,) * 2, cv2.CALIB_CB_LARGER)
    if not is_found or max(metadata.shape) > MAX_BOARD_SIDE:
        return None
    if classify_grid(gray, corners.reshape(*metadata.shape, 2)) != GridExtent.COMPLETE:
        return None
    shape = max(metadata.shape), min(metadata.shape)
    return replace(expected, shape=expected.shape if expected.shape[::-1] == shape else shape, marker_m=None)


def _detect_markers(gray: np.ndarray, dictionary: cv2.aruco.Dictionary) -> tuple[np.ndarray, np.ndarray]:
    """Return the markers' identifiers [N] and corners [N,4,2]."""
    corners, identifiers, _ = cv2.aruco.ArucoDetector(dictionary).detectMarkers(gray)
    return np.ravel(() if identifiers is None else identifiers).astype(int), np.reshape(corners, (-1, 4, 2))


def _fit_charuco_layout(identifiers: np.ndarray, corners: np.ndarray) -> tuple[tuple[int, int], float] | None:
    """Return the smallest (columns, rows) that explains the markers' positions, and the marker-to-square ratio."""
    for column_count in range(MIN_BOARD_SIDE, MAX_BOARD_SIDE + 1):
        y, x = np.indices((MAX_BOARD_SIDE, column_count)).reshape(2, -1)
        for parity in (1, 0):  # markers are numbered by rows; a legacy layout starts with a white square
            squares = np.column_stack([x, y])[(x + y) % 2 == parity].astype(float)
            if identifiers.max() >= len(squares) or np.ptp(centers := squares[identifiers], axis=0).min() < 2:
                continue
            if (homography := cv2.findHomography(corners.mean(1), centers)[0]) is None:
                continue
            plane_corners = cv2.perspectiveTransform(corners.astype(float), homography)
            error = np.sqrt(np.square(plane_corners.mean(1) - centers).sum(1).mean())
            # Another column count can fit the centers with a sheared grid, in which the markers are not squares.
            sides = np.median(np.abs(plane_corners - np.roll(plane_corners, 1, 1)).reshape(-1, 2, 2, 2), (0, 1))
            shear, ratio = sides.min(1).max(), float(sides.max(1).mean())
            if max(error, shear, np.ptp(sides.max(1))) < MAX_LAYOUT_ERROR_SQUARES and ratio < 1:
                row_count = int(centers[:, 1].max()) + 1
                return (column_count, row_count), ratio
    return None


def _identify_charuco(gray: np.ndarray, expected: CalibrationTarget) -> CalibrationTarget | None:
    # A family is tried with its largest dictionary, because a smaller one would hide the last rows.
    is_in_family = expected.dictionary.upper().removeprefix("DICT_").startswith(DICTIONARY_FAMILIES)
    names = [f"{family}_{DICTIONARY_SIZES[-1]}" for family in DICTIONARY_FAMILIES]
    for name in names if is_in_family or not expected.marker_m else [expected.dictionary, *names]:
        candidate = replace(expected, dictionary=name, marker_m=None)
        identifiers, corners = _detect_markers(gray, candidate.aruco_dictionary)
        if len(identifiers) < MIN_MARKER_COUNT or not (layout := _fit_charuco_layout(identifiers, corners)):
            continue
        shape, ratio = layout
        if (marker_count := shape[0] * shape[1] // 2) > len(candidate.aruco_dictionary.bytesList):
            continue
        if name in names:
            name = f"{name.split('_')[0]}_{min(size for size in DICTIONARY_SIZES if size >= marker_count)}"
        return replace(expected, shape=shape, marker_m=ratio * expected.square_m, dictionary=name)
    return None


def _get_family(target: CalibrationTarget) -> tuple[int, bytes]:
    """Return a key that is equal for dictionaries of which one is a prefix of the other."""
    return target.aruco_dictionary.markerSize, target.aruco_dictionary.bytesList[0].tobytes()


@dataclass
class TargetIdentifier:
    """Votes, over several images, on which target they show. The side of a square is always that of `expected`."""

    expected: CalibrationTarget
    _votes: list[CalibrationTarget] = field(default_factory=list)

    def add_image(self, image: np.ndarray) -> None:
        """Search a uint8 BGR image [H,W,3] for a ChArUco target or a complete chessboard of any shape."""
        gray = downscale_for_detection(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))[0]
        if min(gray.shape) < MIN_DETECTION_SIDE_PX:
            return
        if target := _identify_charuco(gray, self.expected) or _identify_chessboard(gray, self.expected):
            self._votes.append(target)

    def _count_votes(self) -> CalibrationTarget | None:
        """Return the target of the majority. A ChArUco target may be partly visible, so its largest row count wins."""
        votes = list(self._votes)  # another thread may add one
        keys = [(vote.shape[0], _get_family(vote)) if vote.marker_m else vote.shape for vote in votes]
        for key, count in Counter(keys).most_common(1):
            if count >= MIN_VOTE_COUNT and 2 * count > len(votes):
                majority = [vote for vote, vote_key in zip(votes, keys, strict=True) if vote_key == key]
                marker_m = round(float(np.median([vote.marker_m or 0 for vote in majority])), 4)
                return replace(max(majority, key=lambda vote: vote.shape[1]), marker_m=marker_m or None)
        return None

    def _find_other_target(self) -> CalibrationTarget | None:
        """Return the target that the images show, or None if it is unknown or `expected` describes it."""
        found, expected = self._count_votes(), self.expected
        if found is None or found == expected:
            return None
        if not (found.marker_m and expected.marker_m):
            return found
        if abs(found.marker_m - expected.marker_m) < MARKER_RATIO_TOLERANCE * expected.square_m:
            found = replace(found, marker_m=expected.marker_m)
        is_same_layout = _get_family(found) == _get_family(expected) and any(
            found.shape[0] == column_count and found.shape[1] <= row_count
            for column_count, row_count in (expected.shape, expected.shape[::-1])
        )
        return None if is_same_layout and found.marker_m == expected.marker_m else found

    def find_mismatch(self, observations: Sequence[TargetObservation]) -> Problem | None:
        """Return the problem that names the right options, if the images show another target than `expected`.

        It is poor if `expected` is a part of a larger chessboard, and otherwise fair: ChArUco corners have identifiers,
        so an accurate fit to them is right even if the options describe only a part of the target.

        Args:
            observations: The detections of `expected`. If they confirm it, another target is only in the background.
        """
        confirmed_count = sum(observation.is_whole_chessboard for observation in observations)
        if confirmed_count >= max(MIN_VOTE_COUNT, len(observations) / 2) or not (found := self._find_other_target()):
            return None
        are_chessboards = not (found.marker_m or self.expected.marker_m)
        is_part = are_chessboards and math.prod(found.shape) > math.prod(self.expected.shape)
        return Problem("poor" if is_part else "fair", *self._describe_mismatch(found))

    def amend_verdict(self, verdict: Verdict, observations: Sequence[TargetObservation]) -> Verdict:
        """Return `verdict` with the result of `find_mismatch` first, unless that is fair and the fit is good."""
        if (mismatch := self.find_mismatch(observations)) is None or (mismatch.grade, verdict.grade) == (
            "fair",
            "good",
        ):
            return verdict
        return verdict.prepend_problem(replace(mismatch, grade="poor") if verdict.grade == "poor" else mismatch)

    def _describe_mismatch(self, found: CalibrationTarget) -> tuple[str, str]:
        """Return the cause and the remedy."""
        shape, expected_shape = format_size(found.shape), format_size(self.expected.shape)
        if found.marker_m:
            marker = f"{1000 * found.marker_m:g}mm"
            return (
                f"The images appear to show a {found}.",
                f"Use --board {shape} --marker {marker} --dictionary {found.dictionary}.",
            )
        if self.expected.marker_m:
            return "The images appear to show a chessboard with no markers.", f"Use --board {shape} without --marker."
        return (
            f"The images appear to show a chessboard of {shape} inner corners, not {expected_shape}.",
            f"Use --board {shape}.",
        )
