"""Creating a `FrameSource` from a user's arguments. A new file format is one row of `FILE_SOURCE_TYPES`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

from densedisp_edge.arguments import to_list, to_path
from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.data.image_sources import resolve_images
from densedisp_edge.data.images import IMAGE_SUFFIXES
from densedisp_edge.data.pairing import MAX_SKEW_SECONDS
from densedisp_edge.errors import InputError
from densedisp_edge.runtime.sources import camera_store
from densedisp_edge.runtime.sources.addresses import Address, AddressKind
from densedisp_edge.runtime.sources.base import FrameSource
from densedisp_edge.runtime.sources.cameras import CameraSource
from densedisp_edge.runtime.sources.capture import CaptureMode
from densedisp_edge.runtime.sources.files import ImageFileSource, VideoFileSource, is_video
from densedisp_edge.runtime.sources.recording import is_recording, load_recording_calibration

CameraArgument = str | int | os.PathLike[str]
SourceArgument = CameraArgument | Sequence[CameraArgument] | FrameSource


@dataclass(frozen=True)
class FileSourceType:
    """A file format that frames can be read from."""

    can_open: Callable[[Path], bool]
    open: Callable[[Sequence[Path], float], FrameSource]  # takes the paths and the maximum skew in seconds
    is_replayed: bool = False  # whether `Stream` and --camera play it in real time through a `CameraSource`


def _is_image_input(path: Path) -> bool:
    return not is_recording(path) if path.is_dir() else path.suffix.lower() in IMAGE_SUFFIXES


# The first matching row is used. The last row also gets paths that match none, such as patterns, so add rows above it.
FILE_SOURCE_TYPES = (
    FileSourceType(is_video, lambda paths, _max_skew: VideoFileSource(paths), is_replayed=True),
    FileSourceType(_is_image_input, lambda paths, max_skew: ImageFileSource(resolve_images(paths, max_skew))),
)


def open_file_source(paths: Sequence[Path], max_skew_seconds: float = MAX_SKEW_SECONDS) -> FrameSource:
    """Open files as a source that yields every frame.

    Args:
        paths: Images, directories, patterns or videos: the left and the right, or one that holds both views.
        max_skew_seconds: The limit for pairing by recorded capture times, such as those in the names of images.
    """
    if len(paths) == 2 and (paths[0] == paths[1] or (all(map(Path.exists, paths)) and paths[0].samefile(paths[1]))):
        raise InputError(f"{paths[0]} is given as both views. Give the left source, then the right source.")
    source_type = next((row for row in FILE_SOURCE_TYPES if any(map(row.can_open, paths))), FILE_SOURCE_TYPES[-1])
    return source_type.open(paths, max_skew_seconds)


def _is_device_node(path: Path) -> bool:
    """Return whether `path` names a device, even an absent one. /dev/shm holds ordinary files and directories."""
    return path.is_relative_to("/dev") and not path.is_file() and not path.is_dir()


def _resolve_addresses(cameras: object) -> list[Address]:
    if isinstance(cameras, str):
        return camera_store.resolve_cameras(cameras)
    sources = to_list(cameras)
    for source in sources:
        is_index = isinstance(source, Integral) and not isinstance(source, bool) and 0 <= int(source) < 1000
        if not is_index and not isinstance(source, str | os.PathLike):
            # The value is not shown: it may contain a password.
            raise InputError(
                "cameras must be a string, a path, a device index from 0 to 999, or a list of one or two of those, "
                f"got an invalid {type(source).__name__}."
            )
    # A path is never a camera's name, a device index or a pipeline, whatever its spelling.
    paths = [to_path(source, "cameras") for source in sources if isinstance(source, os.PathLike)]
    if 0 < len(paths) == len(sources) <= 2 and not any(map(_is_device_node, paths)):
        if len(set(paths)) < len(paths):
            raise InputError(f"cameras has {paths[0]} twice. Give the left source, then the right source.")
        return [Address(AddressKind.FILE, str(path)) for path in paths]
    return camera_store.resolve_cameras(
        [os.fsdecode(source) if isinstance(source, os.PathLike) else source for source in sources]
    )


def _complete_mode(mode: CaptureMode, addresses: Sequence[Address], calibration: Calibration | None) -> CaptureMode:
    """Fill the unset fields of `mode` from `calibration`, if the cameras have a mode that can be set."""
    if calibration is None or not addresses[0].is_configurable:
        return mode
    mode, size = mode.fill_from_metadata(calibration.origin), calibration.size
    return replace(mode, size=mode.size or (size and (size[0] * 2 // len(addresses), size[1])))


def open_source(
    cameras: SourceArgument, calibration: Calibration | None, mode: CaptureMode, max_skew: float | None
) -> tuple[FrameSource, Calibration | None]:
    """Open the `cameras` argument of `Stream`. Videos and raw recordings are replayed in real time, as cameras.

    Args:
        cameras: See `Stream`. A `FrameSource` is returned as it is.
        calibration: The caller's calibration, which takes precedence over a stored one.
        mode: The capture mode of the cameras. Unset fields default to those of the calibration.
        max_skew: The maximum difference in seconds between the capture times of a pair, or None for the default.

    Returns:
        The source, and `calibration` or else the one that is stored with the source.
    """
    if not isinstance(cameras, FrameSource):
        addresses = _resolve_addresses(cameras)
        paths = [Path(address.target) for address in addresses if address.kind == AddressKind.FILE]
        calibration = calibration or camera_store.load_calibration(addresses)
        calibration = calibration or (load_recording_calibration(paths[0]) if paths else None)
        is_readable = any(all(map(row.can_open, paths)) for row in FILE_SOURCE_TYPES if not row.is_replayed)
        if len(paths) < len(addresses) or not is_readable:
            return CameraSource(addresses, _complete_mode(mode, addresses, calibration), max_skew), calibration
        cameras = open_file_source(paths)
    if mode != CaptureMode() or max_skew is not None:
        raise InputError("size, rate, pixel_format and max_skew apply to cameras. Omit them for image files.")
    return cameras, calibration or cameras.load_calibration()
