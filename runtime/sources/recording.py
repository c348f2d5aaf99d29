"""The raw recording format: each captured pair as lossless PNG files, with its timestamp and the calibration."""

import csv
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.data.images import read_image
from densedisp_edge.errors import InputError
from densedisp_edge.files import append_durably, write_files_atomically
from densedisp_edge.runtime.frame import DEFAULT_FRAME_RATE, StereoFrame, format_frame_name

VIEW_DIRECTORIES = ("left", "right")  # of the first view and the second view
TIMESTAMPS_FILE, CALIBRATION_FILE = "times.csv", "rig.yaml"
INDEX_COLUMN, SECONDS_COLUMN = "frame", "seconds"  # an incompatible version of the format must use other names


def _get_view_paths(directory: Path, index: int) -> list[Path]:
    return [directory / view / f"{format_frame_name(index)}.png" for view in VIEW_DIRECTORIES]


def is_recording(directory: Path) -> bool:
    """Return whether `directory` has the layout of a recording."""
    return (directory / TIMESTAMPS_FILE).is_file() and all((directory / view).is_dir() for view in VIEW_DIRECTORIES)


def load_recording_calibration(directory: Path) -> Calibration | None:
    """Return the calibration of the recording in `directory`, or None if it is no recording or has none."""
    path = directory / CALIBRATION_FILE
    return Calibration.load(path) if is_recording(directory) and path.exists() else None


def list_recording_files(directory: Path) -> list[Path]:
    """Return the paths of a recording's timestamps and calibration, which may not exist, and of its images."""
    image_paths = [path for view in VIEW_DIRECTORIES for path in directory.glob(f"{view}/{'[0-9]' * 6}*.png")]
    return [directory / TIMESTAMPS_FILE, directory / CALIBRATION_FILE, *image_paths]


def read_recording(directory: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the seconds since the first frame, and both views side by side. Raise InputError at a damaged entry."""
    with (directory / TIMESTAMPS_FILE).open(encoding="utf-8-sig", newline="") as file:
        try:
            for row in csv.DictReader(file):
                views = [read_image(path) for path in _get_view_paths(directory, int(row[INDEX_COLUMN]))]
                yield float(row[SECONDS_COLUMN]), np.hstack(views)
        except InputError:  # it is also a ValueError
            raise
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise InputError(
                f"{directory} is a damaged recording ({error}). `dde run {directory}` does not read {TIMESTAMPS_FILE}."
            ) from error


class RecordingWriter:
    """Writes a recording to `directory`. A pair is listed only once both images are complete, so a crash is safe."""

    def __init__(self, directory: Path, calibration: Calibration | None) -> None:
        self._directory, self._calibration = directory, calibration
        self._frame_count, self._start_timestamp = 0, 0.0

    def write(self, frame: StereoFrame) -> None:
        """Append `frame` under the next index. Frames with no timestamp are spaced at DEFAULT_FRAME_RATE."""
        timestamp = self._frame_count / DEFAULT_FRAME_RATE if frame.timestamp is None else frame.timestamp
        if not self._frame_count:
            self._start_timestamp = timestamp
            if self._calibration:
                self._calibration.save(self._directory / CALIBRATION_FILE)
        images = (cv2.imencode(".png", view)[1].tobytes() for view in (frame.first, frame.second))
        write_files_atomically(dict(zip(_get_view_paths(self._directory, self._frame_count), images, strict=True)))
        header = "" if self._frame_count else f"{INDEX_COLUMN},{SECONDS_COLUMN}\r\n"
        row = f"{self._frame_count},{timestamp - self._start_timestamp:.6f}\r\n"
        append_durably(self._directory / TIMESTAMPS_FILE, (header + row).encode())
        self._frame_count += 1
