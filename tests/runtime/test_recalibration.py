"""Online recalibration in `Stream`."""

import threading
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from footage import Footage, add_noise, generate_rig_pair, rotate_camera, shift_image

from densedisp_edge import Calibration, DdeError, Stream
from densedisp_edge.calib.health.reference import get_reference_path
from densedisp_edge.data.images import list_files, read_pair
from servers import wait_until
from streams import NetworkCamera

VIEWS, RIG = generate_rig_pair()
KNOCK, ONSET = (0.5, -0.6, 0.6), 5


def run(footage, calibration=RIG, **options):
    return list(Stream(footage, "fast", calibration=calibration, max_disparity=64, backend="cpu", **options))


def create_knock(degrees, onset=ONSET, frame_count=24, end=None, view=1, views=VIEWS, calibration=RIG):
    rotated = rotate_camera(views[view], calibration, view, degrees)
    return Footage(
        lambda v, index: rotated if v == view and onset <= index < (end or frame_count) else views[v], frame_count
    )


def compute_error(result, expected):
    assert result.valid.mean() > 0.8 * expected.valid.mean()
    return abs(np.nanmedian(result.trusted_disparity - expected.trusted_disparity))


@pytest.mark.parametrize("degrees", [(0, 1, 0), (0, -0.3, 0), (0.3, 0, 0), (0, 0, 1), KNOCK, (0, 4.8, 0)])
def test_knock_withdraws_depth_and_is_corrected(degrees, caplog):
    results = run(create_knock(degrees))
    assert {result.health.state for result in results[:ONSET]} == {"good"}
    assert not results[ONSET + 1].valid.any()
    assert "swapped" not in {result.health.state for result in results}
    assert all(compute_error(result, results[0]) < 0.5 for result in results[ONSET + 1 :] if result.valid.any())
    assert results[-1].health.state == "good"
    assert compute_error(results[-1], results[0]) < 0.3
    np.testing.assert_allclose(results[-1].health.correction_deg, np.negative(degrees), atol=0.06)
    np.testing.assert_array_equal(results[-1].intrinsics, RIG.intrinsics)
    assert "Corrected the rig's rotation" in caplog.text


def test_knock_of_left_camera_restores_its_view():
    results = run(create_knock(KNOCK, view=0))
    assert compute_error(results[-1], results[0]) < 0.3
    np.testing.assert_allclose(results[-1].health.correction_deg, KNOCK, atol=0.06)


def test_knock_between_runs_is_corrected_from_stored_reference():
    [*_, expected] = run(create_knock(KNOCK, onset=99, frame_count=5))
    stored = get_reference_path(RIG).read_bytes()
    results = run(create_knock((0, -1, 0), onset=0))
    assert not results[0].valid.any()
    assert compute_error(results[-1], expected) < 0.3
    assert get_reference_path(RIG).read_bytes() == stored


def test_knock_without_reference_keeps_only_depth_within_ten_percent(state_directory):
    results = run(create_knock((0.4, 0.1, 0), onset=0, frame_count=12))
    assert not state_directory.exists()  # a reference from now would make the wrong yaw permanent
    [expected] = run(create_knock(KNOCK, onset=99, frame_count=1))
    health = results[-1].health
    assert (health.state, health.correction_deg[1]) == ("drifted", pytest.approx(0, abs=0.001))
    assert "no reference verifies" in health.message
    assert 0.02 < results[-1].valid.mean() < 0.9 * expected.valid.mean()
    assert np.mean(np.abs(results[-1].depth / expected.depth - 1) > 0.1) < 0.002


def test_reference_from_knocked_run_does_not_turn_good_rig(caplog):
    run(create_knock((0, 0.5, 0), onset=0, frame_count=5))
    health = run(create_knock(KNOCK, onset=99, frame_count=12))[-1].health
    assert (health.state, health.correction_deg[1]) == ("drifted", pytest.approx(0, abs=0.001))
    assert health.yaw_uncertainty_px == pytest.approx(np.radians(0.5) * RIG.focal_px, rel=0.2)
    assert str(get_reference_path(RIG)) in caplog.text


def test_yaw_too_uncertain_to_correct_limits_depth(state_directory):
    rig = replace(RIG, origin={"yaw_reference_deg": "0", "yaw_reference_deviation_deg": "0.1"})
    health = run(create_knock((0, 0.45, 0), onset=0, frame_count=8), rig)[-1].health
    assert (health.state, health.correction_deg) == ("drifted", (0, 0, 0))
    assert health.yaw_uncertainty_px > np.radians(0.45) * RIG.focal_px
    assert not state_directory.exists()


def test_frame_size_may_change():
    def render(view, index):
        return cv2.resize(VIEWS[view], (240, 180), interpolation=cv2.INTER_AREA) if index % 4 > 1 else VIEWS[view]

    assert [result.calibration.focal_px for result in run(Footage(render, 6))] == [360, 360, 180, 180, 360, 360]


def test_unchecked_stream_keeps_depth():
    result = run(create_knock((0, 1, 0), onset=1, frame_count=3), check_health=False)[-1]
    assert (result.health.state, result.valid.any()) == ("unknown", True)


