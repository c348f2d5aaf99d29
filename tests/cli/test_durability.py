"""Results survive signals, failed overwrites and concurrent commands. Processes and signals are real."""

import os
import pty
import resource
import shlex
import signal
import subprocess
import sys

import cv2
import numpy as np
import psutil
import pytest

from densedisp_edge.cli.output_lock import lock_output_directory, release_output_locks
from densedisp_edge.data.images import write_image
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.sources.recording import read_recording
from servers import wait_until
from streams import NetworkCamera, count_video_frames, write_video

FRAME = np.hstack(generate_check_pair((160, 120)))
FRAME_RATE = 20
RUN = "run --model fast --max-disparity 64 --backend cpu"


@pytest.fixture
def camera_url():
    with NetworkCamera(lambda _: FRAME, FRAME_RATE) as camera:
        yield camera.url


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "dde-out"


def count_recorded_frames(directory):
    times_file = directory / "raw/times.csv"
    return len(times_file.read_text().splitlines()[1:]) if times_file.exists() else 0


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_earlier_results(directory):
    (directory / "raw/left").mkdir(parents=True)
    for name in ("video.mp4", "000000-disparity.pfm", "999999-disparity.pfm", "raw/left/999999.png", "notes.txt"):
        (directory / name).write_text(f"earlier {name}")
    return read_files(directory)


def test_killed_run_leaves_playable_results_and_no_lock(dde, start_dde, camera_url, output_directory):
    command = f"{RUN} --camera {camera_url} --save video,raw"
    process = start_dde(command)
    wait_until(lambda: count_recorded_frames(output_directory) >= 2 * FRAME_RATE)
    assert "Another dde process is writing to dde-out" in dde(f"{command} --overwrite", fails=True)
    process.kill()
    process.wait()
    timestamps = [timestamp for timestamp, _ in read_recording(output_directory / "raw")]
    assert len(timestamps) >= 2 * FRAME_RATE
    video_rate = cv2.VideoCapture(str(output_directory / "video.mp4")).get(cv2.CAP_PROP_FPS)
    assert count_video_frames(output_directory / "video.mp4") >= len(timestamps) - video_rate
    dde(f"{command} --overwrite --frames 2")
    assert count_recorded_frames(output_directory) == 2
    assert sorted(path.name for path in output_directory.iterdir()) == ["raw", "video.mp4"]


def test_closed_terminal_ends_run_cleanly(tmp_path, isolated_user_directories, camera_url, output_directory):
    """The kernel sends SIGHUP to the session leader, and writes to the terminal then fail with EIO."""
    controller, terminal = pty.openpty()
    code = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); from densedisp_edge.cli import main; main()"
    command = [sys.executable, "-c", code, *shlex.split(f"{RUN} --camera {camera_url} --save video,raw --profile")]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **streams) as process:
        try:
            os.close(terminal)
            wait_until(lambda: count_recorded_frames(output_directory) >= 5)
            os.close(controller)
            process.send_signal(signal.SIGHUP)  # as a shell forwards it
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert count_video_frames(output_directory / "video.mp4") >= count_recorded_frames(output_directory)
    assert (output_directory / "report.html").exists()


def test_nohup_run_survives_hangup_and_closed_pipe(start_dde, camera_url, output_directory):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    process = start_dde(f"{RUN} --camera {camera_url} --save raw")
    signal.signal(signal.SIGHUP, previous_handler)
    process.stdout.close()
    process.stderr.close()
    wait_until(lambda: count_recorded_frames(output_directory))
    process.send_signal(signal.SIGHUP)
    expected_count = count_recorded_frames(output_directory) + FRAME_RATE
    wait_until(lambda: count_recorded_frames(output_directory) >= expected_count or process.poll() is not None)
    assert process.poll() is None
    process.terminate()
    assert process.wait() == 0


