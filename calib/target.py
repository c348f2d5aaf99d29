"""Calibration targets (chessboard and ChArUco): corner detection in a stereo pair, and rendering for printing."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np

from densedisp_edge.calib.chessboard_grid import GridExtent, classify_grid
from densedisp_edge.errors import InputError
from densedisp_edge.files import write_atomically
from densedisp_edge.limits import check_count

MAX_DETECTION_SIDE_PX = 1400  # larger images are downscaled for chessboard detection; corners are refined at full size
MIN_DETECTION_SIDE_PX = 32
SUBPIXEL_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 40, 0.001)
SUBPIXEL_WINDOW_FRACTION = 0.3  # the window's half-size, relative to the smallest square in the image
MIN_CHARUCO_CORNER_COUNT = 8
MIN_BOARD_SIDE, MAX_BOARD_SIDE = 3, 60  # the limits of each dimension of a target's shape
_SIZE_MISMATCHES = {GridExtent.PARTIAL: "has more corners than", GridExtent.INVALID: "does not match"}


@dataclass(frozen=True, eq=False)
class TargetObservation:
    """The corners of the target that were detected in both images of one pair.

    Attributes:
        name: The name of the pair's file or frame.
        object_points_m: The corners in the target's frame, float64 [N,3].
        image_points_px: The corners in the first image and in the second, float64 [2,N,2].
        is_whole_chessboard: Whether both images show that the chessboard ends at all sides of these corners.
    """

    name: str
    object_points_m: np.ndarray
    image_points_px: np.ndarray
    is_whole_chessboard: bool = False


def downscale_for_detection(gray: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `gray` with a longer side of at most `MAX_DETECTION_SIDE_PX`, and the scale that was applied."""
    scale = min(MAX_DETECTION_SIDE_PX / max(gray.shape), 1)
    return cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), scale


