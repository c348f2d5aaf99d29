"""The command `dde run`."""

import sys
import time
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from densedisp_edge.cli import camera_options, options, reporting
from densedisp_edge.cli.output_lock import lock_output_directory
from densedisp_edge.cli.shutdown import handle_stop_signals
from densedisp_edge.errors import InputError
from densedisp_edge.models import DEFAULT_MODEL
from densedisp_edge.runtime.sinks.registry import DEFAULT_KINDS, SAVE_KINDS, resolve_save_kinds
from densedisp_edge.units import parse_meters, parse_size

if TYPE_CHECKING:
    from densedisp_edge.runtime.pipeline import Pipeline, RunSummary
    from densedisp_edge.runtime.stream import Stream

REPORT_FILE = "report.html"
STATUS_INTERVAL_SECONDS = 5


class DisparityFormat(str, Enum):
    """The values of --format."""

    pfm = "pfm"
    png = "png"
    npy = "npy"


def _run_with_progress(pipeline: "Pipeline", stream: "Stream", max_frames: int | None) -> "RunSummary":
    """Run `pipeline` with a progress bar. For a live source, also print the status periodically."""
    from densedisp_edge.cli.terminal import create_progress_bar

    status_time = None

    def report_frame() -> None:
        nonlocal status_time
        progress_bar.advance(task)
        status_time = status_time or time.monotonic()
        if stream.source.is_live and time.monotonic() - status_time > STATUS_INTERVAL_SECONDS:
            status_time = time.monotonic()
            print(stream.status, file=sys.stderr, flush=True)

    with create_progress_bar() as progress_bar:
        task = progress_bar.add_task("Matching", total=stream.source.frame_count or max_frames)
        return pipeline.run(max_frames, report_frame)


def _format_summary(summary: "RunSummary", stream: "Stream") -> str:
    status, stereo = stream.status, stream.stereo
    text = (
        f"Matched {status.frames} {'pair' if status.frames == 1 else 'pairs'} with {stereo.model.name} on the "
        f"{stereo.backend.name} backend in {summary.seconds:.1f} s; {summary.valid_fraction:.0%} of pixels are valid."
    )
    if summary.output_directory:
        text += f" Wrote {', '.join(map(str, summary.frame_paths)) or f'to {summary.output_directory}'}"
    if summary.unsaved_count:
        text += f"\nThe disk was too slow for {summary.unsaved_count} of them, which were not saved."
    if stream.source.is_live:
        text += f"\n{status}"
    if status.frames and summary.valid_fraction < 0.5 and not status.health.invalidates_depth:
        hint = "" if status.health.state == "good" else " Are the views rectified, and in left-right order?"
        text += f"\nFew pixels are valid. Is the scene textureless, or nearer than the disparity range covers?{hint}"
    return text