def test_disabled_recalibration_only_withdraws_depth():
    results = run(create_knock((0, 1, 0), frame_count=18, end=16), recalibrate=False)
    assert [bool(result.valid.any()) for result in results] == [True] * ONSET + [False] * 11 + [True] * 2
    assert not any(results[-1].health.correction_deg)


def test_vibration_withdraws_single_frames_without_correction():
    rights = [shift_image(VIEWS[1], 0, offset) for offset in (0, 0, 0, 3, -3, 2, -4, 3, -2, 4, 0, 0)]
    results = run(Footage(lambda view, index: rights[index] if view else VIEWS[0], len(rights)))
    assert [bool(result.valid.any()) for result in results] == [True] * 3 + [False] * 7 + [True] * 2
    assert not any(results[-1].health.correction_deg)


def test_change_of_focal_length_is_not_corrected():
    zoomed = cv2.warpAffine(VIEWS[1], cv2.getRotationMatrix2D((240, 0), 0, 1.05), RIG.size)
    results = run(Footage(lambda view, index: zoomed if view and index >= ONSET else VIEWS[view], 16))
    assert not any(result.valid.any() for result in results[ONSET:])
    assert "dde calibrate" in results[-1].health.message


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 2}', b'{"version": 1, "samples": [{"yaw": NaN}]}'])
def test_damaged_reference_is_replaced(content, caplog):
    (path := get_reference_path(RIG)).parent.mkdir(parents=True)
    path.write_bytes(content)
    assert run(Footage(lambda view, _: VIEWS[view], 2))[-1].health.state == "good"
    assert "Cannot read the yaw reference" in caplog.text
    assert path.read_bytes() != content


def test_unwritable_state_directory_gives_one_warning(state_directory, caplog):
    state_directory.touch()
    assert run(Footage(lambda view, _: VIEWS[view], 4))[-1].valid.any()
    assert caplog.text.count("Set DDE_STATE") == 1


def test_reference_is_shared_by_both_orders_of_the_sources():
    assert (
        get_reference_path(RIG) == get_reference_path(RIG.reversed()) != get_reference_path(replace(RIG, baseline=0.2))
    )


def test_kitti_false_yaw_is_not_corrected(real_data):
    directories = [real_data / "kitti2012/training" / name for name in ("image_0", "image_1")]
    pairs = [
        [view[:370, :1224] for view in read_pair(*paths)] for paths in zip(*map(list_files, directories), strict=True)
    ]
    rig = Calibration(size=(1224, 370), focal_px=720, centre_px=(609, 180), baseline=0.54)
    healths = [result.health for result in run(Footage(lambda view, index: pairs[index][view], len(pairs), 0), rig)]
    assert {(health.state, health.correction_deg, health.yaw_uncertainty_px) for health in healths} == {
        ("good", (0, 0, 0), 0)
    }


def test_raw_euroc_rig_is_corrected_in_reversed_order(real_data):
    directory = real_data / "sequences/euroc"
    views = read_pair(*(list_files(directory / f"mav0/cam{index}/data")[0] for index in (1, 0)))
    rig = Calibration.load(directory).reversed()
    results = run(create_knock(KNOCK, view=0, views=views, calibration=rig), rig)
    assert not results[ONSET].valid.any()
    assert compute_error(results[-1], results[0]) < 0.3


def test_live_camera_is_corrected():
    is_knocked, results = threading.Event(), []
    get_frame = cache(
        lambda knocked: np.hstack([VIEWS[0], rotate_camera(VIEWS[1], RIG, 1, KNOCK) if knocked else VIEWS[1]])
    )
    camera = NetworkCamera(lambda index: add_noise(get_frame(is_knocked.is_set()), index))
    with camera, Stream(camera.url, "fast", calibration=RIG, max_disparity=64, backend="cpu") as stream:
        (reader := threading.Thread(target=results.extend, args=(stream,))).start()
        wait_until(lambda: len(results) > ONSET)
        is_knocked.set()
        wait_until(lambda: any(results[-1].health.correction_deg) and results[-1].health.state == "good")
    reader.join()
    assert compute_error(results[-1], results[0]) < 0.5


def test_camera_mode_of_another_size_needs_confirmation():
    half_views = [cv2.resize(view, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for view in VIEWS]
    options = {"calibration": RIG, "max_disparity": 32, "backend": "cpu"}
    with NetworkCamera(lambda _: np.hstack(half_views)) as camera:
        with pytest.raises(DdeError, match=r"240x180 but the calibration is for 480x360.*--rescale-calib"):
            next(Stream(camera.url, "fast", **options))
        with Stream(camera.url, "fast", rescale_calibration=True, **options) as stream:
            assert next(stream).calibration.focal_px == RIG.focal_px / 2


def test_misaligned_frames_of_another_size_are_not_corrected():
    cropped = [VIEWS[0][90:270, 120:360], VIEWS[1][94:274, 120:360]]
    assert not any(result.valid.any() for result in run(Footage(lambda view, _: cropped[view], 10)))
