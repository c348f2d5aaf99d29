from functools import partial

import numpy as np
import pytest

from densedisp_edge import Stereo
from densedisp_edge.data.datasets import ETH3D, KITTI_2015, DatasetPair, find_pairs
from densedisp_edge.evaluation.evaluator import PairEvaluation, ScoreAccumulator, evaluate_pairs
from densedisp_edge.evaluation.metrics import Score
from densedisp_edge.evaluation.sgbm import SgbmMatcher


def test_error_ratio_is_geometric_mean_over_datasets():
    scores = ScoreAccumulator()
    for dataset, bad_percents in ((KITTI_2015, (1, 8, 0)), (ETH3D, (6, 3, 1))):
        by_method = {
            method: Score(bad_percent, 0, 0, 0)
            for method, bad_percent in zip(("model", "baseline", "exact"), bad_percents, strict=True)
        }
        scores.add(PairEvaluation(DatasetPair(dataset, None, None, None), None, {}, by_method))
    assert scores.compute_error_ratio("model", "baseline") == pytest.approx(0.5)
    assert scores.compute_error_ratio("model", "exact") is None
    assert scores.compute_error_ratio("model", "absent") is None


def test_default_model_beats_sgbm_on_benchmark_datasets(real_data):
    pairs = find_pairs(*(real_data / name for name in ("kitti2015", "kitti2012", "eth3d", "middeval3")))
    scores = ScoreAccumulator()
    for evaluation in evaluate_pairs(pairs, {"model": partial(Stereo, backend="cpu"), "sgbm": SgbmMatcher}):
        scores.add(evaluation)
    model_errors, sgbm_errors = (
        [scores.compute_mean(dataset, method).bad_percent for dataset in scores.by_dataset]
        for method in ("model", "sgbm")
    )
    assert sgbm_errors == pytest.approx([6.75, 6.56, 12.41, 13.82], abs=0.02)
    assert np.less(model_errors, sgbm_errors).all()
    assert scores.compute_error_ratio("model", "sgbm") <= 0.8