def run(
    sources: camera_options.SourcesArgument = None,
    camera: camera_options.CameraOption = None,
    model: options.ModelOption = DEFAULT_MODEL,
    calib: options.CalibOption = None,
    unit: options.UnitOption = None,
    calib_size: options.CalibSizeOption = None,
    calib_lens: options.CalibLensOption = None,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("dde-out"),
    save: Annotated[
        str | None,
        typer.Option(
            help=f"The outputs to save, separated by commas: {', '.join(SAVE_KINDS)}. [default: for files, "
            f"{', '.join(DEFAULT_KINDS)}, without those that need a missing calibration; for cameras, none]"
        ),
    ] = None,
    file_format: Annotated[
        DisparityFormat,
        typer.Option("--format", case_sensitive=False, help="The disparity file format; png is KITTI's."),
    ] = DisparityFormat.pfm,
    dense: Annotated[bool, typer.Option("--dense", help="Keep the estimates at invalid pixels.")] = False,
    max_disparity: options.MaxDisparityOption = None,
    min_depth: Annotated[
        str | None, typer.Option(help="Set the disparity range to cover this depth, such as 0.4m.")
    ] = None,
    size: camera_options.SizeOption = None,
    rate: camera_options.RateOption = None,
    pixel_format: camera_options.PixelFormatOption = None,
    max_skew: camera_options.MaxSkewOption = None,
    check_health: Annotated[bool, typer.Option(help="Withdraw depth if the rig has a fault.")] = True,
    recalibrate: Annotated[
        bool, typer.Option(help="Correct a camera's rotation and a time offset while running. Files are not changed.")
    ] = True,
    rescale_calib: Annotated[
        bool, typer.Option("--rescale-calib", help="The cameras' mode is the calibrated one resized, and not a crop.")
    ] = False,
    frames: Annotated[int | None, typer.Option(min=1, help="Stop after this many frames.")] = None,
    view: camera_options.ViewOption = False,
    view_host: camera_options.ViewHostOption = "127.0.0.1",
    view_port: camera_options.ViewPortOption = None,
    backend: Annotated[str, typer.Option(help=options.BACKEND_HELP)] = "auto",
    threads: options.ThreadsOption = None,
    profile: Annotated[
        bool, typer.Option("--profile", help=f"Time the run, and write {REPORT_FILE} in --out.")
    ] = False,
    budget: reporting.BudgetOption = None,
    against: reporting.AgainstOption = None,
    tolerance: reporting.ToleranceOption = reporting.DEFAULT_TOLERANCE,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Compute disparity, and with a calibration depth, from images, videos or live cameras."""
    camera_options.validate_source_options(sources, camera, size, rate, pixel_format, max_skew)
    if not profile and (budget or against):
        raise InputError("--budget and --against apply to a latency report. Add --profile.")
    calibration = options.load_calibration(calib, unit, calib_size, calib_lens, sources)

    from densedisp_edge.runtime.pipeline import Pipeline
    from densedisp_edge.runtime.sinks.base import SinkContext
    from densedisp_edge.runtime.sources.factory import open_file_source
    from densedisp_edge.runtime.stream import Stream

    source = open_file_source(sources or ()) if camera is None else camera
    input_paths, start_time = options.parse_calibration_paths(calib), time.perf_counter()
    stream = Stream(
        source,
        model,
        calibration=calibration,
        min_depth=None if min_depth is None else parse_meters(min_depth),
        max_disparity=max_disparity,
        backend=backend.strip().lower(),
        threads=threads,
        size=parse_size(size) if size else None,
        rate=rate,
        pixel_format=pixel_format,
        max_skew=camera_options.parse_optional_seconds(max_skew),
        check_health=check_health,
        recalibrate=recalibrate,
        rescale_calibration=rescale_calib,
    )
    if profile:
        from densedisp_edge.runtime.profiling.stream_profiler import StreamProfiler
        from densedisp_edge.runtime.system_info import read_system_info

        profiler = StreamProfiler(stream, start_time)
        report = reporting.ReportWriter(out / REPORT_FILE, budget, against, tolerance, overwrite, input_paths)
    requested_kinds = None if save is None else [kind.strip().lower() for kind in save.split(",")]
    if kinds := resolve_save_kinds(requested_kinds, is_live=bool(camera), has_calibration=bool(stream.calibration)):
        lock_output_directory(out)
    context = SinkContext(stream, out, file_format.value, dense, view_host, view_port)
    pipeline = Pipeline(context, [*kinds, "view"] if view else kinds, overwrite=overwrite, input_paths=input_paths)
    if camera and not stream.calibration:
        print(
            "There is no calibration, so this gives disparity but no depth. Make one with `dde calibrate --camera` and "
            "the same cameras, or give --calib.",
            file=sys.stderr,
            flush=True,
        )
    with handle_stop_signals(pipeline.stop) as signals, pipeline:
        print(_format_summary(_run_with_progress(pipeline, stream, frames), stream), flush=True)
        # A signal is the normal end of a live run, but it leaves files unprocessed.
        exit_status = 128 + signals[0] if signals and not stream.source.is_live else 0
        if view and not stream.source.is_live and not signals:
            print("The page stays open until Ctrl-C.", flush=True)
            while not signals:
                time.sleep(0.1)
    if profile:
        report.finish(read_system_info(), "live cameras" if camera else "the run's own files", [profiler.summarize()])
    if exit_status:
        raise typer.Exit(exit_status)
