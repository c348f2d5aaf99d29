"""Options that several commands share, and their parsing."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from densedisp_edge.errors import InputError
from densedisp_edge.runtime.backends.registry import BACKEND_CHOICES
from densedisp_edge.units import parse_size

if TYPE_CHECKING:
    from densedisp_edge.calib.calibration import Calibration

ModelOption = Annotated[
    str,
    typer.Option(
        "--model", help="A shipped model's name, an exported file, or the output directory of a search or training."
    ),
]
BACKEND_HELP = f"One of {', '.join(BACKEND_CHOICES)}."
MaxDisparityOption = Annotated[
    int | None, typer.Option(help="The disparity range in pixels. [default: the model's; 128 if shipped]")
]
ThreadsOption = Annotated[int | None, typer.Option(help="CPU threads for matching. [default: the cores, up to 4]")]
SeedOption = Annotated[int, typer.Option(help="Seeds the weights, the scenes and their order.")]
TrainingDataOption = Annotated[
    list[Path] | None,
    typer.Option("--data", help="Pairs with ground truth; may be repeated. [default: procedural scenes]"),
]
CalibOption = Annotated[
    list[Path] | None, typer.Option(help="A calibration: a file or its directory. Repeat it for two files.")
]
UnitOption = Annotated[
    str | None, typer.Option(help="The length unit of a calibration that states none: mm, cm, m or in.")
]
CalibSizeOption = Annotated[
    str | None, typer.Option(metavar="WxH", help="The image size of a calibration that states none.")
]
CalibLensOption = Annotated[
    str | None, typer.Option(help="pinhole or fisheye, for a calibration with 4 distortion coefficients and no model.")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")]


def parse_percent(text: str) -> float:
    """Return the number in a percentage such as "10%". Raise InputError for any other text."""
    if not (match := re.fullmatch(r"\s*([0-9]{0,9}\.?[0-9]{1,9})\s*%\s*", text)):
        raise InputError(f"'{text}' is not a percentage. Write it with its sign, such as 10%.")
    return float(match[1])


def parse_calibration_paths(paths: list[Path] | None) -> list[Path]:
    """Return the paths of --calib. A value that is not an existing path is split at commas, as --camera is."""
    return [Path(part) for path in paths or () for part in ([str(path)] if path.exists() else str(path).split(","))]


def load_calibration(
    paths: list[Path] | None, unit: str | None, size: str | None, lens: str | None, sources: list[Path] | None
) -> "Calibration | None":
    """Load the calibration from --calib and its options, or without --calib from a recording in `sources`."""
    from densedisp_edge.calib.calibration import Calibration
    from densedisp_edge.runtime.sources.recording import load_recording_calibration

    if not paths:
        if unit or size or lens:
            raise InputError("--unit, --calib-size and --calib-lens describe a calibration file. Give it with --calib.")
        return load_recording_calibration(sources[0]) if sources and len(sources) == 1 else None
    return Calibration.load(
        *parse_calibration_paths(paths), unit=unit, size=parse_size(size) if size else None, lens=lens
    )


def print_model_location(directory: Path) -> None:
    """Print where a model was saved, and the --model argument that selects it."""
    argument = str(directory) if len(directory.parts) > 1 else f"./{directory}"  # a bare name could be a shipped model
    print(f"Saved the model in {directory}. Use it with --model {shlex.quote(argument)}")
