"""Kernels of the sparse matcher: gray conversion, corner selection, block matching and sub-pixel refinement."""

import math

import numpy as np

from densedisp_edge.cpu.simd import (
    VectorWidth,
    broadcast,
    find_first_true,
    inlined,
    kernel,
    lane_indices,
    load,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    store,
    to_float32,
)

BLOCK_SIZE = 8  # the side of a coarse block, of which every second pixel is compared
MAX_LEVEL = 7  # of a quantized pixel, so that a block's cost fits in 8 bits
MIN_COST, MAX_COST = -128, 127
SEARCH_LANES = 32
PEAK_RADIUS = 2  # the second-best position is further than this from the best one
WINDOW_WIDTH, WINDOW_HEIGHT = 16, 14  # of the refinement
# The regressors: bias, gain, horizontal scale, horizontal shear, x shift and y shift. Scale and shear absorb a
# surface's slant, which would otherwise bias the y shift.
REGRESSOR_COUNT, GAIN, X_SHIFT, Y_SHIFT = 6, 1, 4, 5
TARGET, COEFFICIENTS = 6, 7  # the rows after the regressors, in the scratch memory
MAX_ITERATIONS, CONVERGED_STEP_PX, MAX_STEP_PX = 6, 0.05, 1.0


@inlined
def _load_floats(image: np.ndarray, y: int, x: int, width: VectorWidth) -> np.ndarray:
    return to_float32(load(image, (y, x), width))


@kernel
def convert_to_gray(image: np.ndarray, gray: np.ndarray) -> None:
    """Write (B + 2 G + R) / 4 of the flat uint8 `image` to the flat `gray`, in a third of `cv2.cvtColor`'s time."""
    for index in range(len(gray)):
        gray[index] = (
            np.uint16(image[3 * index]) + 2 * np.uint16(image[3 * index + 1]) + image[3 * index + 2] + 2
        ) >> 2


@kernel
def select_corners(levels: np.ndarray, candidates: np.ndarray, corners: np.ndarray, width: VectorWidth) -> None:
    """Select the block with the largest minimum eigenvalue of the structure tensor from each group of candidates.

    Args:
        levels: The quantized image, int8 [H,W].
        candidates: The (x, y) of each block's first pixel, int32 [N,K,2].
        corners: Receives (x, y, eigenvalue), float32 [N,3].
        width: BLOCK_SIZE lanes.
    """
    for index in range(len(candidates)):
        corners[index, 2] = -1
        for candidate in range(candidates.shape[1]):
            x, y = candidates[index, candidate, 0], candidates[index, candidate, 1]
            xx = xy = yy = broadcast(corners, 0, width)
            for row in range(y + 1, y + BLOCK_SIZE - 1):
                gradient_x = _load_floats(levels, row, x + 1, width) - _load_floats(levels, row, x - 1, width)
                gradient_y = _load_floats(levels, row + 1, x, width) - _load_floats(levels, row - 1, x, width)
                xx, xy, yy = xx + gradient_x * gradient_x, xy + gradient_x * gradient_y, yy + gradient_y * gradient_y
            eigenvalue = (reduce_sum(xx + yy) - math.sqrt(reduce_sum(xx - yy) ** 2 + 4 * reduce_sum(xy) ** 2)) / 2
            if eigenvalue > corners[index, 2]:
                corners[index, 0], corners[index, 1], corners[index, 2] = x, y, eigenvalue


@inlined
def _find_minimum(costs: np.ndarray, start_row: int, stop_row: int, width: VectorWidth) -> tuple[int, int, int]:
    best_cost, best_x, best_y = MAX_COST, 0, start_row
    for y in range(start_row, stop_row):
        row_costs = broadcast(costs, MAX_COST, width)
        for x in range(0, costs.shape[1], SEARCH_LANES):
            row_costs = minimum(row_costs, load(costs, (y, x), width))
        if reduce_min(row_costs) < best_cost:
            best_cost, best_y = reduce_min(row_costs), y
    while reduce_min(load(costs, (best_y, best_x), width)) > best_cost:
        best_x += SEARCH_LANES
    return best_cost - MIN_COST, best_x + find_first_true(load(costs, (best_y, best_x), width) == best_cost), best_y


