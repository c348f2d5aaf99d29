"""The `dde device` commands: add, list and remove."""

from pathlib import Path
from typing import Annotated

import typer

from densedisp_edge.cli.listing import print_stored_entries
from densedisp_edge.errors import InputError

device = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Manage the remote devices that --device can name."
)
NameArgument = Annotated[str, typer.Argument(help="The device's name for --device, such as jetson.")]


@device.command("add")
def add_device(
    name: NameArgument,
    destination: Annotated[str, typer.Argument(help="user@host, or an alias from your ssh config.")],
    python: Annotated[str, typer.Option(help="The device's Python that has densedisp-edge.")] = "python3",
    port: Annotated[int | None, typer.Option(help="The ssh port. [default: as for ssh]")] = None,
    ssh_config: Annotated[Path | None, typer.Option(help="An ssh config file. [default: as for ssh]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a device of this name.")] = False,
) -> None:
    """Check a device by timing a shipped model on it over ssh, and store it."""
    from densedisp_edge.runtime.remote.device import Device
    from densedisp_edge.runtime.remote.device_store import CHECK_WORKLOAD, register_device

    if ssh_config and not ssh_config.is_file():
        raise InputError(f"--ssh-config {ssh_config} is not a file. Check the path.")
    config_path = str(ssh_config.resolve()) if ssh_config else None
    latency = register_device(Device(name, destination.strip(), port, config_path, python), overwrite)
    print(
        f"{latency.median_ms:.1f} ms (p95 {latency.p95_ms:.1f}) at {CHECK_WORKLOAD.size[0]}x{CHECK_WORKLOAD.size[1]} "
        f"with {CHECK_WORKLOAD.max_disparity} disparities, on the {latency.backend} backend. "
        f"Stored it: use `dde search --device {name}`."
    )


@device.command("list")
def list_devices() -> None:
    """Show the stored devices."""
    from densedisp_edge.runtime.remote.device_store import DEVICE_STORE, load_device

    def load_row(name: str) -> tuple[str, ...]:
        stored = load_device(name)
        return name, str(stored.destination), str(stored.port or ""), stored.python

    empty_message = "There is no device yet. Add one with `dde device add jetson user@host`."
    print_stored_entries(("Name", "Destination", "Port", "Python"), DEVICE_STORE.list_names(), load_row, empty_message)


@device.command("remove")
def remove_device(name: NameArgument) -> None:
    """Remove a stored device. Nothing on the device changes."""
    from densedisp_edge.runtime.remote.device_store import DEVICE_STORE

    DEVICE_STORE.remove(name)
    print(f"Removed {name}.")
