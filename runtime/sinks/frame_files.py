"""Sinks that write separate files for each frame."""

import re
from collections.abc import Sequence
from pathlib import Path

import cv2

from densedisp_edge.data.depth_files import write_depth, write_points
from densedisp_edge.data.disparity_files import KITTI_MAX_DISPARITY, write_disparity
from densedisp_edge.data.images import write_image
from densedisp_edge.errors import InputError
from densedisp_edge.report.visualization import colorize_disparity
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.sinks.base import Sink, SinkContext
from densedisp_edge.runtime.sources.recording import RecordingWriter, list_recording_files

RAW_DIRECTORY = "raw"


class FrameFileSink(Sink):
    """The base class of outputs named `<frame name><suffix>`. A subclass sets `suffix`, and writes to `get_path`."""

    suffix: str

    def get_path(self, result: Result) -> Path:
        """Return the output path for a result of a `Stream`."""
        assert result.frame
        return self.context.output_directory / f"{result.frame.name}{self.suffix}"

    def list_paths(self, directory: Path, frame_names: Sequence[str] | None) -> list[Path]:
        """Return the path for each of `frame_names`, or if it is None, the numbered files that exist."""
        if frame_names is None:
            pattern = re.compile("[0-9]{6,}" + re.escape(self.suffix))
            return sorted(path for path in directory.glob("*") if pattern.fullmatch(path.name))
        return [directory / f"{name}{self.suffix}" for name in frame_names]


class PictureSink(FrameFileSink):
    """The disparity as a color image: blue is far, red is near and black is unknown."""

    suffix = "-picture.png"

    def write(self, result: Result) -> None:
        """Write an 8-bit BGR PNG."""
        picture = colorize_disparity(self.context.get_disparity(result), self.context.get_color_range(result))
        write_image(self.get_path(result), picture)


class DisparitySink(FrameFileSink):
    """The disparity in pixels."""

    def __init__(self, context: SinkContext) -> None:
        super().__init__(context)
        self.suffix = f"-disparity.{context.disparity_format}"
        if not context.stream.min_depth:  # otherwise the range depends on the frame size, which is not known yet
            self._check_range(context.stream.stereo.max_disparity)

    def validate(self, result: Result) -> None:
        """Raise InputError if the file format cannot hold the disparity range of `result`."""
        self._check_range(self.context.stream.get_max_disparity(result.calibration))

    def _check_range(self, max_disparity: int) -> None:
        if self.context.disparity_format == "png" and max_disparity > KITTI_MAX_DISPARITY:
            raise InputError(
                f"--format png holds disparities only up to {KITTI_MAX_DISPARITY}, and the range is "
                f"{max_disparity}. Use --format pfm or npy."
            )

    def write(self, result: Result) -> None:
        """Write a file in `context.disparity_format`."""
        write_disparity(self.get_path(result), self.context.get_disparity(result))


class ConfidenceSink(FrameFileSink):
    """The confidence, scaled to 0..255."""

    suffix = "-confidence.png"

    def write(self, result: Result) -> None:
        """Write an 8-bit gray PNG."""
        write_image(self.get_path(result), cv2.convertScaleAbs(result.confidence, alpha=255))


class DepthSink(FrameFileSink):
    """The depth in millimeters, with 0 for unknown."""

    suffix = "-depth.png"

    def write(self, result: Result) -> None:
        """Write a 16-bit gray PNG."""
        write_depth(self.get_path(result), result.depth)


class PointCloudSink(FrameFileSink):
    """The valid points in meters, with their colors."""

    suffix = "-points.ply"

    def write(self, result: Result) -> None:
        """Write a binary PLY file."""
        write_points(self.get_path(result), result.points, result.image)


class RawSink(Sink):
    """The unrectified frames and their calibration, as a recording that `dde run` can read."""

    _writer: RecordingWriter | None = None

    def list_paths(self, directory: Path, frame_names: Sequence[str] | None) -> list[Path]:
        """Return the files of the recording in `directory`."""
        return list_recording_files(directory / RAW_DIRECTORY)

    def write(self, result: Result) -> None:
        """Append `result.frame` to the recording."""
        assert result.frame
        self._writer = self._writer or RecordingWriter(
            self.context.output_directory / RAW_DIRECTORY, self.context.stream.calibration
        )
        self._writer.write(result.frame)
