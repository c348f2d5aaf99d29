"""Run every GPU check and timing. Usage: python benchmarks/gpu.py [--libsgm libsgm.so]

It needs torch, NumPy, Numba, OpenCV, onnx, cuda-bindings and nvcc. It tries TensorRT and onnxruntime-gpu if they exist.
"""

import argparse
import ctypes
import os
import shutil
import statistics
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import torch

from densedisp_edge import DdeError, Stereo
from densedisp_edge.graph.model_lookup import list_shipped_models
from densedisp_edge.nn import MessagePassing
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.driver import CudaStream, get_gpu
from densedisp_edge.runtime.backends.parity import CHECK_SIZE, generate_check_pair
from densedisp_edge.runtime.backends.registry import GPU_BACKENDS
from densedisp_edge.runtime.profiling.timing import time_calls

ROOT = Path(__file__).parents[1]
SIZE, MAX_DISPARITY, ROUNDS = (1024, 440), 128, 200
SOLVER_GRID, SOLVER_LABELS = (256, 512), (32, 96)  # the paper's timing table
LANES_PER_MULTIPROCESSOR = 128
ORIN_NANO_MULTIPROCESSORS = 8
SANITIZER = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")

Call = Callable[[], object]


def run_check(name: str, check: Call) -> bool:
    """Return whether `check` passes. A failure is printed and not raised, so that later checks still run."""
    try:
        check()
    except Exception:
        traceback.print_exc(file=sys.stdout)
        print(f"FAILED: {name}", flush=True)
        return False
    return True


def iterate_available_backends() -> Iterator[str]:
    """Yield the GPU backends that start. A failure of `native` or `torch` raises, as both are required."""
    for name in GPU_BACKENDS:
        try:
            yield Stereo("fast", backend=name).backend.name
        except DdeError as error:
            if name in ("torch", "native"):
                raise
            print(f"No {name} backend: {error}")


def check_backend(name: str, model: str) -> None:
    """Compare `model` on the backend `name` with the CPU."""
    agreement = Stereo(model, max_disparity=64, backend=name).backend.verify(CHECK_SIZE)[1]
    print(
        f"  {model} on {name}, replayed as a graph, agrees with the CPU on {agreement:.2%} of valid pixels", flush=True
    )


def create_parity_checks(backends: list[str]) -> dict[str, Call]:
    """Return the kernels' checks from tests/, and one check for each backend and shipped model."""
    sys.path.append(str(ROOT / "tests"))
    from kernel_checks import GPU_CHECKS

    checks: dict[str, Call] = {name: partial(check, device="cuda") for name, check in GPU_CHECKS.items()}
    return checks | {" ".join(case): partial(check_backend, *case) for case in product(backends, list_shipped_models())}


def run_sanitizer(tool: str) -> None:
    """Run the kernels' checks under compute-sanitizer. torch's caching allocator would hide each tensor's bounds."""
    command = [str(SANITIZER), "--tool", tool, "--error-exitcode", "1"]
    if tool == "memcheck":
        command += ["--report-api-errors", "no"]
    command += [sys.executable, __file__, "--only=kernels"]
    subprocess.run(command, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, check=True)


