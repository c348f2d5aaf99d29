"""Measure the live loop on two 640x480 network cameras at 30 frames/s: python benchmarks/live.py [--frames N]"""

import argparse
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import psutil

from densedisp_edge import Calibration, Stream
from densedisp_edge.calib.camera_model import StereoCameraModel
from densedisp_edge.calib.lens import Lens
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.pipeline import create_sink
from densedisp_edge.runtime.sinks.background import BackgroundSink
from densedisp_edge.runtime.sinks.base import SinkContext
from densedisp_edge.runtime.sinks.live_view import LiveViewSink

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from streams import NetworkCamera

SIZE, RATE = (640, 480), 30
LENS = Lens((520.0, 520.0), (319.5, 239.5), (-0.01, 0.0, 0.0, 0.0))
CALIBRATION = Calibration.from_camera_model(StereoCameraModel.from_pose(LENS, LENS, [0, 0, 0], [-0.1, 0, 0]), SIZE)
PHASES = (  # title, fraction of --frames, saved kinds
    ("Alone", 0.1, ()),
    ("Alone", 0.3, ()),
    ("With viewers", 0.2, ()),
    ("With a slow disk", 0.1, ("depth",)),
    ("Saving four kinds", 0.1, ("depth", "points", "video", "raw")),
    ("Alone", 0.2, ()),
)
SLOW_WRITE_SECONDS = 0.3


def serve_cameras(connection: Connection) -> None:
    """Send the URLs of two cameras over `connection`, and serve them until it closes."""
    with ExitStack() as stack:
        jpegs = [cv2.imencode(".jpg", view)[1].tobytes() for view in generate_check_pair(SIZE)]
        connection.send([stack.enter_context(NetworkCamera(lambda _, jpeg=jpeg: jpeg, RATE)).url for jpeg in jpegs])
        connection.recv()


def run_viewers(connection: Connection) -> None:
    """Simulate a client that polls as the page does, and a client that never reads its response."""
    os.nice(19)  # real viewers run on another machine
    port = connection.recv()
    while True:
        with socket.create_connection(("127.0.0.1", port)) as stalled_client:
            stalled_client.sendall(b"GET /frame HTTP/1.0\r\nHost: localhost\r\n\r\n")
            for _ in range(50):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/frame").read()
                time.sleep(0.05)


def measure_phase(stream: Stream, frame_count: int, view: LiveViewSink, writer: BackgroundSink) -> list[str]:
    """Return a table row. Latency counts from when the camera sent the frame, a multiple of its period."""
    list(islice(stream, RATE))
    latencies_ms, start_time = [], time.monotonic()
    for result in islice(stream, frame_count):
        assert result.depth.shape == SIZE[::-1]
        latencies_ms.append(1000 * (time.monotonic() - int(result.captured_at * RATE) / RATE))
        view.write(result)
        writer.write(result)
    rate, memory_mb = frame_count / (time.monotonic() - start_time), psutil.Process().memory_info().rss / 2**20
    percentiles = (f"{latency:.1f} ms" for latency in np.percentile(latencies_ms, [50, 99]))
    return [str(frame_count), f"{rate:.1f}", *percentiles, str(writer.queue.dropped_count), f"{memory_mb:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=10_000)
    total_frame_count = parser.parse_args().frames
    spawn_context = multiprocessing.get_context("spawn")
    camera_connection, camera_child_connection = spawn_context.Pipe()
    spawn_context.Process(target=serve_cameras, args=(camera_child_connection,), daemon=True).start()
    viewer_connection, viewer_child_connection = spawn_context.Pipe()
    (viewer := spawn_context.Process(target=run_viewers, args=(viewer_child_connection,), daemon=True)).start()
    stream, rows = Stream(camera_connection.recv(), "fast", calibration=CALIBRATION, threads=2), []
    with stream, tempfile.TemporaryDirectory() as output_directory:
        context = SinkContext(stream, Path(output_directory), view_port=0)
        view = LiveViewSink(context)
        for title, frame_fraction, kinds in PHASES:
            with ExitStack() as stack:
                if title == "With a slow disk":
                    stack.enter_context(patch("os.fsync", lambda _: time.sleep(SLOW_WRITE_SECONDS)))
                if title == "With viewers":
                    viewer_connection.send(stack.enter_context(view).server.server_port)
                    stack.callback(viewer.kill)
                writer = stack.enter_context(BackgroundSink(context, [create_sink(kind, context) for kind in kinds]))
                rows.append([title, *measure_phase(stream, round(frame_fraction * total_frame_count), view, writer)])
    print_table(("", "Frames", "Frames/s", "Median", "p99", "Not saved", "Memory"), rows)


if __name__ == "__main__":
    main()
