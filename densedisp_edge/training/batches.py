"""Training batches of stereo crops. A batch depends only on the seed and the step, so a run can resume at any step."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike

from densedisp_edge.data import crops, images, procedural, textures
from densedisp_edge.data.datasets import DatasetPair, compute_mtime_fingerprint
from densedisp_edge.data.scene import Scene
from densedisp_edge.errors import InputError
from densedisp_edge.training.config import TrainingConfig

MAX_PHOTO_COUNT = 128
MAX_PHOTO_SIZE = 1024  # pixels, for the smaller of width and height
PAIR_CACHE_SIZE = 48

_load_scene = lru_cache(PAIR_CACHE_SIZE)(DatasetPair.load)


def _find_photos(texture_paths: Sequence[str]) -> Iterator[Path]:
    for path in map(Path, texture_paths):
        if not (photo_paths := images.list_files(path) if path.is_dir() else [path]):
            raise InputError(f"--textures {path} contains no images. Check the path.")
        yield from photo_paths


def _read_photo(path: Path) -> np.ndarray:
    photo = images.read_image(path)
    scale = MAX_PHOTO_SIZE / min(photo.shape[:2])
    return cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) if scale < 1 else photo


class BatchDataset(torch.utils.data.Dataset):
    """One batch for each training step, mixed from crops of `pairs` and procedural scenes.

    A batch holds uint8 BGR views [N,2,H,W,3], the float32 disparity [N,H,W] in pixels (NaN where unknown), and a bool
    mask [N,H,W] of the pixels that both views see. A subclass overrides `_draw_sample` to produce other tensors.
    """

    def __init__(self, config: TrainingConfig, pairs: Sequence[DatasetPair]) -> None:
        self._config, self._pairs = config, pairs
        self.fingerprint = compute_mtime_fingerprint(pairs)
        self._procedural_fraction = config.procedural_fraction if pairs else 1.0
        paths = [*_find_photos(config.texture_paths), *(pair.left for pair in pairs if self._procedural_fraction)]
        photo_indices = np.random.default_rng(config.seed).permutation(len(paths))[:MAX_PHOTO_COUNT]
        bank_size = int(np.clip(config.steps * config.batch_size * self._procedural_fraction / 40, 10, 1000))
        photos = [_read_photo(paths[index]) for index in photo_indices]
        self._generator = procedural.SceneGenerator(
            config.seed, bank_size=bank_size, photos=photos, training_effects=True
        )

    def __len__(self) -> int:
        return self._config.steps

    def __getitem__(self, step: int) -> list[torch.Tensor]:
        rng = np.random.default_rng([self._config.seed, step])
        samples = [self._draw_sample(rng) for _ in range(self._config.batch_size)]
        return [torch.from_numpy(np.array(field)) for field in zip(*samples, strict=True)]

    def _draw_sample(self, rng: np.random.Generator) -> tuple[ArrayLike, ...]:
        crop_size, max_disparity = self._config.crop, self._config.max_disparity
        if pair := self._choose_real_pair(rng):
            scene = crops.sample_crop(rng, _load_scene(pair), crop_size, max_disparity)
        else:
            scene = self._generate_scene(rng, crop_size)
        return (scene.left, scene.right), scene.disparity, scene.visible

    def _choose_real_pair(self, rng: np.random.Generator) -> DatasetPair | None:
        """Return a random pair, or None if this sample is to be procedural."""
        return self._pairs[int(rng.integers(len(self._pairs)))] if rng.random() >= self._procedural_fraction else None

    def _generate_scene(self, rng: np.random.Generator, size: tuple[int, int]) -> Scene:
        """Generate a scene. Some exceed `max_disparity`, so that the confidence learns to reject such surfaces."""
        scene_max_disparity = textures.sample_log_uniform(
            rng, self._config.max_disparity / 9, self._config.max_disparity * 1.3
        )
        return self._generator.generate(rng, size, float(scene_max_disparity))
