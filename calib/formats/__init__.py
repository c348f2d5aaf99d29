"""Reading and writing calibration files. A format is detected from its fields, never from the file name.

Each format module converts between files and a `CalibrationRecord`. To add one, add a row to `READERS`, and to
`OUTPUT_FORMATS` if it can be written.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

import cv2

from densedisp_edge.calib.camera_model import CalibrationRecord, check_baseline
from densedisp_edge.calib.formats import (
    basalt,
    datasets,
    generic,
    kalibr,
    luxonis,
    native,
    opencv,
    orbslam,
    realsense,
    ros,
    vins,
    zed,
)
from densedisp_edge.calib.formats.discovery import find_files
from densedisp_edge.calib.formats.fields import FieldError, Fields
from densedisp_edge.calib.formats.image_size import verify_size
from densedisp_edge.calib.formats.parsing import read_documents
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Size
from densedisp_edge.errors import InputError
from densedisp_edge.files import write_files_atomically
from densedisp_edge.units import parse_length_unit


class ReadOptions(NamedTuple):
    """What the caller states about a calibration, as in `Calibration.load`. A file's own statement takes precedence."""

    unit: str | None = None
    size: Size | None = None
    lens: str | None = None


class Reader(NamedTuple):
    """A format that can be read.

    Attributes:
        name: The format's name in messages.
        detect: Returns whether a document has this format.
        read: Takes the documents as positional arguments.
        document_count: The number of documents that it needs, or None if `read` checks that.
        quantifier: `all` if a document of another kind means that the files are a script's.
        is_size_exact: Whether the stated image size needs no verification.
    """

    name: str
    detect: Callable[[Fields], bool]
    read: Callable[..., CalibrationRecord]
    document_count: int | None = 1
    quantifier: Callable[[Iterable[bool]], bool] = any
    is_size_exact: bool = False


def _detect_field(*names: str) -> Callable[[Fields], bool]:
    return methodcaller("contains", *names)


# `generic` reads the files that match no row.
READERS = (
    Reader("rig file", _detect_field(native.VERSION_KEY), native.read_rig_file, is_size_exact=True),
    Reader("ROS", ros.is_camera_info, ros.read_camera_info, document_count=None, quantifier=all),
    Reader("EuRoC", _detect_field("T_BS"), kalibr.read_camera_pair, document_count=2),
    Reader("Kalibr", kalibr.is_camera_chain, kalibr.read_camera_chain),
    Reader("Middlebury", _detect_field("doffs"), datasets.read_middlebury, is_size_exact=True),
    Reader("KITTI", _detect_field("P_rect_02"), datasets.read_kitti_cameras, is_size_exact=True),
    Reader("KITTI", _detect_field("P3"), datasets.read_kitti_projections),
    Reader("ZED", zed.is_factory_file, zed.read_factory_file),
    Reader("ORB-SLAM", orbslam.is_settings_file, orbslam.read_settings),
    Reader("VINS-Fusion", vins.is_config_file, vins.read_config, document_count=None),
    Reader("Basalt", basalt.is_calibration_file, basalt.read_calibration),
    Reader("Luxonis", _detect_field("cameraData"), luxonis.read_eeprom_dump),
    Reader("RealSense", realsense.is_calibration_table, realsense.read_calibration_table),
)


class OutputFormat(NamedTuple):
    """A format that can be written.

    Attributes:
        serialize: Returns the text of each file, from a record and the suffix of the output path.
        file_names: The files in the output directory. Empty if the output path is a single file.
        stores_source_order: Whether the format can represent a rig whose first source is the right camera.
        stores_all_lenses: Whether the format has the lens models that OpenCV lacks.
    """

    serialize: Callable[[CalibrationRecord, str], list[str]]
    file_names: tuple[str, ...] = ()
    stores_source_order: bool = True
    stores_all_lenses: bool = False

    def list_paths(self, path: Path) -> list[Path]:
        """Return the files that are written for the output path `path`."""
        return [path / name for name in self.file_names] or [path]


OUTPUT_FORMATS = {
    "dde": OutputFormat(native.serialize_rig_file, stores_all_lenses=True),
    "opencv": OutputFormat(opencv.serialize_file_storage),
    "ros": OutputFormat(ros.serialize_camera_info, ("left.yaml", "right.yaml"), stores_source_order=False),
}


def _dispatch_reader(documents: list[Fields], options: ReadOptions) -> CalibrationRecord:
    reader = next((reader for reader in READERS if reader.quantifier(map(reader.detect, documents))), None)
    if options.lens:
        documents = [Fields({"distortion_model": options.lens, **fields.values}, fields.source) for fields in documents]
    if reader is None:
        return verify_size(generic.read_calibration(documents, options.unit), options.size)
    if reader.document_count not in (None, len(documents)):
        raise InputError(
            f"The {reader.name} format needs "
            f"{'one file for each camera' if reader.document_count == 2 else 'a single file'}, got {len(documents)}."
        )
    record = reader.read(*documents)
    return record if reader.is_size_exact else verify_size(record, options.size)


def read_record(paths: Sequence[Path], options: ReadOptions) -> CalibrationRecord:
    """Read a calibration in any supported format.

    Args:
        paths: The files, or one directory that contains them.
        options: What the files may leave unstated.

    Raises:
        InputError: The files cannot be used. The message starts with their paths.
    """
    if options.unit is not None:
        parse_length_unit(options.unit)  # reject an invalid unit even if the file has its own
    if options.lens not in (None, PINHOLE, FISHEYE):
        raise InputError(f"lens must be {PINHOLE} or {FISHEYE}, got {options.lens!r}.")
    documents = read_documents(find_files(paths[0]) if len(paths) == 1 and paths[0].is_dir() else paths)
    try:
        record = _dispatch_reader(documents, options)
        check_baseline(record.rectified.baseline_m)
    except FieldError:  # it already names its file
        raise
    except (InputError, cv2.error) as error:
        raise InputError(f"{' and '.join(map(str, paths))}: {error}") from error
    return record


def get_output_format(name: str) -> OutputFormat:
    """Return the format called `name`, ignoring case and surrounding spaces."""
    if (output_format := OUTPUT_FORMATS.get(name.strip().lower())) is None:
        raise InputError(f"The calibration format must be one of {', '.join(OUTPUT_FORMATS)}, got {name!r}.")
    return output_format


def write_record(record: CalibrationRecord, path: Path, output_format: OutputFormat) -> None:
    """Write `record` atomically to the file or directory `path`."""
    if not output_format.file_names and path.is_dir():
        raise InputError(f"path must be a file for this format, got the directory {path}.")
    for lens in (record.camera_model.first, record.camera_model.second):
        if not (lens.is_opencv_model or output_format.stores_all_lenses):
            raise InputError(f"OpenCV and ROS files cannot store the {lens.model} lens model. Use the format dde.")
    contents = (text.encode() for text in output_format.serialize(record, path.suffix))
    write_files_atomically(dict(zip(output_format.list_paths(path), contents, strict=True)))
