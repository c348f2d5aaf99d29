"""The interface that every source of stereo frames implements."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.data.image_sources import ImageSource
from densedisp_edge.data.images import check_image_layout, convert_pair_to_bgr8
from densedisp_edge.errors import InputError
from densedisp_edge.runtime.frame import DEFAULT_FRAME_RATE, StereoFrame


@dataclass(frozen=True)
class SourceStatistics:
    """A snapshot of a source's counters. The defaults describe a source that loses no frames."""

    skew_seconds: float = 0.0  # between the capture times of the latest pair's views
    dropped_count: int = 0  # pairs that a newer pair replaced before they were read
    unpaired_count: int = 0  # images with no partner within the maximum skew
    warnings: tuple[str, ...] = ()  # a message for each current problem, such as a stalled camera


class FrameSource(AbstractContextManager["FrameSource"]):
    """An iterable of `StereoFrame`, and a context manager that calls `close` on exit.

    A subclass implements `__iter__`, sets `paths`, and overrides the defaults that do not suit it. Its constructor
    must start no thread, so that a source can be created before `fork()`.

    Attributes:
        is_live: Whether frames arrive in real time. If so, consumers drop frames that they are too slow for, and
            timestamps are on the `time.monotonic()` clock. Otherwise they process every frame.
        frame_count: The number of frames, or None if it is unknown. A video's is an estimate.
        frame_rate: Frames per second. A live source updates it with the measured rate.
        frame_names: The name of every frame, or None if frames are named by `format_frame_name`.
        paths: The files that the source reads, which no output may overwrite.
        images: The files of each frame if the frames are separate image files, for random access. Otherwise None.
    """

    is_live = False
    frame_count: int | None = None
    frame_rate = DEFAULT_FRAME_RATE
    frame_names: Sequence[str] | None = None
    paths: list[Path]
    images: ImageSource | None = None

    @abstractmethod
    def __iter__(self) -> Iterator[StereoFrame]:
        """Return the frames in capture order. A live source starts to deliver them at this call."""

    def subsample(self, step: int) -> Iterator[StereoFrame]:
        """Return every `step`-th frame, starting with the first."""
        return islice(self, 0, None, step)

    def preview(self, frame_count: int) -> Iterator[StereoFrame]:
        """Return up to `frame_count` of the first frames in advance, if the views come from separate recorders."""
        return iter(())

    def load_calibration(self) -> Calibration | None:
        """Return the calibration that is stored with the source, or None."""

    def open(self) -> StereoFrame | None:
        """Connect, and return a frame to warm up on before the iteration starts, or None if no warm-up is needed.

        The frame has the size of later frames, but its views may have been captured at different times.
        """

    def get_statistics(self) -> SourceStatistics:
        """Return the current counters. Any thread may call this."""
        return SourceStatistics()

    def restart_cameras(self, source_indices: Sequence[int]) -> None:
        """Reopen the cameras of the views `source_indices` (0 is the first), whose image is frozen, if possible."""

    def stop(self) -> None:
        """End an `open` call or an iteration that is waiting for a frame. Any thread may call this."""

    def close(self) -> None:
        """Stop, and release threads and devices. Repeated calls do nothing."""

    def __exit__(self, *_: object) -> None:
        self.close()


def extract_views(images: Sequence[np.ndarray], names: Sequence[object]) -> tuple[np.ndarray, np.ndarray]:
    """Return two uint8 [H,W,3] BGR views from two images, or from one image that holds them side by side.

    Args:
        images: One or two gray, BGR or BGRA images, uint8 or uint16.
        names: The name of each image in error messages.
    """
    if len(images) == 2:
        return convert_pair_to_bgr8(images[0], images[1], (str(names[0]), str(names[1])))
    image = images[0]
    check_image_layout(image, str(names[0]))
    height, width = image.shape[:2]
    if width % 2 or width < height:
        raise InputError(f"{names[0]} is {width}x{height}, which is not two views side by side. Give both sources.")
    return convert_pair_to_bgr8(image[:, : width // 2], image[:, width // 2 :])
