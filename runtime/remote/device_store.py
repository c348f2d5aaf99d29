"""The user's remote devices, stored by name in the config directory."""

import logging
from typing import Any

from densedisp_edge.config_store import ConfigStore
from densedisp_edge.runtime import system_info
from densedisp_edge.runtime.profiling.latency import REFERENCE_MODEL, Latency, Workload
from densedisp_edge.runtime.remote.device import Device

logger = logging.getLogger(__name__)

LOCAL_NAME, JETSON_NAME = "local", "jetson"
CHECK_WORKLOAD = Workload((640, 480), 128)


def _describe_missing_device(name: str) -> str:
    names = ", ".join(DEVICE_STORE.list_names())
    hint = f"Add it with `dde device add {name} user@host`; --device {LOCAL_NAME} is this machine."
    return f"Stored devices: {names}. {hint}" if names else hint


DEVICE_STORE: ConfigStore = ConfigStore(
    entry_type="device",
    directory_name="devices",
    version=1,
    name_pattern=rf"(?!{LOCAL_NAME}\Z)\w[\w.-]{{0,63}}",
    name_hint=f"Use up to 64 letters, digits, . - and _, other than '{LOCAL_NAME}'.",
    describe_missing=_describe_missing_device,
)


def save_device(device: Device) -> None:
    """Store `device` under its name, replacing any device of that name."""
    DEVICE_STORE.save(
        device.name,
        {
            "destination": device.destination,
            "port": device.port,
            "ssh_config": device.ssh_config,
            "python": device.python,
        },
    )


def register_device(device: Device, overwrite: bool = False) -> Latency:
    """Time the reference model on `device` at `CHECK_WORKLOAD`, and store the device only if that succeeds.

    Raises:
        InputError: The name is invalid, or it is in use and `overwrite` is false.
    """
    from densedisp_edge.graph.model_lookup import locate_model

    DEVICE_STORE.check_overwrite(device.name, overwrite)
    logger.info(
        f"{device.name} is {device.get_system_info().device_type}. "
        f"Timing {REFERENCE_MODEL} on it; the first time, that compiles."
    )
    latency = device.measure_latency(locate_model(REFERENCE_MODEL).read_bytes(), CHECK_WORKLOAD)
    save_device(device)
    return latency


def load_device(name: str) -> Device:
    """Return the stored device `name`. Raise InputError if it is missing or unreadable."""

    def parse_settings(settings: dict[str, Any]) -> Device:
        # str.strip rejects a null destination, which would mean this machine.
        return Device(
            name,
            destination=str.strip(settings["destination"]),
            port=settings.get("port"),
            ssh_config=settings.get("ssh_config"),
            python=settings.get("python", Device.python),
        )

    return DEVICE_STORE.load(name, parse_settings)


def find_device(name: str) -> Device:
    """Resolve a value of --device.

    "local" is this machine. On a Jetson, so is "jetson", unless a stored device has that name.
    """
    if name == LOCAL_NAME or (
        name == JETSON_NAME and not DEVICE_STORE.get_path(name).exists() and system_info.is_jetson()
    ):
        return Device("this machine")
    return load_device(name)
