"""Parity checks: comparing another implementation of a model with the CPU backend."""

from typing import NamedTuple

import numpy as np

from densedisp_edge.cpu.thread_pool import get_default_thread_count
from densedisp_edge.data.procedural import SceneGenerator
from densedisp_edge.errors import ModelError
from densedisp_edge.export.executor import create_executor, get_executor_name, get_onnxruntime_error
from densedisp_edge.graph.model_file import INPUT_NAMES, Model
from densedisp_edge.limits import MAX_VOLUME_BYTES
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.backends.cpu.backend import CpuBackend
from densedisp_edge.runtime.result import VALID_CONFIDENCE, Result

CHECK_SIZE = (322, 181)
CHECK_MAX_DISPARITY = 64
MAX_CHECK_CELLS, MIN_CHECK_HEIGHT = 640 * 480 * 128, 32  # cells are pixels times disparities
MIN_COMPARED_FRACTION = 0.1  # a poor model has few valid pixels, so its most confident ones are compared too


class Tolerance(NamedTuple):
    """A fraction `min_agreement` of the compared pixels must be within both maximum differences."""

    disparity_px: float
    confidence: float
    min_agreement: float
    compares_all_pixels: bool = False  # otherwise only those that are valid in either result


STRICT_TOLERANCE = Tolerance(0.5, 0.1, 0.99, compares_all_pixels=True)
# From benchmarks/precision.py, which emulates each on the CPU.
TOLERANCES = {"fp32": Tolerance(0.5, 0.1, 0.99), "fp16": Tolerance(0.5, 0.1, 0.95), "int8": Tolerance(1, 0.2, 0.85)}


def generate_check_pair(
    size: tuple[int, int] = CHECK_SIZE, max_disparity: int = CHECK_MAX_DISPARITY
) -> tuple[np.ndarray, np.ndarray]:
    """Return a deterministic procedural pair of `size` (width, height), as uint8 BGR."""
    nearest_disparity = min(max_disparity, size[0] / 4)
    scene = SceneGenerator(0, bank_size=10).generate(np.random.default_rng(0), size, nearest_disparity)
    return scene.left, scene.right


def compute_reference_result(model: Model, pair: InputPair, thread_count: int) -> Result:
    """Match `pair` on the CPU. Like other backends it uses no bands, unless MAX_VOLUME_BYTES requires them."""
    return CpuBackend(model, model.max_disparity, thread_count, MAX_VOLUME_BYTES)(pair)


def compute_agreement(reference: Result, disparity: np.ndarray, confidence: np.ndarray, tolerance: Tolerance) -> float:
    """Return the fraction of compared pixels at which `disparity` and `confidence` [H,W] are close to `reference`."""
    is_close = np.abs(reference.disparity - disparity) <= tolerance.disparity_px
    is_close &= np.abs(reference.confidence - confidence) <= tolerance.confidence
    min_confidence = (
        0
        if tolerance.compares_all_pixels
        else min(np.quantile(reference.confidence, 1 - MIN_COMPARED_FRACTION), VALID_CONFIDENCE)
    )
    return float(is_close[~(reference.confidence < min_confidence) | (confidence >= VALID_CONFIDENCE)].mean())


def require_agreement(
    reference: Result,
    disparity: np.ndarray,
    confidence: np.ndarray,
    other_name: str,
    tolerance: Tolerance = STRICT_TOLERANCE,
) -> float:
    """Return `compute_agreement`, or raise a ModelError that names `other_name` if it is below the tolerance."""
    if (agreement := compute_agreement(reference, disparity, confidence, tolerance)) < tolerance.min_agreement:
        hint = "If the model is undamaged, this is a bug: please report it with the model."
        raise ModelError(
            f"The cpu backend and {other_name} agree on only {agreement:.1%} of pixels, so the model was not saved. "
            + (hint if tolerance.compares_all_pixels else "Use a higher --precision.")
        )
    return agreement


def get_executor_tolerance(model: Model) -> Tolerance:
    """Return the tolerance of `verify_with_executor` for the precision of `model`."""
    return STRICT_TOLERANCE if model.precision in (None, "fp32") else TOLERANCES[model.precision]


def verify_with_executor(model: Model) -> float:
    """Run the model's ONNX functions in the executor of `export.executor`, and compare with the CPU backend.

    Returns:
        The fraction of pixels that agree. Tall images are cropped, as the executor allocates many float volumes.

    Raises:
        ModelError: The fraction is below the tolerance.
    """
    width, height = model.size or CHECK_SIZE
    # The reference evaluator keeps every intermediate tensor.
    max_cell_count = MAX_CHECK_CELLS // 4 if get_onnxruntime_error() else MAX_CHECK_CELLS
    height = min(height, max(max_cell_count // (width * model.max_disparity), MIN_CHECK_HEIGHT))
    model = model.specialize(model.size and (width, height), model.max_disparity)
    views = generate_check_pair((width, height), model.max_disparity)
    reference = compute_reference_result(model, InputPair(*views), get_default_thread_count())
    feed = {name: view[None] for name, view in zip(INPUT_NAMES, views, strict=True)}
    disparity, confidence = create_executor(model.proto)(feed)
    return require_agreement(reference, disparity[0], confidence[0], get_executor_name(), get_executor_tolerance(model))
