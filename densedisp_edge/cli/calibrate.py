"""The `dde calibrate` command."""

import math
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from densedisp_edge.cli import camera_options, options
from densedisp_edge.cli.output_lock import lock_output_file
from densedisp_edge.cli.refine import refine_calibration_file
from densedisp_edge.cli.shutdown import handle_stop_signals
from densedisp_edge.errors import InputError
from densedisp_edge.output_paths import check_overwrite
from densedisp_edge.units import parse_length, parse_size

if TYPE_CHECKING:
    from densedisp_edge.calib.solver import CalibrationSolution
    from densedisp_edge.runtime.calibrator import Calibrator


def _show_live_progress(calibrator: "Calibrator") -> None:
    """Collect views. Draw both cameras' coverage grids on a terminal, or else print a line for each accepted view."""
    from rich import console, live, text

    print("Hold the target still at many positions and tilts, until # fills both grids. Ctrl-C ends early.")
    is_mismatch_reported = False
    with live.Live(console=console.Console(stderr=True), transient=True) as display:
        for is_accepted in calibrator.collect_views():
            if not is_mismatch_reported and (mismatch := calibrator.describe_target_mismatch()):
                print(mismatch, flush=True)
                is_mismatch_reported = True
            progress = f"{len(calibrator.collector.observations)} of {calibrator.view_count}"
            if display.console.is_terminal:
                rows = (
                    "    ".join(" ".join("#" if is_covered else "." for is_covered in row) for row in row_pair)
                    for row_pair in zip(*calibrator.compute_coverage(), strict=True)
                )
                display.update(text.Text("\n".join([f"{progress} views; {calibrator.collector.hint}", *rows])))
            elif is_accepted:
                print(f"Accepted view {progress}; coverage {calibrator.compute_coverage().mean():.0%}", flush=True)


def _collect_views(calibrator: "Calibrator") -> None:
    """Collect views with a progress display, and close the source."""
    from densedisp_edge.cli.terminal import create_progress_bar

    with calibrator.source as source:
        if source.is_live:
            source.open()
            with handle_stop_signals(source.stop):
                _show_live_progress(calibrator)
        else:
            with create_progress_bar() as progress_bar:
                list(progress_bar.track(calibrator.collect_views(), calibrator.sample_count, description="Detecting"))


def _print_solution(calibrator: "Calibrator", solution: "CalibrationSolution") -> None:
    verdict = solution.verdict
    rows = [
        *calibrator.format_figures(solution).items(),
        *verdict.format_figures().items(),
        ("Verdict", f"{verdict.grade}. {verdict.summary}"),
    ]
    for title, text in rows:
        print(f"{title + ':':20}{text}")
    for problem in verdict.problems:
        print(f"  - {problem}")
    sys.stdout.flush()  # an error on standard error may follow


def _store_solution(
    calibrator: "Calibrator",
    solution: "CalibrationSolution",
    path: Path,
    file_format: str,
    force: bool,
    camera: str | None,
) -> list[str]:
    """Save the calibration at `path` and under the cameras' names, and return the lines that say so."""
    from densedisp_edge.calib.formats import get_output_format
    from densedisp_edge.runtime.calibrator import list_output_paths
    from densedisp_edge.runtime.sources import camera_store, cameras

    calibrator.save(solution, path, file_format, force)  # it raises for a poor verdict, so it must come first
    lines = [f"Wrote {path} and {list_output_paths(path, file_format)[-1]}"]
    if solution.calibration.is_swapped:
        lines.append(
            "The calibration stores the order of the sources, so keep that order."
            if get_output_format(file_format).stores_source_order
            else "With these files, pass the second source first."
        )
    source = calibrator.source
    if isinstance(source, cameras.CameraSource) and camera_store.save_calibration(
        source.addresses, solution.calibration
    ):
        lines.append(f"Stored the calibration under the cameras' names: `dde run --camera {camera}` now outputs depth.")
    return lines


