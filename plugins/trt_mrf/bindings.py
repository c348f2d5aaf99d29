"""ctypes bindings of include/dde_mrf.h, which documents every structure and function.

Names are the header's, without their `Dde`, `DDE_` or `dde_` prefix. A test compares the two files.
"""

from ctypes import CDLL, Structure, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from densedisp_edge.errors import SetupError
from densedisp_edge.trt_mrf.build import compute_source_digest

MAX_SWEEP_LABELS = 256
CHANNELS_PER_GROUP = 8
MAX_PROJECTED_GROUPS = 4
FLOAT_PLANES, HALF_GROUPS = range(2)
PAIR_STATISTICS_BYTES = 80
PREPARE_WORKSPACE_BYTES = 1024


def _declare_fields(field_type: Any, *names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, field_type) for name in names)


class Size(Structure):
    """The height and width of an image or a grid."""

    _fields_ = _declare_fields(c_int, "rows", "columns")


class MatchParameters(Structure):
    """The input shape and the message-passing schedule of a Match node."""

    _fields_ = (
        *_declare_fields(c_int, "channel_count", "rows", "columns", "label_count"),
        *_declare_fields(c_int, "direction_count", "iteration_count", "is_sequential", "is_reweighted"),
    )


class ConvolutionOutput(Structure):
    """One output tensor of a fused convolution."""

    _fields_ = (("data", c_void_p), *_declare_fields(c_int, "channel_count", "activation", "layout"))


class Convolution(Structure):
    """The tensors, weights and geometry of a fused convolution."""

    _fields_ = (
        *_declare_fields(c_void_p, "source", "skip", "weights", "bias"),
        *_declare_fields(ConvolutionOutput, "output", "projection"),
        *_declare_fields(Size, "output_size", "source_size"),
        *_declare_fields(c_int, "source_group_count", "kernel_size", "stride", "dilation", "padding"),
        *_declare_fields(c_int, "skip_group_count", "skip_shift"),
    )


class InputImage(Structure):
    """A captured image in device memory, with its strides and its rectification map."""

    _fields_ = (
        *_declare_fields(c_void_p, "pixels", "rectification_map"),
        *_declare_fields(c_int64, "row_stride", "pixel_stride", "channel_stride"),
        *_declare_fields(c_int, "is_16_bit", "sample_step", "max_outlier_count"),
    )


class Calibration(Structure):
    """The valid regions and intrinsics of a rectified pair."""

    _fields_ = (
        *_declare_fields(c_void_p, "left_valid_mask", "right_valid_mask"),
        *_declare_fields(c_float, "focal_px", "center_x_px", "center_y_px"),
        *_declare_fields(c_float, "focal_times_baseline", "disparity_offset_px"),
    )


class Result(Structure):
    """The device addresses of a frame's output arrays."""

    _fields_ = _declare_fields(
        c_void_p, "disparity", "confidence", "image", "valid", "depth", "points", "trusted_disparity"
    )


class VolumeShape(Structure):
    """The shape [N,H,W,L] of a cost volume."""

    _fields_ = _declare_fields(c_int, "batch_size", "rows", "columns", "label_count")


class SweepDirection(Structure):
    """One direction of message passing."""

    _fields_ = _declare_fields(c_int, "dy", "dx", "is_reverse", "is_reweighted")


# The result type and the argument types of each function. Every pointer argument is a c_void_p.
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "get_error_string": (c_char_p, [c_int]),
    "get_source_digest": (c_char_p, []),
    "get_match_workspace_size": (c_size_t, [MatchParameters]),
    "match": (c_int, [*[c_void_p] * 6, MatchParameters, c_void_p]),
    "match_phase": (c_int, [*[c_void_p] * 6, MatchParameters, c_int, c_int, c_int, c_void_p]),
    "prepare": (c_int, [*[c_void_p] * 3, Size, Size, c_int, c_int, c_void_p]),
    "refine": (c_int, [*[c_void_p] * 5, Size, Size, c_void_p, c_int, c_int, c_void_p]),
    "filter_confidence": (c_int, [*[c_void_p] * 4, Size, c_void_p]),
    "downsample": (c_int, [*[c_void_p] * 2, Size, c_void_p]),
    "upsample": (c_int, [*[c_void_p] * 4, Size, c_void_p]),
    "convolve": (c_int, [Convolution, c_void_p]),
    "rectify": (c_int, [InputImage, InputImage, *[c_void_p] * 3, Size, c_void_p]),
    "postprocess": (c_int, [*[c_void_p] * 4, Calibration, c_float, Result, Size, c_void_p]),
    "correlate": (c_int, [*[c_void_p] * 3, VolumeShape, c_int, c_void_p]),
    "correlate_backward": (c_int, [*[c_void_p] * 5, VolumeShape, c_int, c_void_p]),
    "sweep": (c_int, [*[c_void_p] * 7, VolumeShape, SweepDirection, c_void_p]),
    "sweep_backward": (c_int, [*[c_void_p] * 8, VolumeShape, SweepDirection, c_void_p]),
}


def load_library(path: Path) -> CDLL:
    """Load a library from `build.compile_library`, and declare the types of its functions.

    Raises:
        SetupError: If it cannot be loaded, or was built from other sources.
    """
    hint = "Delete it, or build it again with `dde plugin build`."
    try:
        library = CDLL(str(path))
        for name, signature in SIGNATURES.items():
            function = getattr(library, f"dde_{name}")
            function.restype, function.argtypes = signature
    except (AttributeError, OSError) as error:
        raise SetupError(f"Cannot load the GPU kernels ({error}). {hint}") from error
    if library.dde_get_source_digest().decode() != compute_source_digest():
        raise SetupError(f"{path} is from another version of densedisp-edge. {hint}")
    return library


class KernelLaunch:
    """A call of the function dde_`name` with bound arguments. Calling it enqueues that work on `stream`.

    Args:
        library: From `load_library`.
        name: A key of `SIGNATURES`.
        arguments: All but the stream. A `DeviceArray` or a torch tensor is passed as its address, and None as null.
        stream: The handle of a CUDA stream.

    Attributes:
        resources: The objects whose memory the call uses. They stay allocated as long as the launch exists.
    """

    def __init__(self, library: CDLL, name: str, *arguments: Any, stream: int) -> None:
        self._library, self._function = library, getattr(library, f"dde_{name}")
        self._values = [value.data_ptr() if hasattr(value, "data_ptr") else value for value in (*arguments, stream)]
        self.resources = list(arguments)

    def __call__(self) -> None:
        """Enqueue the work, or raise SetupError with CUDA's error string."""
        if error_code := self._function(*self._values):
            cause = self._library.dde_get_error_string(error_code).decode()
            raise SetupError(f"{self._function.__name__} failed on the GPU ({cause}). Run `dde doctor`.")
