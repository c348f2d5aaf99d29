"""The files beside a EuRoC (ASL format) camera's `data` directory."""

import csv
from pathlib import Path

from densedisp_edge.data.images import IMAGE_SUFFIXES
from densedisp_edge.errors import InputError

IMAGE_DIRECTORY, INDEX_FILE, SENSOR_FILE = "data", "data.csv", "sensor.yaml"


def find_camera_file(image_directory: Path, name: str) -> Path | None:
    """Return the file `name` of the EuRoC camera whose images are in `image_directory`, if it has one."""
    path = image_directory.parent / name
    return path if image_directory.name == IMAGE_DIRECTORY and path.is_file() else None


def read_timestamps_ns(index_file: Path) -> dict[Path, int]:
    """Return the capture time of each image that `index_file` lists, existing or not. Headers are skipped."""
    timestamps = {}
    try:
        lines = index_file.read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise InputError(f"{index_file} is not UTF-8 text. Save it as UTF-8.") from error
    delimiter = max(",;\t", key="".join(lines).count)
    for line_number, line in enumerate(lines, 1):
        timestamp, name, *_ = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))] + ["", ""]
        if timestamp.isdecimal() and name:
            timestamps[index_file.with_name(IMAGE_DIRECTORY) / name] = int(timestamp)
        elif timestamp[:1].isdecimal() or (Path(name).suffix.lower() in IMAGE_SUFFIXES and timestamp[:1] != "#"):
            raise InputError(
                f"{index_file}, line {line_number}: expected integer nanoseconds and a file name, got {line[:80]!r}. "
                "Restore the file, or delete it to take the times from the file names."
            )
    return timestamps
