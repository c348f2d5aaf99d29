"""Resolving files, directories and glob patterns to stereo pairs."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from densedisp_edge.data import euroc
from densedisp_edge.data.images import IMAGE_SUFFIXES, get_natural_sort_key, list_entries, list_files
from densedisp_edge.data.pairing import (
    MAX_SKEW_SECONDS,
    check_unique_stems,
    pair_files,
    sort_by_timestamp,
    split_by_camera,
)
from densedisp_edge.errors import InputError

# The left and right image directories, in order of preference.
CAMERA_DIRECTORIES = (
    ("left", "right"),
    ("cam0", "cam1"),  # EuRoC
    ("image_2", "image_3"),  # KITTI 2015, object and odometry
    ("image_02", "image_03"),  # KITTI raw
    ("image_0", "image_1"),  # KITTI 2012 and odometry, grayscale
    ("colored_0", "colored_1"),  # KITTI 2012
    ("image_00", "image_01"),  # KITTI raw, grayscale
)
MIDDLEBURY_FILES = ("im0.png", "im1.png", "calib.txt")
NOT_AN_IMAGE = "it has no image suffix"


@dataclass(frozen=True)
class ImageSource:
    """The image files of a stereo sequence.

    Attributes:
        groups: The files of each frame: the left and right image, or one side-by-side image.
        excluded: The reason for each file that is in no group.
        notices: Messages for the user about how the files were paired.
        timestamps_ns: Each group's capture time for a EuRoC sequence, and otherwise empty.
        calibration_files: The calibration files that belong to the sequence.
    """

    groups: Sequence[Sequence[Path]]
    excluded: dict[Path, str] = field(default_factory=dict)
    notices: Sequence[str] = ()
    timestamps_ns: Sequence[int] = ()
    calibration_files: Sequence[Path] = ()


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _find_camera_directories(entries: Sequence[Path]) -> tuple[Path, Path] | None:
    by_name = {path.name.lower(): path for path in entries}
    candidates = (
        (by_name[left], by_name[right]) for left, right in CAMERA_DIRECTORIES if {left, right} <= by_name.keys()
    )
    return next((cameras for cameras in candidates if all(map(Path.is_dir, cameras))), None)


def _find_nested_camera_directories(directory: Path, entries: Sequence[Path]) -> tuple[Path, Path] | None:
    """Search one level down, as for EuRoC's mav0 and KITTI's training."""
    candidates = (_find_camera_directories(list_entries(path)) for path in entries if path.is_dir())
    sequences = [cameras for cameras in candidates if cameras]
    if len(sequences) > 1:
        raise InputError(f"{directory} holds {len(sequences)} sequences. Give one, such as {sequences[0][0].parent}.")
    return sequences[0] if sequences else None


def _resolve_image_directory(path: Path) -> Path:
    """EuRoC and KITTI raw store each camera's images in a subdirectory."""
    subdirectory = path / euroc.IMAGE_DIRECTORY
    return subdirectory if subdirectory.is_dir() and not list_files(path) else path


def _expand_source(source: Path) -> list[Path]:
    if source.is_dir():
        if not any(map(_is_image, entries := list_entries(source))):
            content = f", only entries such as {entries[0].name}" if entries else ""
            raise InputError(
                f"{source} holds no images{content}. Give the directory that has the files directly in it, "
                f"with one of the suffixes {' '.join(sorted(IMAGE_SUFFIXES))}."
            )
        return entries
    matches = [source] if source.exists() else sorted(map(Path, glob.glob(str(source))), key=get_natural_sort_key)  # noqa: PTH207
    if not matches:
        raise InputError(f"{source} does not exist. Check the path.")
    return matches


def _select_images(paths: list[Path]) -> tuple[list[Path], dict[Path, str]]:
    """Return the images and the excluded files. If no path has an image suffix, the decoder decides."""
    images = list(filter(_is_image, paths))
    return (images, {path: NOT_AN_IMAGE for path in paths if not _is_image(path)}) if images else (paths, {})


