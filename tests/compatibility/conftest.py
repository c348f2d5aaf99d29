"""No public interface avoids a latency measurement, so its stubs are this directory's only use of internal names."""

from unittest.mock import Mock

import pytest

from compatibility.stored_outputs import write_inputs
from densedisp_edge.errors import CandidateError
from densedisp_edge.runtime.profiling.latency import Latency
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.system_info import read_system_info


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Enter a temporary directory that holds the standard inputs and the user's config and cache directories."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for variable in ("DDE_STORAGE", "DDE_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    write_inputs()
    return tmp_path


@pytest.fixture
def device_kind(monkeypatch):
    """Stub latency measurement, and return the description of this machine that a study stores."""
    system = read_system_info()
    latency = Latency(1.0, 1.1, 40, True, "cpu", 2, system.power_mode, None, None)
    monkeypatch.setattr(Device, "measure_latency", lambda *_, **__: latency)
    return system.device_type


@pytest.fixture
def failing_measurement(device_kind, monkeypatch):
    """Make each new trial fail before it trains."""
    monkeypatch.setattr(Device, "measure_latency", Mock(side_effect=CandidateError("Out of memory.")))
