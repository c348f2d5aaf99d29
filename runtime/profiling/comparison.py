"""Comparison of models with SGBM on one scene, by error and latency."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from densedisp_edge.cpu.thread_pool import get_default_thread_count
from densedisp_edge.data.datasets import BadPixelRule
from densedisp_edge.data.scene import Scene
from densedisp_edge.evaluation import evaluator, metrics, sgbm
from densedisp_edge.report.visualization import colorize_disparity, compute_color_range, tile_images
from densedisp_edge.runtime.profiling.timing import time_calls

SGBM_NAME = "OpenCV SGBM"
TIMED_FRAME_COUNT = 20


def compare_with_sgbm(
    matchers: Mapping[str, evaluator.Matcher], scene: Scene, scene_name: str, rule: BadPixelRule, max_disparity: int
) -> tuple[dict[str, tuple[metrics.Score, float]], np.ndarray]:
    """Score and time `matchers` on `scene`, followed by SGBM with the range `max_disparity`.

    SGBM is scored with its holes filled, but its latency is that of `StereoSGBM.compute` alone.

    Returns:
        The score and the median latency in milliseconds by matcher name, and a uint8 BGR image of the left view,
        captioned with `scene_name`, and of each disparity map.
    """
    matchers = {**matchers, SGBM_NAME: sgbm.SgbmMatcher(max_disparity=max_disparity)}
    calls = {name: partial(matcher, scene.left, scene.right) for name, matcher in matchers.items()}
    sgbm_call = sgbm.create_sgbm_call(scene.left, scene.right, max_disparity, get_default_thread_count())
    measurements = {}
    panels = {f"left ({scene_name})": scene.left}
    for name, times_ms in time_calls({**calls, SGBM_NAME: sgbm_call}, TIMED_FRAME_COUNT).items():
        result = calls[name]()
        score = metrics.compute_score(result.disparity, result.valid, scene, rule)
        measurements[name] = score, (latency_ms := float(np.median(times_ms)))
        caption = f"{name}: {score.bad_percent:.1f}% bad, {latency_ms:.1f} ms"
        panels[caption] = colorize_disparity(result.disparity, compute_color_range(scene.disparity))
    return measurements, tile_images(panels, columns=2)
