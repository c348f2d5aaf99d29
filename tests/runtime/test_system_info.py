"""Reading system information from a simulated file system root."""

import pytest

from densedisp_edge.runtime import system_info

HWMON_DIRECTORY = "sys/bus/i2c/devices/1-0040/hwmon/hwmon1"


def write_files(root, text_by_path):
    for path, text in text_by_path.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def test_jetson_model_power_mode_and_temperature_are_read(tmp_path):
    files = {
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "proc/device-tree/compatible": "nvidia,p3767-0005\0nvidia,tegra234\0",
        "usr/sbin/nvpmodel": "#!/bin/sh\necho 'NV Power Mode: 15W'\necho 0\n",
    }
    write_files(tmp_path, files)
    (tmp_path / "usr/sbin/nvpmodel").chmod(0o755)
    zones = [("cpu-thermal", "48500"), ("cv0-thermal", ""), ("tj-thermal", "51250")]
    for index, (zone_type, millidegrees) in enumerate(zones):
        write_files(tmp_path / f"sys/class/thermal/thermal_zone{index}", {"type": zone_type, "temp": millidegrees})
    assert system_info.is_jetson(tmp_path)
    info = system_info.read_system_info(tmp_path)
    assert info.device_type == f"NVIDIA Jetson Orin Nano Developer Kit, {info.cores} cores, power mode 15W"
    assert system_info.read_temperature(tmp_path) == 51.25


def test_machine_without_sensors_has_no_temperature(tmp_path):
    assert system_info.read_temperature(tmp_path) is None
    assert not system_info.is_jetson(tmp_path)


def test_system_info_serializes_with_stored_keys():
    info = system_info.read_system_info()
    assert " ".join(info.to_dict()) == "model cores power_mode clocks host machine versions gpu"
    assert system_info.SystemInfo.from_dict(info.to_dict()) == info


@pytest.mark.parametrize(
    ("rails", "expected_watts"),
    [
        ({"VDD_IN": (5000, 1200), "VDD_CPU_GPU_CV": (5000, 400)}, 6),
        (dict.fromkeys(["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], (20000, 100)), 6),
        ({"VDD_GPU": (20000, 500), "VDD_CPU_SOC_MSS": (20000, 300), "VIN_SYS_5V0": (5000, 1000)}, 21),
        ({"VDD_CPU_CV": (5000, 400)}, None),
    ],
    ids=["nano", "agx", "thor", "incomplete"],
)
def test_power_meter_reads_module_total(tmp_path, rails, expected_watts):
    for index, (label, (millivolts, milliamps)) in enumerate(rails.items(), 1):
        readings = {f"in{index}_label": label, f"in{index}_input": millivolts, f"curr{index}_input": milliamps}
        write_files(tmp_path / HWMON_DIRECTORY, {name: f"{value}\n" for name, value in readings.items()})
    assert system_info.PowerMeter(tmp_path).read_watts() == expected_watts
