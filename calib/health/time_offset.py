"""The time offset between two sources, from the motion that both see.

Only a change of velocity shows an offset. At a constant velocity, it is indistinguishable from another rig geometry.
"""

import math
from collections.abc import Sequence

import numpy as np

from densedisp_edge.calib.health.tracking import MIN_POINT_COUNT, StereoTracker
from densedisp_edge.cpu.simd import inlined, kernel

MAX_OFFSET_FRAMES, STEPS_PER_FRAME = 10, 4
OFFSETS = np.arange(-MAX_OFFSET_FRAMES * STEPS_PER_FRAME, MAX_OFFSET_FRAMES * STEPS_PER_FRAME + 1) / STEPS_PER_FRAME
MIN_WINDOW_LENGTH, MAX_WINDOW_LENGTH = 5, 48  # in frames
NOISE_VARIANCE = 0.02**2  # of a velocity in pixels per frame, however well the points match
MIN_MISMATCH = 0.06  # between the velocities of a point; less is noise
MIN_GAIN, MAX_GAIN = 0.8, 1.25  # between the velocities in two views; an approaching point differs between them
MIN_EVENT_COUNT = 2.5  # of frames with motion; a knock or a dropped frame is one
MAX_COST_RATIO, MAX_REFINEMENT_RATIO = 0.25, 0.6  # of a new offset to the current one, and of a neighboring one
MIN_EVIDENCE = 10.0  # the log-likelihood ratio of a new offset to the current one
OFFSET_PENALTY = 0.3  # of the log cost, per frame, so that a periodic motion gives the smallest offset
# The sums that `_score_offsets` keeps for each image axis and each pair of velocities.
COUNT, SUM_LEADING, SUM_LAGGING, SUM_LEADING_SQUARED, SUM_PRODUCT, SUM_LAGGING_SQUARED = range(6)


@inlined
def _add_sample(sums: np.ndarray, leading: float, lagging: float) -> None:
    for index, term in enumerate((1.0, leading, lagging, leading * leading, leading * lagging, lagging * lagging)):
        sums[index] += term


@inlined
def _compute_costs(sums: np.ndarray, min_gain: float, max_gain: float) -> tuple[float, float]:
    """Return the lagging velocity's sum of squared residuals, after a gain and a bias, and after only a bias."""
    count = max(sums[COUNT], 1.0)
    leading = sums[SUM_LEADING_SQUARED] - sums[SUM_LEADING] ** 2 / count
    product = sums[SUM_PRODUCT] - sums[SUM_LEADING] * sums[SUM_LAGGING] / count
    lagging = sums[SUM_LAGGING_SQUARED] - sums[SUM_LAGGING] ** 2 / count
    gain = min(max(product / (leading + 1e-12), min_gain), max_gain)
    return lagging - 2 * gain * product + gain * gain * leading + NOISE_VARIANCE * sums[COUNT], lagging


@inlined
def _get_velocities(velocities: np.ndarray, offset: float, age: int, axis: int) -> tuple[float, float]:
    """Return the lagging source's velocity at `age`, after the leading source's velocity at the same instant."""
    lagging, whole = int(offset >= 0), int(abs(offset))
    fraction = abs(offset) - whole
    leading = velocities[1 - lagging, age + whole, axis]
    if fraction:
        leading += fraction * (velocities[1 - lagging, age + whole + 1, axis] - leading)
    return leading, velocities[lagging, age, axis]


