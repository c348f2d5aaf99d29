"""Objects that were used before a real fork()."""

import multiprocessing
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

from densedisp_edge import Calibration, DdeError, Result, Stereo, Stream, mrf
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.sources.files import VideoFileSource
from streams import write_video

SIZE = (320, 240)
VIEWS = generate_check_pair(SIZE)
TIMEOUT_SECONDS = 60

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")


def run_in_child(function):
    """Return the result of `function` in a forked process, or the exception that it raised."""

    def send_result():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=send_result)
    child.start()
    try:
        assert receiver.poll(TIMEOUT_SECONDS), "the child process hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@contextmanager
def call_repeatedly(function):
    stop_event = threading.Event()

    def run_loop():
        while not stop_event.is_set():
            function()

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@pytest.fixture(scope="module")
def stereo():
    calibration = Calibration(size=SIZE, focal_px=300, centre_px=(160, 120), baseline=0.1)
    return Stereo(max_disparity=64, calibration=calibration, backend="cpu", threads=2)


def test_used_stereo_works_after_fork(stereo):
    expected = stereo(*VIEWS).depth
    np.testing.assert_array_equal(run_in_child(lambda: stereo(*VIEWS).depth), expected)
    np.testing.assert_array_equal(stereo(*VIEWS).depth, expected)


def test_fork_during_stereo_call(stereo):
    expected = stereo(*VIEWS).depth
    other_pairs = [[view[::-1] for view in VIEWS]] * 3 + [generate_check_pair((160, 120))]
    with call_repeatedly(lambda: [stereo(*pair).depth for pair in other_pairs]):
        for _ in range(10):
            np.testing.assert_array_equal(run_in_child(lambda: stereo(*VIEWS).depth), expected)


def test_fork_during_cached_property(stereo):
    entered, released = threading.Event(), threading.Event()

    class BlockingCalibration:
        def depth(self, _):
            entered.set()
            released.wait()

    result = stereo(*VIEWS)
    blocked = Result(result.disparity, result.confidence, result.image, BlockingCalibration())
    threading.Thread(target=lambda: blocked.depth).start()
    entered.wait()
    try:
        depth = run_in_child(lambda: result.depth)
    finally:
        released.set()
    np.testing.assert_array_equal(depth, result.depth)


def test_fork_during_compilation():
    unary, acquired = np.random.default_rng(0).random((64, 64, 16), np.float32), threading.Event()

    def hold_compiler_lock():
        with global_compiler_lock:
            acquired.set()
            threading.Event().wait(0.5)

    def solve():
        with global_compiler_lock:  # as for a kernel that is not loaded yet
            pass
        return mrf.solve(unary, 1 - np.eye(16), iterations=2, threads=2).labels

    expected = solve()
    threading.Thread(target=hold_compiler_lock).start()
    acquired.wait()
    np.testing.assert_array_equal(run_in_child(solve), expected)


def test_started_stream_raises_after_fork(tmp_path):
    write_video(tmp_path / "both.mkv", [np.hstack(VIEWS)] * 4)
    with Stream(VideoFileSource([tmp_path / "both.mkv"]), max_disparity=64, backend="cpu", threads=2) as stream:
        stream.stereo(*VIEWS)
        assert run_in_child(lambda: len(list(stream))) == 4
        next(stream)
        error = run_in_child(lambda: len(list(stream)))
        assert isinstance(error, DdeError)
        assert "Create the Stream in the child" in str(error)
        assert len(list(stream)) == 3
