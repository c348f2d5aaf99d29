"""The stereo pair that every frame source yields."""

from dataclasses import dataclass

import numpy as np

DEFAULT_FRAME_RATE = 30.0  # frames/s, assumed for a source that states no rate


def format_frame_name(index: int) -> str:
    """Return the name of frame `index` of a source whose frames have no names: "000012"."""
    return f"{index:06d}"


@dataclass(frozen=True, eq=False)
class StereoFrame:
    """An unrectified stereo pair. A source never reuses its arrays, so a consumer may keep them.

    Attributes:
        name: The prefix of the frame's output files: the stem of its image file, or `format_frame_name(index)`.
        first, second: uint8 [H,W,3] BGR views, in the order in which the user listed the cameras or files.
        timestamp: The capture time in seconds, on the `time.monotonic()` clock for a live source. None for stills.
        orientations: The EXIF orientation that was applied to each image file.
        index: The position in the source's sequence, from 0. A dropped frame leaves a gap.
    """

    name: str
    first: np.ndarray
    second: np.ndarray
    timestamp: float | None = None
    orientations: tuple[int, ...] = ()
    index: int = 0

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of each view."""
        return self.first.shape[1], self.first.shape[0]
