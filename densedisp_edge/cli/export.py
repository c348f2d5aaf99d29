"""The `dde export` command."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from densedisp_edge.cli import options
from densedisp_edge.cli.output_lock import lock_output_file
from densedisp_edge.units import parse_size


class Precision(str, Enum):
    """The choices of --precision."""

    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


def export(
    out: Annotated[Path, typer.Argument(help="The file to write: NAME.onnx, or NAME.engine for TensorRT.")],
    model: Annotated[
        str | None, typer.Option(help="[default: the latest search in this directory, else the shipped default]")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="Fix the image size. [default: any; for TensorRT, the search's or 640x480]"),
    ] = None,
    max_disparity: options.MaxDisparityOption = None,
    precision: Annotated[
        Precision | None, typer.Option(case_sensitive=False, help="[default: the model's; for TensorRT, fp16]")
    ] = None,
    images: Annotated[
        list[Path] | None, typer.Option(help="Pairs from your cameras that calibrate int8, as `dde run` takes them.")
    ] = None,
    trtexec: Annotated[
        bool, typer.Option("--trtexec", help="Write the ONNX graph that needs the plugin, to build an engine yourself.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="Build and verify on this device from `dde device`. [default: this machine]")
    ] = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Write a model as an ONNX file or a TensorRT engine, after verifying its output."""
    from densedisp_edge.runtime.model_export import export_model
    from densedisp_edge.runtime.remote.device_store import find_device

    lock_output_file(out)
    exported, verification = export_model(
        out,
        model,
        size=parse_size(size) if size else None,
        max_disparity=max_disparity,
        precision=precision.value if precision else None,
        image_paths=images or (),
        trtexec=trtexec,
        device=None if device is None else find_device(device.strip()),
        overwrite=overwrite,
    )
    inputs = "{}x{} images".format(*exported.size) if exported.size else "images of any size"
    details = f"{out.stat().st_size / 1000:.0f} kB" + (f", {exported.precision}" if exported.precision else "")
    print(f"Wrote {out} ({details}) for {inputs} and {exported.max_disparity} disparities.\n{verification}")