def test_video_write_error_keeps_earlier_frames(start_dde, camera_url, output_directory):
    process, video = start_dde(f"{RUN} --camera {camera_url} --save video"), output_directory / "video.mp4"
    frame_count = wait_until(lambda: video.exists() and video.stat().st_size > 5000 and count_video_frames(video))
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (video.stat().st_size + 100,) * 2)
    _, errors = process.communicate()
    assert process.returncode == 1
    assert errors.splitlines()[-1].startswith("Error: [Errno 27] File too large")
    assert count_video_frames(video) >= frame_count


@pytest.mark.parametrize("stop_signal", [signal.SIGHUP, signal.SIGKILL])
def test_interrupted_overwrite_keeps_earlier_results(dde, start_dde, tmp_path, output_directory, stop_signal):
    expected = write_earlier_results(output_directory)
    write_video(tmp_path / "both.mkv", [np.zeros_like(FRAME)] * 500)
    command = f"{RUN} both.mkv --save disparity,video,raw --overwrite"
    process = start_dde(command)
    wait_until(lambda: list(output_directory.glob("**/000003-disparity.pfm")))
    process.send_signal(stop_signal)
    assert process.wait() == (129 if stop_signal == signal.SIGHUP else -signal.SIGKILL)
    assert expected.items() < read_files(output_directory).items()

    dde(f"{command} --frames 1")
    new_names = {"video.mp4", "000000-disparity.pfm", "raw/times.csv", "raw/left/000000.png", "raw/right/000000.png"}
    assert read_files(output_directory).keys() == {"notes.txt", *new_names}
    assert count_video_frames(output_directory / "video.mp4") == 1
    assert not (output_directory / "dde-incomplete").exists()


def test_failed_overwrite_replaces_nothing(dde, tmp_path, pairs, output_directory):
    dde(f"{RUN} data/left data/right")
    expected = read_files(output_directory)
    write_image(pairs / "right/b.png", FRAME)
    dde(f"{RUN} data/left data/right --dense --overwrite", fails=True)
    assert expected.items() < read_files(output_directory).items()


def test_killed_live_overwrite_keeps_backup(dde, start_dde, camera_url, output_directory):
    expected = write_earlier_results(output_directory)
    del expected["notes.txt"]
    command = f"{RUN} --camera {camera_url} --save disparity,video,raw --overwrite"
    process = start_dde(command)
    wait_until(lambda: count_recorded_frames(output_directory))
    process.kill()
    process.wait()
    [backup_directory] = (output_directory / "dde-previous").iterdir()
    assert read_files(backup_directory) == expected
    assert not (output_directory / "999999-disparity.pfm").exists()
    dde(f"{command} --frames 1")
    assert not (output_directory / "dde-previous").exists()


def test_live_overwrite_restores_backup_if_nothing_is_saved(start_dde, camera_url, output_directory):
    expected = write_earlier_results(output_directory)
    (output_directory / "raw/right").symlink_to("unmounted")
    _, errors = start_dde(f"{RUN} --camera {camera_url} --save raw --overwrite").communicate()
    assert "raw/right" in errors.splitlines()[-1]
    assert read_files(output_directory) == expected


def test_concurrent_profile_is_rejected(dde, start_dde, tmp_path):
    command = "profile --model fast --size 64x48 --max-disparity 64 --backend cpu --out reports/a.html"
    process = start_dde(f"{command} --seconds 100")
    assert process.stdout.readline().startswith("Timing")
    assert "Another dde process" in dde(f"{command} --overwrite", fails=True)
    process.send_signal(signal.SIGINT)
    process.wait()
    assert not list(tmp_path.iterdir())


def test_search_into_locked_directory_is_rejected(dde, tmp_path):
    lock_output_directory(tmp_path / "dde-search")
    try:
        assert "Another dde process is writing to dde-search" in dde("search --overwrite", fails=True)
    finally:
        release_output_locks()
    assert not list(tmp_path.iterdir())