def align_corner_order(reference: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Reorder a grid of chessboard corners to correspond to `reference`.

    A chessboard is symmetric, so the detector may number the corners of two images from different ends.

    Args:
        reference: The corners in the first image, [rows,columns,2].
        corners: The corners in the second image, [rows,columns,2].

    Returns:
        The flip of `corners` (or, for a square grid, of its transpose) that correlates best with `reference`, [N,2].
    """
    grids = [corners, corners.transpose(1, 0, 2)] if corners.shape[0] == corners.shape[1] else [corners]
    candidates = (grid[::y_step, ::x_step].reshape(-1, 2) for grid in grids for y_step in (1, -1) for x_step in (1, -1))
    centered_reference = reference.reshape(-1, 2) - reference.reshape(-1, 2).mean(0)
    return max(candidates, key=lambda points: float(np.sum(centered_reference * (points - points.mean(0)))))


@dataclass(frozen=True)
class CalibrationTarget:
    """A planar chessboard or ChArUco target.

    Attributes:
        shape: (columns, rows) of a chessboard's inner corners, or of a ChArUco target's squares.
        square_m: The side of a square.
        marker_m: The side of an ArUco marker, or None for a chessboard.
        dictionary: The name of OpenCV's predefined marker dictionary.
    """

    shape: tuple[int, int]
    square_m: float
    marker_m: float | None = None
    dictionary: str = "4X4_50"

    def __post_init__(self) -> None:
        for count in self.shape:
            check_count(count, "Each dimension of --board", MIN_BOARD_SIDE, MAX_BOARD_SIDE)
        if self.marker_m is None:
            return
        if self.marker_m >= self.square_m:
            raise InputError(
                f"--marker must be smaller than --square, got {self.marker_m * 1000:g} mm and "
                f"{self.square_m * 1000:g} mm."
            )
        if len(self.aruco_dictionary.bytesList) < (marker_count := self.shape[0] * self.shape[1] // 2):
            raise InputError(
                f"--dictionary {self.dictionary} has fewer than the target's {marker_count} markers. Use a larger one."
            )

    def __str__(self) -> str:
        """Describe the target. A rig file stores this text as `origin.board`."""
        shape, squares = f"{self.shape[0]}x{self.shape[1]}", f"{self.square_m * 1000:g} mm squares"
        if self.marker_m is None:
            return f"{shape} chessboard of {squares}"
        return f"{shape} ChArUco board of {squares} and {self.marker_m * 1000:g} mm markers from {self.dictionary}"

    @cached_property
    def aruco_dictionary(self) -> cv2.aruco.Dictionary:
        """OpenCV's dictionary of the name `dictionary`."""
        names = {name.removeprefix("DICT_").upper(): name for name in dir(cv2.aruco) if name.startswith("DICT_")}
        if (name := names.get(self.dictionary.strip().upper().removeprefix("DICT_"))) is None:
            raise InputError(f"--dictionary must be one of OpenCV's, such as 4X4_50, got {self.dictionary!r}.")
        return cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, name))

    @cached_property
    def _charuco_layouts(self) -> list[cv2.aruco.CharucoBoard]:
        """The layouts to try: `shape`, then its transpose. With an even row count, OpenCV before 4.6 drew another."""
        layouts = []
        for shape in dict.fromkeys((self.shape, self.shape[::-1])):
            for is_legacy in (False,) if shape[1] % 2 else (False, True):
                layouts.append(cv2.aruco.CharucoBoard(shape, self.square_m, self.marker_m or 0, self.aruco_dictionary))
                layouts[-1].setLegacyPattern(is_legacy)
        return layouts

    def detect_corners(self, name: str, first: np.ndarray, second: np.ndarray) -> TargetObservation | str:
        """Detect the target in a pair of uint8 BGR images [H,W,3].

        Returns:
            An observation called `name`, or the reason why detection failed.
        """
        gray_images = [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in (first, second)]
        if self.marker_m:
            return self._detect_charuco(name, gray_images)
        grids, is_whole = [], True
        for ordinal, gray in zip(("first", "second"), gray_images, strict=True):
            if (grid := self._detect_chessboard(gray)) is None:
                return f"no complete chessboard in the {ordinal} image"
            if comparison := _SIZE_MISMATCHES.get(extent := classify_grid(gray, grid)):
                return f"the chessboard in the {ordinal} image {comparison} --board"
            grids.append(grid)
            is_whole &= extent == GridExtent.COMPLETE
        y, x = np.indices(self.shape[::-1]).reshape(2, -1) * self.square_m
        image_points = np.array([grids[0].reshape(-1, 2), align_corner_order(*grids)], float)
        return TargetObservation(name, np.column_stack([x, y, np.zeros_like(x)]), image_points, is_whole)

    def _detect_chessboard(self, gray: np.ndarray) -> np.ndarray | None:
        """Return the corners [rows,columns,2], or None.

        The sector-based detector is more accurate. The classic detector finds some chessboards that it misses.
        """
        downscaled, scale = downscale_for_detection(gray)
        if min(downscaled.shape) < MIN_DETECTION_SIDE_PX:
            return None
        is_subpixel, corners = cv2.findChessboardCornersSB(downscaled, self.shape)
        if not is_subpixel:
            flags = cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_NORMALIZE_IMAGE | cv2.CALIB_CB_FAST_CHECK
            is_found, corners = cv2.findChessboardCorners(downscaled, self.shape, flags=flags)
            if not is_found:
                return None
        grid = ((corners + 0.5) / scale - 0.5).reshape(*self.shape[::-1], 2)
        if is_subpixel and scale == 1:
            return grid
        min_square_px = min(np.linalg.norm(np.diff(grid, axis=axis), axis=2).min() for axis in (0, 1))
        window = (int(np.clip(SUBPIXEL_WINDOW_FRACTION * min_square_px, 2, 15)),) * 2
        return cv2.cornerSubPix(gray, grid.reshape(-1, 1, 2), window, (-1, -1), SUBPIXEL_CRITERIA).reshape(grid.shape)

    def _detect_charuco(self, name: str, gray_images: list[np.ndarray]) -> TargetObservation | str:
        for layout in self._charuco_layouts:
            detector = cv2.aruco.CharucoDetector(layout)
            (first, first_ids), (second, second_ids) = (detector.detectBoard(gray)[:2] for gray in gray_images)
            if first_ids is None or second_ids is None:
                continue
            common_ids, first_indices, second_indices = np.intersect1d(first_ids, second_ids, return_indices=True)
            object_points = np.array(layout.getChessboardCorners(), float).reshape(-1, 3)[common_ids]
            # The corners must span at least three rows and three columns to constrain the pose.
            if len(common_ids) >= MIN_CHARUCO_CORNER_COUNT and min(len(set(axis)) for axis in object_points.T[:2]) > 2:
                image_points = [first.reshape(-1, 2)[first_indices], second.reshape(-1, 2)[second_indices]]
                return TargetObservation(name, object_points, np.array(image_points, float))
        return "too few ChArUco corners common to both images"

    def _list_black_rectangles(self) -> list[tuple[float, float, float, float]]:
        """Return (left, top, width, height) of each black square and each run of black marker cells, in squares."""
        column_count, row_count = self.shape if self.marker_m else np.add(self.shape, 1)
        rectangles: list[tuple[float, float, float, float]] = [
            (x, y, 1, 1) for y in range(row_count) for x in range(column_count) if (x + y) % 2 == 0
        ]
        if self.marker_m:
            cell_count = self.aruco_dictionary.markerSize + 2  # including the marker's border
            cell_side = self.marker_m / self.square_m / cell_count
            for marker_id, corners in enumerate(self._charuco_layouts[0].getObjPoints()):
                left, top = np.reshape(corners, (4, 3))[:, :2].min(0) / self.square_m
                for y, row in enumerate(self.aruco_dictionary.generateImageMarker(marker_id, cell_count)):
                    runs = (list(run) for value, run in groupby(range(cell_count), row.__getitem__) if value == 0)
                    rectangles += [
                        (left + run[0] * cell_side, top + y * cell_side, len(run) * cell_side, cell_side)
                        for run in runs
                    ]
        return rectangles

    def save_svg(self, path: Path) -> None:
        """Write the target as SVG at its physical size, with a white margin of half a square."""
        if path.suffix.lower() != ".svg":
            raise InputError(f"--print-board must end in .svg, a format that preserves the size, got {path.name}.")
        rectangles, square_mm = np.array(self._list_black_rectangles()), self.square_m * 1000
        width, height = (rectangles[:, :2] + rectangles[:, 2:]).max(0) + 1
        outline = "".join(f"M{x:.5f} {y:.5f}h{dx:.5f}v{dy:.5f}h{-dx:.5f}z" for x, y, dx, dy in rectangles)
        svg = (
            '<svg xmlns="http://www.w3.org/2000/svg" '
            f'width="{width * square_mm:g}mm" height="{height * square_mm:g}mm" '
            f'viewBox="-0.5 -0.5 {width:g} {height:g}"><rect x="-0.5" y="-0.5" width="{width:g}" height="{height:g}" '
            f'fill="white"/><path d="{outline}"/></svg>\n'
        )
        write_atomically(path, svg.encode())
