"""The agent on this machine, and the device store. tests/cli/test_remote.py covers ssh."""

import subprocess
import sys

import pytest

from densedisp_edge.errors import CandidateError, InputError
from densedisp_edge.runtime import system_info
from densedisp_edge.runtime.profiling.latency import Workload
from densedisp_edge.runtime.remote import agent, device_store
from densedisp_edge.runtime.remote.device import Device


def test_invalid_model_raises_candidate_error():
    with pytest.raises(CandidateError, match="not a densedisp-edge model"):
        Device("this machine").measure_latency(b"junk", Workload((64, 48), 16, 1, "cpu"))


def test_agent_starts_without_numpy():
    """A report's cold start must include that import, and the agent must fork before BLAS starts threads."""
    code = f"import sys, {agent.__name__}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_jetson_name_is_local_on_a_jetson_unless_stored(isolated_user_directories, monkeypatch):
    monkeypatch.setattr(system_info, "is_jetson", lambda: True)
    assert device_store.find_device("jetson").destination is None
    device_store.save_device(stored := Device("jetson", "me@orin.local", 2222))
    assert device_store.find_device("jetson") == stored
    device_store.DEVICE_STORE.get_path("jetson").write_text('{"version": 1, "destination": null}')
    with pytest.raises(InputError, match="damaged"):
        device_store.find_device("jetson")


def test_local_name_is_reserved(isolated_user_directories):
    device_store.save_device(Device("local2", "me@orin.local"))
    with pytest.raises(InputError, match="'local' cannot name a device"):
        device_store.save_device(Device("local", "me@orin.local"))
    with pytest.raises(InputError, match=r"No device is named pi\. Stored devices: local2\."):
        device_store.find_device("pi")
