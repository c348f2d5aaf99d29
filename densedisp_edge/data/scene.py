"""A rectified stereo pair with its ground truth."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Scene:
    """A rectified pair with its ground-truth disparity.

    Attributes:
        left, right: uint8 BGR [H,W,3].
        disparity: float32 [H,W] in pixels, in the left view. NaN where unknown.
        visible: bool [H,W]. True where `disparity` is known and the point is not occluded in the right view.
    """

    left: np.ndarray
    right: np.ndarray
    disparity: np.ndarray
    visible: np.ndarray


def compute_visibility(disparity: np.ndarray) -> np.ndarray:
    """Derive `Scene.visible` from `disparity` [H,W] alone.

    A pixel is occluded if a pixel to its right projects further left in the right view.
    """
    right_x = np.arange(disparity.shape[1], dtype=np.float32) - disparity
    suffix_min_x = np.fmin.accumulate(right_x[:, ::-1], axis=1)[:, ::-1]
    return (right_x >= -0.5) & (right_x < suffix_min_x + 1)
