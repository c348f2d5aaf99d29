"""Fixtures for the guest that run.sh boots. The default pytest run does not collect guest_*.py."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

DRIVER_DIRECTORY = Path("/sys/bus/platform/drivers/vivid")
LINK_DIRECTORY = Path("/dev/v4l/by-path")


class VividCamera:
    """One instance of the driver. Its nodes are found by name, as their numbers can change."""

    def __init__(self, instance):
        self.name = f"vivid-{instance:03}"
        self.port_path = LINK_DIRECTORY / f"pci-0000:00:14.0-usb-0:{instance + 1}:1.0-video-index0"

    def get_path(self, node="vid-cap"):
        names = Path("/sys/class/video4linux").glob("video*/name")
        return next(f"/dev/{name.parent.name}" for name in names if name.read_text() == f"{self.name}-{node}\n")

    def run_v4l2_ctl(self, *arguments, node="vid-cap"):
        command = ["v4l2-ctl", "--device", self.get_path(node), *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def set_controls(self, node="vid-cap", **controls):
        self.run_v4l2_ctl("--set-ctrl", ",".join(f"{name}={value}" for name, value in controls.items()), node=node)

    def create_port_link(self):
        """Create the link that udev creates for a USB camera. It would give all vivid instances the same one."""
        LINK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        self.port_path.symlink_to(os.path.relpath(self.get_path(), LINK_DIRECTORY))


class VividDriver:
    def __init__(self):
        self.left, self.right, self.multiplanar = map(VividCamera, range(3))

    def unbind(self):
        shutil.rmtree(LINK_DIRECTORY, ignore_errors=True)
        if (DRIVER_DIRECTORY / "vivid.0").exists():
            (DRIVER_DIRECTORY / "unbind").write_text("vivid.0")

    def bind(self):
        (DRIVER_DIRECTORY / "bind").write_text("vivid.0")


@pytest.fixture
def vivid(tmp_path, monkeypatch):
    """The driver in its initial state, and no named cameras."""
    if "dde_v4l2_guest" not in Path("/proc/cmdline").read_text().split():
        pytest.fail("These tests rebind a kernel driver and replace /dev/v4l. Run them with tests/v4l2/run.sh.")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    driver = VividDriver()
    driver.unbind()
    driver.bind()
    return driver
