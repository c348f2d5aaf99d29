"""The source and live page options that `dde run` and `dde calibrate` share."""

from pathlib import Path
from typing import Annotated

import typer

from densedisp_edge.errors import InputError
from densedisp_edge.units import parse_milliseconds

SourcesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[LEFT] [RIGHT]",
        help="Images, directories, patterns or videos. A single source holds both views.",
        show_default=False,
    ),
]
CameraOption = Annotated[
    str | None,
    typer.Option(
        metavar="A,B",
        help="Names, indices, devices, csi://N, URLs, GStreamer pipelines or videos. A single one is side by side.",
    ),
]
SizeOption = Annotated[
    str | None, typer.Option(metavar="WxH", help="The frame size of each camera. [default: as calibrated]")
]
RateOption = Annotated[float | None, typer.Option("--fps", help="The cameras' frame rate. [default: as calibrated]")]
PixelFormatOption = Annotated[
    str | None, typer.Option(help="A FOURCC code, such as MJPG or YUYV. [default: MJPG, if the camera has it]")
]
MaxSkewOption = Annotated[
    str | None,
    typer.Option(help="The maximum time between a pair's images, such as 5ms. [default: about half a period]"),
]
ViewOption = Annotated[bool, typer.Option("--view", help="Serve a live page.")]
ViewHostOption = Annotated[
    str, typer.Option(help="The page's address. 0.0.0.0 opens it to the network, with no login.")
]
ViewPortOption = Annotated[int | None, typer.Option(help="The page's port; 0 selects a free port. [default: 8765]")]


def validate_source_options(sources: list[Path] | None, camera: str | None, *live_options: object) -> None:
    """Raise InputError unless exactly one of `sources` and `camera` is set, and `live_options` only with `camera`."""
    if bool(sources) == (camera is not None):
        raise InputError("Give either files, as in LEFT RIGHT, or live cameras, as in --camera left,right.")
    if any(":/" in str(source) and not source.exists() for source in sources or ()):
        raise InputError("A URL is a live source. Give it to --camera.")
    if sources and any(option is not None for option in live_options):
        raise InputError("--size, --fps, --pixel-format and --max-skew are for --camera. Leave them out for files.")


def parse_optional_seconds(text: str | None) -> float | None:
    """Parse a duration such as "5ms" into seconds."""
    return None if text is None else parse_milliseconds(text) / 1000
