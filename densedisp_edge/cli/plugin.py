"""The `dde plugin build` command."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from densedisp_edge.cli import options
from densedisp_edge.errors import InputError, SetupError
from densedisp_edge.output_paths import check_overwrite

plugin = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="The CUDA kernels and the TensorRT plugin.")


def _parse_architecture(text: str) -> int:
    """Convert "87", "8.7" or "sm_87" to 87."""
    if not re.fullmatch(r"(sm_?)?[1-9][0-9]?\.?[0-9]", text.strip(), re.IGNORECASE):
        raise InputError(f"--arch must be a compute capability, got '{text}'. Use 87 for Orin or 110 for Thor.")
    return int(re.sub("[^0-9]", "", text))


@plugin.command("build")
def build_library(
    arch: Annotated[
        list[str] | None, typer.Option(help="87 is Orin and 110 Thor; may be repeated. [default: this GPU's]")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The library to write. [default: in the user's cache]")] = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Compile the kernels, and with TensorRT's headers the plugin, into one library."""
    from densedisp_edge.runtime.backends.gpu.driver import get_gpu
    from densedisp_edge.trt_mrf import build

    try:
        architectures = (
            sorted(set(map(_parse_architecture, ",".join(arch).split(",")))) if arch else [get_gpu().architecture]
        )
    except SetupError as error:
        raise SetupError(f"{error} To build without a GPU, specify the target: --arch 87 for Orin.") from error
    check_overwrite([out] if out else [], overwrite)
    headers = build.find_tensorrt_headers()
    contents = "the kernels and the TensorRT plugin" if headers else "the kernels alone"
    for targets in [architectures] if out else [[number] for number in architectures]:  # the cache has one file each
        path = out or build.get_library_cache_path(targets[0], with_plugin=bool(headers))
        build.compile_library(targets, path, headers)
        print(f"Built {contents} for {build.format_architectures(targets)}: {path}")
    if not headers:
        print(build.MISSING_HEADERS_MESSAGE, file=sys.stderr)
