"""The emulated GPU: the unchanged kernels compiled for the CPU, behind a fake driver. Sources are in trt_mrf/emulator.

The emulator is preloaded with AddressSanitizer, so tests use it in a separate pytest process, `EmulatorProcess`.
"""

import ctypes
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path

import numpy as np

from densedisp_edge.runtime.gpu_probe import probe_gpu
from densedisp_edge.trt_mrf.build import INCLUDE_DIRECTORY, KERNEL_SOURCE, compute_source_digest

SOURCE_DIRECTORY = Path(__file__).parent / "trt_mrf" / "emulator"
CUDA_INCLUDE_DIRECTORY = Path("/usr/local/cuda/include")
COMPILER_COMMAND = (
    *("g++", "-O1", "-g1", "-std=c++17", "-shared", "-fPIC", "-mf16c", "-fno-strict-aliasing"),
    *("-fsanitize=address,alignment", "-fno-sanitize-recover=all", "-fno-sanitize-address-use-after-scope"),
)
ASAN_OPTIONS = (
    "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0:malloc_context_size=0:"
    "quarantine_size_mb=32"
)

IS_SUPPORTED = platform.machine() == "x86_64" and bool(shutil.which("g++")) and CUDA_INCLUDE_DIRECTORY.exists()
REQUIREMENTS = "the emulated GPU needs x86-64, g++ 12 and the CUDA toolkit's headers"
IS_ENABLED = "DDE_EMULATED" in os.environ or not probe_gpu().name  # set the variable to emulate beside a real GPU
CONNECTION_VARIABLE = "DDE_EMULATOR_CONNECTION"  # a file descriptor, set only in an EmulatorProcess

_host_callbacks = []  # ctypes frees a callback's code with its Python object


def build_emulator(cache):
    """Return a directory in pytest's `cache` with kernels.so and libcuda.so.1. They are rebuilt if a source changed."""
    directory = cache.mkdir("emulator")
    sources = b"".join(path.read_bytes() for path in sorted(SOURCE_DIRECTORY.iterdir()))
    key = hashlib.sha256(repr((sources, compute_source_digest(), COMPILER_COMMAND)).encode()).hexdigest()
    with (directory / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # pytest-xdist's workers share the directory
        if cache.get("emulator/key", None) != key:
            cache.set("emulator/key", None)
            kernel_options = ["-xc++", f'-DDDE_SOURCE_DIGEST="{compute_source_digest()}"', KERNEL_SOURCE]
            kernel_options += ["-I", SOURCE_DIRECTORY, "-I", INCLUDE_DIRECTORY]
            driver_options = [SOURCE_DIRECTORY / "driver.cpp", "-I", CUDA_INCLUDE_DIRECTORY, "-Wl,-soname,libcuda.so.1"]
            subprocess.run([*COMPILER_COMMAND, *kernel_options, "-o", directory / "kernels.so"], check=True)
            subprocess.run([*COMPILER_COMMAND, *driver_options, "-o", directory / "libcuda.so.1"], check=True)
            cache.set("emulator/key", key)
    return directory


class EmulatorProcess:
    """A pytest process on the emulated GPU that runs the tests of `test_directory` one at a time, on request."""

    def __init__(self, cache, test_directory):
        self._build_directory, self._test_directory = build_emulator(cache), test_directory
        self._process = None

    def _start(self):
        self._connection, child_connection = Pipe()
        self._scratch_directory = tempfile.TemporaryDirectory()
        scratch_path = Path(self._scratch_directory.name)
        self._log_path = scratch_path / "output.log"
        runtimes = (subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
        environment = os.environ | {
            CONNECTION_VARIABLE: str(child_connection.fileno()),
            "DDE_EMULATED": "1",
            "DDE_CACHE": str(scratch_path / "cache"),
            "DDE_PLUGIN": str(self._build_directory / "kernels.so"),
            "LD_LIBRARY_PATH": str(self._build_directory),
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": ASAN_OPTIONS,
            "PYTEST_ADDOPTS": "",
        }
        # With --capture=sys, a sanitizer's report reaches the log even though the process aborts.
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "--tb=short", "-p", "no:cacheprovider"]
        with child_connection, self._log_path.open("w") as log_file:
            self._process = subprocess.Popen(
                [*command, f"--basetemp={scratch_path / 'tmp'}", self._test_directory],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[child_connection.fileno()],
            )

    def run_test(self, file_name, test_name):
        """Return the (outcome, message) of each phase of a test. After a crash, the next test starts a new process."""
        if self._process is None:
            self._start()
        try:
            self._connection.send((file_name, test_name))
            return self._connection.recv()
        except (EOFError, ConnectionError):
            message = f"The emulator exited with status {self._process.wait()}:\n"
            message += self._log_path.read_text(errors="replace")
            self.close()
            return [("failed", message)]

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._scratch_directory.cleanup()
            self._process = None


def set_thread_order(is_reversed):
    ctypes.c_int.in_dll(ctypes.CDLL(os.environ["DDE_PLUGIN"]), "emulation_is_order_reversed").value = is_reversed


def count_device_allocations():
    return ctypes.CDLL("libcuda.so.1").emulation_count_allocations()


def enqueue_callback(stream_handle, callback):
    """Enqueue a Python function on a stream, as if it were a kernel, and return whether that succeeded."""
    _host_callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: callback()))
    return ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(ctypes.c_void_p(stream_handle), _host_callbacks[-1], None) == 0


def view_as_numpy(pointer, shape, dtype=np.float32):
    """Return a view of emulated device memory, which is host memory."""
    return np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(np.ctypeslib.as_ctypes_type(dtype))), shape)
