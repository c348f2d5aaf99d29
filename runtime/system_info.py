"""Reading a Linux machine's model, power mode, temperature and power from /proc and /sys.

The `root` parameter of each function is the file system root, which tests replace.
"""

import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from densedisp_edge import __version__
from densedisp_edge.cpu.thread_pool import count_available_cores
from densedisp_edge.runtime.gpu_probe import probe_gpu

ROOT = Path("/")
LIBRARIES = ("numba", "numpy", "onnxruntime", "onnxruntime-gpu", "tensorrt", "cuda-bindings", "torch")
# The INA3221 rails whose sum is the whole module's power: on most Jetsons, on AGX Orin, and on Thor.
TOTAL_POWER_RAILS = (
    ("VDD_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
)


@dataclass(frozen=True)
class SystemInfo:
    """The properties of a machine that are known to affect latency.

    Attributes:
        model: The device tree's model, or else the processor's name.
        clocks: The minimum and maximum frequencies of the CPUs and the devfreq devices.
        machine: The operating system and the architecture.
        versions: The version of this package and of each installed library in `LIBRARIES`.
        gpu: The GPU's name; empty without one.
    """

    model: str
    cores: int
    power_mode: str
    clocks: str
    host: str
    machine: str
    versions: dict[str, str]
    gpu: str = ""

    @property
    def device_type(self) -> str:
        """A description that is equal for devices whose timings are comparable. Studies store this string."""
        return f"{self.model}, {self.cores} cores" + (f", power mode {self.power_mode}" if self.power_mode else "")

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that latency reports store. Its key order is part of the latency cache's keys."""
        return {
            "model": self.model,
            "cores": self.cores,
            "power_mode": self.power_mode,
            "clocks": self.clocks,
            "host": self.host,
            "machine": self.machine,
            "versions": self.versions,
            "gpu": self.gpu,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "SystemInfo":
        """Parse the result of `to_dict`. Raise KeyError if a required key is missing."""
        return cls(
            model=stored["model"],
            cores=stored["cores"],
            power_mode=stored["power_mode"],
            clocks=stored["clocks"],
            host=stored["host"],
            machine=stored["machine"],
            versions=stored["versions"],
            gpu=stored.get("gpu", ""),
        )


def _read_text(path: Path) -> str:
    """Return the stripped text, or an empty string if the file is missing or its sensor is suspended."""
    try:
        return (path.read_bytes() or b"").decode(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def _extract_field(pattern: str, text: str) -> str:
    return match[1].strip() if (match := re.search(pattern, text, re.MULTILINE)) else ""


def is_jetson(root: Path = ROOT) -> bool:
    """Return whether this machine is an NVIDIA Jetson."""
    return (
        "nvidia,tegra" in _read_text(root / "proc/device-tree/compatible") or (root / "etc/nv_tegra_release").exists()
    )


def read_power_mode(root: Path = ROOT) -> str:
    """Return the nvpmodel power mode, or without that tool the CPU frequency governor. It is empty if unknown."""
    # Debian and Ubuntu leave sbin out of some users' PATH.
    if tool := shutil.which("nvpmodel") or shutil.which(root / "usr/sbin/nvpmodel"):
        output = subprocess.run([tool, "-q"], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
        return _extract_field(r"NV Power Mode: *(.+)", output)
    return _read_text(root / "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")


def get_installed_versions(*names: str) -> dict[str, str]:
    """Return the version of each installed distribution in `names`. A virtual environment's shadows the system's."""
    return {
        name: distribution.version for name in names for distribution in islice(metadata.distributions(name=name), 1)
    }


def read_system_info(root: Path = ROOT) -> SystemInfo:
    """Return the current `SystemInfo` of this machine."""
    processor = _extract_field(r"^model name\s*:(.+)", _read_text(root / "proc/cpuinfo"))
    limit_paths = sorted(root.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_m??_freq"))
    limit_paths += sorted(root.glob("sys/class/devfreq/*/m??_freq"))
    return SystemInfo(
        model=_read_text(root / "proc/device-tree/model") or processor or platform.machine(),
        cores=count_available_cores(),
        power_mode=read_power_mode(root),
        clocks=" ".join(map(_read_text, limit_paths)),
        host=platform.node(),
        machine=f"{platform.system()} {platform.machine()}",
        versions={"densedisp-edge": __version__, **get_installed_versions(*LIBRARIES)},
        gpu=probe_gpu().name,
    )


def read_temperature(root: Path = ROOT) -> float | None:
    """Return the temperature of the hottest processor in degrees Celsius, or None if there is no sensor."""
    readings = [
        _read_text(zone / "temp")
        for zone in root.glob("sys/class/thermal/thermal_zone*")
        if re.search("cpu|gpu|soc|tj|pkg", _read_text(zone / "type").lower())
    ]
    return max((int(reading) / 1000 for reading in readings if reading), default=None)


class PowerMeter:
    """Reads the total power of a Jetson module from its hwmon voltage and current sensors."""

    def __init__(self, root: Path = ROOT) -> None:
        rails = {
            _read_text(label): (
                label.with_name(f"in{label.name[2]}_input"),
                label.with_name(f"curr{label.name[2]}_input"),
            )
            for label in root.glob("sys/bus/i2c/devices/*/hwmon/hwmon*/in?_label")
        }
        self._rails = [
            rails[name] for name in next((names for names in TOTAL_POWER_RAILS if set(names) <= set(rails)), ())
        ]

    def read_watts(self) -> float | None:
        """Return the current power, or None if a rail of the total cannot be read."""
        readings = [(_read_text(millivolts), _read_text(milliamps)) for millivolts, milliamps in self._rails]
        if not readings or not all(map(all, readings)):
            return None
        return sum(int(millivolts) * int(milliamps) for millivolts, milliamps in readings) / 1e6
