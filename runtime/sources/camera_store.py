"""Named cameras and their calibrations, in the user's config directory. It is private, as URLs may hold passwords."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.config_store import ConfigStore
from densedisp_edge.errors import InputError
from densedisp_edge.runtime.sources import devices
from densedisp_edge.runtime.sources.addresses import Address, AddressKind, parse_address, redact_secrets, split_sources

CAMERAS_KEY = "cameras"  # in the `origin` of a stored calibration: the JSON list of its cameras' identities


def _describe_missing_camera(name: str) -> str:
    example = next(iter(devices.list_cameras()), "/dev/video0")
    hint = f"`dde camera list` shows the names, and `dde camera add {name} {example}` adds one."
    return f"{devices.describe_cameras()} {hint}" + (
        f" For the directory, write ./{name}." if Path(name).is_dir() else ""
    )


CAMERA_STORE = ConfigStore(
    entry_type="camera",
    directory_name="cameras",
    version=1,
    name_pattern=r"[^\W\d][\w-]{0,63}",
    name_hint="Use a letter, then up to 63 letters, digits, - and _.",
    describe_missing=_describe_missing_camera,
    is_private=True,
    redact=redact_secrets,
)


def resolve_persistent_address(source: str) -> Address:
    """Parse `source` into an address that survives a reboot and a change of directory: a USB camera's is its port.

    Raises:
        DdeError: `source` is not a camera, or is a file or a device that does not exist.
    """
    address = parse_address(source.strip())
    if address is None:
        raise InputError(f"'{source}' is not a camera. Give an index, a device, csi://N, a URL, a pipeline or a video.")
    if address.kind == AddressKind.FILE:
        if not Path(address.target).exists():
            raise InputError(f"{address} does not exist. Check the path.")
        return replace(address, target=str(Path(address.target).resolve()))
    if address.kind == AddressKind.DEVICE and sys.platform == "linux":
        if not (device_path := devices.get_device_path(address.target)).exists():
            raise InputError(f"There is no camera {address}. {devices.describe_cameras()}")
        devices.require_camera(address)
        return replace(address, target=str(devices.find_persistent_path(address.target) or device_path))
    return address


def save_camera(name: str, address: Address) -> None:
    """Store `address` under `name`, replacing any camera of that name."""
    CAMERA_STORE.save(name, {"kind": address.kind.value, "target": address.target})


def load_camera(name: str) -> Address:
    """Return the address that is stored under `name`. Raise InputError if it is missing or damaged."""
    return CAMERA_STORE.load(name, lambda entry: Address(AddressKind(entry["kind"]), entry["target"].strip(), name))


def resolve_cameras(cameras: str | Sequence[str | int]) -> list[Address]:
    """Return the addresses of two distinct cameras, or of one side-by-side camera.

    Args:
        cameras: The text of --camera, or a sequence of its sources. A source may be a stored name.
    """
    sources = split_sources(cameras) if isinstance(cameras, str) else [str(camera) for camera in cameras]
    if len(sources) not in (1, 2):
        raise InputError(f"There are {len(sources)} sources. Give two, as in left,right, or one that is side by side.")
    addresses = [parse_address(source) or load_camera(source) for source in sources]
    targets = {
        devices.get_device_path(address.target).resolve() if address.kind == AddressKind.DEVICE else address.target
        for address in addresses
    }
    if len(targets) < len(addresses):
        raise InputError(
            f"{addresses[0]} and {addresses[1]} are one camera. Give two cameras, or list a side-by-side camera once."
        )
    return addresses


def _get_calibration_path(addresses: Sequence[Address]) -> Path | None:
    """Return the path for these cameras in either order, or None unless every camera has a name."""
    names = sorted(address.name for address in addresses if address.name)
    return CAMERA_STORE.directory / "rigs" / f"{'+'.join(names)}.yaml" if len(names) == len(addresses) else None


def _serialize_identities(addresses: Sequence[Address]) -> str:
    return json.dumps([address.identity for address in addresses])


def has_stored_calibration(addresses: Sequence[Address]) -> bool:
    """Return whether a calibration is stored under the names of `addresses`, even one of other cameras."""
    return bool((path := _get_calibration_path(addresses)) and path.exists())


def save_calibration(addresses: Sequence[Address], calibration: Calibration) -> bool:
    """Store `calibration` if every camera has a name, and return whether it was stored."""
    if path := _get_calibration_path(addresses):
        replace(calibration, origin={**calibration.origin, CAMERAS_KEY: _serialize_identities(addresses)}).save(path)
    return bool(path)


def load_calibration(addresses: Sequence[Address]) -> Calibration | None:
    """Return the stored calibration with its cameras in the order of `addresses`, or None.

    It is None once a name refers to another camera, because the old calibration would give wrong depth.
    """
    if not (path := _get_calibration_path(addresses)) or not path.exists():
        return None
    origin = dict((calibration := Calibration.load(path)).origin)
    # The identities may contain secrets, so they must not reach a recording through the calibration.
    identities, calibration = origin.pop(CAMERAS_KEY, None), replace(calibration, origin=origin)
    if identities == _serialize_identities(addresses):
        return calibration
    return calibration.reversed() if identities == _serialize_identities(addresses[::-1]) else None
