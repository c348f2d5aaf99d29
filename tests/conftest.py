import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from densedisp_edge.cpu import thread_pool

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# While another test runs, a latency never stabilizes, and its measurement would run until its timeout.
SHORTEN_TIMINGS_CODE = (
    "from densedisp_edge.runtime.remote.device import Device as D; time = D.measure_latency; "
    "D.measure_latency = lambda device, model, workload, seconds=1, budget=None: "
    "time(device, model, workload, seconds / 10, budget); "
)


def pytest_collection_modifyitems(items):
    """Start the directories with the longest tests first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.parent.name not in ("trt_mrf", "cli", "search", "benchmarks"))


@pytest.fixture(scope="session", autouse=True)
def parallelize_small_inputs():
    """Use several threads even for the small inputs of tests."""
    thread_pool.MIN_PARALLEL_NANOSECONDS = 0


@pytest.fixture(scope="session", autouse=True)
def isolate_machine_lock(tmp_path_factory):
    """The lock that serializes timings is in TMPDIR. Sharing it would make parallel workers wait for each other."""
    tmp_path_factory.getbasetemp()  # chosen before TMPDIR changes, so that a failed test's files survive
    with tempfile.TemporaryDirectory(prefix="dde-") as directory, pytest.MonkeyPatch.context() as patch:
        Path(directory).chmod(0o1777)  # PostgreSQL runs as another user
        patch.setenv("TMPDIR", directory)
        patch.setattr(tempfile, "tempdir", directory)
        yield


@pytest.fixture(scope="session", autouse=True)
def restore_default_signals():
    """A shell's background job ignores SIGINT, and nohup SIGHUP. The commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def isolate_state_of_fixtures(tmp_path_factory):
    """Keep yaw references out of the user's state directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDE_STATE", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_directory(monkeypatch):
    """Give each test its own yaw references: tests use one calibration for different rigs."""
    directory = Path(os.environ["DDE_STATE"]) / uuid.uuid4().hex
    monkeypatch.setenv("DDE_STATE", str(directory))
    return directory


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("DDE_DATA"):
        pytest.skip("set DDE_DATA to the directory of the real data sets")
    return Path(os.environ["DDE_DATA"])


@pytest.fixture(scope="session")
def scene():
    from densedisp_edge.data.procedural import SceneGenerator

    return SceneGenerator(5, bank_size=20).generate(np.random.default_rng(3), (203, 117), 30)


@pytest.fixture
def isolated_user_directories(tmp_path_factory, monkeypatch):
    """Isolate a test from the user's stored devices, cameras and cached latencies."""
    for variable in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path_factory.mktemp("settings")))
    for variable in ("DDE_STORAGE", "DDE_CACHE"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def start_dde(tmp_path, isolated_user_directories):
    """Return a function that starts `dde` in `tmp_path`, with the modules in `without` made unimportable."""
    processes = []

    def start(arguments, without=()):
        hide_modules_code = f"import sys; sys.modules.update(dict.fromkeys({without!r}))"
        shorten_timings_code = SHORTEN_TIMINGS_CODE if arguments.startswith(("search", "demo", "device add")) else ""
        command = [
            sys.executable,
            "-c",
            f"{hide_modules_code}; {shorten_timings_code}from densedisp_edge.cli import main; main()",
            *shlex.split(arguments),
        ]
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def dde(start_dde):
    """Return a function that runs `dde` and returns its stdout, or with `fails` its one-line error message."""

    def call(arguments, *, fails=False, without=()):
        process = start_dde(arguments, without)
        stdout, stderr = process.communicate()
        assert process.returncode == int(fails), stderr
        if fails:
            assert stderr.startswith("Error: "), stderr
            assert stderr.count("\n") == 1, stderr
        return stderr if fails else stdout

    return call


@pytest.fixture(scope="module")
def browser():
    """Yield a Playwright page in Debian's Chromium."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("install Debian's chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as chromium_browser:
        yield chromium_browser.new_page()
