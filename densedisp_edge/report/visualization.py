"""Rendering disparities, their errors and calibration overlays as uint8 BGR images [H,W,3]."""

from collections.abc import Mapping

import cv2
import numpy as np

PAGE_WIDTH = 960
UNCOVERED_TINT, CORNER_COLOR, OUTLINE_COLOR = (0, 0, 110), (60, 230, 60), (0, 220, 255)  # BGR
# Bin edges of the error divided by its threshold. Blues are within the threshold; yellow to red is beyond it.
_ERROR_BIN_EDGES = np.array([0.25, 0.5, 1, 2, 4])
_ERROR_COLORS = np.array(
    [(150, 60, 40), (200, 130, 70), (235, 205, 160), (110, 220, 250), (60, 130, 245), (40, 30, 190)], np.uint8
)


def compute_color_range(disparity: np.ndarray) -> float:
    """Return the disparity for the top of the color map: the 99.5th percentile, which ignores outliers, or 1."""
    values = disparity[np.isfinite(disparity)]
    return max(float(np.percentile(values[:: 1 + values.size // 50_000], 99.5)), 1.0) if values.size else 1.0


def colorize_disparity(disparity: np.ndarray, color_range: float | None = None) -> np.ndarray:
    """Color `disparity` [H,W] from blue at 0 to red at `color_range` (default: `compute_color_range`). NaN is black."""
    is_valid = np.isfinite(disparity)
    normalized = np.where(is_valid, disparity, 0) / (color_range or compute_color_range(disparity))
    image = cv2.applyColorMap(cv2.convertScaleAbs(normalized, alpha=230, beta=15), cv2.COLORMAP_TURBO)
    return cv2.bitwise_and(image, image, mask=is_valid.view(np.uint8))


def colorize_error(relative_error: np.ndarray, is_scored: np.ndarray) -> np.ndarray:
    """Color `relative_error` [H,W], the error divided by its threshold. Pixels outside `is_scored` [H,W] are black."""
    return _ERROR_COLORS[np.searchsorted(_ERROR_BIN_EDGES, relative_error)] * is_scored[..., None]


def tile_images(images_by_caption: Mapping[str, np.ndarray], columns: int) -> np.ndarray:
    """Arrange images of one size in a grid that is `columns` wide, each below its caption."""
    cells = []
    for caption, image in images_by_caption.items():
        cell = cv2.copyMakeBorder(image, 28, 4, 2, 2, cv2.BORDER_CONSTANT, value=(255, 255, 255))
        cells.append(cv2.putText(cell, caption, (4, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 1, cv2.LINE_AA))
    cells += [np.full_like(cells[0], 255)] * (-len(cells) % columns)
    return np.vstack([np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)])


def resize_for_page(image: np.ndarray) -> np.ndarray:
    """Downscale `image` to at most `PAGE_WIDTH`. A float map uses nearest-neighbor, as averaging would spread NaNs."""
    scale = min(PAGE_WIDTH / image.shape[1], 1)
    size = round(image.shape[1] * scale), max(round(image.shape[0] * scale), 1)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if image.dtype == np.uint8 else cv2.INTER_NEAREST)


def draw_coverage(view: np.ndarray, covered_cells: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Show which parts of a view the calibration target has covered, at page size.

    Args:
        covered_cells: A bool grid [rows,columns] over the view. False cells are tinted red.
        corners: Detected corners [N,2] as (x, y) in pixels of `view`, drawn as dots.
    """
    image = resize_for_page(view)
    is_covered = cv2.resize(covered_cells.view(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    image = np.where(is_covered[..., None], image, image // 2 + np.array(UNCOVERED_TINT, np.uint8))
    for x, y in np.rint(corners * image.shape[1] / view.shape[1]).astype(int).tolist():
        cv2.circle(image, (x, y), 2, CORNER_COLOR, cv2.FILLED, cv2.LINE_AA)
    return image


def draw_outline(image: np.ndarray, corners: np.ndarray) -> None:
    """Draw the convex hull of `corners` [N,2], which are (x, y) in pixels of `image`, in place."""
    hull = cv2.convexHull(np.rint(corners).astype(np.int32))
    cv2.polylines(image, [hull], True, OUTLINE_COLOR, max(image.shape[1] // 160, 2), cv2.LINE_AA)


def draw_epipolar_lines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return two rectified views side by side at page size, with horizontal lines across both."""
    image = np.hstack([resize_for_page(left), resize_for_page(right)])
    image[:: max(len(image) // 16, 2)] = (60, 230, 60)
    return image
