"""Selection of the target observations that a calibration uses, by stationarity, pose diversity and coverage."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from densedisp_edge.calib.lens import Size
from densedisp_edge.calib.target import TargetObservation

MIN_VIEW_COUNT, MAX_VIEW_COUNT = 8, 60  # observations in one calibration
COVERAGE_GRID = (8, 6)  # columns and rows
MAX_STATIONARY_MOTION_FRACTION = 0.003  # mean corner motion between observations, relative to the image width
MIN_POSE_DISTANCE = 0.09  # between the pose descriptors of two accepted observations

# Observations with their pose descriptors.
_Views = dict[TargetObservation, np.ndarray]


def compute_coverage(observations: Sequence[TargetObservation], size: Size) -> np.ndarray:
    """Return bool [2,rows,columns]: for each camera, the cells of `COVERAGE_GRID` that contain a detected corner."""
    is_covered = np.zeros((2, *COVERAGE_GRID[::-1]), bool)
    for observation in observations:
        cells = np.clip(observation.image_points_px / size * COVERAGE_GRID, 0, np.subtract(COVERAGE_GRID, 1))
        columns, rows = np.moveaxis(cells.astype(int), 2, 0)
        is_covered[[[0], [1]], rows, columns] = True
    return is_covered


def _compute_pose_descriptor(observation: TargetObservation, size: Size) -> np.ndarray:
    """Describe the target's pose in the first image without knowing the intrinsics.

    Returns:
        The position (2), the log scale (1) and the tilt (2), scaled so that a distance of 0.1 is a distinct pose.
    """
    image_points = observation.image_points_px[0] / max(size)
    centroid, spread = image_points.mean(0), float(np.linalg.norm(image_points.std(0)))
    plane_points = observation.object_points_m[:, :2] - observation.object_points_m[:, :2].mean(0)
    homography = cv2.findHomography((image_points - centroid) / spread, plane_points)[0]
    tilt = np.zeros(2) if homography is None else homography[2, :2] / homography[2, 2]
    return np.array([*centroid, np.log(spread) / 3, *tilt])


def select_diverse_views(observations: Sequence[TargetObservation], size: Size, count: int) -> list[TargetObservation]:
    """Select at most `count` observations by farthest-point sampling of their poses, and preserve their order."""
    if len(observations) <= count:
        return list(observations)
    descriptors = np.array([_compute_pose_descriptor(observation, size) for observation in observations])
    selected, distances = [0], np.full(len(observations), np.inf)
    while len(selected) < count:
        distances = np.minimum(distances, np.linalg.norm(descriptors - descriptors[selected[-1]], axis=1))
        distances[selected] = -1
        selected.append(int(distances.argmax()))
    return [observations[index] for index in sorted(selected)]


def _measure_motion_px(previous: TargetObservation, current: TargetObservation) -> float:
    """Return the mean displacement of the corners that both observations contain, or infinity if there are none."""
    previous_indices, indices = np.nonzero((previous.object_points_m[:, None] == current.object_points_m).all(2))
    displacements = previous.image_points_px[:, previous_indices] - current.image_points_px[:, indices]
    return float(np.linalg.norm(displacements, axis=2).mean()) if len(indices) else np.inf


def _is_new_pose(descriptor: np.ndarray, views: _Views) -> bool:
    return all(np.linalg.norm(descriptor - other) > MIN_POSE_DISTANCE for other in views.values())


@dataclass
class ObservationCollector:
    """Accepts the observations in which the target is stationary and has a new pose.

    Attributes:
        observations: The accepted observations.
        hint: The current instruction for the person who holds the target.
    """

    observations: list[TargetObservation] = field(default_factory=list)
    hint: str = "show the target to both cameras"
    _previous: TargetObservation | None = None
    _stationary_views: _Views = field(default_factory=dict)
    _moving_views: _Views = field(default_factory=dict)

    def add_detection(self, detection: TargetObservation | str, size: Size) -> bool:
        """Process the next frame, update `hint`, and return whether the observation was accepted.

        Args:
            detection: The result of `CalibrationTarget.detect_corners` for the frame.
            size: The image size.
        """
        if isinstance(detection, str):
            self.hint = detection
            return False
        is_stationary = (
            self._previous is not None
            and _measure_motion_px(self._previous, detection) < MAX_STATIONARY_MOTION_FRACTION * size[0]
        )
        self._previous = detection
        descriptor = _compute_pose_descriptor(detection, size)
        views = self._stationary_views if is_stationary else self._moving_views
        if is_new := _is_new_pose(descriptor, views):
            views[detection] = descriptor
        self.hint = (
            ("view accepted" if is_new else "move or tilt the target") if is_stationary else "hold the target still"
        )
        self.observations = list(self._stationary_views)
        return is_stationary and is_new

    def accept_moving_views(self) -> None:
        """At the end of a recording with few stationary views, also accept the moving views that have a new pose.

        The solver drops those whose two images were not exposed at the same time.
        """
        if len(self.observations) < 2 * MIN_VIEW_COUNT:
            self.observations += [
                observation
                for observation, descriptor in self._moving_views.items()
                if _is_new_pose(descriptor, self._stationary_views)
            ]
