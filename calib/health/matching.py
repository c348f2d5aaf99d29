"""Sparse sub-pixel matches between two nearly rectified views, at a small fraction of the network's cost."""

import math
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from densedisp_edge.calib.health import kernels
from densedisp_edge.calib.health.kernels import BLOCK_SIZE, MAX_LEVEL, SEARCH_LANES, WINDOW_HEIGHT, WINDOW_WIDTH
from densedisp_edge.cpu.simd import get_vector_width

MAX_COARSE_PIXELS = 40_000  # the pyramid ends at the first level that has no more
MIN_COARSE_SIDE_PX = 2 * BLOCK_SIZE
HIGH_PASS_SIZE = (5, 5)
MIN_CONTRAST = 1.0  # in gray levels; amplifying a fainter image would only quantize its noise
QUANTIZATION_GAIN = 2.0  # levels per mean absolute value of the high-pass image
CANDIDATES_PER_CELL = 6
MIN_EIGENVALUE = 30.0
MAX_COST_RATIO = 0.8  # of the best position to the second best
MIN_UNIQUE_COST = 26  # a lower second-best cost is a repetition of the texture, even if the best cost is 0
MAX_UNEXPLAINED_VARIANCE = 0.3
MAX_ROW_DEVIATION_PX = 0.15
SEED_COUNT = 64
WINDOW_CENTER = np.array([WINDOW_WIDTH - 1, WINDOW_HEIGHT - 1] * 2, np.float32) / 2
WINDOW_OFFSETS = np.ceil(WINDOW_CENTER)


@dataclass(frozen=True)
class Matches:
    """Corresponding points of two views.

    Attributes:
        left_px, right_px: The coordinates (x, y), float [N,2].
        row_deviation_px: The standard deviation of each row offset that the image noise implies, float [N].
        corner_count: The number of corners that were searched for.
    """

    left_px: np.ndarray
    right_px: np.ndarray
    row_deviation_px: np.ndarray
    corner_count: int = 0

    def __len__(self) -> int:
        return len(self.left_px)


def convert_to_gray(image: np.ndarray) -> np.ndarray:
    """Convert uint8 BGR [H,W,3] to uint8 [H,W]."""
    gray = np.empty(image.shape[:2], np.uint8)
    kernels.convert_to_gray(np.require(image, requirements=["C", "W"]).ravel(), gray.ravel())
    return gray


