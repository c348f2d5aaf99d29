"""The `dde profile` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from densedisp_edge.cli import options, reporting
from densedisp_edge.models import DEFAULT_MODEL
from densedisp_edge.units import parse_size

DEFAULT_SIZE = (640, 480)


def _create_repeatable_option(help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=f"{help_text} May be repeated.")


def _split_values(values: list[str] | None) -> list[str]:
    """Return the distinct lowercase values of an option that is repeated or comma-separated."""
    return list(dict.fromkeys(item.strip().lower() for value in values or () for item in value.split(",")))


def profile(
    sources: Annotated[
        list[Path] | None, typer.Argument(help="Your images, as for `dde run`; the first pair is used.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The page to write. Its JSON goes beside it.")] = Path("report.html"),
    model: Annotated[
        list[str] | None, _create_repeatable_option(f"As for `dde run`. [default: {DEFAULT_MODEL}]")
    ] = None,
    backend: Annotated[list[str] | None, _create_repeatable_option(options.BACKEND_HELP)] = None,
    precision: Annotated[
        list[str] | None, _create_repeatable_option("The precision of a TensorRT engine: fp32, fp16 or int8.")
    ] = None,
    size: Annotated[
        list[str] | None,
        _create_repeatable_option("Resize to this. [default: the model's, else your images', else 640x480]", "WxH"),
    ] = None,
    max_disparity: options.MaxDisparityOption = None,
    calib: options.CalibOption = None,
    unit: options.UnitOption = None,
    calib_size: options.CalibSizeOption = None,
    calib_lens: options.CalibLensOption = None,
    device: Annotated[str, typer.Option(help="local, or a name from `dde device`.")] = "local",
    threads: options.ThreadsOption = None,
    seconds: Annotated[float, typer.Option(help="How long each run is timed.")] = 3,
    budget: reporting.BudgetOption = None,
    against: reporting.AgainstOption = None,
    tolerance: reporting.ToleranceOption = reporting.DEFAULT_TOLERANCE,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Time models on this machine or a remote device, and write a report with the time of each stage."""
    from densedisp_edge.runtime.remote.device_store import find_device
    from densedisp_edge.runtime.remote.profiler import Profiler, load_image_pair

    profiler = Profiler(
        model or [DEFAULT_MODEL],
        _split_values(backend),
        _split_values(precision),
        [parse_size(text) for text in _split_values(size)],
        seconds=seconds,
        max_disparity=max_disparity,
        threads=threads,
    )
    calibration = options.load_calibration(calib, unit, calib_size, calib_lens, sources)
    pair, image_description, image_paths = load_image_pair(sources, DEFAULT_SIZE)
    input_paths = [*image_paths, *options.parse_calibration_paths(calib)]
    report_writer = reporting.ReportWriter(out, budget, against, tolerance, overwrite, input_paths)
    default_size = pair[0].shape[1::-1] if sources else (calibration and calibration.size) or DEFAULT_SIZE
    system_info, runs, errors = profiler.run(find_device(device.strip()), pair, default_size, calibration)
    report_writer.finish(system_info, image_description, runs, errors)
