"""Frame pairing, freeze detection and backlog detection, on simulated timestamps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from densedisp_edge.runtime.sources.frame_timing import BacklogDetector
from densedisp_edge.runtime.sources.synchronizer import FrameSynchronizer


def pair_timestamps(camera_timestamps, max_skew=None):
    """Return the pairs and the unpaired count for two cameras. Each image is its own timestamp."""
    synchronizer, pairs = FrameSynchronizer(max_skew), []
    arrivals = sorted((timestamp, index) for index in range(2) for timestamp in camera_timestamps[index])
    for timestamp, camera_index in arrivals:
        synchronizer.update_period(camera_index, timestamp)
        pairs += synchronizer.add_image(camera_index, timestamp, timestamp)
    return pairs, synchronizer.unpaired_count


def generate_timestamps(phase):
    """Return 50 timestamps for each of two cameras at 30 frames/s, `phase` periods apart."""
    return [[(index + offset) / 30 for index in range(50)] for offset in (0, phase)]


@given(st.lists(st.sets(st.floats(0, 1), max_size=30), min_size=2, max_size=2), st.floats(0.001, 0.1))
def test_pairs_are_ordered_unique_and_within_max_skew(camera_timestamps, max_skew):
    pairs, _ = pair_timestamps(camera_timestamps, max_skew)
    assert all(abs(first - second) == skew <= max_skew for _, skew, first, second in pairs)
    for timestamps in list(zip(*pairs, strict=True))[2:]:
        assert list(timestamps) == sorted(set(timestamps))


@pytest.mark.parametrize("phase", [0, 0.3, 0.5, 0.8])
def test_default_max_skew_pairs_free_running_cameras(phase):
    pairs, _ = pair_timestamps(generate_timestamps(phase))
    assert len(pairs) >= 49


def test_images_beyond_max_skew_are_counted():
    assert pair_timestamps(generate_timestamps(0.3), 0.005) == ([], 99)


def count_current_frames(*phases):
    """Return the number of current frames in each phase, given as (frame count, interval, blocked seconds)."""
    detector, now = BacklogDetector(), 0
    return [
        sum(detector.is_current(now := now + interval, blocked_seconds) for _ in range(frame_count))
        for frame_count, interval, blocked_seconds in phases
    ]


@pytest.mark.parametrize("period", [1 / 60, 0.1, 1])
def test_burst_is_stale_at_start_and_after_stall(period):
    steady, draining = (20, period, period / 2), (40, period / 4, period / 8)
    counts = count_current_frames((30, 0.002, 0), steady, (1, 9, 9), draining, steady)
    assert counts[0] == counts[2] == counts[3] == 0
    assert min(counts[1], counts[4]) >= 15


def test_reads_that_never_block_become_stale():
    assert count_current_frames((20, 0.03, 0.01), (10, 0.04, 0), (10, 0.04, 0))[2] == 0
