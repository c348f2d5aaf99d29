"""Procedural scenes with exact ground truth: a room or street of slanted planes, with objects in front of them.

Stored studies were validated on these scenes, so the order of the random draws must not change.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from densedisp_edge.cpu.simd import get_vector_width
from densedisp_edge.data.lighting import apply_lighting
from densedisp_edge.data.render import SURFACE_DTYPE, UNBOUNDED_SHAPE, mark_visible, render_view
from densedisp_edge.data.scene import Scene
from densedisp_edge.data.shapes import BOX_SHAPE, SHAPE_SIZE, generate_shapes
from densedisp_edge.data.textures import TEXTURE_SIZE, generate_textures, sample_log_uniform

UNBOUNDED_HALF_EXTENT = 1e5  # pixels
REFLECTION_PROBABILITY = 0.6  # for each large object
FOLIAGE_PROBABILITY = 0.35


def _build_rotations(angles: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, -sin, sin, cos], -1).reshape(-1, 2, 2)


def _sample_angles(rng: Generator, count: int) -> np.ndarray:
    """Sample rotation angles. Over half are nearly axis-aligned, as in man-made scenes."""
    axis_aligned = rng.integers(4, size=count) * np.pi / 2 + rng.normal(0, 0.05, count)
    return np.where(rng.random(count) < 0.55, axis_aligned, rng.uniform(0, 2 * np.pi, count))


def _compute_foreground_disparity(
    planes: np.ndarray, points: np.ndarray, max_disparity: float, fraction: np.ndarray | float
) -> np.ndarray:
    """Interpolate by `fraction` from the nearest plane's disparity at `points` [N,2] towards `max_disparity`."""
    background = (planes["disparity"] + ((points[:, None] - planes["center"]) * planes["slant"]).sum(-1)).max(1)
    return background + np.maximum(max_disparity - background, 0) * fraction