@kernel
def search_blocks(
    left: np.ndarray,
    right: np.ndarray,
    blocks: np.ndarray,
    row_radius: int,
    costs: np.ndarray,
    found: np.ndarray,
    width: VectorWidth,
) -> None:
    """Find each block of `left` in `right`, at any column and within `row_radius` rows, by absolute differences.

    Args:
        left: A quantized image, int8 [H,W].
        right: The other one, with at least BLOCK_SIZE more columns than `costs`.
        blocks: The (x, y) of each block's first pixel, int32 [N,2].
        costs: Scratch memory, int8 [H, a multiple of SEARCH_LANES].
        found: Receives (x, y, best cost, second-best cost), int32 [N,4].
        width: SEARCH_LANES lanes.
    """
    for index in range(len(blocks)):
        x, y = blocks[index, 0], blocks[index, 1]
        start_row, stop_row = max(y - row_radius, 0), min(y + row_radius, len(right) - BLOCK_SIZE) + 1
        for row in range(start_row, stop_row):
            for column in range(0, costs.shape[1], SEARCH_LANES):
                cost = broadcast(costs, MIN_COST, width)
                for sample in range(BLOCK_SIZE * BLOCK_SIZE // 2):
                    dy = 2 * sample // BLOCK_SIZE
                    dx = 2 * sample % BLOCK_SIZE + dy % 2
                    difference = load(right, (row + dy, column + dx), width) - left[y + dy, x + dx]
                    cost = cost + maximum(difference, 0 - difference)
                store(costs, (row, column), cost)
        found[index, 2], best_x, best_y = _find_minimum(costs, start_row, stop_row, width)
        found[index, 0], found[index, 1] = best_x, best_y
        for row in range(max(best_y - PEAK_RADIUS, start_row), min(best_y + PEAK_RADIUS + 1, stop_row)):
            for column in range(max(best_x - PEAK_RADIUS, 0), min(best_x + PEAK_RADIUS + 1, costs.shape[1])):
                costs[row, column] = MAX_COST
        found[index, 3] = _find_minimum(costs, start_row, stop_row, width)[0]


@inlined
def _is_window_inside(image: np.ndarray, x: float, y: float) -> bool:
    return 1 <= x < image.shape[1] - WINDOW_WIDTH - 1 and 1 <= y < image.shape[0] - WINDOW_HEIGHT - 1


@inlined
def _factor_row(windows: np.ndarray, factor: np.ndarray, row: int, width: VectorWidth) -> None:
    """Compute one row of the Cholesky factor of the Gram matrix of `windows`, given the earlier rows."""
    for column in range(row + 1):
        products = broadcast(windows, 0, width)
        for y in range(WINDOW_HEIGHT):
            products = products + load(windows, (row, y), width) * load(windows, (column, y), width)
        value = np.float64(reduce_sum(products))
        for earlier in range(column):
            value -= factor[row, earlier] * factor[column, earlier]
        factor[row, column] = value / factor[column, column] if column < row else math.sqrt(max(value, 0.0) + 1e-3)


@kernel
def refine_matches(
    left: np.ndarray,
    right: np.ndarray,
    matches: np.ndarray,
    windows: np.ndarray,
    factor: np.ndarray,
    width: VectorWidth,
) -> None:
    """Refine matches by Lucas-Kanade iterations that tolerate a gain, a bias and a slanted surface.

    Args:
        left, right: uint8 [H,W].
        matches: float32 [N,6], updated in place: the (x, y) of the left window's first pixel, which is an integer;
            that of the right window; the standard deviation of the y shift; and the fraction of the right window's
            variance that is unexplained, which is 1 if the match failed.
        windows: Scratch memory for the regressors and the right window, float32 [7,WINDOW_HEIGHT,WINDOW_WIDTH].
        factor: Scratch memory, float64 [8,7]. Its last row holds the regression coefficients.
        width: WINDOW_WIDTH lanes.
    """
    column_offsets = lane_indices(windows, width) - (WINDOW_WIDTH - 1) / 2
    for index in range(len(matches)):
        x, y = int(matches[index, 0]), int(matches[index, 1])
        matches[index, 5] = 1
        if not _is_window_inside(left, x, y):
            continue
        center = left[y + WINDOW_HEIGHT // 2, x + WINDOW_WIDTH // 2]  # subtracted, to preserve float32 precision
        for row in range(WINDOW_HEIGHT):
            gradient_x = (_load_floats(left, y + row, x + 1, width) - _load_floats(left, y + row, x - 1, width)) / 2
            gradient_y = (_load_floats(left, y + row + 1, x, width) - _load_floats(left, y + row - 1, x, width)) / 2
            store(windows, (0, row), broadcast(windows, 1, width))
            store(windows, (GAIN, row), _load_floats(left, y + row, x, width) - center)
            store(windows, (2, row), gradient_x * column_offsets)
            store(windows, (3, row), gradient_x * (row - (WINDOW_HEIGHT - 1) / 2))
            store(windows, (X_SHIFT, row), gradient_x)
            store(windows, (Y_SHIFT, row), gradient_y)
        for row in range(REGRESSOR_COUNT):
            _factor_row(windows, factor, row, width)
        damping, previous_step = 1.0, math.inf
        for _ in range(MAX_ITERATIONS):
            if not _is_window_inside(right, matches[index, 2], matches[index, 3]):
                break
            x, y = int(matches[index, 2]), int(matches[index, 3])
            above = broadcast(windows, 0, width)
            for row in range(WINDOW_HEIGHT + 1):
                below = _load_floats(right, y + row, x, width)
                below = below + (_load_floats(right, y + row, x + 1, width) - below) * (matches[index, 2] - x) - center
                if row:
                    store(windows, (TARGET, row - 1), above + (below - above) * (matches[index, 3] - y))
                above = below
            _factor_row(windows, factor, TARGET, width)
            variance = factor[TARGET, TARGET] ** 2
            for row in range(REGRESSOR_COUNT - 1, 0, -1):  # back substitution
                variance += factor[TARGET, row] ** 2
                value = factor[TARGET, row]
                for later in range(row + 1, REGRESSOR_COUNT):
                    value -= factor[later, row] * factor[COEFFICIENTS, later]
                factor[COEFFICIENTS, row] = value / factor[row, row]
            gain = factor[COEFFICIENTS, GAIN]
            if not gain > 0:
                break
            step_x, step_y = factor[COEFFICIENTS, X_SHIFT] / gain, factor[COEFFICIENTS, Y_SHIFT] / gain
            step = max(abs(step_x), abs(step_y))
            if step > 0.7 * previous_step:  # central differences underestimate fine texture, so steps overshoot
                damping = 0.5
            previous_step, step_scale = step, min(damping, MAX_STEP_PX / step)
            matches[index, 2] -= step_scale * step_x
            matches[index, 3] -= step_scale * step_y
            if step < CONVERGED_STEP_PX:
                noise = factor[TARGET, TARGET] / math.sqrt(WINDOW_WIDTH * WINDOW_HEIGHT)
                matches[index, 4] = noise / (gain * factor[Y_SHIFT, Y_SHIFT])
                matches[index, 5] = factor[TARGET, TARGET] ** 2 / variance
                break