def halve_image(image: np.ndarray) -> np.ndarray:
    """Average blocks of 2x2 pixels. An odd last row or column is dropped."""
    height, width = (max(side // 2, 1) for side in image.shape)
    return cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)


class Pyramid:
    """One view, prepared for `match_views`.

    Args:
        image: uint8 gray [H,W].
        valid_region_mask: uint8 [H,W] that is 0 in and near a black border, or None.

    Attributes:
        images: The gray levels, from the full size down.
        mask: `valid_region_mask`.
        contrast: The mean absolute value of the coarsest level's high-pass image, in gray levels.
        deviation: The standard deviation of that level.
        quantized: That high-pass image, normalized by `contrast`, as int8 from 0 to MAX_LEVEL.
    """

    def __init__(self, image: np.ndarray, valid_region_mask: np.ndarray | None = None) -> None:
        self.images, self.mask = [image], valid_region_mask
        while (finer := self.images[-1]).size > MAX_COARSE_PIXELS:
            # Only the coarsest level, which is searched at whole pixels, needs a filter that prevents aliasing.
            self.images.append(halve_image(finer) if finer.size > 4 * MAX_COARSE_PIXELS else cv2.pyrDown(finer))
        coarse, step = self.images[-1], 2 ** (len(self.images) - 1)
        blurred, coarse_mask = cv2.blur(coarse, HIGH_PASS_SIZE), None
        if valid_region_mask is not None:
            coarse_mask = cv2.erode(
                valid_region_mask[::step, ::step][: len(coarse), : coarse.shape[1]],
                np.ones(np.add(HIGH_PASS_SIZE, 2), np.uint8),
            )
            blurred = cv2.copyTo(blurred, coarse_mask, coarse.copy())  # the border's edge is not texture
        self.contrast = cv2.mean(cv2.absdiff(coarse, blurred), coarse_mask)[0]
        self.deviation = cv2.meanStdDev(coarse, mask=coarse_mask)[1].item()
        gain = QUANTIZATION_GAIN / max(self.contrast, MIN_CONTRAST)
        levels = cv2.addWeighted(coarse, gain, blurred, -gain, MAX_LEVEL // 2)
        self.quantized = cv2.threshold(levels, MAX_LEVEL, 0, cv2.THRESH_TRUNC)[1].view(np.int8)


@lru_cache(2 * SEED_COUNT)
def _sample_candidates(shape: tuple[int, int], cell_count: int, seed: int) -> np.ndarray:
    """Return random block positions in each cell of a grid over an image of `shape`, int32 [N,K,2]."""
    extent = np.subtract(shape[::-1], BLOCK_SIZE + 1)
    grid = np.maximum(np.rint(extent * math.sqrt(cell_count / extent.prod())), 1).astype(int)
    cells = np.indices(tuple(grid)).reshape(2, -1).T[:, None]
    offsets = np.random.default_rng(seed).random((len(cells), CANDIDATES_PER_CELL, 2))
    return np.ascontiguousarray(1 + (cells + offsets) * extent / grid, np.int32)


def _search_blocks(source: Pyramid, target: Pyramid, blocks: np.ndarray, row_radius: int) -> np.ndarray:
    """Return the (x, y, best cost, second-best cost) of each of `blocks` on the coarsest level, int32 [N,4]."""
    height, width = target.quantized.shape
    costs = np.empty((height, math.ceil((width - BLOCK_SIZE + 1) / SEARCH_LANES) * SEARCH_LANES), np.int8)
    padded = np.zeros((height, costs.shape[1] + BLOCK_SIZE), np.int8)
    padded[:, :width] = target.quantized
    found = np.empty((len(blocks), 4), np.int32)
    kernels.search_blocks(source.quantized, padded, blocks, row_radius, costs, found, get_vector_width(SEARCH_LANES))
    return found


def _refine_blocks(
    source: Pyramid, target: Pyramid, blocks: np.ndarray, found: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the full-size matches as `kernels.refine_matches` leaves them, and whether each is precise."""
    centers = (np.hstack([blocks, found[:, :2]]) + BLOCK_SIZE // 2).astype(np.float32)
    matches = np.empty((len(centers), 6), np.float32)
    windows = np.empty((kernels.REGRESSOR_COUNT + 1, WINDOW_HEIGHT, WINDOW_WIDTH), np.float32)
    factor = np.empty((len(windows) + 1, len(windows)))
    for level in reversed(range(max(len(source.images) - 1, 1))):
        matches[:, :4] = centers * min(len(source.images), 2) - WINDOW_OFFSETS
        kernels.refine_matches(
            source.images[level], target.images[level], matches, windows, factor, get_vector_width(WINDOW_WIDTH)
        )
        centers = matches[:, :4] + WINDOW_OFFSETS
    return matches, (matches[:, 5] < MAX_UNEXPLAINED_VARIANCE) & (matches[:, 4] < MAX_ROW_DEVIATION_PX)


def track_points(source: Pyramid, target: Pyramid, points_px: np.ndarray, row_radius: int) -> np.ndarray:
    """Return the shift (x, y) of the image at `points_px` [N,2] from `source` to `target`, or NaN if it is unknown."""
    blocks = np.rint(points_px / 2 ** (len(source.images) - 1)).astype(np.int32) - BLOCK_SIZE // 2
    blocks = np.minimum(np.maximum(blocks, 0), np.subtract(source.quantized.shape[::-1], BLOCK_SIZE), dtype=np.int32)
    matches, is_precise = _refine_blocks(source, target, blocks, _search_blocks(source, target, blocks, row_radius))
    return np.where(is_precise[:, None], matches[:, 2:4] - matches[:, :2], np.nan)


def match_views(left: Pyramid, right: Pyramid, cell_count: int, row_radius: int, seed: int = 0) -> Matches:
    """Match one corner in each of about `cell_count` grid cells of `left`, at a disparity of either sign.

    Args:
        row_radius: The number of rows that are searched up and down, on the coarsest level.
        seed: Selects the corners, so that the frames of a static scene give different samples.
    """
    if min(shape := left.quantized.shape) < MIN_COARSE_SIDE_PX:
        return Matches(np.empty((0, 2)), np.empty((0, 2)), np.empty(0))
    candidates = _sample_candidates(shape, cell_count, seed % SEED_COUNT)
    corners = np.empty((len(candidates), 3), np.float32)
    kernels.select_corners(left.quantized, candidates, corners, get_vector_width(BLOCK_SIZE))
    blocks = corners[corners[:, 2] > MIN_EIGENVALUE, :2].astype(np.int32)
    found = _search_blocks(left, right, blocks, row_radius)
    # A negative disparity counts as evidence against the rig, so it must not come from a repetition.
    is_repeated = (found[:, 0] > blocks[:, 0] + 1) & (found[:, 3] < MIN_UNIQUE_COST)
    is_unique = (found[:, 2] < MAX_COST_RATIO * found[:, 3]) & ~is_repeated
    matches, is_precise = _refine_blocks(left, right, blocks[is_unique], found[is_unique])
    matches = matches[is_precise]
    for view, columns in ((left, slice(0, 2)), (right, slice(2, 4))):
        if view.mask is not None:
            x, y = matches[:, columns].astype(int).T
            bottom, right_edge = y + WINDOW_HEIGHT - 1, x + WINDOW_WIDTH - 1
            is_inside = (
                view.mask[y, x] & view.mask[y, right_edge] & view.mask[bottom, x] & view.mask[bottom, right_edge]
            )
            matches = matches[is_inside > 0]
    points = (matches[:, :4] + WINDOW_CENTER).astype(float)
    return Matches(points[:, :2].copy(), points[:, 2:].copy(), matches[:, 4].astype(float), len(blocks))
