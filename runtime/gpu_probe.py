"""Detecting a GPU through NVIDIA's driver. It needs no package, and returns at once where there is no driver."""

import ctypes
import os
from functools import cache
from typing import NamedTuple

CUDA_ERROR_NO_DEVICE = 100


class GpuProbe(NamedTuple):
    """The result of `probe_gpu`.

    Attributes:
        name: The name of device 0, or "" if there is none.
        error_message: The error message and its hint, if there is none.
        is_hidden: Whether CUDA_VISIBLE_DEVICES hides every device.
    """

    name: str = ""
    error_message: str = ""
    is_hidden: bool = False


@cache
def probe_gpu() -> GpuProbe:
    """Initialize the driver, if there is one, and return the name of device 0 or why it is unavailable."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return GpuProbe(
            error_message="There is no NVIDIA driver (libcuda.so.1). Install it, or run the container with "
            "--runtime nvidia."
        )
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    if status == CUDA_ERROR_NO_DEVICE and "CUDA_VISIBLE_DEVICES" in os.environ:
        return GpuProbe(error_message="CUDA_VISIBLE_DEVICES hides every GPU. Unset it.", is_hidden=True)
    if status:
        return GpuProbe(
            error_message=f"NVIDIA's driver reports no GPU (CUDA error {status}). Check that this user is "
            "in the groups video and render, and restart if the driver was just updated."
        )
    return GpuProbe(name.value.decode())
