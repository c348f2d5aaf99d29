"""Object silhouettes for procedural scenes. They are signed distance fields, so edges stay sharp at any scale."""

import cv2
import numpy as np
from numpy.random import Generator

from densedisp_edge.data.textures import generate_fractal_noise

SHAPE_SIZE = 128
MASK_SIZE = 2 * SHAPE_SIZE  # masks are supersampled
MASK_CENTER = MASK_SIZE // 2
BOX_SHAPE = 0  # the index of a box in every bank


def _draw_box(rng: Generator, mask: np.ndarray) -> None:
    mask[:] = 1


def _draw_polygon(rng: Generator, mask: np.ndarray) -> None:
    vertex_count = rng.integers(3, 12)
    angles = (np.arange(vertex_count) + rng.uniform(0, 0.9, vertex_count)) * 2 * np.pi / vertex_count
    vertices = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.45, 1, (vertex_count, 1))
    cv2.fillPoly(mask, [((vertices + 1) * MASK_CENTER).astype(np.int32)], 1)


def _draw_disk(rng: Generator, mask: np.ndarray) -> None:
    """Draw a disk or an annulus."""
    cv2.circle(mask, (MASK_CENTER, MASK_CENTER), MASK_CENTER - 4, 1, -1)
    if rng.random() < 0.3:
        cv2.circle(mask, (MASK_CENTER, MASK_CENTER), int(rng.integers(40, MASK_CENTER - 12)), 0, -1)


def _draw_blob(rng: Generator, mask: np.ndarray) -> None:
    """Draw a disk whose radius is perturbed by fractal noise."""
    radius = np.hypot(*np.mgrid[-1 : 1 : MASK_SIZE * 1j, -1 : 1 : MASK_SIZE * 1j])
    noise = cv2.resize(generate_fractal_noise(rng, SHAPE_SIZE // 2, rng.uniform(0.35, 1.0)), (MASK_SIZE, MASK_SIZE))
    mask[:] = noise * rng.uniform(0.1, 0.35) + 0.7 > radius


def _draw_grid(rng: Generator, mask: np.ndarray) -> None:
    """Draw horizontal and vertical bars, as of a fence, a shelf or a chair."""
    thickness = int(rng.integers(5, 22))
    for oriented_mask in (mask, mask.T):
        for start in np.linspace(2, MASK_SIZE - 2 - thickness, rng.integers(1, 7)).astype(int):
            oriented_mask[start : start + thickness] = 1


def _draw_branches(rng: Generator, mask: np.ndarray) -> None:
    points = [np.array([MASK_CENTER, MASK_CENTER])]
    for _ in range(rng.integers(3, 14)):
        start = points[rng.integers(len(points))]
        points.append(np.clip(start + rng.integers(-90, 90, 2), 12, MASK_SIZE - 12))
        cv2.line(mask, start.tolist(), points[-1].tolist(), 1, int(rng.integers(3, 20)))


def _draw_rectangles(rng: Generator, mask: np.ndarray) -> None:
    for _ in range(rng.integers(2, 6)):
        (top, bottom), (left, right) = np.sort(rng.integers(0, MASK_SIZE, (2, 2)))
        mask[top : bottom + 20, left : right + 20] = 1


# A bank cycles through these, so a repeated entry is more frequent.
_DRAW_FUNCTIONS = (
    *(_draw_box, _draw_polygon, _draw_polygon, _draw_disk, _draw_blob, _draw_blob, _draw_blob),
    *(_draw_grid, _draw_branches, _draw_rectangles),
)


def generate_shapes(rng: Generator, count: int) -> np.ndarray:
    """Return a float32 bank [count,SHAPE_SIZE,SHAPE_SIZE] of distances to the boundary in texels, positive inside."""
    bank = np.empty((count, SHAPE_SIZE, SHAPE_SIZE), np.float32)
    for index in range(count):
        mask = np.zeros((MASK_SIZE, MASK_SIZE), np.uint8)
        _DRAW_FUNCTIONS[index % len(_DRAW_FUNCTIONS)](rng, mask)
        cv2.rectangle(mask, (0, 0), (MASK_SIZE - 1, MASK_SIZE - 1), 0, 7)
        inside, outside = (cv2.distanceTransform(region, cv2.DIST_L2, 5) for region in (mask, 1 - mask))
        distance = np.clip(inside - outside, -SHAPE_SIZE, SHAPE_SIZE) * SHAPE_SIZE / MASK_SIZE
        bank[index] = cv2.resize(distance, (SHAPE_SIZE, SHAPE_SIZE), interpolation=cv2.INTER_AREA)
    return bank
