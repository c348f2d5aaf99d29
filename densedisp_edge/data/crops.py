"""Training crops from real pairs. Random scale and shear produce many geometries from a few scenes."""

import cv2
import numpy as np

from densedisp_edge.data.scene import Scene
from densedisp_edge.data.textures import sample_log_uniform


def sample_crop(rng: np.random.Generator, scene: Scene, size: tuple[int, int], max_disparity: int) -> Scene:
    """Sample a scaled crop of `size` (width, height) from `scene`.

    The right view is also sheared and shifted horizontally, so that the crop's disparities are below `max_disparity`
    where their span allows it.
    """
    source_size, crop_size = np.array(scene.disparity.shape[::-1]), np.array(size)
    scale = sample_log_uniform(rng, 0.8, 1.5) * sample_log_uniform(rng, 0.9, 1.1, 2)
    scale = np.maximum(scale, np.minimum(crop_size / (source_size - 1), 2))
    origin = rng.random(2) * np.maximum(source_size - 1 - crop_size / scale, 0)
    to_source = np.column_stack([np.diag(1 / scale), origin])

    def warp_image(image: np.ndarray, transform: np.ndarray, interpolation: int, border_value: float = 0) -> np.ndarray:
        return cv2.warpAffine(
            image, transform, size, flags=interpolation | cv2.WARP_INVERSE_MAP, borderValue=border_value
        )

    disparity = warp_image(scene.disparity, to_source, cv2.INTER_NEAREST, np.nan) * np.float32(scale[0])
    visible = warp_image(scene.visible.view(np.uint8), to_source, cv2.INTER_NEAREST).view(bool)
    shear = rng.normal(0, 0.2) * max_disparity / size[1] * (rng.random() < 0.3)
    disparity += np.float32(shear) * np.arange(size[1], dtype=np.float32)[:, None]
    shift = 0.0
    if visible.any():
        low, high = np.percentile(disparity[visible][::7], [0.5, 99.5])
        shift = rng.random() ** 2 * max(max_disparity - 4 - (high - low), 0) / 2 - low
    disparity += np.float32(shift)
    disparity[disparity < 0] = np.nan
    visible = visible & (disparity <= np.arange(size[0], dtype=np.float32))

    to_right_source = to_source + np.array([[0, shear, shift], [0, 0, 0]]) / scale[0]
    left = warp_image(scene.left, to_source, cv2.INTER_LINEAR)
    return Scene(left, warp_image(scene.right, to_right_source, cv2.INTER_LINEAR), disparity, visible)
