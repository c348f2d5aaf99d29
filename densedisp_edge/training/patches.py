"""Training samples for the paper's networks: a left patch, and the strip of the right view that is searched for it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from densedisp_edge.data.datasets import DatasetPair
from densedisp_edge.data.scene import Scene
from densedisp_edge.errors import InputError
from densedisp_edge.genotype import PATCH_SIZE
from densedisp_edge.runtime.backends.cpu.prepare import standardize_image
from densedisp_edge.training import batches, losses
from densedisp_edge.training.config import TrainingConfig

PATCH_POSITION_COUNT = 201  # candidate positions of a single patch, centered on the true position


class StandardizedScene(NamedTuple):
    """A scene in the form that `sample_patch` reads."""

    left: np.ndarray  # float32 [3,H+36,W+36], standardized and padded by the border that the network trims
    right: np.ndarray
    labels: np.ndarray  # int64 [H,W]: the rounded disparity plus one, or zero where it is unknown
    labeled_indices: np.ndarray  # flat indices of the non-zero labels


def standardize_scene(scene: Scene) -> StandardizedScene:
    """Standardize both views of `scene`, and convert its disparity to integer labels."""
    labels = np.where(scene.visible, np.rint(scene.disparity) + 1, 0).astype(np.int64)
    return StandardizedScene(
        standardize_image(scene.left)[0], standardize_image(scene.right)[0], labels, np.flatnonzero(labels)
    )


@lru_cache(batches.PAIR_CACHE_SIZE)
def _load_standardized_scene(pair: DatasetPair) -> StandardizedScene:
    return standardize_scene(pair.load())


def _crop_with_padding(values: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
    """Crop the last two axes of `values`, with zeros outside its bounds."""
    window = np.zeros((*values.shape[:-2], height, width), values.dtype)
    overlap = values[..., max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    window[..., max(-top, 0) :, max(-left, 0) :][..., : overlap.shape[-2], : overlap.shape[-1]] = overlap
    return window


def sample_patch(
    rng: np.random.Generator, scene: StandardizedScene, crop_size: tuple[int, int], max_disparity: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Crop both views around a random pixel that has ground truth.

    Args:
        rng: The source of randomness.
        scene: The scene to crop.
        crop_size: The width W and height H of the left crop, each at least `PATCH_SIZE`.
        max_disparity: The range that the strip covers. A single patch ignores it, and has `PATCH_POSITION_COUNT`
            positions instead.

    Returns:
        The left crop [3,H,W], the right strip [3,H,W+D-1] for D positions, and the true position of each left feature
        vector among its D scores, as int64 [H-36,W-36] with -1 where it is unknown.
    """
    height, width = scene.labels.shape
    column_count, row_count = (length - PATCH_SIZE + 1 for length in crop_size)
    y, x = divmod(int(rng.choice(scene.labeled_indices)) if scene.labeled_indices.size else 0, width)
    top = max(min(y - row_count // 2, height - row_count), 0)
    left = max(min(x - column_count // 2, width - column_count), 0)
    labels = _crop_with_padding(scene.labels, top, left, row_count, column_count)
    # `strip_offset` is the disparity of position 0. Each later position has one pixel less.
    if labels.size == 1:
        position_count, strip_offset = PATCH_POSITION_COUNT, labels.item() - 1 + PATCH_POSITION_COUNT // 2
    else:
        position_count, strip_offset = (
            max_disparity + 2 * losses.PATCH_TARGET_RADIUS,
            max_disparity - 1 + losses.PATCH_TARGET_RADIUS,
        )
    positions = strip_offset - (labels - 1)
    return (
        _crop_with_padding(scene.left, top, left, crop_size[1], crop_size[0]),
        _crop_with_padding(scene.right, top, left - strip_offset, crop_size[1], crop_size[0] + position_count - 1),
        np.where((labels > 0) & (positions >= losses.PATCH_TARGET_RADIUS), positions, -1),
    )


class PatchDataset(batches.BatchDataset):
    """One batch of `sample_patch` results for each training step."""

    def __init__(self, config: TrainingConfig, pairs: Sequence[DatasetPair]) -> None:
        if min(config.crop) < PATCH_SIZE:
            raise InputError(
                f"--crop must be at least {PATCH_SIZE}x{PATCH_SIZE}, the receptive field of the paper's networks, "
                f"got {config.crop[0]}x{config.crop[1]}."
            )
        super().__init__(config, pairs)

    def _draw_sample(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        crop_size, max_disparity = self._config.crop, self._config.max_disparity
        scene_size = crop_size[0] + max(max_disparity, PATCH_POSITION_COUNT), crop_size[1] + PATCH_SIZE
        pair = self._choose_real_pair(rng)
        scene = _load_standardized_scene(pair) if pair else standardize_scene(self._generate_scene(rng, scene_size))
        return sample_patch(rng, scene, crop_size, max_disparity)