def measure_medians(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """Return each call's median in milliseconds of host time, with the GPU idle before and after the call."""

    def call_and_synchronize(call: Call) -> None:
        call()
        get_gpu().synchronize()

    with get_gpu().activate():
        times = time_calls({name: partial(call_and_synchronize, call) for name, call in calls.items()}, rounds)
    return {name: statistics.median(durations) for name, durations in times.items()}


class _SgmParameters(ctypes.Structure):
    _fields_ = (
        ("penalties", ctypes.c_int * 2),
        ("uniqueness", ctypes.c_float),
        ("subpixel", ctypes.c_bool),
        *((name, ctypes.c_int) for name in ("path_type", "min_disparity", "max_lr_difference", "census_type")),
    )


def create_libsgm_call(library: Path, left: DeviceArray, right: DeviceArray, output: DeviceArray) -> Callable[[], None]:
    """Return a call of sgm::StereoSGM on device memory, with 4 paths, sub-pixel output and otherwise its defaults."""
    sgm, instance = ctypes.CDLL(str(library.resolve())), ctypes.create_string_buffer(64)
    device_to_device, parameters = 3, _SgmParameters((10, 120), 0.95, True, 0, 0, 1, 1)
    construct = sgm["_ZN3sgm9StereoSGMC1EiiiiiNS_12ExecuteInOutERKNS0_10ParametersE"]
    construct(instance, *SIZE, MAX_DISPARITY, 8, 16, device_to_device, ctypes.byref(parameters))
    pointers = [ctypes.c_void_p(array.pointer) for array in (left, right, output)]
    return partial(sgm["_ZN3sgm9StereoSGM7executeEPKvS2_Pv"], instance, *pointers)


def upload_images(*images: np.ndarray) -> list[DeviceArray]:
    """Copy `images` to device memory."""
    with get_gpu().activate():
        return [DeviceArray.from_host(image, CudaStream(get_gpu())) for image in images]


@contextmanager
def limit_multiprocessors(count: int) -> Iterator[None]:
    """Run new work in a green context of `count` multiprocessors. It keeps the whole GPU's cache and memory."""
    gpu = get_gpu()
    resource = gpu.call("cuDeviceGetDevResource", 0, gpu.api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    [group] = gpu.call("cuDevSmResourceSplitByCount", 1, resource, 0, count)
    flags = gpu.api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green_context = gpu.call("cuGreenCtxCreate", gpu.call("cuDevResourceGenerateDesc", [group], 1), 0, flags)
    original = gpu.context, gpu.multiprocessor_count
    gpu.context, gpu.multiprocessor_count = gpu.call("cuCtxFromGreenCtx", green_context), group.sm.smCount
    try:
        yield
    finally:
        gpu.context, gpu.multiprocessor_count = original


def time_frames(backends: list[str], libsgm: Path | None) -> None:
    """Print the time of a whole call for each shipped model and backend, and for `libsgm`."""
    pair = generate_check_pair(SIZE, MAX_DISPARITY)
    views, calls = upload_images(*pair), dict[str, Call]()
    for model, backend in product(list_shipped_models(), backends):
        stereo = Stereo(model, max_disparity=MAX_DISPARITY, backend=backend)
        calls[f"{model} on {backend}"] = partial(stereo, *views)
        if model == "fast":
            stereo = Stereo(model, max_disparity=MAX_DISPARITY, backend=backend)
            calls[f"{model} on {backend}, host to host"] = partial(stereo, *pair)
    if libsgm:
        arrays = upload_images(
            *(cv2.cvtColor(view, cv2.COLOR_BGR2GRAY) for view in pair), np.zeros(SIZE[::-1], np.int16)
        )
        with get_gpu().activate():
            calls["libSGM"] = create_libsgm_call(libsgm, *arrays)
    times = measure_medians(calls, ROUNDS)
    print(f"\nA whole call at {SIZE[0]}x{SIZE[1]} with {MAX_DISPARITY} disparities, from and to the GPU's memory,")
    print(f"on {get_gpu().multiprocessor_count} multiprocessors")
    for name, milliseconds in times.items():
        print(
            f"  {name:34}{milliseconds:8.3f} ms"
            + (f"{times['libSGM'] / milliseconds:7.2f}x libSGM's speed" if libsgm else "")
        )
    if libsgm:
        differences = np.abs(arrays[2].numpy() / 16 - Stereo("fast", backend="native")(*pair).disparity)
        print(f"  libSGM, with 4 paths and sub-pixel output, is within 3 px of fast on {(differences < 3).mean():.0%}")


def time_solver() -> None:
    """Print the general solver's times beside their lower bounds.

    Each direction must read and write one volume, and do one addition and one minimum for each entry of the table.
    """
    gpu, volume = get_gpu(), torch.empty(1 << 26, device="cuda")
    clock_khz = gpu.call("cuDeviceGetAttribute", gpu.api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 0)
    operations_per_ms = torch.cuda.get_device_properties(0).multi_processor_count * LANES_PER_MULTIPROCESSOR * clock_khz
    bytes_per_ms = 2 * volume.nbytes / measure_medians({"": partial(torch.empty_like(volume).copy_, volume)}, 20)[""]
    print(f"\nOne iteration on {SOLVER_GRID} with a dense table. A copy moves {bytes_per_ms / 1e6:.0f} GB/s.")
    print("  method, directions, labels   forward  over floor   with grad  backward  over floor")
    for method, directions, labels in product(("isgmr", "trwp"), (4, 8, 16), SOLVER_LABELS):
        unary = torch.rand(1, *SOLVER_GRID, labels, device="cuda").permute(0, 3, 1, 2)
        inputs = unary.requires_grad_(), torch.rand(labels, labels, device="cuda", requires_grad=True)
        forward_with_grad = partial(MessagePassing(method, directions, 1), *inputs)
        backward = partial(torch.autograd.grad, forward_with_grad(), inputs, torch.rand_like(unary), retain_graph=True)
        calls = {
            "forward": torch.no_grad()(forward_with_grad.__call__),
            "recording": forward_with_grad,
            "backward": backward,
        }
        forward_ms, forward_with_grad_ms, backward_ms = measure_medians(calls, 20).values()
        memory_ms = directions * 2 * unary.nbytes / bytes_per_ms
        floor_ms = max(memory_ms, directions * 2 * labels * unary.numel() / operations_per_ms)
        print(
            f"  {method:6}{directions:3}{labels:4}{forward_ms:20.2f} ms{forward_ms / floor_ms:11.1f}x"
            f"{forward_with_grad_ms:9.2f} ms{backward_ms:7.2f} ms{backward_ms / memory_ms:11.1f}x"
        )


def main() -> None:
    """Run the selected tasks, and exit with the names of those that failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libsgm", type=Path, help="libSGM 3, built elsewhere as a shared library")
    parser.add_argument("--only", choices=("kernels", "checks", "timings"))
    options = parser.parse_args()
    os.environ.setdefault("DDE_CACHE", str(ROOT / ".gpu_cache"))
    try:
        print(f"{get_gpu().name}, torch {torch.__version__}")
        backends = ["native"] if options.only == "kernels" else list(iterate_available_backends())
    except DdeError as error:
        sys.exit(f"Error: {error}")
    tasks: dict[str, Call] = {} if options.only == "timings" else create_parity_checks(backends)
    if options.only in (None, "timings"):
        tasks |= {"frames": partial(time_frames, backends, options.libsgm), "solver": time_solver}
        tasks["limited frames"] = limit_multiprocessors(ORIN_NANO_MULTIPROCESSORS)(
            partial(time_frames, ["native"], options.libsgm)
        )
    if options.only in (None, "checks"):
        if SANITIZER:
            tasks |= {tool: partial(run_sanitizer, tool) for tool in ("memcheck", "racecheck")}
        else:
            print("compute-sanitizer is not on PATH, so memory accesses will not be checked.")
    failed = [name for name, call in tasks.items() if not run_check(name, call)]
    print(f"\n{len(tasks) - len(failed)} of {len(tasks)} passed.")
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
