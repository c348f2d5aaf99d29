"""The checks of `dde doctor`. Each returns a message, or raises a DdeError whose message has a hint."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from densedisp_edge.errors import CandidateError, DdeError, SetupError
from densedisp_edge.runtime.backends.gpu.driver import get_gpu
from densedisp_edge.runtime.backends.registry import GPU_BACKENDS
from densedisp_edge.runtime.system_info import SystemInfo, get_installed_versions, is_jetson

OK, ABSENT, SKIPPED, FAILED = "ok", "absent", "skipped", "FAILED"
CHECK_SIZE, CHECK_MAX_DISPARITY = (322, 181), 64
MIN_OPENCV_VERSION = (4, 8)
OPENCV_DISTRIBUTIONS = tuple(
    f"opencv{modules}-python{gui}" for modules in ("", "-contrib") for gui in ("", "-headless")
)


class CheckResult(NamedTuple):
    """The outcome of one check. `state` is `OK`, `ABSENT`, `SKIPPED` or `FAILED`."""

    name: str
    state: str
    message: str


class _OptionalComponentError(SetupError):
    """A component is missing, but this machine does not need it."""


def _check_opencv() -> str:
    distributions = list(get_installed_versions(*OPENCV_DISTRIBUTIONS))
    if len(distributions) > 1:
        raise SetupError(f"{' and '.join(distributions)} overwrite each other. Uninstall them all, and install one.")
    try:
        import cv2
    except (AttributeError, ImportError) as error:
        raise SetupError(
            f"It cannot be imported ({error}). JetPack's needs an environment made with --system-site-packages, and "
            "on JetPack 6: pip install 'numpy<2'"
        ) from error
    if tuple(map(int, re.findall(r"\d+", cv2.__version__)[:2])) < MIN_OPENCV_VERSION:
        minimum = "{}.{}".format(*MIN_OPENCV_VERSION)
        hint = (
            "Uninstall pip's OpenCV and Ubuntu's python3-opencv, then run: sudo apt install nvidia-opencv"
            if is_jetson()
            else f"Run: pip install '{distributions[0] if distributions else 'opencv-python-headless'}>={minimum}'"
        )
        raise SetupError(f"OpenCV {cv2.__version__} ({cv2.__file__}) is older than the minimum, {minimum}. {hint}")
    return cv2.__version__


def _check_onnxruntime() -> str:
    from densedisp_edge.export.executor import get_executor_name, get_onnxruntime_error

    if error := get_onnxruntime_error():
        raise _OptionalComponentError(f"{error} Matching does not need it, and {get_executor_name()} verifies exports.")
    return "It verifies exports."


def _check_gstreamer() -> str:
    import cv2

    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        return "OpenCV has it."
    raise (SetupError if is_jetson() else _OptionalComponentError)(
        "This OpenCV lacks it, which only CSI cameras and pipelines need. For those, uninstall pip's OpenCV, and use "
        "the system's or JetPack's in an environment made with --system-site-packages."
    )


def _check_cameras() -> str:
    from densedisp_edge.runtime.sources.devices import describe_cameras, list_cameras

    if not list_cameras():
        raise _OptionalComponentError(f"{describe_cameras()} Check the cable, or use a network camera.")
    return describe_cameras()


def _check_cpu_backend() -> str:
    from densedisp_edge.export.executor import get_executor_name
    from densedisp_edge.graph.model_lookup import load_model
    from densedisp_edge.runtime.backends.parity import verify_with_executor

    agreement = verify_with_executor(load_model("fast").specialize(CHECK_SIZE, CHECK_MAX_DISPARITY))
    return f"fast agrees with {get_executor_name()} on {agreement:.2%} of pixels."


def _check_gpu() -> str:
    from densedisp_edge.runtime.backends.selector import is_gpu_expected
    from densedisp_edge.runtime.gpu_probe import probe_gpu

    if not is_gpu_expected():
        raise _OptionalComponentError(f"Matching runs on the CPU. {probe_gpu().error_message}")
    gpu = get_gpu()
    major, minor = gpu.cuda_version // 1000, gpu.cuda_version % 1000 // 10
    if int((bindings := get_installed_versions("cuda-bindings").get("cuda-bindings", "0")).split(".")[0]) > major:
        raise SetupError(
            f"cuda-bindings {bindings} is newer than the driver. Run: pip install 'cuda-bindings=={major}.*'"
        )
    return f"{gpu.name}, sm_{gpu.architecture}, with a driver for CUDA {major}.{minor}."


def _check_plugin() -> str:
    from densedisp_edge.export.tensorrt_builder import load_tensorrt
    from densedisp_edge.trt_mrf.build import get_cached_library

    try:
        tensorrt = load_tensorrt()
    except SetupError as error:
        raise (SetupError if is_jetson() else _OptionalComponentError)(str(error)) from error
    tensorrt.load_plugin(library := get_cached_library(get_gpu().architecture, with_plugin=True))
    return f"TensorRT {tensorrt.version} loads {library}."


def _check_gpu_backend(name: str, model_names: tuple[str, ...], is_optional: bool = False) -> str:
    from densedisp_edge.graph.model_lookup import load_model
    from densedisp_edge.runtime.backends.gpu.backend import GpuBackend

    agreements = []
    for model_name in model_names:
        try:
            backend = GpuBackend(name, load_model(model_name), CHECK_MAX_DISPARITY, 1)
        except SetupError as error:
            is_required = not is_optional or (name == "cuda" and get_installed_versions("onnxruntime-gpu"))
            raise (SetupError if is_required else _OptionalComponentError)(str(error)) from error
        agreements.append(f"{model_name} {backend.verify(CHECK_SIZE)[1]:.2%}")
    return f"Valid pixels that agree with the CPU: {', '.join(agreements)}."


# By name: the check, and the name of the check that must have passed before it.
CHECKS: dict[str, tuple[Callable[[], str], str | None]] = {
    "OpenCV": (_check_opencv, None),
    "GStreamer": (_check_gstreamer, "OpenCV"),
    "Cameras": (_check_cameras, None),
    "onnxruntime": (_check_onnxruntime, None),
    "CPU backend": (_check_cpu_backend, "OpenCV"),
    "GPU": (_check_gpu, "CPU backend"),
    "Kernels": (partial(_check_gpu_backend, "native", ("fast", "accurate")), "GPU"),
    "Plugin": (_check_plugin, "Kernels"),
    "Engine": (partial(_check_gpu_backend, "tensorrt", ("fast",)), "Plugin"),
    # Every other registered GPU backend is optional.
    **{
        f"{name} backend": (
            partial(_check_gpu_backend, name, ("accurate" if name == "torch" else "fast",), is_optional=True),
            "Kernels",
        )
        for name in GPU_BACKENDS
        if name not in ("native", "tensorrt")
    },
}


def run_check(name: str) -> CheckResult:
    """Run the check `CHECKS[name]` in this process, regardless of its prerequisite."""
    try:
        return CheckResult(name, OK, CHECKS[name][0]())
    except DdeError as error:
        message = str(error).replace(" Run `dde doctor`.", "").replace(", or run `dde doctor`", "")
        return CheckResult(name, ABSENT if isinstance(error, _OptionalComponentError) else FAILED, message)


def run_all_checks(system_info: SystemInfo, run: Callable[[str], CheckResult] = run_check) -> Iterator[CheckResult]:
    """Yield a description of the machine, then the result of each check. One whose prerequisite failed is skipped.

    Args:
        run: Runs one check by name. `Device.run_check` isolates crashes, which it reports as CandidateError.
    """
    yield CheckResult("Device", OK, f"{system_info.device_type}; {system_info.machine}")
    yield CheckResult("Versions", OK, ", ".join(f"{name} {version}" for name, version in system_info.versions.items()))
    states: dict[str | None, str] = {None: OK}
    for name, (_, prerequisite) in CHECKS.items():
        try:
            result = run(name) if states[prerequisite] == OK else CheckResult(name, SKIPPED, f"Needs {prerequisite}.")
        except CandidateError as error:
            result = CheckResult(name, FAILED, f"{error}. Reinstall its libraries; if it persists, please report it.")
        states[name] = result.state
        yield result
