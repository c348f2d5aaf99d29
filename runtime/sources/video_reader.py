"""Decoding video files. OpenCV's reader conceals corrupt frames and skips lost ones silently, so this uses PyAV."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

import av
import numpy as np

from densedisp_edge.errors import InputError
from densedisp_edge.limits import check_size
from densedisp_edge.runtime.frame import DEFAULT_FRAME_RATE

MAX_FRAME_RATE = 2000
FRAME_COUNT_TOLERANCE = 3  # a container's frame count is an estimate
# sortdts makes the AVI demuxer follow the index, so that a lost chunk does not shift all later timestamps.
DEMUXER_OPTIONS = {"fflags": "+sortdts"}
DECODER_OPTIONS = {"err_detect": "crccheck+explode"}

logger = logging.getLogger(__name__)


class VideoReader:
    """The first video stream of a file. The constructor raises InputError if `path` is not a readable video.

    Attributes:
        frame_rate: The average frames per second, or DEFAULT_FRAME_RATE if the file states no plausible rate.
        frame_count: The container's estimate, or 0 if it has none.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"{path} does not exist. Check the path.")
        self.path, self._is_truncated = path, False
        with self._open_container() as container:
            stream = container.streams.video[0]
            check_size((stream.codec_context.width, stream.codec_context.height), str(path))
            rates = (float(rate or 0) for rate in (stream.average_rate, stream.guessed_rate))
            self.frame_rate = next((rate for rate in rates if 0 < rate < MAX_FRAME_RATE), DEFAULT_FRAME_RATE)
            # AVI stores no presentation times, and those that FFmpeg infers are wrong for B-frames.
            self._has_presentation_times = container.format.name != "avi"
            self._time_base = float(stream.time_base or 0)
            self.frame_count = stream.frames or round((container.duration or 0) / 1e6 * self.frame_rate)

    def _open_container(self) -> av.container.InputContainer:
        message = f"{self.path} is not a video, or is cut short. Check the file."
        open_file: Any = partial(av.open, str(self.path.absolute()), container_options=DEMUXER_OPTIONS)
        try:
            try:
                container = open_file()
            except UnicodeDecodeError:  # PyAV for Python 3.10 decodes tags strictly; the latest lacks this parameter
                container = open_file(metadata_errors="replace")
        except av.FFmpegError as error:
            raise InputError(message) from error
        if not container.streams.video or not container.streams.video[0].codec_context:
            container.close()
            raise InputError(message)
        return container

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """Raise InputError at a corrupt frame, unless it is the last one, in which case `_is_truncated` is set."""
        with self._open_container() as container:
            stream, frame_count = container.streams.video[0], 0
            stream.codec_context.options = dict(DECODER_OPTIONS)
            # A recording of a network stream may start between two keyframes.
            packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
            try:
                for packet in packets:
                    if packet.is_corrupt:
                        break
                    frames = stream.decode(packet)
                    if any(frame.is_corrupt for frame in frames):
                        break
                    frame_count += len(frames)
                    yield from frames
                else:
                    return
            except av.FFmpegError:
                pass
            with suppress(av.FFmpegError):
                self._is_truncated = not any(packet.size for packet in packets)
        if not self._is_truncated:
            raise InputError(f"{self.path} is corrupt after {frame_count} frames. Replace it with an intact copy.")

    def read_frames(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the seconds since the first frame and the BGR image, rotated by the file's display matrix."""
        frame_count, seconds, start_ticks = 0, -1 / self.frame_rate, None
        for frame_count, frame in enumerate(self._decode_frames(), 1):  # noqa: B007
            ticks = frame.pts if self._has_presentation_times else frame.dts
            start_ticks = ticks if start_ticks is None else start_ticks
            timestamp = -np.inf if start_ticks is None or ticks is None else (ticks - start_ticks) * self._time_base
            # A missing or non-increasing timestamp is replaced by the previous one plus a period.
            seconds = timestamp if timestamp > seconds else seconds + 1 / self.frame_rate
            image = np.rot90(frame.to_ndarray(format="bgr24"), round(frame.rotation / 90))
            yield seconds, np.ascontiguousarray(image)
        if not frame_count:
            raise InputError(f"{self.path} holds no decodable frame. Check the file.")
        if self._is_truncated:
            logger.warning(f"{self.path} is cut short or corrupt after {frame_count} frames.")
        elif seconds * self.frame_rate < self.frame_count - 1 - FRAME_COUNT_TOLERANCE:
            logger.warning(
                f"{self.path} ended after {frame_count} of its {self.frame_count} frames. It may be cut short."
            )