@kernel
def _score_offsets(
    velocities: np.ndarray, offsets: np.ndarray, current_offset: float, sums: np.ndarray, scores: np.ndarray
) -> None:
    """Compare each of `offsets` with `current_offset`, on every window of the latest frames.

    Args:
        velocities: float64 by source, age and image axis. NaN is unknown.
        sums: Scratch memory, float64 [2,2,6].
        scores: Receives the logarithm of the lowest cost ratio that is significant, or infinity.
    """
    for index in range(len(offsets)):
        scores[index], largest_change = math.inf, 0.0
        for element in range(sums.size):
            sums.flat[element] = 0
        fraction = abs(offsets[index]) % 1
        smoothing = fraction**2 + (1 - fraction) ** 2  # interpolation lowers the cost of noise and of a knock by this
        is_refinement = current_offset != 0 and abs(offsets[index] - current_offset) * STEPS_PER_FRAME <= 1
        for age in range(MAX_WINDOW_LENGTH):
            for axis in range(2):
                leading, lagging = _get_velocities(velocities, offsets[index], age, axis)
                # The current offset is charged only for velocities that the candidate is charged for too.
                # Otherwise a candidate could win by skipping a knock.
                current_age = age - math.ceil(abs(current_offset))
                if current_age >= abs(offsets[index]):
                    current_leading, current_lagging = _get_velocities(velocities, current_offset, current_age, axis)
                    if not math.isnan(leading + lagging + current_leading + current_lagging):
                        _add_sample(sums[1, axis], current_leading, current_lagging)
                if not math.isnan(leading + lagging):
                    _add_sample(sums[0, axis], leading, lagging)
                    change = lagging - sums[0, axis, SUM_LAGGING] / sums[0, axis, COUNT]
                    largest_change = max(largest_change, change * change)
            count = max(sums[0, 0, COUNT], sums[0, 1, COUNT])
            if count < MIN_WINDOW_LENGTH or (age > 2 * MIN_WINDOW_LENGTH and (age + 1) % 4):
                continue
            cost_x, variation_x = _compute_costs(sums[0, 0], MIN_GAIN, MAX_GAIN)
            cost_y, variation_y = _compute_costs(sums[0, 1], MIN_GAIN, MAX_GAIN)
            # A gain imitates an offset while the speed grows exponentially, so the current offset may have any.
            current_cost = _compute_costs(sums[1, 0], 0.0, math.inf)[0] + _compute_costs(sums[1, 1], 0.0, math.inf)[0]
            # The offset must explain the motion better than the current offset does, and than a constant velocity.
            variation = variation_x + variation_y
            ratio = (cost_x + cost_y) / (smoothing * min(current_cost, variation))
            is_better = 0 < ratio < (MAX_REFINEMENT_RATIO if is_refinement else MAX_COST_RATIO)
            is_significant = is_better and -math.log(ratio) * (count - 2) / 2 > MIN_EVIDENCE
            if is_significant and variation > MIN_EVENT_COUNT * largest_change:
                scores[index] = min(scores[index], math.log(ratio))


def _compute_medians(velocities: np.ndarray) -> np.ndarray:
    """Return the median over the points. It keeps the ratio between frames, as the points are the same in each."""
    return np.sort(velocities, 0)[len(velocities) // 2]


class OffsetEstimator:
    """Tracks a sequence. Its velocities are in pixels of the images that it is given, per frame.

    Attributes:
        offset_frames: The number of frames by which the second source lags the first; one of OFFSETS.
        speed: The latest speed of the image, or 0 if it is unknown.
        tracker: The points that it compares.
    """

    def __init__(self) -> None:
        self.offset_frames = self.speed = 0.0
        self.tracker = StereoTracker(MAX_WINDOW_LENGTH + MAX_OFFSET_FRAMES + 1)
        self._scored_frames_left = 0
        self._score(np.full(self.tracker.velocities.shape[1:], np.nan))  # loads the kernel before it is urgent

    def update(self, images: Sequence[np.ndarray], step: int) -> None:
        """Take the uint8 gray `images` of the frame that is `step` frames after the previous one."""
        self.tracker.update(images, step)
        velocities, self.speed = self.tracker.velocities, 0.0
        if len(velocities) < MIN_POINT_COUNT or math.isnan((latest := velocities[:, :, 0])[0, 0, 0]):
            return
        self.speed = math.hypot(*_compute_medians(np.abs(latest[:, 0])))
        mismatch = _compute_medians(np.abs(latest[:, 0] - latest[:, 1])).max()
        is_contradicted = self.speed > MIN_MISMATCH if self.offset_frames else mismatch > MIN_MISMATCH
        self._scored_frames_left = 2 * MIN_WINDOW_LENGTH if is_contradicted else max(self._scored_frames_left - 1, 0)
        if self._scored_frames_left:
            self._score(_compute_medians(velocities))

    def _score(self, velocities: np.ndarray) -> None:
        scores = np.empty(len(OFFSETS))
        _score_offsets(velocities, OFFSETS, self.offset_frames, np.empty((2, 2, 6)), scores)
        if scores[best := (scores + OFFSET_PENALTY * np.abs(OFFSETS)).argmin()] < math.inf:
            self.offset_frames = float(OFFSETS[best])
