"""Frozen and unsynchronized sources."""

import threading
from dataclasses import replace
from itertools import groupby, islice

import av
import cv2
import numpy as np
import pytest
from footage import Footage, add_noise, generate_rig_pair, paste_box, render_layers, shift_image, sway

from densedisp_edge import Stream
from densedisp_edge.runtime import stream as stream_module
from densedisp_edge.runtime.sequence_monitor import SequenceMonitor
from densedisp_edge.runtime.sources.files import VideoFileSource
from streams import NetworkCamera, write_video

VIEWS, RIG = generate_rig_pair()
ONSET = 8


def render_static(view, _index):
    return VIEWS[view]


def render_sway(view, index):
    return shift_image(VIEWS[view], *sway(index))


def render_box(view, index):
    return paste_box(VIEWS[view], 150 + 5 * index, 72, 50 * view)  # 3% of the image


def render_large_box(view, index):
    return paste_box(VIEWS[view] // 4, 20 * index - 300, 300, 60 * view)


def render_translation(view, index):
    return render_layers(VIEWS[0], (10, 35, 20, 50), view + 2 * np.sin(index / 6))


def render_approach(view, index):
    scale = 1 / (1 - index / 70)
    matrix = cv2.getRotationMatrix2D((200, 180), 0, scale) - [[0, 0, 20 * scale * view], [0, 0, 0]]
    return cv2.warpAffine(VIEWS[0], matrix, RIG.size, borderMode=cv2.BORDER_REFLECT)


def monitor(source):
    frames = list(source)
    sequence_monitor = SequenceMonitor(frames[0], is_corrective=True)
    return [sequence_monitor.update(frame) for frame in frames]


def freeze(render, noise, frozen_views):
    live = Footage(render, noise=noise)
    return Footage(
        lambda view, index: live.render_pair(min(index, ONSET) if view in frozen_views else index)[view], 16, 0
    )


@pytest.mark.parametrize(
    ("render", "noise", "frozen_views"),
    [
        (render_static, 2, (0, 1)),
        (render_sway, 2, (0, 1)),
        (render_static, 2, (1,)),
        (render_box, 0, (0,)),
        (render_box, 0, (1,)),
    ],
)
def test_frozen_camera_is_detected(render, noise, frozen_views):
    states = [context.health.state for context in monitor(freeze(render, noise, frozen_views))]
    assert set(states[: ONSET + 1]) == {"unknown"}
    assert set(states[ONSET + 3 :]) == {"frozen"}


@pytest.mark.parametrize("noise", [0, 2])
@pytest.mark.parametrize(
    "render", [render_static, render_sway, render_box, render_large_box, render_translation, render_approach]
)
def test_good_footage_has_no_fault(render, noise):
    contexts = monitor(Footage(render, 40, noise))
    assert {(context.health.state, context.health.offset_frames) for context in contexts} == {("unknown", 0)}


def test_compressed_rig_that_stops_is_not_frozen(tmp_path):
    with av.open(tmp_path / "both.mp4", "w") as container:
        video = container.add_stream("libx264", 30, width=2 * RIG.size[0], height=RIG.size[1])
        for frame in Footage(lambda view, index: render_sway(view, min(index, ONSET)), 30):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.hstack([frame.first, frame.second]), "bgr24")))
        container.mux(video.encode())
    assert {context.health.state for context in monitor(VideoFileSource([tmp_path / "both.mp4"]))} == {"unknown"}


@pytest.mark.parametrize("render", [render_sway, render_translation])
@pytest.mark.parametrize("offset", [1, -3, 6])
def test_time_offset_is_removed(render, offset):
    footage = Footage(lambda view, index: render(view, index - view * offset), 40, 0)
    contexts = [context for context in monitor(footage) if context]
    indices = [context.frame.index for context in contexts]
    assert indices == sorted(set(indices))
    for context in contexts[-10:]:
        assert (context.health.state, context.health.offset_frames) == ("unknown", offset)
        np.testing.assert_array_equal(context.frame.first, render(0, context.frame.index))
        np.testing.assert_array_equal(context.frame.second, render(1, context.frame.index))


@pytest.mark.parametrize(("offset", "knocked_view"), [(0, 0), (0, 1), (2, 0), (2, 1)])
def test_knocks_in_motion_do_not_change_offset(offset, knocked_view):
    def render(view, index):
        is_knocked = view == knocked_view and 26 <= index < 33
        return shift_image(render_sway(view, index - view * offset), 9 * is_knocked, 5 * is_knocked)

    assert {context.health.offset_frames for context in monitor(Footage(render, 60, 0))[24:]} == {offset}


def test_offset_is_found_without_frame_indices():
    frames = [replace(frame, index=0) for frame in Footage(lambda view, index: render_sway(view, index - view), 20)]
    assert monitor(frames)[-1].health.offset_frames == 1


def test_half_frame_offset_withdraws_depth_only_in_fast_motion():
    contexts = monitor(Footage(lambda view, index: render_sway(view, min(index - view / 2, 42)), 46))
    assert [contexts[index].health.state for index in (40, 45)] == ["unsynchronized", "unknown"]


@pytest.mark.parametrize("recalibrate", [True, False])
def test_videos_one_frame_apart_give_no_wrong_depth(tmp_path, caplog, recalibrate):
    paths = [tmp_path / "left.mkv", tmp_path / "right.mkv"]
    for view, path in enumerate(paths):
        write_video(path, (render_sway(view, index - view) for index in range(20)))
    stream = Stream(
        VideoFileSource(paths), "fast", calibration=RIG, max_disparity=64, backend="cpu", recalibrate=recalibrate
    )
    [result, *_] = stream
    assert result.frame.index == 0
    assert "The second source lags the other by 1 frame" in caplog.text
    assert result.health.state == ("good" if recalibrate else "unsynchronized")
    expected = stream.stereo(*(render_sway(view, result.frame.index) for view in range(2)))
    np.testing.assert_array_equal(result.depth, expected.depth if recalibrate else np.nan)


def test_frozen_network_camera_is_reported_and_reopened(monkeypatch):
    monkeypatch.setattr(stream_module, "RESTART_INTERVAL_SECONDS", 0.3)
    frame, frozen_connections = np.hstack(VIEWS), []

    def render(index):  # the server has a thread for each connection
        return frame if threading.current_thread() in frozen_connections else add_noise(frame, index, 6)

    states = []
    with NetworkCamera(render) as camera, Stream(camera.url, "fast", max_disparity=64, backend="cpu") as stream:
        for result in islice(stream, 200):
            states.append(result.health.state)
            assert result.valid.any() == (states[-1] == "good")
            if len(states) == ONSET:
                frozen_connections += threading.enumerate()
            if "frozen" in states and states[-1] == "good":
                break
    assert [state for state, _ in groupby(states)] == ["good", "frozen", "good"]
