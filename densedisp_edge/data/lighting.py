"""Shadows for procedural scenes. Illumination is a function of 3D position, so it is consistent between the views."""

import cv2
import numpy as np

from densedisp_edge.data.textures import generate_fractal_noise, sample_log_uniform

FIELD_SIZE = 64
SHADOW_PROBABILITY = 0.55
ASYMMETRIC_LIGHT_PROBABILITY = 0.12  # that the views are lit differently, as under a flickering lamp


class ShadowField:
    """Random shadows, with penumbras from sharp to very soft.

    Args:
        rng: The source of the field and of its parameters.
        max_attenuation: The upper bound of the natural logarithm of the ratio between lit and shadowed brightness.
    """

    def __init__(self, rng: np.random.Generator, max_attenuation: float) -> None:
        self._noise = generate_fractal_noise(rng, FIELD_SIZE, rng.uniform(0.35, 0.9))[..., 0].astype(np.float32)
        scales = sample_log_uniform(rng, 0.02, 0.2) * np.array([[1], [sample_log_uniform(rng, 0.7, 4)]])
        self._projection = (scales * (np.eye(2, 3) + rng.normal(0, (0.3, 0.3, 1), (2, 3)))).astype(np.float32)
        self._origin = rng.uniform(0, FIELD_SIZE, 2).astype(np.float32)
        self._sharpness = float(sample_log_uniform(rng, 0.3, 12))
        self._coverage_bias = rng.normal(0, 0.6)
        self._attenuation = rng.uniform(0.2, 1) * max_attenuation
        self._lit_log_gain = self._attenuation * rng.uniform(0.1, 0.55)

    def apply(self, image: np.ndarray, disparity: np.ndarray, is_right: int) -> None:
        """Multiply one view's float32 `image` [H,W,4] by the gain in place, using that view's `disparity`."""
        left_x = np.arange(disparity.shape[1], dtype=np.float32) + is_right * disparity
        y = np.arange(disparity.shape[0], dtype=np.float32)[:, None]
        u, v = (
            per_x * left_x + (per_y * y + offset) + per_disparity * disparity
            for (per_x, per_y, per_disparity), offset in zip(self._projection, self._origin, strict=True)
        )
        noise = cv2.remap(self._noise, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        shadow = np.clip((noise + self._coverage_bias) * self._sharpness + 0.5, 0, 1)
        image *= cv2.GaussianBlur(np.exp(self._lit_log_gain - self._attenuation * shadow), (3, 3), 0.7)[..., None]


def apply_lighting(rng: np.random.Generator, images: list[np.ndarray], disparities: list[np.ndarray]) -> None:
    """Randomly cast shadows on the left and right float32 `images` [H,W,4] in place, using each view's disparity."""
    if rng.random() < SHADOW_PROBABILITY:
        shadows = ShadowField(rng, max_attenuation=2.4)
        for view in (0, 1):
            shadows.apply(images[view], disparities[view], view)
    if rng.random() < ASYMMETRIC_LIGHT_PROBABILITY:
        shadows = ShadowField(rng, max_attenuation=1.0)
        view = int(rng.integers(2))
        shadows.apply(images[view], disparities[view], view)
