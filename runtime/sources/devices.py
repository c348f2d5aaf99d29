"""Listing and validating V4L2 cameras, and finding device paths that survive a reboot."""

import os
from pathlib import Path

from densedisp_edge.errors import SetupError
from densedisp_edge.runtime.sources import v4l2
from densedisp_edge.runtime.sources.addresses import Address
from densedisp_edge.runtime.sources.pixel_formats import filter_supported_formats

ROOT = Path("/")
JETSON_CSI_DRIVER = "tegra-video"


def get_device_path(target: str, root: Path = ROOT) -> Path:
    """Return the path of `target`, which is a device index or an absolute path. Tests replace `root`."""
    return root / (f"dev/video{target}" if target.isdigit() else target.lstrip("/"))


def find_persistent_path(target: str, root: Path = ROOT) -> Path | None:
    """Return a symbolic link to the device `target` that survives a reboot, or None if it has none.

    The link identifies the port, because two cameras of one model often have the same serial number.
    """
    device_path = get_device_path(target, root)
    if device_path.is_symlink():
        return device_path
    links = sorted(root.glob("dev/v4l/by-path/*"))
    return next((link for link in links if link.resolve() == device_path.resolve()), None)


def list_cameras(root: Path = ROOT) -> dict[str, str]:
    """Return the description of each usable camera, keyed by the source that opens it.

    The driver is queried, as the sysfs `index` does not distinguish capture nodes from metadata nodes.
    """
    cameras, sensor_id = {}, 0
    for entry in sorted(root.glob("sys/class/video4linux/video*"), key=lambda entry: (len(entry.name), entry.name)):
        source = f"/dev/{entry.name}"
        try:
            name = (entry / "name").read_text(errors="replace").strip()
            node = v4l2.query_capture_node(get_device_path(source, root))
        except PermissionError:
            cameras[source] = "permission denied: join the group video"
            continue
        except OSError:  # unplugged, or not passed into this container
            continue
        if node is None:
            continue
        is_csi = node.driver == JETSON_CSI_DRIVER
        if filter_supported_formats(node.pixel_formats):
            cameras[source] = name
        elif is_csi:
            cameras[f"csi://{sensor_id}"] = name
        sensor_id += is_csi
    return cameras


def require_camera(address: Address) -> v4l2.CaptureNode:
    """Return the device at `address`. Raise SetupError unless it is a capture node with a supported pixel format."""
    path = get_device_path(address.target)
    try:
        node = v4l2.query_capture_node(path)
        if node and not os.access(path, os.W_OK):
            raise PermissionError
    except PermissionError as error:
        raise SetupError(f"Permission to open {path} is denied. Join the group video, and log in again.") from error
    except OSError as error:
        raise SetupError(f"Camera {address} is not plugged in ({error.strerror}). {describe_cameras()}") from error
    if node is None:
        raise SetupError(f"{path} is not a video capture node. {describe_cameras()}")
    if not filter_supported_formats(node.pixel_formats):
        hint = (
            "Open a Jetson's raw Bayer camera as csi://N."
            if node.driver == JETSON_CSI_DRIVER
            else "Use another node of the camera, or a GStreamer pipeline that converts it."
        )
        raise SetupError(
            f"Camera {address} offers only pixel formats that cannot be converted to an image: "
            f"{', '.join(node.pixel_formats)}. {hint} {describe_cameras()}"
        )
    return node


def describe_cameras(root: Path = ROOT) -> str:
    """Return a sentence that lists the usable cameras, for error messages."""
    listing = ", ".join(f"{source} ({description})" for source, description in list_cameras(root).items())
    return f"Cameras found: {listing}." if listing else "No camera was found on this machine."
