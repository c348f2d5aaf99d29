"""Calibration of a rig from a frame source: collecting views of the target, solving, and saving the result."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from densedisp_edge import __version__
from densedisp_edge.calib.capture import MAX_VIEW_COUNT, MIN_VIEW_COUNT, ObservationCollector, compute_coverage
from densedisp_edge.calib.formats import OUTPUT_FORMATS, get_output_format
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Size
from densedisp_edge.calib.solver import CalibrationSolution, solve_calibration
from densedisp_edge.calib.target import CalibrationTarget, TargetObservation
from densedisp_edge.calib.target_identifier import TargetIdentifier
from densedisp_edge.cpu.thread_pool import count_available_cores
from densedisp_edge.data.image_sources import ImageSource
from densedisp_edge.data.orientation import DEFAULT_ORIENTATION, ORIENTATION_NAMES
from densedisp_edge.errors import DdeError, InputError
from densedisp_edge.files import write_atomically
from densedisp_edge.limits import check_count
from densedisp_edge.output_paths import check_overwrite
from densedisp_edge.runtime import calibration_report
from densedisp_edge.runtime.frame import StereoFrame
from densedisp_edge.runtime.refinement import add_reference
from densedisp_edge.runtime.sources.base import FrameSource
from densedisp_edge.runtime.sources.files import read_image_frame
from densedisp_edge.runtime.sources.recording import RecordingWriter

MAX_VIDEO_SAMPLE_COUNT, REFERENCE_PAIR_COUNT = 300, 12
# The target is identified in frames without a detection: in this many files, or in a sequence at this interval.
IDENTIFICATION_FILE_COUNT, IDENTIFICATION_INTERVAL = 7, 5

logger = logging.getLogger(__name__)


def list_output_paths(path: Path, file_format: str) -> list[Path]:
    """Return the files that `Calibrator.save` writes for these arguments. The report is the last."""
    output_format = get_output_format(file_format)
    if path.suffix.lower() == ".xml" and output_format is not OUTPUT_FORMATS["opencv"]:
        raise InputError(f"--out {path} is XML, which needs --format opencv, got {file_format!r}. Or use .yaml.")
    report_path = path / "report.html" if output_format.file_names else path.with_name(f"{path.stem}-report.html")
    return [*output_format.list_paths(path), report_path]


def check_output_paths(path: Path, file_format: str, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Apply `check_overwrite` to `list_output_paths`. The report of a rejected calibration may always be replaced."""
    *rig_paths, report_path = list_output_paths(path, file_format)
    check_overwrite(rig_paths, overwrite, inputs)
    check_overwrite([report_path], overwrite or calibration_report.is_rejection_report(report_path), inputs)


def _remove_hint(error: InputError) -> str:
    return str(error).rsplit(". ", 1)[0].rstrip(".")


def _describe_orientations(orientations: Sequence[int]) -> str:
    return " and ".join(dict.fromkeys(ORIENTATION_NAMES[orientation] for orientation in orientations))