def calibrate(
    sources: camera_options.SourcesArgument = None,
    camera: camera_options.CameraOption = None,
    target_shape: Annotated[
        str, typer.Option("--board", metavar="AxB", help="A chessboard's inner corners, or a ChArUco target's squares.")
    ] = "9x6",
    square: Annotated[str | None, typer.Option(help="A square's side, measured on the print, such as 25mm.")] = None,
    marker: Annotated[str | None, typer.Option(help="A marker's side. It selects a ChArUco target.")] = None,
    dictionary: Annotated[str, typer.Option(help="The marker dictionary of a ChArUco target.")] = "4X4_50",
    lens: Annotated[str, typer.Option(help="The lens model: pinhole, fisheye, or auto for the better fit.")] = "auto",
    output_path: Annotated[
        Path | None,
        typer.Option("--out", help="The calibration; its report is beside it. [default: rig.yaml; rig/ for ros]"),
    ] = None,
    file_format: Annotated[str, typer.Option("--format", help="dde, opencv (YAML or XML) or ros.")] = "dde",
    svg_path: Annotated[
        Path | None, typer.Option("--print-board", help="Only write the target for printing, to this SVG file.")
    ] = None,
    view_count: Annotated[int, typer.Option("--views", help="Live capture ends at this count, or at Ctrl-C.")] = 25,
    size: camera_options.SizeOption = None,
    rate: camera_options.RateOption = None,
    pixel_format: camera_options.PixelFormatOption = None,
    max_skew: camera_options.MaxSkewOption = None,
    view: camera_options.ViewOption = False,
    view_host: camera_options.ViewHostOption = "127.0.0.1",
    view_port: camera_options.ViewPortOption = None,
    overwrite: options.OverwriteOption = False,
    force: Annotated[bool, typer.Option("--force", help="Store the calibration even if its verdict is poor.")] = False,
    refine: Annotated[
        bool, typer.Option("--refine", help="Correct the rotation in --calib from ordinary footage, with no target.")
    ] = False,
    calib: options.CalibOption = None,
    unit: options.UnitOption = None,
    calib_size: options.CalibSizeOption = None,
    calib_lens: options.CalibLensOption = None,
) -> None:
    """Calibrate a stereo rig from views of a printed target, or refine a calibration from ordinary footage."""
    if refine:
        if camera is not None or not sources:
            raise InputError("--refine needs footage: images, videos, or a recording from `dde run --save raw`.")
        calibration = options.load_calibration(calib, unit, calib_size, calib_lens, sources)
        calibration_paths = options.parse_calibration_paths(calib)
        return refine_calibration_file(sources, calibration, calibration_paths, output_path, file_format, overwrite)
    if calib or unit or calib_size or calib_lens:
        raise InputError("--calib and its options name a calibration to refine. Add --refine, or omit them.")

    from densedisp_edge.calib import formats
    from densedisp_edge.calib.target import CalibrationTarget
    from densedisp_edge.runtime.calibration_page import CalibrationPage
    from densedisp_edge.runtime.calibrator import Calibrator, check_output_paths, list_output_paths
    from densedisp_edge.runtime.sources import camera_store, cameras, capture, factory

    target = CalibrationTarget(
        shape=parse_size(target_shape),
        square_m=parse_length(square or "25mm"),
        marker_m=None if marker is None else parse_length(marker),
        dictionary=dictionary,
    )
    if svg_path:
        check_overwrite([svg_path], overwrite)
        target.save_svg(svg_path)
        print(f"Wrote {svg_path}, a {target}. Print it at 100%, mount it on a flat surface, and measure a square.")
        return
    camera_options.validate_source_options(sources, camera, size, rate, pixel_format, max_skew)
    if square is None:
        raise InputError("--square is required: it sets the scale of all depth. Measure a square, as in --square 25mm.")
    output_path = output_path or Path("rig" if formats.get_output_format(file_format).file_names else "rig.yaml")
    lock_output_file(list_output_paths(output_path, file_format)[0])

    camera_source = None
    if camera is not None:
        camera_source = cameras.CameraSource(
            camera_store.resolve_cameras(camera),
            capture.CaptureMode(parse_size(size) if size else None, rate, pixel_format),
            camera_options.parse_optional_seconds(max_skew),
        )
        if camera_store.has_stored_calibration(camera_source.addresses) and not overwrite:
            raise InputError("These cameras already have a stored calibration. Add --overwrite to replace it.")
    # The target is stationary and the solver drops inconsistent pairs, so only the frame interval limits the skew.
    source = camera_source or factory.open_file_source(sources or [], max_skew_seconds=math.inf)
    check_output_paths(output_path, file_format, overwrite, source.paths)
    calibrator = Calibrator(source, target, lens, view_count)
    page = CalibrationPage(calibrator)
    with ExitStack() as stack:
        if view and source.is_live:
            print(stack.enter_context(page.serve(view_host, view_port)).url_message, flush=True)
        stack.enter_context(calibrator.preserve_views(output_path))
        _collect_views(calibrator)
        page.is_solving = True
        page.solution = calibrator.solve(camera_source.mode.to_metadata() if camera_source else None)
        _print_solution(calibrator, page.solution)
        page.notes = _store_solution(calibrator, page.solution, output_path, file_format, force, camera)
        print(*page.notes, sep="\n", flush=True)
