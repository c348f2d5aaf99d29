"""Compiling the CUDA kernels and the TensorRT plugin, with a cache keyed by source digest and GPU architecture."""

import hashlib
import logging
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from densedisp_edge.errors import SetupError
from densedisp_edge.files import get_cache_directory, write_atomically

logger = logging.getLogger(__name__)

SOURCE_DIRECTORY = Path(__file__).parent
INCLUDE_DIRECTORY = SOURCE_DIRECTORY / "include"
KERNEL_SOURCE, PLUGIN_SOURCE = SOURCE_DIRECTORY / "kernels/dde_mrf.cu", SOURCE_DIRECTORY / "tensorrt/match_plugin.cpp"
TENSORRT_HEADER = "NvInferRuntime.h"
SYSTEM_INCLUDE_DIRECTORIES = (
    f"/usr/include/{platform.machine()}-linux-gnu",
    "/usr/include",
    "/usr/local/tensorrt/include",
)
MISSING_HEADERS_MESSAGE = (
    f"The plugin needs TensorRT's {TENSORRT_HEADER}, which pip's TensorRT lacks. Install libnvinfer-headers-dev (part "
    "of nvidia-jetpack), or set TENSORRT_INCLUDE_DIR to the include directory of TensorRT's archive or repository."
)


@cache
def compute_source_digest() -> str:
    """Return the digest of all C++ and CUDA sources, which a library must match to be loaded."""
    paths = sorted(path for path in SOURCE_DIRECTORY.glob("*/*") if path.suffix in (".cu", ".cuh", ".cpp", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def find_nvcc() -> str | None:
    """Return the path of nvcc, from PATH or the CUDA toolkit's default location."""
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def find_tensorrt_headers() -> Path | None:
    """Return TENSORRT_INCLUDE_DIR if it is set, or else the system directory that has TensorRT's headers, if any."""
    override = os.environ.get("TENSORRT_INCLUDE_DIR")
    directories = map(Path, [override] if override else SYSTEM_INCLUDE_DIRECTORIES)
    directory = next((path for path in directories if (path / TENSORRT_HEADER).is_file()), None)
    if override and not directory:
        raise SetupError(
            f"TENSORRT_INCLUDE_DIR is {override}, which contains no {TENSORRT_HEADER}. Set it to one that does."
        )
    return directory


def compile_library(architectures: Sequence[int], output_path: Path, tensorrt_headers: Path | None = None) -> str:
    """Compile the shared library with nvcc, and write it atomically.

    Args:
        architectures: Compute capabilities, such as 87 for sm_87.
        output_path: The library to write.
        tensorrt_headers: TensorRT's include directory. Without it, the library has the kernels but not the plugin.

    Returns:
        The compiler's report of each kernel's registers and spills.

    Raises:
        SetupError: If nvcc is missing or fails.
    """
    if not (nvcc := find_nvcc()):
        raise SetupError(
            "The GPU kernels need nvcc. Install the CUDA toolkit (part of nvidia-jetpack) and put its bin directory on "
            "PATH, or set DDE_PLUGIN to a library from `dde plugin build`."
        )
    command = [
        *(nvcc, "-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC", "-Xptxas=-v"),
        *(f"-I{INCLUDE_DIRECTORY}", f'-DDDE_SOURCE_DIGEST="{compute_source_digest()}"', str(KERNEL_SOURCE)),
        *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures),
    ]
    if tensorrt_headers:
        command += [str(PLUGIN_SOURCE), f"-I{tensorrt_headers}", "-Xcompiler=-Wno-deprecated-declarations"]
    with tempfile.TemporaryDirectory() as build_directory:
        temporary_path = Path(build_directory) / "libdde_mrf.so"
        process = subprocess.run([*command, "-o", temporary_path], capture_output=True, text=True)
        if process.returncode:
            lines = process.stderr.strip().splitlines() or ["no message"]
            cause = next((line for line in lines if "error" in line or "fatal" in line), lines[-1])
            raise SetupError(
                f"nvcc could not build for {format_architectures(architectures)} ({cause.strip()}). It needs a CUDA "
                "toolkit that supports that GPU, g++, and for the plugin the headers of TensorRT 10.3 or later."
            )
        write_atomically(output_path, temporary_path.read_bytes())
    return process.stderr


def format_architectures(architectures: Sequence[int]) -> str:
    """Return a list such as "sm_87, sm_110"."""
    return ", ".join(f"sm_{number}" for number in architectures)


def get_cached_library(architecture: int, *, with_plugin: bool = False) -> Path:
    """Return the library that DDE_PLUGIN names, or else the cached one, which is compiled on first use.

    Args:
        architecture: The GPU's compute capability, such as 87.
        with_plugin: Whether the library must contain the TensorRT plugin.

    Raises:
        SetupError: If the library cannot be found, compiled or stored.
    """
    if prebuilt := os.environ.get("DDE_PLUGIN"):
        if not Path(prebuilt).is_file():
            raise SetupError(f"DDE_PLUGIN is {prebuilt}, which is not a file. Set it to one from `dde plugin build`.")
        return Path(prebuilt).resolve()
    for has_plugin in (True, with_plugin):  # a library with the plugin has the kernels too
        if os.access(path := get_library_cache_path(architecture, with_plugin=has_plugin), os.R_OK):
            return path
    tensorrt_headers = find_tensorrt_headers() if with_plugin else None
    if with_plugin and not tensorrt_headers:
        raise SetupError(MISSING_HEADERS_MESSAGE)
    if find_nvcc():
        logger.warning("Compiling the GPU kernels for sm_%d, once.", architecture)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        compile_library([architecture], path, tensorrt_headers)
    except OSError as error:
        raise SetupError(f"Cannot store the GPU kernels ({error}). Set DDE_CACHE to a writable directory.") from error
    return path


def get_library_cache_path(architecture: int, *, with_plugin: bool) -> Path:
    """Return the path at which the cache stores the library of the current sources."""
    variant = "plugin" if with_plugin else "kernels"
    return get_cache_directory() / f"libdde_mrf-{variant}-sm{architecture}-{compute_source_digest()}.so"