def _set_shape_transform(surfaces: np.ndarray, half_axes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Scale each shape to `half_axes` [N,2] and rotate it. Return its bounding box's half extent [N,2] in float64."""
    rotations = _build_rotations(angles)
    surfaces["to_shape"] = rotations * (SHAPE_SIZE / 2 / half_axes)[..., None]
    surfaces["half_extent"] = half_extent = (np.abs(rotations) * half_axes[..., None]).sum(1) + 1
    return half_extent


def _sample_planes(rng: Generator, size: np.ndarray, max_disparity: float) -> np.ndarray:
    """Sample a background plane, and optionally a floor, side walls and a ceiling, all within `max_disparity`."""
    slant_directions = np.array([[0, 0], [0, 1], [-1, 0], [1, 0], [0, -1]])
    slant_directions = slant_directions[rng.random(5) < (1, 0.75, 0.35, 0.35, 0.15)]
    planes = np.zeros(len(slant_directions), SURFACE_DTYPE)
    planes["shape"], planes["half_extent"] = UNBOUNDED_SHAPE, UNBOUNDED_HALF_EXTENT
    planes["disparity"] = background_disparity = max_disparity * rng.uniform(0.1, 0.8) ** 2.5
    planes["center"] = size * rng.uniform(0.15, 0.75, (len(planes), 2))
    disparity_span = max_disparity - background_disparity
    slants = slant_directions * rng.uniform(0.3, 1.6, (len(planes), 1)) * disparity_span / size
    slants += rng.normal(0, 0.08, slants.shape) * np.abs(slants).max(1, keepdims=True)
    slants[0] = rng.uniform(-0.6, 0.6, 2) * background_disparity / size * (rng.random() < 0.8)
    max_increase = np.maximum(-planes["center"] * slants, (size - planes["center"]) * slants).sum(1, keepdims=True)
    planes["slant"] = np.clip(slants / np.maximum(max_increase / disparity_span, 1), (-0.4, -0.7), (0.4, 0.7))
    return planes


def _sample_objects(
    rng: Generator, size: np.ndarray, max_disparity: float, planes: np.ndarray, shape_count: int
) -> np.ndarray:
    """Sample the geometry of objects in front of `planes`, sorted from far to near."""
    count = 1 + rng.poisson(sample_log_uniform(rng, 6, 36) * (size.prod() / 2**17) ** 0.6)
    objects = np.zeros(count, SURFACE_DTYPE)
    type_selector = rng.random(count)
    is_thin = type_selector < 0.15
    objects["shape"] = np.where(type_selector < 0.3, BOX_SHAPE, rng.integers(shape_count, size=count))
    half_axes = sample_log_uniform(rng, 12, 120, (count, 1)) * sample_log_uniform(rng, 0.6, 1.6, (count, 2))
    half_axes[is_thin, 0] = sample_log_uniform(rng, 1.2, 9, is_thin.sum())
    half_axes[is_thin, 1] *= 2
    half_extent = _set_shape_transform(objects, half_axes, _sample_angles(rng, count))
    objects["center"] = centers = rng.uniform(0, 1, (count, 2)) * size * (1.1, 1)

    # A grounded object has nearly the disparity of the plane at its bottom edge. The others are anywhere in front.
    is_grounded = rng.random(count) < 0.5
    anchors = centers + half_extent * (0, 0.8) * is_grounded[:, None]
    offset_fraction = np.where(is_grounded, 0.03, 1) * rng.random(count) ** 1.3
    objects["disparity"] = disparity = _compute_foreground_disparity(planes, anchors, max_disparity, offset_fraction)
    disparity_margin = np.minimum(max_disparity - disparity, disparity).clip(0)[:, None] / 4
    slants = rng.laplace(0, 1, (count, 2)) * sample_log_uniform(rng, 0.01, 0.2, (count, 1))
    max_slant = np.minimum(0.35, 1.5 * disparity_margin / half_extent)
    objects["slant"] = np.clip(slants, -max_slant, max_slant)
    relative_curvature = rng.uniform(-1, 0.2, (count, 2)) * (rng.random((count, 2)) < 0.4)
    objects["curvature"] = relative_curvature * np.minimum(disparity_margin, 0.15 * half_extent) / half_extent**2
    return objects[np.argsort(disparity)]


def _sample_texture_transforms(rng: Generator, count: int, min_scale: float, max_scale: float) -> np.ndarray:
    """Sample affine transforms [count,2,3] from pixels to texels."""
    scales = sample_log_uniform(rng, min_scale, max_scale, (count, 1)) * sample_log_uniform(rng, 0.75, 1.3, (count, 2))
    linear = _build_rotations(_sample_angles(rng, count)) * scales[:, None]
    return np.concatenate([linear, rng.uniform(0, 2 * TEXTURE_SIZE, (count, 2, 1))], 2)


def _assign_materials(rng: Generator, surfaces: np.ndarray, texture_count: int) -> None:
    count = len(surfaces)
    surfaces["texture"], surfaces["light_map"] = rng.integers(texture_count, size=(2, count))
    surfaces["to_texture"] = _sample_texture_transforms(rng, count, 0.3, 1.2)
    surfaces["to_light_map"] = _sample_texture_transforms(rng, count, 0.03, 0.3)
    is_textureless = rng.random(count) < rng.uniform(0.0, 0.45)
    surfaces["contrast"] = np.where(
        is_textureless, sample_log_uniform(rng, 0.02, 0.2, count), sample_log_uniform(rng, 0.25, 2.0, count)
    )
    surfaces["light_contrast"] = sample_log_uniform(rng, 0.05, 1.0, count) * np.where(is_textureless, 0.5, 1)
    is_glossy = rng.random(count) < 0.15
    surfaces["light_parallax"] = is_glossy * rng.normal(-0.3, 1, count) * sample_log_uniform(rng, 1, 14, count)
    brightness = rng.uniform(50, 190) + rng.uniform(15, 70) * rng.normal(size=(count, 1))
    tint = rng.uniform(0.1, 0.6) ** 2 * rng.normal(size=(count, 4))
    surfaces["color"] = np.clip(brightness, 12, 265) * np.exp(tint)


def _vary_albedo(rng: Generator, surfaces: np.ndarray) -> None:
    """Scale each surface's color and contrast together, so that a dark surface also has weak texture."""
    gain = np.exp(rng.normal(-0.15, rng.uniform(0.05, 0.55), len(surfaces)))
    surfaces["color"] *= gain[:, None]
    surfaces["contrast"] *= gain
    surfaces["light_contrast"] *= gain


def _add_reflections(rng: Generator, objects: np.ndarray) -> None:
    """Give some large objects a specular reflection whose virtual image lies behind them, as on paint or glass."""
    is_reflective = (rng.random(len(objects)) < REFLECTION_PROBABILITY) & (objects["half_extent"].min(1) > 25)
    reflective = objects[is_reflective]
    count = len(reflective)
    reflective["contrast"] = sample_log_uniform(rng, 0.1, 1.2, count)
    reflective["light_contrast"] = sample_log_uniform(rng, 0.3, 1.5, count)
    reflective["to_light_map"] = _sample_texture_transforms(rng, count, 0.2, 1.0)
    reflective["light_parallax"] = -np.minimum(sample_log_uniform(rng, 2, 16, count), reflective["disparity"])
    reflective["light_mask_sharpness"] = sample_log_uniform(rng, 0.02, 0.2, count)
    objects[is_reflective] = reflective


class SceneGenerator:
    """Renders random scenes from a fixed bank of textures and shapes.

    Args:
        seed: The seed of the bank.
        bank_size: The number of textures, and of shapes, in the bank.
        photos: uint8 BGR images. If there are any, about half of the textures are crops of them.
        training_effects: Whether to add reflections, foliage and shadows. Training uses them, and validation does not.
    """

    def __init__(
        self, seed: int, *, bank_size: int = 128, photos: Sequence[np.ndarray] = (), training_effects: bool = False
    ) -> None:
        self._has_training_effects = training_effects
        rng = np.random.default_rng(seed)
        self._textures = generate_textures(rng, bank_size, photos)
        self._shapes = generate_shapes(rng, bank_size)

    def generate(self, rng: Generator, size: tuple[int, int], max_disparity: float) -> Scene:
        """Render a scene of `size` (width, height).

        Its disparities are between 0 and `max_disparity`, except that part of a slanted object may exceed that.
        """
        size_vector = np.array(size, float)
        planes = _sample_planes(rng, size_vector, max_disparity)
        surfaces = np.concatenate([planes, _sample_objects(rng, size_vector, max_disparity, planes, len(self._shapes))])
        _assign_materials(rng, surfaces, len(self._textures))
        if self._has_training_effects:
            _add_reflections(rng, surfaces[len(planes) :])
            if rng.random() < FOLIAGE_PROBABILITY:
                surfaces = np.concatenate([surfaces, self._sample_foliage(rng, size_vector, max_disparity, planes)])
            surfaces["to_texture"] *= 1.2
            _vary_albedo(rng, surfaces)

        # A pixel that no surface covers stays black, at zero disparity.
        images = [np.zeros((*size[::-1], 4), np.float32) for _ in range(2)]
        disparities = [np.zeros(size[::-1], np.float32) for _ in range(2)]
        for is_right, image, disparity in zip((False, True), images, disparities, strict=True):
            render_view(surfaces, self._shapes, self._textures, is_right, image, disparity, get_vector_width(4))
            np.maximum(image, 0, out=image)
        if self._has_training_effects:
            apply_lighting(rng, images, disparities)
        left, right = (cv2.cvtColor(cv2.convertScaleAbs(image), cv2.COLOR_BGRA2BGR) for image in images)
        mark_visible(*disparities, visible := np.empty(size[::-1], bool))
        return Scene(left, right, disparities[0], visible)

    def _sample_foliage(self, rng: Generator, size: np.ndarray, max_disparity: float, planes: np.ndarray) -> np.ndarray:
        """Sample a cluster of small surfaces with one material, at slightly different disparities."""
        count = int(sample_log_uniform(rng, 15, 120))
        leaves = np.zeros(count, SURFACE_DTYPE)
        leaves["shape"] = rng.integers(len(self._shapes), size=count)
        half_axes = sample_log_uniform(rng, 4, 16) * sample_log_uniform(rng, 0.5, 2, (count, 2))
        _set_shape_transform(leaves, half_axes, rng.uniform(0, 2 * np.pi, count))
        cluster_center = rng.uniform(0, 1, (1, 2)) * size
        leaves["center"] = cluster_center + rng.normal(size=(count, 2)) * sample_log_uniform(rng, 15, 70, 2)
        disparity = _compute_foreground_disparity(planes, cluster_center, max_disparity, rng.random() ** 1.5)
        leaves["disparity"] = disparity * (1 - sample_log_uniform(rng, 0.04, 0.35) * rng.random(count))
        _assign_materials(rng, leaves, len(self._textures))
        for field in ("texture", "color", "contrast", "light_contrast", "light_parallax"):
            leaves[field] = leaves[field][0]
        return leaves
