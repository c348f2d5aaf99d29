"""Disparity error metrics."""

from dataclasses import dataclass

import numpy as np

from densedisp_edge.data.datasets import BadPixelRule
from densedisp_edge.data.scene import Scene
from densedisp_edge.limits import MAX_DISPARITY


@dataclass(frozen=True)
class Score:
    """Error metrics over the non-occluded pixels that have ground truth.

    Attributes:
        bad_percent: The percentage of bad pixels, whether valid or not.
        end_point_error: The mean absolute disparity error in pixels.
        valid_percent: The percentage of pixels that the matcher marks as valid.
        bad_percent_of_valid: The percentage of valid pixels that are bad, or 0 if none is valid.
    """

    bad_percent: float
    end_point_error: float
    valid_percent: float
    bad_percent_of_valid: float


def compute_score(disparity: np.ndarray, valid: np.ndarray, scene: Scene, rule: BadPixelRule) -> Score:
    """Score a dense float `disparity` [H,W] and its bool `valid` mask [H,W] against the ground truth of `scene`."""
    estimate, ground_truth, is_valid = (values[scene.visible] for values in (disparity, scene.disparity, valid))
    is_bad = rule.compute_relative_error(estimate, ground_truth) > 1
    return Score(
        bad_percent=100 * float(is_bad.mean()),
        end_point_error=float(np.abs(estimate - ground_truth).mean()),
        valid_percent=100 * float(is_valid.mean()),
        bad_percent_of_valid=100 * float((is_bad & is_valid).sum() / max(is_valid.sum(), 1)),
    )


def compute_covering_range(ground_truth: np.ndarray) -> int:
    """Return the next multiple of 64 above the maximum of `ground_truth` plus 2, capped at MAX_DISPARITY."""
    return min((int(np.nanmax(ground_truth) + 2) // 64 + 1) * 64, MAX_DISPARITY)
