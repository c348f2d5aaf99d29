"""The commands `dde camera add`, `list` and `remove`."""

from typing import Annotated

import typer

from densedisp_edge.cli.listing import print_stored_entries

camera = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage camera names, such as left and right.")
NameArgument = Annotated[str, typer.Argument(help="The name to pass to --camera.")]


@camera.command("add")
def add_camera(
    name: NameArgument,
    source: Annotated[str, typer.Argument(help="An index, a device, csi://N, a URL, a GStreamer pipeline or a video.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a camera of this name.")] = False,
) -> None:
    """Name a camera. A USB camera is identified by its port."""
    from densedisp_edge.runtime.sources import camera_store

    camera_store.CAMERA_STORE.check_overwrite(name, overwrite)
    address = camera_store.resolve_persistent_address(source)
    camera_store.save_camera(name, address)
    print(f"{name} is {address.redacted_target}")
    if address.target.startswith("/dev/video"):
        print("It has no link in /dev/v4l/by-path, so its number may change at a reboot.")


@camera.command("list")
def list_cameras() -> None:
    """List the connected cameras and the named cameras."""
    from densedisp_edge.runtime.sources import camera_store, devices

    print(devices.describe_cameras())
    print_stored_entries(
        ("Name", "Source"),
        camera_store.CAMERA_STORE.list_names(),
        lambda name: (name, camera_store.load_camera(name).redacted_target),
        "No camera has a name yet. Add one with `dde camera add left /dev/video0`.",
    )


@camera.command("remove")
def remove_camera(name: NameArgument) -> None:
    """Remove a name. Its calibration is kept, and applies again if the same camera gets the name again."""
    from densedisp_edge.runtime.sources import camera_store

    camera_store.CAMERA_STORE.remove(name)
    print(f"Removed {name}.")
