"""Frame sources that read image files or video files, with the views separate or side by side. They drop no frame."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.data.file_names import NANOSECONDS_PER_SECOND
from densedisp_edge.data.image_sources import ImageSource
from densedisp_edge.data.images import decode_image_file
from densedisp_edge.data.orientation import DEFAULT_ORIENTATION, ORIENTATION_NAMES
from densedisp_edge.data.pairing import describe_exclusions
from densedisp_edge.errors import InputError
from densedisp_edge.runtime.frame import StereoFrame, format_frame_name
from densedisp_edge.runtime.sources.base import FrameSource, extract_views

VIDEO_SUFFIXES = {".avi", ".h264", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm"}

logger = logging.getLogger(__name__)


def is_video(path: Path) -> bool:
    """Return whether `path` has a video suffix and is not a directory."""
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


class VideoFileSource(FrameSource):
    """Two videos of one frame rate, or one side-by-side video. Timestamps count from the first frame."""

    def __init__(self, paths: Sequence[Path]) -> None:
        from densedisp_edge.runtime.sources.video_reader import VideoReader  # PyAV is slow to import

        if len(paths) > 2 or not all(map(is_video, paths)):
            raise InputError(
                "Give two videos, or one with the views side by side, and no images with them; "
                f"got {', '.join(map(str, paths))}."
            )
        self.paths = list(paths)
        self._readers = [VideoReader(path) for path in paths]
        self.frame_rate = self._readers[0].frame_rate
        self.frame_count = min(reader.frame_count for reader in self._readers) or None
        if abs(self._readers[-1].frame_rate / self.frame_rate - 1) > 0.005:
            rates = " and ".join(f"{reader.frame_rate:g}" for reader in self._readers)
            raise InputError(f"The videos have {rates} frames/s. Pass them to --camera, which pairs frames by time.")

    def preview(self, frame_count: int) -> Iterator[StereoFrame]:
        """Decode the start of two videos, in pairs by position, with no warnings. `__iter__` reports any error."""
        if len(self._readers) == 2:
            pairs = zip(*(reader.read_frames() for reader in self._readers), strict=False)
            with suppress(InputError):
                for index, ((timestamp, first), (other_timestamp, second)) in enumerate(islice(pairs, frame_count)):
                    if abs(timestamp - other_timestamp) * self.frame_rate >= 0.5:
                        return
                    yield StereoFrame(
                        format_frame_name(index), *extract_views((first, second), self.paths), index=index
                    )

    def __iter__(self) -> Iterator[StereoFrame]:
        """Pair frames by timestamp, so that a frame lost from one video does not shift the later pairs."""
        iterators = [reader.read_frames() for reader in self._readers]
        frames = [next(iterator, None) for iterator in iterators]
        index = 0
        while len(available_frames := [frame for frame in frames if frame]) == len(frames):
            timestamps, images = zip(*available_frames, strict=True)
            is_earliest = [(timestamp - min(timestamps)) * self.frame_rate < 0.5 for timestamp in timestamps]
            if all(is_earliest):
                views = extract_views(images, self.paths)
                yield StereoFrame(format_frame_name(index), *views, timestamps[0], index=index)
            else:
                path = self.paths[is_earliest.index(True)]
                logger.warning(f"Skipped the frame at {min(timestamps):.3f} s of {path}: it has no partner.")
            index += is_earliest[0]
            for video_index in np.flatnonzero(is_earliest):
                frames[video_index] = next(iterators[video_index], None)
        if available_frames:
            logger.warning(f"{self.paths[frames.index(None)]} ends after {index} frames, before the other video.")


def read_image_frame(paths: Sequence[Path]) -> StereoFrame:
    """Decode two image files, or one side-by-side file, into a frame that is named after the first file."""
    images, orientations = zip(*map(decode_image_file, paths), strict=True)
    return StereoFrame(paths[0].stem, *extract_views(images, paths), orientations=orientations)


class ImageFileSource(FrameSource):
    """A sequence of image files.

    Args:
        images: The result of `resolve_images`, or the files of each frame: two, or one that holds both views.
    """

    images: ImageSource

    def __init__(self, images: ImageSource | Sequence[Sequence[Path]]) -> None:
        self.images = images if isinstance(images, ImageSource) else ImageSource(images)
        self.frame_count = len(self.images.groups)
        self.frame_names = [group[0].stem for group in self.images.groups]
        self.paths = [path for group in self.images.groups for path in group]
        if len(self.images.timestamps_ns) > 1 and (period_ns := np.median(np.diff(self.images.timestamps_ns))):
            self.frame_rate = float(NANOSECONDS_PER_SECOND / period_ns)

    def load_calibration(self) -> Calibration | None:
        """Return the calibration of a data set's sequence, such as EuRoC's sensor.yaml files, or None."""
        return Calibration.load(self.images.calibration_files) if self.images.calibration_files else None

    def __iter__(self) -> Iterator[StereoFrame]:
        return self.subsample(1)

    def subsample(self, step: int) -> Iterator[StereoFrame]:
        """Yield every `step`-th frame without decoding the others."""
        groups, timestamps_ns = self.images.groups, self.images.timestamps_ns
        for message in (*self.images.notices, *describe_exclusions(self.images.excluded)):
            logger.warning(message)
        if len(groups[0]) == 1:
            logger.warning("There is one source, so each image is read as two views side by side.")
        previous_orientations = (DEFAULT_ORIENTATION,) * len(groups[0])
        for index in range(0, len(groups), step):
            frame = read_image_frame(groups[index])
            for path, current, previous in zip(groups[index], frame.orientations, previous_orientations, strict=True):
                if current != previous:
                    logger.warning(f"EXIF orientation applied from {path} on: {ORIENTATION_NAMES[current]}.")
            previous_orientations = frame.orientations
            timestamp = timestamps_ns[index] / NANOSECONDS_PER_SECOND if timestamps_ns else None
            yield replace(frame, timestamp=timestamp, index=index)
