"""`dde run` on videos and live cameras."""

import re
import resource
import signal
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from densedisp_edge import Calibration
from densedisp_edge.data.images import list_files, read_raw_image, write_image
from densedisp_edge.runtime.backends.parity import generate_check_pair
from servers import wait_until
from streams import NetworkCamera, count_video_frames, write_video

SIZE = (320, 240)
LEFT = generate_check_pair(SIZE)[0]
RIGHT = np.roll(LEFT, -20, 1)  # a wall at 1.5 m
BROWSER_TIMEOUT = {"timeout": 30_000}


@pytest.fixture(autouse=True)
def calibration_file(tmp_path):
    Calibration(size=SIZE, focal_px=300, centre_px=(160, 120), baseline=0.1).save(tmp_path / "rig.yaml")


def test_videos_lose_no_frames_and_replay_as_cameras(dde, tmp_path):
    write_video(tmp_path / "left.mkv", [LEFT] * 12)
    write_video(tmp_path / "right.mkv", [RIGHT] * 12)
    command = "run left.mkv right.mkv --calib rig.yaml --save depth,video,raw --model fast"
    dde(command, without=("torch",))
    depths = [read_raw_image(path) for path in list_files(tmp_path / "dde-out")]
    assert len(depths) == count_video_frames(tmp_path / "dde-out/video.mp4") == 12
    assert np.median(depths[-1]) == pytest.approx(1500, rel=0.01)
    np.testing.assert_array_equal(read_raw_image(tmp_path / "dde-out/raw/right/000011.png"), RIGHT)
    assert "is an input" in dde("run --camera dde-out/raw --save raw --overwrite", fails=True)
    assert "rig good" in dde("run --camera dde-out/raw --save depth --out again --model fast")
    dde(f"{command} --overwrite --frames 3")
    assert len(list(tmp_path.glob("dde-out/**/*.png"))) == 9


def test_swapped_pair_is_reported_and_has_no_depth(start_dde, tmp_path):
    write_image(tmp_path / "both.png", np.hstack([RIGHT, LEFT]))
    assert "swapped" in start_dde("run both.png --calib rig.yaml").communicate()[1]
    assert not read_raw_image(tmp_path / "dde-out/both-depth.png").any()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_complete_files(start_dde, tmp_path, stop_signal):
    with NetworkCamera(lambda _: np.hstack([LEFT, RIGHT])) as camera:
        process = start_dde(f"run --camera {camera.url} --save video,raw")
        wait_until((tmp_path / "dde-out/raw/right/000003.png").exists)
        process.send_signal(stop_signal)
        _, errors = process.communicate()
    assert process.returncode == 0
    assert "dde calibrate" in errors
    recorded_count = len((tmp_path / "dde-out/raw/times.csv").read_text().splitlines()) - 1
    assert len(list(tmp_path.glob("dde-out/raw/*/*"))) == 2 * recorded_count
    assert count_video_frames(tmp_path / "dde-out/video.mp4") >= recorded_count
    assert not list(tmp_path.glob("dde-out/.*"))


def test_write_error_leaves_no_partial_file(start_dde, tmp_path):
    with NetworkCamera(lambda _: np.hstack([LEFT, RIGHT])) as camera:
        process = start_dde(f"run --camera {camera.url} --calib rig.yaml --save disparity")
        wait_until(lambda: list(tmp_path.glob("dde-out/*.pfm")))
        psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        _, errors = process.communicate()
    assert process.returncode == 1
    assert re.fullmatch(r"Error: .*disparity\.pfm.*free space\.", errors.splitlines()[-1])
    assert len({path.stat().st_size for path in (tmp_path / "dde-out").iterdir()}) == 1


def test_live_page_shows_depth_and_stalled_camera(start_dde, browser):
    with NetworkCamera(lambda _: LEFT) as left, NetworkCamera(lambda _: RIGHT) as right:
        process = start_dde(f"run --camera {left.url},{right.url} --calib rig.yaml --view --view-port 0")
        url_message = process.stdout.readline()
        url = re.search(r"http://127\.0\.0\.1:\d+/", url_message)[0]
        assert "ssh -N -L" in url_message
        browser.goto(url)
        expect(browser.locator("#metrics")).to_contain_text(
            re.compile("Frame rate.*Latency.*Riggood"), **BROWSER_TIMEOUT
        )
        expect(browser.locator("#ticks")).to_contain_text("0.47 m", **BROWSER_TIMEOUT)
        browser.locator(".view").last.hover()
        expect(browser.locator("#pointer")).to_have_text(re.compile(r"1\.(49|5[01]) m"), **BROWSER_TIMEOUT)
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(urllib.request.Request(f"{url}frame", headers={"Host": "example.org"}))

        right.stop()
        expect(browser.locator("#warnings")).to_contain_text(re.compile("is stale.*has stalled"), **BROWSER_TIMEOUT)
        expect(browser.locator("#pointer")).to_be_empty()
        assert "s3cret" not in browser.content()
        right.start()
        expect(browser.locator("#warnings")).to_be_empty(**BROWSER_TIMEOUT)
        process.terminate()
        assert "s3cret" not in "".join(process.communicate())
        expect(browser.locator("#warnings")).to_contain_text("has ended", **BROWSER_TIMEOUT)
