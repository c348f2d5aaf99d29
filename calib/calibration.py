"""The public `Calibration`: a rig's rectified geometry, and conversion from disparity to depth and 3D points."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from densedisp_edge.arguments import to_list, to_number, to_number_pair, to_path, to_positive_number, to_size, to_text
from densedisp_edge.calib.camera_model import CalibrationRecord, RectifiedGeometry, StereoCameraModel, check_baseline
from densedisp_edge.calib.formats import ReadOptions, get_output_format, read_record, write_record
from densedisp_edge.calib.lens import Lens, Size, scale_point
from densedisp_edge.errors import InputError
from densedisp_edge.units import format_size, parse_meters

PathArgument = str | PathLike[str]

YAW_UNCERTAINTY_KEY = "yaw_uncertainty_deg"  # in the `origin` of a calibration that was refined without a reference
# For a file that states no image size: the largest offset of the principal point from the image center,
# as a fraction of the width or height.
MAX_CENTER_OFFSET_FRACTION = 0.06
SIZE_TOLERANCE = 0.02  # the relative difference below which two widths or aspect ratios count as equal
COMMON_SENSOR_SIZES = (
    *((320, 240), (640, 360), (640, 400), (640, 480), (640, 512), (672, 376), (752, 480), (800, 600), (848, 480)),
    *((960, 600), (1024, 768), (1280, 720), (1280, 800), (1280, 960), (1280, 1024), (1440, 1080), (1600, 1200)),
    *((1920, 1080), (1920, 1200), (2592, 1944), (1242, 375), (1241, 376), (1238, 374), (1226, 370), (1224, 370)),
)


def _to_pixels(value: ArrayLike, name: str) -> np.ndarray:
    """Convert to float64 [N,2]. One point [2] and OpenCV's layout [N,1,2] are accepted too."""
    try:
        pixels = np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers with the shape [N,2], got {value!r:.200}.") from error
    if pixels.size and pixels.shape not in ((2,), (pixels.size // 2, 2), (pixels.size // 2, 1, 2)):
        raise InputError(f"{name} must have the shape [N,2], got {list(pixels.shape)}.")
    return pixels.reshape(-1, 2)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A calibrated stereo rig.

    Attributes:
        size: The image size (width, height), or None if the file did not state it.
        focal_px: The focal length of the rectified images.
        centre_px: The principal point (x, y) of the rectified left image.
        baseline: The distance between the cameras, in meters: 0.001 to 20.
        disparity_offset_px: The x of the right principal point minus that of the left (Middlebury's `doffs`).
        camera_model: The physical cameras, or None if the images are already rectified and the left one is first.
        other_modes: Calibrations of the same rig in sensor modes of other sizes.
        origin: Metadata on how the calibration was made, and its yaw reference. It is ignored in comparisons.
    """

    size: Size | None
    focal_px: float
    centre_px: tuple[float, float]
    baseline: float
    disparity_offset_px: float = 0.0
    camera_model: StereoCameraModel | None = None
    other_modes: tuple["Calibration", ...] = field(default=(), repr=False)
    origin: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        converted_fields = {
            "size": None if self.size is None else to_size(self.size, "size"),
            "focal_px": to_positive_number(self.focal_px, "focal_px"),
            "centre_px": to_number_pair(self.centre_px, "centre_px"),
            "baseline": to_positive_number(self.baseline, "baseline", parse_meters),
            "disparity_offset_px": to_number(self.disparity_offset_px, "disparity_offset_px"),
            "other_modes": tuple(to_list(self.other_modes)),
        }
        for name, value in converted_fields.items():
            object.__setattr__(self, name, value)
        check_baseline(self.baseline)
        if not isinstance(self.camera_model, StereoCameraModel | None):
            raise InputError(f"camera_model must be a StereoCameraModel or None, got {self.camera_model!r}.")
        if not all(isinstance(mode, Calibration) for mode in self.other_modes):
            raise InputError(f"other_modes must be a sequence of Calibration, got {self.other_modes!r}.")
        if not isinstance(self.origin, Mapping):
            raise InputError(f"origin must be a mapping, got {self.origin!r}.")

    @classmethod
    def from_camera_model(cls, camera_model: StereoCameraModel, size: Size | None) -> "Calibration":
        """Create the calibration that rectifies the images of `camera_model`, which have `size`."""
        return cls._from_record(CalibrationRecord.from_camera_model(camera_model, size))

    @classmethod
    def _from_record(cls, record: CalibrationRecord) -> "Calibration":
        needs_camera_model = record.camera_model.is_swapped or not record.camera_model.is_rectified
        return cls(
            size=record.size,
            focal_px=record.rectified.focal_px,
            centre_px=record.rectified.center_px,
            baseline=record.rectified.baseline_m,
            disparity_offset_px=record.rectified.disparity_offset_px,
            camera_model=record.camera_model if needs_camera_model else None,
            other_modes=tuple(map(cls._from_record, record.other_modes)),
            origin=record.origin,
        )

    def _to_record(self) -> CalibrationRecord:
        return CalibrationRecord(
            camera_model=self.cameras,
            size=self.size,
            rectified=self._rectified_geometry,
            other_modes=tuple(mode._to_record() for mode in self.other_modes),
            origin=self.origin,
        )

    @staticmethod
    def load(
        *paths: PathArgument | Iterable[PathArgument],
        unit: str | None = None,
        size: Size | str | None = None,
        lens: str | None = None,
    ) -> "Calibration":
        """Load a calibration in any supported format, which is detected from the content.

        Args:
            paths: One or more files, a list of them, or their directory.
            unit: The unit of the translation, for a file that states none: mm, cm, m, in, or a length such as 25mm.
            size: The image size, for a file that states none. For any other file, it selects the sensor mode.
            lens: `pinhole` or `fisheye`, for a file that has 4 distortion coefficients and states no lens model.

        Raises:
            InputError: A file is missing, malformed or incomplete, or describes an unusable rig.
        """
        size = None if size is None else to_size(size, "size")
        file_paths = [to_path(path, "Each of paths") for argument in paths for path in to_list(argument)]
        options = ReadOptions(
            unit=None if unit is None else to_text(unit, "unit"),
            size=size,
            lens=None if lens is None else to_text(lens, "lens").strip().lower(),
        )
        calibration = Calibration._from_record(read_record(file_paths, options))
        if size is None:
            return calibration
        if calibration.size is None:
            return replace(Calibration.from_camera_model(calibration.cameras, size), origin=calibration.origin)
        return replace(calibration.at_size(size), other_modes=())

    def save(self, path: PathArgument, format: str = "dde") -> None:
        """Write the calibration atomically.

        Args:
            path: The output file, or for `ros` the output directory.
            format: `dde` for a rig file, `opencv` for FileStorage YAML or XML (by the suffix of `path`), or `ros`
                for the camera_info files left.yaml and right.yaml.

        Raises:
            InputError: `format` is unknown or cannot represent this calibration.
        """
        output_format = get_output_format(to_text(format, "format"))
        if YAW_UNCERTAINTY_KEY in self.origin and output_format is not get_output_format("dde"):
            raise InputError(
                f"The calibration's yaw is unverified, and the {format} format cannot record that. Use the dde format."
            )
        calibration = self.reversed() if self.is_swapped and not output_format.stores_source_order else self
        write_record(calibration._to_record(), to_path(path, "path"), output_format)

    @property
    def _rectified_geometry(self) -> RectifiedGeometry:
        return RectifiedGeometry(self.focal_px, self.centre_px, self.baseline, self.disparity_offset_px)

    @property
    def cameras(self) -> StereoCameraModel:
        """`camera_model`, or the model of the rectified cameras if that is None."""
        return self.camera_model or self._rectified_geometry.to_camera_model()

    @property
    def is_swapped(self) -> bool:
        """Whether the first image of a pair is the right camera's."""
        return self.cameras.is_swapped

    @property
    def intrinsics(self) -> np.ndarray:
        """The camera matrix of the rectified left image, float64 [3,3]."""
        return Lens((self.focal_px, self.focal_px), self.centre_px).matrix

    def reversed(self) -> "Calibration":
        """Return the calibration of the same rig for sources in the opposite order."""
        return replace(
            Calibration.from_camera_model(self.cameras.swap_cameras(), self.size),
            other_modes=tuple(mode.reversed() for mode in self.other_modes),
            origin=self.origin,
        )

    def refine(self, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> "Calibration":
        """Return a calibration whose rotation between the cameras is fitted to ordinary footage.

        A rig that has not moved keeps its geometry. Pitch and roll are always corrected. Yaw is corrected only as a
        change from a reference, which a `Stream` or an earlier `refine` took while the rig was good. Without one,
        the result records the uncertainty, and depth that it could put 10% out is not valid.

        Args:
            pairs: Raw images as for `Stereo`, in the order of the sources. Up to 24 of the first 10,000 are used.

        Raises:
            InputError: The footage is unusable, or no small rotation aligns it.
        """
        from densedisp_edge.runtime.refinement import refine_calibration  # it needs the rectifier, which needs this

        return refine_calibration(self, pairs).calibration

    def has_mode(self, size: Size) -> bool:
        """Return whether frames of `size` can be used without rescaling the calibration."""
        return self.size is None or any(mode.size == size for mode in (self, *self.other_modes))

    def at_size(self, size: Size) -> "Calibration":
        """Return the calibration for frames of `size`.

        That is the sensor mode of this size, or else the only mode with the same aspect ratio, rescaled.

        Raises:
            InputError: No mode has that aspect ratio, several have, or the calibration has no size and its principal
                point does not confirm `size`.
        """
        width, height = size = to_size(size, "size")
        if self.size is None:
            return self._assume_size(size)
        modes = {mode.size: mode for mode in (self, *self.other_modes) if mode.size}
        if size in modes:
            return modes[size]
        candidates = [mode_size for mode_size in modes if abs(mode_size[1] * width / mode_size[0] - height) < 1]
        mismatch = f"The frames are {format_size(size)} but the calibration is for {', '.join(map(format_size, modes))}"
        if not candidates:
            raise InputError(f"{mismatch}, a different aspect ratio. Calibrate in the capture mode.")
        if len(candidates) > 1 or any(
            abs(mode_width * height / mode_height / width - 1) < SIZE_TOLERANCE
            for mode_width, mode_height in modes.keys() - candidates
        ):
            raise InputError(
                f"{mismatch}, which crop the sensor differently. Select the mode with --calib-size (size= in Python)."
            )
        return modes[candidates[0]]._rescale(size, width / candidates[0][0])

    def _rescale(self, size: Size, scale: float) -> "Calibration":
        return replace(
            self,
            size=size,
            focal_px=self.focal_px * scale,
            centre_px=scale_point(self.centre_px, scale),
            disparity_offset_px=self.disparity_offset_px * scale,
            camera_model=self.camera_model and self.camera_model.rescale(scale),
            other_modes=(),
        )

    def _assume_size(self, size: Size) -> "Calibration":
        """Accept `size` only if it is the sensor size that the principal points imply: a resized frame scales depth."""
        center = np.mean([self.cameras.first.center_px, self.cameras.second.center_px], 0)
        implied_size = min(COMMON_SENSOR_SIZES, key=lambda candidate: float(np.linalg.norm(center / candidate - 0.5)))
        is_plausible = size in COMMON_SENSOR_SIZES and abs(implied_size[0] / size[0] - 1) < SIZE_TOLERANCE
        if not is_plausible or np.abs(center / size - 0.5).max() > MAX_CENTER_OFFSET_FRACTION:
            raise InputError(
                f"The calibration states no image size, and its principal point ({center[0]:.0f}, {center[1]:.0f}) "
                f"does not confirm that it is for {format_size(size)} frames. Pass the calibrated size with "
                "--calib-size (size= in Python)."
            )
        return Calibration.from_camera_model(self.cameras, size)

    def disparity_at(self, depth_m: float) -> float:
        """Return the disparity in pixels of a point at `depth_m`."""
        depth_m = to_positive_number(depth_m, "depth_m", parse_meters)
        return self.focal_px * self.baseline / depth_m - self.disparity_offset_px

    def depth(self, disparity: np.ndarray) -> np.ndarray:
        """Convert disparity in pixels to depth in meters, of the same shape.

        The depth is NaN where the disparity is NaN, and where the two rays do not intersect in front of the rig.
        """
        parallax = disparity + np.float32(self.disparity_offset_px)
        return np.float32(self.focal_px * self.baseline) / np.where(parallax > 0, parallax, np.float32(np.nan))

    def triangulate_points(self, left_px: ArrayLike, right_px: ArrayLike, size: Size | str | None = None) -> np.ndarray:
        """Triangulate corresponding pixels of the raw, unrectified images.

        The views are in the order of the sources, as for `Stereo`: if `is_swapped`, `left_px` is still the first one.

        Args:
            left_px: The coordinates (x, y) in the first image, [N,2].
            right_px: The coordinates of the same points in the second image, [N,2].
            size: The size of the images. The default is the calibration's.

        Returns:
            Meters in the raw first camera's frame, float64 [N,3]. A point is NaN if its rays do not converge in front
            of the rig, or if a pixel is NaN or outside the domain of its lens model.
        """
        first_px, second_px = _to_pixels(left_px, "left_px"), _to_pixels(right_px, "right_px")
        if len(first_px) != len(second_px):
            raise InputError(f"left_px and right_px must have equal lengths, got {len(first_px)} and {len(second_px)}.")
        calibration = self if size is None else self.at_size(to_size(size, "size"))
        return calibration.cameras.triangulate_points(first_px, second_px) if len(first_px) else np.empty((0, 3))

    def tangents(self, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the normalized coordinates x/z [W] and y/z [H,1] of a rectified left image of `size`, as float32."""
        x, y = (
            ((np.arange(pixel_count) - center) / self.focal_px).astype(np.float32)
            for pixel_count, center in zip(size, self.centre_px, strict=True)
        )
        return x, y[:, None]

    def points(self, depth: np.ndarray) -> np.ndarray:
        """Convert `depth` [H,W] to points [H,W,3] in the rectified left frame: x right, y down, z forward."""
        points = np.empty((*depth.shape, 3), np.result_type(depth, np.float32))
        for axis, factor in enumerate((*self.tangents(depth.shape[::-1]), np.ones(1, np.float32))):
            np.multiply(depth, factor, out=points[..., axis])
        return points
