"""The interface that every consumer of results implements."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from densedisp_edge.report.visualization import compute_color_range
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.stream import Stream


@dataclass
class SinkContext:
    """The stream and the settings that the sinks of one run share.

    Attributes:
        stream: The origin of the results. It has the calibration, and its source has the frame rate.
        output_directory: Read it in `write`, where it exists: a run that replaces results redirects it before then.
        disparity_format: "pfm", "png" (KITTI) or "npy".
        dense: Whether saved disparities and pictures include invalid pixels.
        view_host, view_port: The address of the live page. A port of None is the default port, and 0 is any free one.
        get_disparity: Returns the float32 [H,W] disparity of a result to save, NaN where invalid unless `dense`.
    """

    stream: Stream
    output_directory: Path
    disparity_format: str = "pfm"
    dense: bool = False
    view_host: str = "127.0.0.1"
    view_port: int | None = None

    def __post_init__(self) -> None:
        self.get_disparity = lru_cache(1)(lambda result: result.disparity if self.dense else result.trusted_disparity)

    def get_color_range(self, result: Result) -> float:
        """Return the disparity at the end of the color map: fitted to a single image pair, otherwise the range."""
        if self.stream.source.images and self.stream.source.frame_count == 1:
            return compute_color_range(result.trusted_disparity)
        return self.stream.get_max_disparity(result.calibration)


class Sink(AbstractContextManager["Sink"]):
    """A consumer of a `Stream`'s results, and a context manager that calls `close` on exit.

    To add an output kind, subclass this (or `FrameFileSink`), and add a row to `registry.SINK_TYPES`. A constructor
    must create no file, because it runs before the check for existing outputs.
    """

    def __init__(self, context: SinkContext) -> None:
        self.context = context

    @abstractmethod
    def write(self, result: Result) -> None:
        """Consume `result`. `result.frame` has the name, the timestamp and the unrectified views of its frame."""

    def validate(self, result: Result) -> None:
        """Raise InputError if `result` cannot be written. It is called before any sink writes that result."""

    def list_paths(self, directory: Path, frame_names: Sequence[str] | None) -> list[Path]:
        """Return each path in `directory` that this sink owns, and that --overwrite therefore replaces or deletes.

        Args:
            directory: The output directory, or a staging or backup copy of it.
            frame_names: The frames whose files to list, or None for all numbered frames that exist in `directory`.
                Files that belong to the whole run are always listed.
        """
        return []

    def close(self) -> None:
        """Finish the output. It is also called after an error, and if nothing was written."""

    def __exit__(self, *_: object) -> None:
        self.close()
