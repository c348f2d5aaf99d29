"""`dde plugin build`. Set TENSORRT_INCLUDE_DIR to the include directory of the TensorRT release to test against."""

import ctypes
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from densedisp_edge.trt_mrf.build import find_nvcc, find_tensorrt_headers

needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")


@needs_nvcc
@pytest.mark.skipif(not find_tensorrt_headers(), reason="needs TensorRT's headers; set TENSORRT_INCLUDE_DIR")
@pytest.mark.skipif(not find_spec("tensorrt_lean"), reason="needs tensorrt-lean")
def test_plugin_builds_loads_and_round_trips_fields(dde, tmp_path):
    assert "the TensorRT plugin for sm_87" in dde("plugin build --arch 8.7 --out plugin.so")
    assert ctypes.CDLL(str(tmp_path / "plugin.so")).getCreators
    test_directory, helper_path = Path(__file__).parent, tmp_path / "serialize_plugin.so"
    options = ["-shared", "-Xcompiler=-fPIC", "-w", f"-I{find_tensorrt_headers()}"]
    subprocess.run([find_nvcc(), *options, test_directory / "serialize_plugin.cpp", "-o", helper_path], check=True)
    command = [sys.executable, test_directory / "plugin_round_trip.py", tmp_path / "plugin.so", helper_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout.count("recreated")) == (0, 4), process.stderr


def test_plugin_build_rejects_bad_options(dde, monkeypatch, tmp_path):
    assert "87 for Orin" in dde("plugin build --arch orin", fails=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--arch 87" in dde("plugin build", fails=True)
    monkeypatch.setenv("TENSORRT_INCLUDE_DIR", str(tmp_path))
    assert "contains no NvInferRuntime.h" in dde("plugin build --arch sm_87", fails=True)
