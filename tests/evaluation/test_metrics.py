import numpy as np

from densedisp_edge.data.datasets import KITTI_2012, KITTI_2015
from densedisp_edge.data.scene import Scene
from densedisp_edge.evaluation.metrics import Score, compute_covering_range, compute_score


def test_compute_score_applies_dataset_rule():
    ground_truth = np.array([[10, 10, 100, 100, 50, np.nan]], np.float32)
    scene = Scene(None, None, ground_truth, np.array([[True] * 4 + [False] * 2]))
    estimate = np.array([[13, 14, 104, 107, 0, 0]], np.float32)
    valid = np.array([[True, False, True, False, True, True]])
    assert compute_score(estimate, valid, scene, KITTI_2015.rule) == Score(50, 4.5, 50, 0)
    assert compute_score(estimate, valid, scene, KITTI_2012.rule) == Score(75, 4.5, 50, 50)


def test_covering_range_is_next_multiple_of_64():
    assert [compute_covering_range(np.array([maximum, np.nan])) for maximum in (5, 61.9, 62, 130)] == [64, 64, 128, 192]
