"""`dde calibrate` on a rendered rig, from images of the target to metric depth."""

import os
import re
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from densedisp_edge import Calibration
from densedisp_edge.data.images import read_raw_image, write_image
from rendered_rig import BASELINE_M, SIZE, RenderedRig
from streams import NetworkCamera, write_video

WALL_DEPTH_M = 0.6
BROWSER_TIMEOUT = {"timeout": 60_000}


def open_live_page(browser, process):
    browser.goto(re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0])


def wait_for_outcome(browser, process):
    """Return the page's outcome, once the command has exited and a poll has failed."""
    assert "s3cret" not in "".join(process.communicate())
    browser.wait_for_event("requestfailed", **BROWSER_TIMEOUT)
    expect(browser.locator("#warnings")).to_be_empty()
    expect(browser.locator("#outcome")).to_be_visible()
    return browser.inner_text("#outcome")


def compute_wall_error(ply_path):
    """Return the median relative error of the points' distances along the normal of their fitted plane."""
    header, _, body = ply_path.read_bytes().partition(b"end_header\n")
    points = np.frombuffer(body, [("position", "<f4", 3), ("color", "u1", 3)])["position"].astype(float)
    assert f"element vertex {len(points)}\n".encode() in header
    assert len(points) > 60_000
    normal = np.linalg.lstsq(points, np.ones(len(points)), rcond=None)[0]
    return np.median(np.abs(points @ normal / np.linalg.norm(normal) / WALL_DEPTH_M - 1))


@pytest.mark.parametrize(("lens_model", "sources"), [("pinhole", "left right"), ("fisheye", "right left")])
def test_calibrate_images_gives_depth_within_one_percent(dde, tmp_path, browser, lens_model, sources):
    rig = RenderedRig(lens_model)
    for index, (left, right) in enumerate(rig.render_targets(12)):
        write_image(tmp_path / f"left/{index}.png", left)
        write_image(tmp_path / f"right/{index}.png", right)
    for name, image in zip(("left.png", "right.png"), rig.render_wall(WALL_DEPTH_M), strict=True):
        write_image(tmp_path / name, image)
    (tmp_path / "left/3.png").unlink()
    (tmp_path / "right/<b>5.png").write_text("")
    (tmp_path / "left/<b>5.png").write_text("")
    output = dde(f"calibrate {sources} --board 9x6 --square 3cm", without=("torch", "matplotlib"))
    assert ("swapped" in output) == (sources == "right left")
    assert f"{lens_model}, 480x360" in output
    assert "Dropped right/3.png: it has no partner" in output
    assert Calibration.load(tmp_path / "rig.yaml").baseline == pytest.approx(BASELINE_M, rel=0.005)
    browser.goto((tmp_path / "rig-report.html").as_uri())
    assert re.match(r"Verdict: (good|fair)\s.*Row error.* at 1 m.* at 3 m.* at 10 m", browser.inner_text("body"), re.S)
    assert "<b>5.png is not an image" in browser.inner_text("#dropped")
    assert browser.evaluate("[...document.images].map(image => image.naturalWidth)") == [960, 960]

    first, second = sources.split()
    dde(f"run {first}.png {second}.png --calib rig.yaml --save depth,points --min-depth 40cm")
    assert compute_wall_error(tmp_path / f"dde-out/{first}-points.ply") < 0.01
    depth_mm = read_raw_image(tmp_path / f"dde-out/{first}-depth.png")
    assert depth_mm[180, 240] == pytest.approx(1000 * WALL_DEPTH_M, rel=0.01)


def test_calibrate_side_by_side_video_writes_ros_files(dde, tmp_path):
    write_video(tmp_path / "targets.mkv", map(np.hstack, RenderedRig("pinhole").render_targets(14)))
    command = "calibrate targets.mkv --square 30mm --format ros --lens pinhole"
    dde(command)
    calibration = Calibration.load(tmp_path / "rig/right.yaml", tmp_path / "rig/left.yaml")
    assert calibration.baseline == pytest.approx(BASELINE_M, rel=0.01)
    assert (tmp_path / "rig/report.html").is_file()
    assert "--overwrite" in dde(command, fails=True)


def test_calibrate_saves_views_of_rejected_capture(dde, tmp_path):
    write_video(tmp_path / "short.mkv", [np.hstack(next(RenderedRig("pinhole").render_targets(1)))] * 10, 10)
    assert "views are saved in rig-views" in dde("calibrate --camera short.mkv --square 30mm", fails=True)
    assert len(list(tmp_path.glob("rig-views-*/*/*.png"))) == 2


