"""The files of an evaluation: its JSON document and its error images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from densedisp_edge.data.datasets import DatasetPair
from densedisp_edge.evaluation.evaluator import PairEvaluation, ScoreAccumulator
from densedisp_edge.evaluation.metrics import Score
from densedisp_edge.report.visualization import colorize_disparity, colorize_error, compute_color_range, tile_images

FORMAT_VERSION = 1
MODEL_METHOD, SGBM_METHOD = "model", "sgbm"  # method names, which are keys in the JSON document


def _serialize_score(score: Score) -> dict[str, float]:
    return {
        "bad_percent": score.bad_percent,
        "end_point_error": score.end_point_error,
        "valid_percent": score.valid_percent,
        "bad_percent_of_valid": score.bad_percent_of_valid,
    }


def serialize_scores(scores: ScoreAccumulator, model_name: str) -> dict[str, Any]:
    """Return the JSON document of `dde eval --json`. `model_name` identifies what MODEL_METHOD ran."""
    datasets = [
        {
            "name": dataset.name,
            "bad_if": {"pixels": dataset.rule.threshold_px, "share": dataset.rule.threshold_fraction},
            "mean": {method: _serialize_score(scores.compute_mean(dataset, method)) for method in scores.methods},
            "pairs": [
                {"left": str(pair.left), **{method: _serialize_score(score) for method, score in by_method.items()}}
                for pair, by_method in by_pair.items()
            ],
        }
        for dataset, by_pair in scores.by_dataset.items()
    ]
    error_ratio = scores.compute_error_ratio(MODEL_METHOD, SGBM_METHOD)
    return {"version": FORMAT_VERSION, "model": model_name, "error_ratio": error_ratio, "sets": datasets}


def get_error_image_paths(pairs: Sequence[DatasetPair], directory: Path) -> dict[DatasetPair, Path]:
    """Return a path in `directory` for each pair, named by its left image's path below the pairs' common ancestor."""
    ancestor = Path(os.path.commonpath([os.path.abspath(pair.left.parent) for pair in pairs]))  # noqa: PTH100
    return {
        pair: directory / ("-".join(Path(os.path.relpath(pair.left, ancestor)).with_suffix("").parts) + "-errors.png")
        for pair in pairs
    }


def draw_error_image(evaluation: PairEvaluation) -> np.ndarray:
    """Return a uint8 BGR image of the left view and ground truth, above each method's disparity and error."""
    scene, rule = evaluation.scene, evaluation.pair.dataset.rule
    color_range = compute_color_range(scene.disparity)
    panels = {"left": scene.left, "truth": colorize_disparity(scene.disparity, color_range)}
    for method, result in evaluation.results.items():
        panels[method] = colorize_disparity(result.disparity, color_range)
        caption = f"{method}: {evaluation.scores[method].bad_percent:.2f}% bad ({rule}), yellow to red"
        panels[caption] = colorize_error(rule.compute_relative_error(result.disparity, scene.disparity), scene.visible)
    return tile_images(panels, columns=2)
