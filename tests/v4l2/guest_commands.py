"""The commands, on two cameras that see a wall at a known depth."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from densedisp_edge import Calibration, DdeError
from densedisp_edge.cli import app
from densedisp_edge.data.images import read_raw_image

SIZE = (192, 96)
HDMI_TIMINGS = "index=3"  # 1280x720p24, the lowest standard rate; both nodes transfer only SIZE of each frame
DISPARITY, FOCAL_PX, BASELINE_M = 20, 300, 0.1
RIG = Calibration(size=SIZE, focal_px=FOCAL_PX, centre_px=(96, 48), baseline=BASELINE_M)
RUN_OPTIONS = ["--calib", "rig.yaml", "--model", "fast", "--max-disparity", "32", "--backend", "cpu", "--save", "depth"]
# SciPy is hidden as in the base install: Numba would import it, which is slow under emulation.
MAIN_SCRIPT = "import sys; sys.modules['scipy'] = None; from densedisp_edge.cli import main; main()"
TIMEOUT_SECONDS = 300


def render_views():
    """Return the left and right views of a textured wall, with 12 bits in the low bits of uint16."""
    texture = np.random.default_rng(0).integers(0, 2**12, (SIZE[1] // 3, SIZE[0] // 3), np.uint16)
    left = texture.repeat(3, 0).repeat(3, 1)
    return left, np.roll(left, -DISPARITY, 1)


def is_open_in(process, path):
    return any(str(link.resolve()) == path for link in Path(f"/proc/{process.pid}/fd").iterdir())


def invoke_dde(arguments):
    """Run a command in this process, as starting an interpreter takes many seconds under emulation."""
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@contextmanager
def loop_image(camera, image, directory):
    """Make `camera` capture `image` as Y16, by looping its output node back to its HDMI input."""
    camera.run_v4l2_ctl("--set-input", "1")
    camera.run_v4l2_ctl("--set-dv-bt-timings", HDMI_TIMINGS)
    camera.set_controls(loop_video=1, osd_text_mode=2, enable_capture_scaler=0, enable_capture_composing=0)
    camera.set_controls(percentage_of_dropped_buffers=70)  # HDMI has no rate that is low enough for emulation
    camera.set_controls(enable_output_scaler=0, enable_output_cropping=0, node="vid-out")
    output_format = "width={},height={},pixelformat=Y16 ".format(*SIZE)
    camera.run_v4l2_ctl("--set-dv-bt-timings", HDMI_TIMINGS, "--set-fmt-video-out", output_format, node="vid-out")
    image.astype("<u2").tofile(frame_path := directory / f"{camera.name}.raw")
    # The driver repeats the last buffer, so the writer can sleep between buffers.
    streaming = ["--stream-out-mmap", "--stream-from", frame_path, "--stream-loop", "--stream-sleep=1"]
    command = ["v4l2-ctl", "--device", camera.get_path("vid-out"), *streaming]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as writer:
        try:
            assert writer.stderr.read(1) == b">"  # printed for each buffer once streaming has started
            yield
        finally:
            writer.kill()


def test_cameras_are_listed_and_named_by_port(vivid):
    vivid.left.create_port_link()
    assert invoke_dde(f"camera add left {vivid.left.get_path()}") == f"left is {vivid.left.port_path}\n"
    assert "may change at a reboot" in invoke_dde(f"camera add right {vivid.right.get_path()}")
    for node in ("meta-cap", "vid-out"):
        with pytest.raises(DdeError, match=f"not a video capture node.*{vivid.left.get_path()}"):
            invoke_dde(f"camera add other {vivid.left.get_path(node)}")
    listing = invoke_dde("camera list")
    assert all(text in listing for text in (f"{vivid.right.get_path()} (vivid-001-vid-cap)", "left", "right"))
    assert not any(text in listing for text in ("meta-cap", "vid-out", "other"))


def test_12_bit_cameras_give_depth_across_disconnect(vivid, exit_stack, tmp_path):
    for name, camera in {"left": vivid.left, "right": vivid.right}.items():
        camera.create_port_link()
        invoke_dde(f"camera add {name} {camera.get_path()}")
    left_image, right_image = render_views()
    exit_stack.enter_context(loop_image(vivid.left, left_image, tmp_path))
    right_loop = exit_stack.enter_context(ExitStack())
    right_loop.enter_context(loop_image(vivid.right, right_image, tmp_path))
    RIG.save(tmp_path / "rig.yaml")
    arguments = ["run", "--camera", "left,right", "--pixel-format", "Y16", "--max-skew", "400ms", *RUN_OPTIONS]
    command = [sys.executable, "-X", "faulthandler", "-c", MAIN_SCRIPT, *arguments]
    with (log_path := tmp_path / "stderr.txt").open("w") as log:
        process = exit_stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=log))
    exit_stack.callback(process.kill)

    def wait_until(condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                process.send_signal(signal.SIGABRT)  # faulthandler logs the stack of each thread
                process.wait()
            assert process.poll() is None, log_path.read_text()
            time.sleep(0.3)

    def list_depth_files():
        return sorted(tmp_path.glob("dde-out/[0-9]*.png"))

    def check_new_depth():
        expected_count = len(list_depth_files()) + 2
        wait_until(lambda: len(list_depth_files()) >= expected_count)
        depth_mm = read_raw_image(list_depth_files()[-1])
        assert np.median(depth_mm) == pytest.approx(1000 * FOCAL_PX * BASELINE_M / DISPARITY, rel=0.02)

    check_new_depth()
    vivid.right.port_path.unlink()
    with Path(vivid.right.get_path()).open("rb"):  # vivid reconnects when its last descriptor is closed
        vivid.right.set_controls(disconnect=1)
        right_loop.close()
        wait_until(lambda: "Camera right has stalled or is unplugged" in log_path.read_text())
        wait_until(lambda: not is_open_in(process, vivid.right.get_path()))
    right_loop.enter_context(loop_image(vivid.right, right_image, tmp_path))
    vivid.right.create_port_link()
    wait_until(lambda: "Camera right is back" in log_path.read_text())
    check_new_depth()
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 0, log_path.read_text()