def test_live_page_names_right_board_and_shows_error(start_dde, browser):
    image = np.hstack(next(RenderedRig("pinhole").render_targets(1)))
    with NetworkCamera(lambda _: image) as camera:
        process = start_dde(f"calibrate --camera {camera.url} --board 10x7 --square 30mm --view --view-port 0")
        open_live_page(browser, process)
        expect(browser.locator("#warnings")).to_contain_text("Use --board 9x6", **BROWSER_TIMEOUT)
        expect(browser.locator("#metrics")).to_contain_text("0 of 25")
        expect(browser.locator("#legend li")).to_have_count(3)
        camera.sending.clear()
        expect(browser.locator("#warnings")).to_contain_text(re.compile("is stale.*has stalled"), **BROWSER_TIMEOUT)
        assert "s3cret" not in browser.content()
        camera.sending.set()
        process.send_signal(signal.SIGINT)
        assert re.match(r"The calibration failed.*Use --board 9x6", wait_for_outcome(browser, process), re.S)
    assert process.returncode == 1


def test_poor_capture_replaces_nothing_and_can_be_forced(dde, start_dde, tmp_path, browser):
    y, x = np.indices(SIZE[::-1], np.float32)
    images = [  # no lens model fits this distortion of the second image, whichever views are accepted
        np.hstack([left, cv2.remap(right, x, y + 1.7 * np.sin(x / 18), cv2.INTER_LINEAR)])
        for left, right in RenderedRig("pinhole").render_targets(18)
    ]
    stored_path = Path(os.environ["XDG_CONFIG_HOME"], "densedisp-edge/cameras/rigs/both.yaml")
    existing_paths = [tmp_path / "<i>.yaml", tmp_path / "<i>-report.html", stored_path]
    with NetworkCamera(lambda index: images[index // 6 % len(images)]) as camera:
        dde(f"camera add both {camera.url}")
        stored_path.parent.mkdir()
        for path in existing_paths:
            path.write_text("existing")
        options = "--square 30mm --lens pinhole"
        process = start_dde(
            f"calibrate --camera both {options} --views 10 --out <i>.yaml --overwrite --view --view-port 0"
        )
        open_live_page(browser, process)
        outcome = wait_for_outcome(browser, process)
    assert process.returncode == 1
    assert re.match(r"Verdict: poor.* at 10 m.*not stored.*row error.*<i>-report-rejected\.html", outcome, re.S)
    assert [path.read_text() for path in existing_paths] == ["existing"] * 3
    assert "Verdict: poor" in (tmp_path / "<i>-report-rejected.html").read_text()

    views_directory = re.search(r"<i>-views-[\d-]+", outcome)[0]
    assert re.search(r"Verdict: +poor", dde(f"calibrate {views_directory} {options} --force"))
    assert float(Calibration.load(tmp_path / "rig.yaml").origin["row_error"].split()[0]) > 0.6


def test_calibrate_stores_calibration_of_named_cameras(dde, start_dde, tmp_path, browser):
    rig = RenderedRig("pinhole")
    pairs = list(rig.render_targets(20))
    left, right = (
        NetworkCamera(lambda frame_index, camera_index=index: pairs[frame_index // 10 % len(pairs)][camera_index])
        for index in (0, 1)
    )
    with left, right:
        assert "dde camera add left" in dde("run --camera left,right", fails=True)
        outputs = [
            dde(f"camera add left {left.url}"),
            dde(f"camera add right {right.url}"),
            dde("camera list"),
        ]
        process = start_dde(
            "calibrate --camera left,right --square 30mm --views 10 --lens pinhole --view --view-port 0"
        )
        open_live_page(browser, process)
        outputs.append(wait_for_outcome(browser, process))
        assert process.returncode == 0
        assert re.match(r"Verdict: fair.*Wrote rig\.yaml.*under the cameras' names", outputs[-1], re.S)
        assert "stored calibration" in dde("calibrate --camera left,right --square 50mm --out other.yaml", fails=True)
        pairs[:] = [rig.render_wall(WALL_DEPTH_M)]
        outputs.append(dde("run --camera right,left --frames 2 --save points,raw"))
        assert compute_wall_error(next((tmp_path / "dde-out").glob("*.ply"))) < 0.01
        dde(f"camera add left {left.url}2 --overwrite")
        assert "calibration" in dde("run --camera left,right --save depth", fails=True)
    dde("run dde-out/raw --save points --out replay")
    assert compute_wall_error(tmp_path / "replay/000000-points.ply") < 0.01
    outputs += [path.read_text("latin-1") for path in tmp_path.rglob("*.*")]
    assert not any("s3cret" in output for output in outputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data/left data/right", "--square 25mm"),
        ("data/left data/right --square 25", "with its unit"),
        ("data/left data/right --square 25mm", "inner corners"),
        ("--square 25mm", "--camera left,right"),
        ("--print-board board.png", ".svg"),
        ("--print-board board.svg --square 10mm --marker 12mm", "--marker must be smaller than --square"),
    ],
)
def test_calibrate_rejects_bad_input(dde, tmp_path, pairs, arguments, message):
    assert message in dde(f"calibrate {arguments}", fails=True)
    assert not list(tmp_path.glob("*.*"))
