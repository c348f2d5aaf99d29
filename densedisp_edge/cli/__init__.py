"""The `dde` command. Each subcommand imports its heavy modules when it runs, so that --help is quick."""

import errno
import io
import os
import sys
from typing import Annotated

import typer

from densedisp_edge import __version__
from densedisp_edge.cli.calibrate import calibrate
from densedisp_edge.cli.camera import camera
from densedisp_edge.cli.console_logging import log_to_console
from densedisp_edge.cli.demo import demo
from densedisp_edge.cli.device import device
from densedisp_edge.cli.doctor import doctor
from densedisp_edge.cli.evaluate import evaluate
from densedisp_edge.cli.export import export
from densedisp_edge.cli.output_lock import release_output_locks
from densedisp_edge.cli.plugin import plugin
from densedisp_edge.cli.profile import profile
from densedisp_edge.cli.run import run
from densedisp_edge.cli.search import search
from densedisp_edge.cli.shutdown import tolerate_disconnected_output
from densedisp_edge.cli.train import train
from densedisp_edge.errors import DdeError
from densedisp_edge.limits import MAX_PIXELS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (run, calibrate, search, train, export, profile, doctor, demo):
    app.command()(_command)
app.command("eval")(evaluate)
app.add_typer(camera, name="camera")
app.add_typer(device, name="device")
app.add_typer(plugin, name="plugin")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _start_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Stereo depth for robots: search a matching network, export it, run it."""
    context.with_resource(log_to_console())
    context.call_on_close(release_output_locks)


def main() -> None:
    """Run `dde`. An expected error prints one line to standard error, and exits with status 1."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # its decoders would duplicate our error messages
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))  # checked before decoding
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name that is not UTF-8 contains surrogates
        sys.stdout.reconfigure(errors="backslashreplace")
    tolerate_disconnected_output()
    try:
        app(prog_name="dde")
    except DdeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            sys.exit(f"Error: the disk is full ({error}). Free some space, or write to another disk.")
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
    except MemoryError:
        sys.exit("Error: out of memory. Use smaller images, a smaller range or a smaller batch.")
