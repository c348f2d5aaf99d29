"""Fragmented MP4 output, which stays playable after a crash or a power loss.

OpenCV's writer stores the index only on release and does not report write errors, so this uses PyAV.
"""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av
import cv2
import numpy as np

from densedisp_edge.files import append_durably, write_atomically
from densedisp_edge.report.visualization import colorize_disparity
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.sinks.base import Sink

VIDEO_FILE = "video.mp4"
# Each fragment has its own index and is flushed when complete. frag_duration is in microseconds.
MUXER_OPTIONS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000", "flush_packets": "1"}
ENCODER_OPTIONS = {"qmin": "3", "qmax": "3", "threads": "1"}  # constant quality; the other cores are for matching
MAX_TIME_BASE_DENOMINATOR = 65535  # of MPEG-4 Part 2
MAX_GAP_SECONDS = 2


class VideoSink(Sink):
    """The left view beside the colorized disparity. The first frame sets the size and the constant frame rate."""

    _size: tuple[int, int] | None = None  # (width, height), once the file is open
    _start_timestamp: float | None = None
    _timeline_length = _frame_count = 0  # they differ by the gaps that were shortened to MAX_GAP_SECONDS

    def list_paths(self, directory: Path, frame_names: Sequence[str] | None) -> list[Path]:
        """Return the path of the video in `directory`."""
        return [directory / VIDEO_FILE]

    def write(self, result: Result) -> None:
        """Append a frame, repeated to fill the gap before its timestamp so that playback is in real time."""
        picture = colorize_disparity(self.context.get_disparity(result), self.context.get_color_range(result))
        image = np.hstack([result.image, picture])
        width, height = self._size = self._size or self._open_file(image.shape[1], image.shape[0])
        padded = cv2.copyMakeBorder(cv2.resize(image, self._size), 0, height % 2, 0, width % 2, cv2.BORDER_CONSTANT)
        planes: np.ndarray = cv2.cvtColor(padded, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
        for _ in range(self._advance_timeline(result.captured_at)):
            frame.pts = self._frame_count
            self._container.mux(self._stream.encode(frame))
            self._frame_count += 1
        self._flush()

    def close(self) -> None:
        """Flush the encoder and write the last fragment."""
        if self._size:
            with self._container:
                self._container.mux(self._stream.encode(None))
            self._flush()

    def _open_file(self, width: int, height: int) -> tuple[int, int]:
        """Create the file and the encoder, and return the frame size."""
        self._path = self.context.output_directory / VIDEO_FILE
        period = 1 / max(round(self.context.stream.source.frame_rate, 2), 0.01)
        self._time_base = Fraction(period).limit_denominator(MAX_TIME_BASE_DENOMINATOR)
        self._pending_bytes = bytearray()
        write_atomically(self._path, b"")
        output: Any = SimpleNamespace(write=self._pending_bytes.extend)
        self._container = av.open(output, "w", format="mp4", options=MUXER_OPTIONS)
        # 4:2:0 chroma needs an even size.
        self._stream = self._container.add_stream(
            "mpeg4",
            rate=1 / self._time_base,
            options=ENCODER_OPTIONS,
            width=width + width % 2,
            height=height + height % 2,
        )
        return width, height

    def _flush(self) -> None:
        """Append only whole fragments: a recent FFmpeg rejects a file that ends inside a fragment's index."""
        if self._pending_bytes:
            append_durably(self._path, bytes(self._pending_bytes))
            self._pending_bytes.clear()

    def _advance_timeline(self, timestamp: float | None) -> int:
        """Return the number of video frames that the image at `timestamp` occupies."""
        step_count = 1
        if timestamp is not None:
            if self._start_timestamp is None:
                self._start_timestamp = timestamp
            frame_index = round((timestamp - self._start_timestamp) / self._time_base)
            step_count = max(frame_index + 1 - self._timeline_length, 1)
        self._timeline_length += step_count
        return min(step_count, int(MAX_GAP_SECONDS / self._time_base) + 1)
