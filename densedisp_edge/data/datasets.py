"""Stereo datasets with ground truth, recognized by their directory layout."""

import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from densedisp_edge.data.disparity_files import DISPARITY_SUFFIXES, KITTI_SCALE, read_disparity
from densedisp_edge.data.image_sources import NOT_AN_IMAGE
from densedisp_edge.data.images import list_entries, list_files, read_pair, read_raw_image
from densedisp_edge.data.pairing import describe_exclusions, pair_files
from densedisp_edge.data.scene import Scene, compute_visibility
from densedisp_edge.errors import InputError, SetupError

MAX_SEARCH_DEPTH = 8  # in directory levels
ETH3D_SCENE_PREFIXES = ("delivery_area_", "electro_", "forest_", "playground_", "terrains_", "terrace_")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BadPixelRule:
    """A pixel is bad if its error exceeds both `threshold_px` and `threshold_fraction` of its true disparity."""

    threshold_px: float
    threshold_fraction: float = 0.0

    def __str__(self) -> str:
        return f">{self.threshold_px:g} px" + (
            f" and >{self.threshold_fraction:.0%}" if self.threshold_fraction else ""
        )

    def compute_relative_error(self, disparity: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
        """Return each pixel's error divided by its threshold, so over 1 is bad. A NaN in `disparity` gives infinity."""
        error = np.abs(np.where(np.isnan(disparity), np.inf, disparity) - ground_truth)
        return error / np.maximum(self.threshold_px, self.threshold_fraction * ground_truth)


@dataclass(frozen=True)
class Dataset:
    """A benchmark's evaluation protocol.

    Attributes:
        name: The name in tables and in the evaluation JSON.
        rule: The definition of a bad pixel.
        max_disparity: The disparity range for evaluation. None derives it from each pair's ground truth.
    """

    name: str
    rule: BadPixelRule
    max_disparity: int | None = None


KITTI_2015 = Dataset("KITTI 2015", BadPixelRule(3, 0.05), 128)
KITTI_2012 = Dataset("KITTI 2012", BadPixelRule(3), 128)
ETH3D = Dataset("ETH3D", BadPixelRule(1))
MIDDLEBURY = Dataset("Middlebury 2014-2021", BadPixelRule(2))
MIDDLEBURY_LEGACY = Dataset("Middlebury 2001-2006", BadPixelRule(1))
SCENE_FLOW = Dataset("Scene Flow", BadPixelRule(3), 192)
CUSTOM = Dataset("Plain folders", BadPixelRule(2))

# The dataset, and its left, right and ground-truth directories, in order of preference.
KITTI_LAYOUTS = (
    (KITTI_2015, "image_2", "image_3", "disp_noc_0"),
    (KITTI_2012, "image_0", "image_1", "disp_noc"),
    (KITTI_2012, "colored_0", "colored_1", "disp_noc"),
)


@dataclass(frozen=True)
class DatasetPair:
    """The files of one scene, and how to decode its ground truth.

    Attributes:
        dataset: The dataset that the scene belongs to.
        left, right: The images.
        ground_truth: The left view's disparity map.
        mask: An image that is 255 at non-occluded pixels.
        disparity_scale: The stored value of 1 px of disparity in an integer ground truth.
        full_width: Replaces `disparity_scale` for a dataset that is published at several sizes, and always stores
            the disparity at its full width in pixels.
        excludes_occlusions: Whether the ground truth is unknown at all occluded pixels.
    """

    dataset: Dataset
    left: Path
    right: Path
    ground_truth: Path
    mask: Path | None = None
    disparity_scale: float | None = None
    full_width: int | None = None
    excludes_occlusions: bool = False

    def load(self) -> Scene:
        """Read the files. Raise InputError if one is invalid, their sizes differ, or no pixel can be scored."""
        left, right = read_pair(self.left, self.right)
        scale = max(round(self.full_width / left.shape[1]), 1) if self.full_width else self.disparity_scale
        disparity = read_disparity(self.ground_truth, scale)
        self._check_size(self.ground_truth, disparity, left)
        visible = np.isfinite(disparity)
        if self.mask:
            self._check_size(self.mask, mask := read_raw_image(self.mask), left)
            visible &= np.atleast_3d(mask)[..., 0] == 255
        elif not self.excludes_occlusions:
            visible = compute_visibility(disparity)
        if not visible.any():
            raise InputError(f"{self.ground_truth} has no known, non-occluded pixel. Repair or remove that pair.")
        return Scene(left, right, disparity, visible)

    @property
    def files(self) -> list[Path]:
        """All files that `load` reads."""
        return [path for path in (self.left, self.right, self.ground_truth, self.mask) if path]

    def _check_size(self, path: Path, values: np.ndarray, left: np.ndarray) -> None:
        if values.shape[:2] != left.shape[:2]:
            raise InputError(
                f"{path} is {values.shape[1]}x{values.shape[0]} but {self.left} is "
                f"{left.shape[1]}x{left.shape[0]}. Provide the ground truth at the size of the images."
            )


def _find_kitti_pairs(directory: Path, entry_names: set[str]) -> Iterator[DatasetPair]:
    for dataset, left_name, right_name, truth_name in KITTI_LAYOUTS:
        if {left_name, right_name, truth_name} <= entry_names:
            for truth in list_files(directory / truth_name):
                views = directory / left_name / truth.name, directory / right_name / truth.name
                yield DatasetPair(dataset, *views, truth, disparity_scale=KITTI_SCALE, excludes_occlusions=True)
            return


def _is_eth3d_scene(directory: Path) -> bool:
    """ETH3D uses Middlebury's layout. It differs in its scene names, and in that its ndisp equals the width."""
    calibration_path = directory / "calib.txt"
    lines = calibration_path.read_bytes().split() if calibration_path.is_file() else []
    return directory.name.startswith(ETH3D_SCENE_PREFIXES) or any(
        line.startswith(b"width=") and b"ndisp=" + line.removeprefix(b"width=") in lines for line in lines
    )


def _find_middlebury_pairs(directory: Path, entry_names: set[str]) -> Iterator[DatasetPair]:
    def find_file(*names: str) -> Path | None:
        return next((directory / name for name in names if name in entry_names), None)

    if truth := find_file("disp0GT.pfm", "disp0.pfm"):  # 2014, 2021, MiddEval3 and ETH3D
        dataset = ETH3D if _is_eth3d_scene(directory) else MIDDLEBURY
        # ETH3D's two archives unpack to two_view_training and two_view_training_gt.
        sibling_directory = directory.parent.parent / directory.parent.name.removesuffix("_gt") / directory.name
        left = find_file("im0.png") or sibling_directory / "im0.png"
        yield DatasetPair(dataset, left, left.with_name("im1.png"), truth, find_file("mask0nocc.png"))
    elif truth := find_file("disp1.png"):  # 2005 and 2006
        left = find_file("view1.png") or directory / "Illum1/Exp1/view1.png"
        yield DatasetPair(MIDDLEBURY_LEGACY, left, left.with_name("view5.png"), truth, full_width=1330)
    elif truth := find_file("disp2.png", "disp2.pgm"):
        left, right = (find_file(f"{stem}.png") or directory / f"{stem}.ppm" for stem in ("im2", "im6"))
        if directory.name.lower().startswith(("cones", "teddy")) or truth.suffix == ".png":  # 2003
            yield DatasetPair(MIDDLEBURY_LEGACY, left, right, truth, find_file("occl.png"), full_width=1800)
        else:  # 2001
            yield DatasetPair(MIDDLEBURY_LEGACY, left, right, truth, disparity_scale=8)
    elif truth := find_file("truedisp.row3.col3.pgm"):  # Tsukuba
        left, right = directory / "scene1.row3.col3.ppm", directory / "scene1.row3.col4.ppm"
        yield DatasetPair(MIDDLEBURY_LEGACY, left, right, truth, disparity_scale=16)


def _pair_directories(
    dataset: Dataset, left_directory: Path, right_directory: Path, truth_directory: Path
) -> list[DatasetPair]:
    """Match the files of three directories by frame, and log every file that is not used."""
    left_paths, right_paths = list_files(left_directory), list_files(right_directory)
    truth_paths = list_files(truth_directory, DISPARITY_SUFFIXES)
    if not left_paths:
        return []
    if not truth_paths:
        raise InputError(f"{truth_directory} holds no disparity maps. Save them there as PFM, NPY or 16-bit PNG.")
    if not right_paths:
        raise InputError(f"{right_directory} holds no images. Add the right camera's images.")
    view_pairing, truth_pairing = pair_files(left_paths, right_paths), pair_files(left_paths, truth_paths)
    truth_by_left = dict(truth_pairing.pairs)
    pairs = [
        DatasetPair(dataset, left, right, truth_by_left[left])
        for left, right in view_pairing.pairs
        if left in truth_by_left
    ]
    # The reason to report for each entry if it is unused. A later reason replaces an earlier one.
    reasons = dict.fromkeys(list_entries(left_directory) + list_entries(right_directory), NOT_AN_IMAGE)
    reasons |= dict.fromkeys(list_entries(truth_directory), "it has no disparity map suffix")
    reasons |= dict.fromkeys(left_paths + right_paths + truth_paths, "its frame lacks a view or the disparity")
    used_paths = {path for pair in pairs for path in pair.files}
    excluded = {path: reason for path, reason in reasons.items() if path not in used_paths}
    for message in filter(None, (view_pairing.notice, truth_pairing.notice, *describe_exclusions(excluded))):
        logger.warning(message)
    return pairs


def _find_left_right_pairs(directory: Path, entry_names: set[str]) -> Iterator[DatasetPair]:
    """Find left/ and right/, either with disparity/ beside them, or with Scene Flow's parallel disparity tree."""
    entries = {name.lower(): directory / name for name in entry_names}
    if "left" not in entries or "right" not in entries or not entries["left"].is_dir():
        return
    render_pass = next((path for path in directory.resolve().parents if path.name.startswith("frames_")), None)
    if "disparity" in entries:
        yield from _pair_directories(CUSTOM, entries["left"], entries["right"], entries["disparity"])
    elif render_pass and render_pass.with_name("disparity").is_dir():
        truth_directory = render_pass.with_name("disparity") / directory.resolve().relative_to(render_pass) / "left"
        yield from _pair_directories(SCENE_FLOW, entries["left"], entries["right"], truth_directory)


def _search_directory(directory: Path, depth: int, visited: set[Path]) -> Iterator[DatasetPair]:
    """Yield the pairs in `directory`, or else those in its subdirectories. `visited` breaks symbolic link cycles."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    entries = list_entries(directory)
    entry_names = {entry.name for entry in entries}
    pairs = [
        *_find_kitti_pairs(directory, entry_names),
        *_find_middlebury_pairs(directory, entry_names),
        *_find_left_right_pairs(directory, entry_names),
    ]
    yield from pairs
    if not pairs and depth < MAX_SEARCH_DEPTH:
        for subdirectory in filter(Path.is_dir, entries):
            yield from _search_directory(subdirectory, depth + 1, visited)


def find_pairs(*directories: Path) -> list[DatasetPair]:
    """Find the pairs with ground truth in and below `directories`, without reading the images.

    Each ground-truth file is used once, even if Scene Flow's two render passes or two of `directories` share it.

    Raises:
        InputError: A directory does not exist or has no known layout, or a ground-truth file lacks an image.
    """
    pairs_by_truth: dict[Path, DatasetPair] = {}
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory. Check the path.")
        if not (pairs := list(_search_directory(directory, 0, set()))):
            raise InputError(
                f"{directory} holds no stereo pairs with ground truth. Give a KITTI, Middlebury, ETH3D or "
                "Scene Flow directory, or one that contains left/, right/ and disparity/."
            )
        pairs_by_truth |= {pair.ground_truth.resolve(): pair for pair in pairs}
    for pair in pairs_by_truth.values():
        if missing_path := next((path for path in (pair.left, pair.right) if not path.is_file()), None):
            raise InputError(f"{pair.ground_truth} lacks its image {missing_path}. Add it, or remove the ground truth.")
    return list(pairs_by_truth.values())


def load_motorcycle_scene() -> Scene:
    """Return Middlebury 2014's Motorcycle at 741x500 from scikit-image. Raise SetupError if that is not installed."""
    try:
        from skimage.data import stereo_motorcycle
    except ModuleNotFoundError as error:
        raise SetupError(
            "The Motorcycle pair comes from scikit-image, which is not installed. In the project's directory, "
            "run `make demo`, or `pip install scikit-image`, which needs a C++ compiler on Python 3.15."
        ) from error
    left_rgb, right_rgb, disparity = stereo_motorcycle()
    disparity = np.where(np.isfinite(disparity), disparity, np.float32(np.nan))
    return Scene(left_rgb[..., ::-1].copy(), right_rgb[..., ::-1].copy(), disparity, compute_visibility(disparity))


def compute_mtime_fingerprint(pairs: Sequence[DatasetPair]) -> int:
    """Return a checksum of the files' sizes and modification times. Checkpoints store it, so it must not change."""
    stat_results = (path.stat() for pair in pairs for path in pair.files)
    return zlib.crc32(repr([(stat.st_size, stat.st_mtime_ns) for stat in stat_results]).encode())


def compute_content_fingerprint(pairs: Sequence[DatasetPair]) -> int:
    """Return a checksum of each file's size and three 1 kB samples, which is equal for a copy on another machine.

    Studies store it, so it must not change.
    """
    checksum = 0
    for path in (path for pair in pairs for path in pair.files):
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for quarter in (1, 2, 3):
                file.seek(size * quarter // 4)
                checksum = zlib.crc32(b"%d" % size + file.read(1024), checksum)
    return checksum