def _pair_two_sources(sources: Sequence[Path], max_skew_seconds: float) -> ImageSource:
    if sources[0].is_dir() != sources[1].is_dir() and all(map(Path.exists, sources)):
        raise InputError(
            f"Of {sources[0]} and {sources[1]}, only one is a directory. Give two images or two directories."
        )
    if all(map(Path.is_file, sources)):
        return ImageSource([sources])
    sources = [_resolve_image_directory(source) for source in sources]
    (first, first_excluded), (second, second_excluded) = (_select_images(_expand_source(path)) for path in sources)
    timestamps_ns: dict[Path, int] = {}
    notices = []
    for source, images in zip(sources, (first, second), strict=True):
        if index_file := euroc.find_camera_file(source, euroc.INDEX_FILE):
            timestamps_ns |= (indexed_timestamps := euroc.read_timestamps_ns(index_file))
            if missing := sorted(indexed_timestamps.keys() - images):
                notices.append(f"{index_file} lists {len(missing)} missing images, the first being {missing[0].name}.")
    pairing = pair_files(first, second, timestamps_ns, max_skew_seconds)
    sensor_files = [path for source in sources if (path := euroc.find_camera_file(source, euroc.SENSOR_FILE))]
    is_euroc = bool(timestamps_ns or sensor_files)
    timeline = sort_by_timestamp(pairing.pairs, timestamps_ns) if is_euroc else []
    return ImageSource(
        [pair for _, pair in timeline] or pairing.pairs,
        first_excluded | second_excluded | pairing.excluded,
        [*notices, *filter(None, [pairing.notice])],
        [timestamp for timestamp, _ in timeline],
        sensor_files,
    )


def _pair_labeled_files(paths: list[Path], max_skew_seconds: float) -> ImageSource:
    images, excluded = _select_images(paths)
    if not (cameras := split_by_camera(images)):
        check_unique_stems(images)
        return ImageSource([[path] for path in images], excluded)
    pairing = pair_files(*cameras, max_skew_seconds=max_skew_seconds)
    labeled_paths = {*cameras[0], *cameras[1]}
    excluded |= {
        path: "its name has no camera label such as left or right" for path in images if path not in labeled_paths
    }
    return ImageSource(pairing.pairs, excluded | pairing.excluded, list(filter(None, [pairing.notice])))


def _resolve_directory(directory: Path, max_skew_seconds: float) -> ImageSource:
    *views, calibration_file = (directory / name for name in MIDDLEBURY_FILES)
    if all(path.is_file() for path in (*views, calibration_file)):
        return ImageSource([views], calibration_files=[calibration_file])
    entries = list_entries(directory)
    images = list(filter(_is_image, entries))
    cameras = _find_camera_directories(entries) or (
        None if images else _find_nested_camera_directories(directory, entries)
    )
    if not cameras:
        return _pair_labeled_files(entries if images else _expand_source(directory), max_skew_seconds)
    source = _pair_two_sources(cameras, max_skew_seconds)
    source.excluded.update(dict.fromkeys(images, f"it is outside {cameras[0].name} and {cameras[1].name}"))
    return source


def resolve_images(sources: Sequence[Path], max_skew_seconds: float = MAX_SKEW_SECONDS) -> ImageSource:
    """Resolve files, directories and glob patterns to the frames of a sequence, as docs/inputs.md describes.

    Args:
        sources: Two paths are the two cameras. Any other number hold a known directory layout, files with camera
            labels, or side-by-side files.
        max_skew_seconds: The largest difference between the capture times of a pair.

    Raises:
        InputError: A source does not exist or has no images, or the pairing is ambiguous.
    """
    if len(sources) == 2:
        return _pair_two_sources(sources, max_skew_seconds)
    if len(sources) == 1 and sources[0].is_dir():
        return _resolve_directory(sources[0], max_skew_seconds)
    paths = {path for source in sources for path in _expand_source(source)}
    return _pair_labeled_files(sorted(paths, key=get_natural_sort_key), max_skew_seconds)
