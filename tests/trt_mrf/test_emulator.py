"""The emulator must report what goes wrong in it, or the GPU tests that it runs could not fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import emulation

TEST_DIRECTORY = Path(__file__).parents[1]
SAMPLE_TESTS = """
import ctypes
import os

import pytest

from densedisp_edge.trt_mrf.bindings import Size, load_library


def test_failure():
    assert 1 + 1 == 3


def test_skip():
    pytest.skip("sample reason")


def test_buffer_overflow():
    image, output = (ctypes.create_string_buffer(size) for size in (3 * 32 * 32 - 1, 3 * 16 * 16))
    load_library(os.environ["DDE_PLUGIN"]).dde_downsample(image, output, Size(32, 32), None)


def test_after_crash():
    assert "libasan" in os.environ["LD_PRELOAD"]
"""


@pytest.mark.skipif(not emulation.IS_SUPPORTED, reason=emulation.REQUIREMENTS)
def test_forwarded_tests_report_separate_outcomes(cache, tmp_path, monkeypatch):
    cache_directory = emulation.build_emulator(cache).parents[1]
    shutil.copy(TEST_DIRECTORY / "runtime/backends/gpu/conftest.py", tmp_path)
    (tmp_path / "test_samples.py").write_text(SAMPLE_TESTS)
    monkeypatch.setenv("PYTHONPATH", str(TEST_DIRECTORY), prepend=os.pathsep)
    monkeypatch.setenv("DDE_EMULATED", "1")
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", "-o", f"cache_dir={cache_directory}"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 failed, 1 passed, 1 skipped" in process.stdout, process.stdout + process.stderr
    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase")}
    assert "assert (1 + 1) == 3" in cases["test_failure"].find("failure").text
    assert "sample reason" in cases["test_skip"].find("skipped").get("message")
    assert "heap-buffer-overflow" in cases["test_buffer_overflow"].find("failure").text