class Calibrator:
    """Calibrates a rig: exhaust `collect_views`, then call `solve` and `save`. Dropped pairs are logged at INFO level.

    Args:
        source: The frames. The caller closes it.
        target: The target that the frames show.
        lens: `pinhole`, `fisheye`, or `auto` for the model that fits better.
        view_count: The number of accepted views at which a live capture ends.

    Attributes:
        source, target, view_count: The arguments.
        collector: The accepted observations, and the hint for the person who holds the target.
        drop_reasons: The reason for each file or pair that was rejected before solving, by name.
        sample_count: The number of frames that `collect_views` examines, or None if it is unknown.
        latest_detection: The newest frame of a camera or a video and the target in it, if any. None at the start.
        waiting_since: The `time.monotonic()` since which `collect_views` has waited for a frame, or else None.
    """

    def __init__(
        self, source: FrameSource, target: CalibrationTarget, lens: str = "auto", view_count: int = 25
    ) -> None:
        self.source, self.target, self._lens, self.view_count = source, target, lens.strip().lower(), view_count
        if self._lens not in ("auto", PINHOLE, FISHEYE):
            raise InputError(f"--lens must be auto, {PINHOLE} or {FISHEYE}, got {lens!r}.")
        check_count(view_count, "--views", MIN_VIEW_COUNT, MAX_VIEW_COUNT)
        self._step = 1 if source.images or source.is_live else (source.frame_count or 0) // MAX_VIDEO_SAMPLE_COUNT + 1
        self.sample_count = source.frame_count and len(range(0, source.frame_count, self._step))
        self.collector = ObservationCollector()
        self.drop_reasons: dict[str, str] = {}
        self._example_frame: StereoFrame | None = None  # the first that shows the target
        self.latest_detection: tuple[StereoFrame, TargetObservation | None] | None = None
        self.waiting_since: float | None = None
        self._identifier = TargetIdentifier(target)
        self._live_frames: list[StereoFrame] = []  # those of the accepted views

    def collect_views(self) -> Iterator[bool]:
        """Detect the target in the source's frames. Yield after each frame whether it gave a view."""
        return self._collect_from_images(self.source.images) if self.source.images else self._collect_from_sequence()

    def _read_frames(self) -> Iterator[StereoFrame]:
        self.waiting_since = time.monotonic()
        for frame in self.source.subsample(self._step):
            self.waiting_since = None
            yield frame
            self.waiting_since = time.monotonic()
        self.waiting_since = None

    def _collect_from_sequence(self) -> Iterator[bool]:
        failure_count = 0
        for frame in self._read_frames():
            detection = self.target.detect_corners(frame.name, frame.first, frame.second)
            self.latest_detection = frame, None if isinstance(detection, str) else detection
            if isinstance(detection, str):
                is_due = failure_count < IDENTIFICATION_INTERVAL or failure_count % IDENTIFICATION_INTERVAL == 0
                if is_due and len(self.collector.observations) < MIN_VIEW_COUNT:
                    self._identifier.add_image(frame.first)
                failure_count += 1
            else:
                self._example_frame = self._example_frame or frame
            if (is_accepted := self.collector.add_detection(detection, frame.size)) and self.source.is_live:
                self._live_frames.append(frame)
            yield is_accepted
            if self.source.is_live and len(self.collector.observations) >= self.view_count:
                return
        if self.source.paths:  # a recording, in which nobody can follow the hints
            self.collector.accept_moving_views()

    def _detect_in_files(self, paths: Sequence[Path]) -> tuple[Size, tuple[int, ...], TargetObservation] | str:
        """Return the image size, the EXIF orientations and the observation, or the reason for dropping the pair."""
        try:
            frame = read_image_frame(paths)
        except InputError as error:
            return _remove_hint(error)
        detection = self.target.detect_corners(paths[0].name, frame.first, frame.second)
        return detection if isinstance(detection, str) else (frame.size, frame.orientations, detection)

    def _collect_from_images(self, images: ImageSource) -> Iterator[bool]:
        """Drop pairs whose size or EXIF orientation differs from the majority's: they have another pixel grid."""
        detections = []
        with ThreadPoolExecutor(min(count_available_cores(), 8)) as executor:
            for paths, detection in zip(images.groups, executor.map(self._detect_in_files, images.groups), strict=True):
                if isinstance(detection, str):
                    self.drop_reasons[paths[0].name] = detection
                else:
                    detections.append((paths, *detection))
                yield not isinstance(detection, str)
        self._identify_target([paths for paths in images.groups if paths[0].name in self.drop_reasons])
        self.drop_reasons |= {str(path): reason for path, reason in images.excluded.items()}
        if not detections:
            return
        [((majority_size, majority_orientations), _)] = Counter(row[1:3] for row in detections).most_common(1)
        for notice in images.notices:
            logger.info(notice)
        if set(majority_orientations) != {DEFAULT_ORIENTATION}:
            logger.info(f"EXIF orientation applied: {_describe_orientations(majority_orientations)}.")
        for paths, size, orientations, observation in detections:
            if orientations != majority_orientations:
                self.drop_reasons[observation.name] = (
                    f"its EXIF orientation ({_describe_orientations(orientations)}) differs from the majority's"
                )
            elif size != majority_size:
                self.drop_reasons[observation.name] = "its size ({}x{}) differs from the majority's".format(*size)
            else:
                self.collector.observations.append(observation)
                self._example_frame = self._example_frame or read_image_frame(paths)

    def _identify_target(self, groups: Sequence[Sequence[Path]]) -> None:
        for paths in groups[:: len(groups) // IDENTIFICATION_FILE_COUNT + 1]:
            with suppress(InputError):
                self._identifier.add_image(read_image_frame(paths).first)

    def describe_target_mismatch(self) -> str | None:
        """Return the options for the target that the frames show, if it is not `target`."""
        mismatch = self._identifier.find_mismatch(self.collector.observations)
        return str(mismatch) if mismatch else None

    def compute_coverage(self) -> np.ndarray:
        """Return bool [2,rows,columns]: for each camera, the grid cells that the accepted views cover so far."""
        frame = self._example_frame
        return compute_coverage(self.collector.observations, frame.size if frame else (1, 1))

    def _get_example_frame(self) -> StereoFrame:
        if self._example_frame is None:
            unit = "squares" if self.target.marker_m else "inner corners, one fewer than squares in each direction"
            example = next((f" ({name}: {reason})" for name, reason in self.drop_reasons.items()), "")
            remedy = self.describe_target_mismatch() or f"--board counts {unit}; a ChArUco target needs --marker."
            raise InputError(f"No pair shows a {self.target}{example}. {remedy}")
        return self._example_frame

    def _identify_detected_target(self) -> None:
        """Also identify the target in frames with a detection, because a wrong target can match a part of them."""
        if self.source.images:
            self._identify_target(self.source.images.groups)
        else:
            for image in (self._get_example_frame().first, self._get_example_frame().second):
                self._identifier.add_image(image)

    def solve(self, capture_metadata: Mapping[str, object] | None = None) -> CalibrationSolution:
        """Fit a calibration to the collected views, grade it in `verdict`, and record in its `origin` how it was made.

        Args:
            capture_metadata: Further entries for `origin`, such as the cameras' capture mode.

        Raises:
            InputError: Too few frames show the target, or no usable rig fits them.
        """
        example_frame = self._get_example_frame()
        _log_dropped_pairs(self.drop_reasons)
        try:
            solution = solve_calibration(self.collector.observations, example_frame.size, self._lens)
        except InputError as error:
            self._identify_detected_target()
            if mismatch := self.describe_target_mismatch():
                raise InputError(f"{_remove_hint(error)}. {mismatch}") from error
            raise
        if solution.verdict.grade != "good" and not all(view.is_whole_chessboard for view in solution.observations):
            self._identify_detected_target()
        _log_dropped_pairs(solution.drop_reasons)
        origin = {  # the rig file stores these keys and formats
            "made_by": f"densedisp-edge {__version__}",
            "made_on": datetime.now().astimezone().isoformat(timespec="seconds"),
            "board": str(self.target),
            "pairs_used": str(len(solution.observations)),
            "reprojection_error": f"{solution.reprojection_error_px:.3f} px",
            "row_error": f"{solution.row_error_px:.3f} px",
            **(capture_metadata or {}),
        }
        verdict = self._identifier.amend_verdict(solution.verdict, solution.observations)
        calibration = add_reference(replace(solution.calibration, origin=origin), self._iterate_used_pairs(solution))
        return replace(solution, calibration=calibration, verdict=verdict)

    def _iterate_used_pairs(self, solution: CalibrationSolution) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield up to REFERENCE_PAIR_COUNT of the raw pairs that gave `solution`. Of a video file, there is one."""
        names = {observation.name for observation in solution.observations}
        groups = [paths for paths in self.source.images.groups if paths[0].name in names] if self.source.images else []
        frames = self._live_frames or [self._get_example_frame()]
        step = len(groups or frames) // REFERENCE_PAIR_COUNT + 1
        for frame in map(read_image_frame, groups[::step]) if groups else frames[::step]:
            yield frame.first, frame.second

    def _save_live_frames(self, path: Path) -> str:
        """Write the accepted frames as a recording beside `path`, and return a sentence that says where."""
        directory = path.parent / f"{path.stem or 'rig'}-views-{datetime.now():%Y%m%d-%H%M%S}"
        writer = RecordingWriter(directory, None)
        try:
            for frame in self._live_frames:
                writer.write(frame)
        except OSError as error:
            return f"The captured views could not be saved in {directory} ({error.strerror}). Check the free space."
        return f"The captured views are saved in {directory}: to solve them again, give it in place of --camera."

    @contextmanager
    def preserve_views(self, path: Path) -> Iterator[None]:
        """If the block fails, save a live capture's views in a new directory beside `path`, which the error names.

        `open_file_source` and `dde calibrate` accept that directory, so a wrong option does not lose the capture.
        """
        try:
            yield
        except (DdeError, OSError, KeyboardInterrupt) as error:
            if not self._live_frames:
                raise
            message = self._save_live_frames(path)
            if isinstance(error, KeyboardInterrupt):
                logger.warning(message)
                raise
            error_type = type(error) if isinstance(error, DdeError) else DdeError
            raise error_type(f"{str(error).rstrip('.')}. {message}") from error

    def format_figures(self, solution: CalibrationSolution) -> dict[str, str]:
        """Return the figures that describe `solution`, apart from those of its verdict, as text by title."""
        return calibration_report.format_figures(solution, self.target, self._get_example_frame().size)

    def save(self, solution: CalibrationSolution, path: Path, file_format: str = "dde", force: bool = False) -> None:
        """Write the calibration as `Calibration.save` does, and its HTML report. See `list_output_paths`.

        Raises:
            InputError: The verdict is poor and `force` is false. Only the report is written, under another name if a
                calibration exists at `path`, so that the existing one keeps its report.
        """
        *rig_paths, report_path = list_output_paths(path, file_format)
        is_rejected = solution.verdict.grade == "poor" and not force
        if not is_rejected:
            solution.calibration.save(path, file_format)
        elif any(map(Path.exists, rig_paths)):
            report_path = report_path.with_stem(f"{report_path.stem}-rejected")
        report = calibration_report.render_report(
            solution, self.target, self._get_example_frame(), self.drop_reasons, path.name, is_rejected
        )
        write_atomically(report_path, report.encode())
        if is_rejected:
            raise InputError(
                f"The calibration is poor, so it was not stored. {solution.verdict.problems[0]} "
                f"See {report_path}, or add --force to store it anyway."
            )


def _log_dropped_pairs(drop_reasons: Mapping[str, str]) -> None:
    for name, reason in drop_reasons.items():
        logger.info(f"Dropped {name}: {reason}")
