import numpy as np

from densedisp_edge.calib.capture import ObservationCollector, compute_coverage, select_diverse_views
from densedisp_edge.calib.target import TargetObservation
from rendered_rig import generate_observations

SIZE = (640, 480)


def test_collector_accepts_only_stationary_new_poses():
    first, second, _, moving = generate_observations(4)
    collector = ObservationCollector()
    detections = (first, first, first, "not found", second, second, moving)
    assert [(collector.add_detection(detection, SIZE), collector.hint) for detection in detections] == [
        (False, "hold the target still"),
        (True, "view accepted"),
        (False, "move or tilt the target"),
        (False, "not found"),
        (False, "hold the target still"),
        (True, "view accepted"),
        (False, "hold the target still"),
    ]
    assert collector.observations == [first, second]
    collector.accept_moving_views()
    assert collector.observations == [first, second, moving]


def test_select_diverse_views_skips_repeated_poses():
    first, second = generate_observations(2)
    assert select_diverse_views([first] * 9 + [second], SIZE, 2) == [first, second]


def test_coverage_marks_cells_per_camera():
    image_points = np.array([[(0, 0), (170, 90)], [(639, 479), (700, -5)]], float)
    coverage = compute_coverage([TargetObservation("", np.zeros((2, 3)), image_points)], SIZE)
    assert np.argwhere(coverage).tolist() == [[0, 0, 0], [0, 1, 2], [1, 0, 7], [1, 5, 7]]
