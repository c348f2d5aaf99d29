"""Checking a detected grid of corners against the image.

OpenCV's detectors also return a part of a larger chessboard. If they return different parts in the two images, the fit
has a small error and a wrong baseline.
"""

from enum import Enum, auto

import cv2
import numpy as np

SAMPLE_OFFSET_SQUARES = 0.25  # from a corner, along both axes of the grid
SQUARE_SAMPLE_FRACTIONS = (0.2, 0.4, 0.6, 0.8)
MIN_PATTERN_CORRELATION = 0.25  # blur and uneven lighting lower it from 1; a grid that skips corners has at most 0
MIN_GRID_CONTRAST = 0.15  # relative to the standard deviation of the pixels inside the grid; 2 for an ideal chessboard
# Relative to the median contrast of the grid: above the first a line consists of corners, below the second it does not.
MIN_CORNER_LINE_CONTRAST, MAX_BORDER_LINE_CONTRAST = 0.4, 0.15


class GridExtent(Enum):
    """How a grid of corners relates to the chessboard in the image."""

    COMPLETE = auto()  # the chessboard ends at all four sides of the grid
    PARTIAL = auto()  # the chessboard continues beyond a side
    INVALID = auto()  # the grid skips corners, or a side of it is not a line of inner corners
    UNKNOWN = auto()  # a side is at the edge of the image


def _extrapolate_rows(grid: np.ndarray) -> np.ndarray:
    """Add a row before and after `grid` [rows,columns,2], by quadratic extrapolation."""
    before, after = (3 * rows[0] - 3 * rows[1] + rows[2] for rows in (grid, grid[::-1]))
    return np.concatenate([before[None], grid, after[None]])


def _measure_corner_contrast(gray: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return [rows,columns]: the darker of each corner's two white squares minus the brighter of its two black ones.

    The contrast is at most about 0 where the four squares do not alternate, and NaN outside the image.
    """
    row_step, column_step = (SAMPLE_OFFSET_SQUARES * np.gradient(grid, axis=axis) for axis in (0, 1))
    samples = []
    for offset in (row_step + column_step, -row_step - column_step, row_step - column_step, column_step - row_step):
        points = (grid + offset).astype(np.float32)
        is_inside = ((points >= 0) & (points <= np.subtract(gray.shape[::-1], 1))).all(2)
        samples.append(np.where(is_inside, cv2.remap(gray, points, None, cv2.INTER_LINEAR).astype(float), np.nan))
    diagonal, antidiagonal = np.array(samples[:2]), np.array(samples[2:])
    contrasts = diagonal.min(0) - antidiagonal.max(0), antidiagonal.min(0) - diagonal.max(0)
    is_even = np.indices(grid.shape[:2]).sum(0) % 2 == 0
    colorings = np.where(is_even, *contrasts), np.where(~is_even, *contrasts)
    return max(colorings, key=lambda contrast: float(np.nansum(contrast[1:-1, 1:-1])))


def _sample_squares(gray: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return [rows - 1,columns - 1,N]: the pixels at `SQUARE_SAMPLE_FRACTIONS` of each square between the corners."""
    u, v = (fractions.reshape(-1, 1) for fractions in np.meshgrid(SQUARE_SAMPLE_FRACTIONS, SQUARE_SAMPLE_FRACTIONS))
    lines = grid[:, :-1, None] * (1 - u) + grid[:, 1:, None] * u
    points = (lines[:-1] * (1 - v) + lines[1:] * v).astype(np.float32)
    samples = cv2.remap(gray, points.reshape(len(points), -1, 2), None, cv2.INTER_LINEAR)
    return samples.reshape(points.shape[:3]).astype(float)


def _has_alternating_squares(samples: np.ndarray) -> bool:
    """Return whether each position in the result of `_sample_squares` correlates with the same chessboard coloring.

    A sheared grid, whose cells overlap several squares, has the wrong color at some of the positions.
    """
    pattern = np.indices(samples.shape[:2]).sum(0)[..., None] % 2
    covariances = np.mean((samples - samples.mean()) * (pattern - pattern.mean()), (0, 1))
    return bool(max(covariances.min(), -covariances.max()) > MIN_PATTERN_CORRELATION * samples.std() * pattern.std())


def _compute_median(contrast: np.ndarray) -> float:
    """Return the median of the values inside the image, or NaN if there are fewer than two."""
    values = contrast[np.isfinite(contrast)]
    return float(np.median(values)) if len(values) > 1 else np.nan


def _compute_side_contrasts(contrast: np.ndarray, inset: int) -> np.ndarray:
    """Return the median contrast [4] of the line that is `inset` lines inside each side of an extrapolated grid."""
    return np.array([_compute_median(np.rot90(contrast, turn_count)[inset, 1:-1]) for turn_count in range(4)])


def classify_grid(gray: np.ndarray, grid: np.ndarray) -> GridExtent:
    """Return whether the corners `grid` [rows,columns,2] are the whole chessboard in the uint8 image `gray` [H,W]."""
    extrapolated = _extrapolate_rows(_extrapolate_rows(grid).swapaxes(0, 1)).swapaxes(0, 1)
    contrast = _measure_corner_contrast(gray, np.ascontiguousarray(extrapolated))
    grid_contrast = _compute_median(contrast[1:-1, 1:-1])
    samples = _sample_squares(gray, grid)
    if not (_has_alternating_squares(samples) and grid_contrast > MIN_GRID_CONTRAST * samples.std()):
        return GridExtent.INVALID
    outside, inside = (_compute_side_contrasts(contrast, inset) / grid_contrast for inset in (0, 1))
    if (outside > MIN_CORNER_LINE_CONTRAST).any():
        return GridExtent.PARTIAL
    if (inside < MAX_BORDER_LINE_CONTRAST).any():
        return GridExtent.INVALID
    return GridExtent.COMPLETE if np.isfinite(outside).all() else GridExtent.UNKNOWN
