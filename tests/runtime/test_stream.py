import threading
import time
from functools import partial

import numpy as np
import pytest

from densedisp_edge import Calibration, DdeError, Stream
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.sources.files import VideoFileSource
from densedisp_edge.runtime.stream import compute_max_disparity
from servers import wait_until
from streams import NetworkCamera, SyntheticSource, write_video

SIZE, RATE = (320, 240), 20
VIEWS = generate_check_pair(SIZE)

create_stream = partial(Stream, model="fast", max_disparity=64, backend="cpu")


def render_view(view_index, frame_index):
    """Return a view whose top left corner encodes `frame_index` as twelve black or white blocks."""
    view = VIEWS[view_index].copy()
    view[:8, :96] = np.repeat(frame_index >> np.arange(12) & 1, 8)[:, None] * 255
    return view


render_left, render_right = partial(render_view, 0), partial(render_view, 1)


def decode_frame_index(image):
    return int((image[4, 4:96:8, 0] > 127) @ (1 << np.arange(12)))


def measure_timestamp_error(result):
    """Return the number of periods by which the image is older than its timestamp."""
    return (round(result.captured_at * RATE) - decode_frame_index(result.image)) % 4096


def test_stalled_or_disconnected_camera_gives_no_stale_frame(caplog):
    left, right = NetworkCamera(render_left), NetworkCamera(render_right)
    results = []

    def wait_for_results():
        expected_count = len(results) + 5
        wait_until(lambda: len(results) >= expected_count)

    with left, right, create_stream([left.url, right.url]) as stream:
        (reader := threading.Thread(target=results.extend, args=(stream,))).start()
        wait_for_results()
        for camera in (left, right):
            camera.sending.clear()
        wait_until(lambda: len(stream.status.troubles) == 2)
        time.sleep(1)
        for camera in (left, right):
            camera.sending.set()
        wait_for_results()
        wait_until(lambda: not stream.status.troubles)
        right.stop()
        wait_until(lambda: stream.status.troubles)
        right.start()
        wait_for_results()
    reader.join()
    assert max(map(measure_timestamp_error, results)) < RATE  # the stall lasted over 2 * RATE periods
    assert sorted(timestamps := [result.captured_at for result in results]) == timestamps
    assert results[-1].valid.mean() > 0.25
    assert f":{right.port}/video has stalled" in caplog.text
    assert "is back" in caplog.text
    assert "s3cret" not in caplog.text


def test_slow_caller_gets_newest_pair():
    camera = NetworkCamera(lambda index: np.hstack([render_left(index), VIEWS[1]]))
    with camera, create_stream(camera.url) as stream:
        first_result = next(stream)
        first_view = first_result.frame.first.copy()
        time.sleep(1.5)
        request_time = time.monotonic()
        result = next(stream)
        assert result.captured_at > request_time - 1
        assert stream.status.skipped > 0
        assert result.frame.index > first_result.frame.index + 1
    np.testing.assert_array_equal(first_result.frame.first, first_view)


def test_login_error_hides_password(capfd):
    with NetworkCamera(render_left) as camera, pytest.raises(DdeError, match="login") as error_info:
        next(create_stream(camera.url.replace("s3cret", "s3cretx")))
    assert "s3cret" not in f"{error_info.value} {capfd.readouterr()}"


def test_videos_of_different_rates_are_paired_by_time(tmp_path):
    paths = [tmp_path / "left.mkv", tmp_path / "right.mkv"]
    write_video(paths[0], map(render_left, range(20)), 20)
    write_video(paths[1], map(render_right, range(0, 20, 2)), 10)
    with create_stream(paths, max_skew=0.01) as stream:
        frames = [result.frame for result in stream]
    assert frames
    assert all(decode_frame_index(frame.first) == decode_frame_index(frame.second) for frame in frames)
    assert stream.status.unpaired >= 9
    with pytest.raises(DdeError, match="20 and 10 frames/s"):
        VideoFileSource(paths)


def test_stream_reads_and_closes_custom_source():
    stream, observed_indices = create_stream(source := SyntheticSource()), []

    def observe_match(match, frame, _pair):
        observed_indices.append(frame.index)
        return match()

    stream.match_hook = observe_match
    assert [result.frame.index for result in stream] == observed_indices == [0, 1, 2]
    assert source.is_closed


def test_later_frames_do_not_overwrite_results():
    results, snapshots = [], []
    for result in create_stream(SyntheticSource()):
        results.append([result.disparity, result.confidence, result.image, result.frame.first, result.frame.second])
        snapshots.append([array.copy() for array in results[-1]])
    assert not np.array_equal(snapshots[0][0], snapshots[-1][0])
    np.testing.assert_equal(results, snapshots)


def test_min_depth_sets_disparity_range():
    calibration = Calibration(size=SIZE, focal_px=500, centre_px=(160, 120), baseline=0.1)
    assert [compute_max_disparity(calibration, depth) for depth in (0.4, 0.41, 100)] == [144, 128, 16]
    with pytest.raises(DdeError, match=r"Use 0\.05 m or more"):
        compute_max_disparity(calibration, 0.01)
