"""Recovery of the lenses from saved `cv2.remap` maps, for files that have no camera matrices."""

import math
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from densedisp_edge.calib.formats.fields import MAX_TOKENS_PER_FIELD
from densedisp_edge.calib.formats.generic.variables import Pair, Variable, find_name_pairs
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens
from densedisp_edge.errors import InputError

FRACTION_STEPS = 32  # per pixel, in OpenCV's fixed-point maps
SAMPLES_PER_AXIS, MIN_SAMPLE_COUNT = 48, 100
CANDIDATE_MODELS = ((PINHOLE, 5), (FISHEYE, 4), (PINHOLE, 8), (PINHOLE, 14))  # with their coefficient counts
EXACT_FIT_ERROR_PX = 0.011  # RMS of each coordinate; fixed-point rounding alone gives 0.009
MAX_FIT_ERROR_PX = 0.05


def _convert_array(variable: Variable) -> np.ndarray:
    """Return a map, or one component of it, as float32 [H,W,C]."""
    try:
        if isinstance(variable.value, Mapping):
            fields, values = variable.fields.get_section(variable.name), variable.value["data"]
            values = np.fromstring(values.replace(",", " "), sep=" ") if isinstance(values, str) else values
            return np.array(values, np.float32).reshape(
                int(fields.get_number("rows")), int(fields.get_number("cols")), -1
            )
        if isinstance(variable.value, np.ndarray | list):
            array = np.atleast_3d(np.array(variable.value, np.float32))
            if array.ndim == 3:
                return np.dstack(tuple(array)) if len(array) == 2 else array  # a saved tuple of x and y is [2,H,W]
    except (KeyError, TypeError, ValueError):
        pass
    raise variable.fields.create_error((variable.name,), "be a matrix of numbers")


def _combine_components(components: Sequence[Variable]) -> np.ndarray:
    """Return the raw coordinates (x, y) [H,W,2] from float maps, or from fixed-point maps in either order."""
    arrays = sorted(map(_convert_array, components), key=lambda array: -array.shape[2])
    channel_counts = [array.shape[2] for array in arrays]
    if len({array.shape[:2] for array in arrays}) != 1 or channel_counts not in ([2], [2, 1], [1, 1]):
        shapes = {component.name: array.shape for component, array in zip(components, arrays, strict=True)}
        raise InputError(f"Each camera must have the two maps of cv2.initUndistortRectifyMap, got {shapes}.")
    if channel_counts == [2, 1]:
        y_steps, x_steps = np.divmod(arrays[1], FRACTION_STEPS)
        return arrays[0] + np.dstack([x_steps, y_steps]) / FRACTION_STEPS
    if channel_counts == [1, 1]:  # x is the component that varies more along a row
        arrays.sort(key=lambda array: -np.ptp(array[len(array) // 2]))
    return np.dstack(arrays)


def _rank_difference(pair: Pair) -> tuple[bool, int]:
    """Return whether the names differ in a digit, and if so its index."""
    first, second = (variable.signature for variable in pair)
    index = next(index for index, letter in enumerate(first) if letter != second[index])
    return (True, index) if first[index].isdigit() else (False, 0)


def find_maps(variables: Sequence[Variable]) -> list[np.ndarray]:
    """Return the map [H,W,2] of the first camera and of the second, or [] if there are none."""
    arrays = [
        variable for variable in variables if variable.matches("map") and len(variable.numbers) == MAX_TOKENS_PER_FIELD
    ]
    if not arrays:
        return []
    pairs = find_name_pairs(arrays)
    # In map1_left, the letter is the camera. In map1x and map12, the first digit is.
    best_rank = min(map(_rank_difference, pairs), default=None)
    pairs = [pair for pair in pairs if _rank_difference(pair) == best_rank]
    if 2 * len(pairs) != len(arrays):
        raise InputError(
            f"The names {', '.join(variable.name for variable in arrays[:8])} do not identify the maps of two cameras. "
            "Put left and right in the names."
        )
    return [_combine_components(components) for components in zip(*pairs, strict=True)]


def _fit_model(
    rays: np.ndarray, pixels: np.ndarray, model: str, coefficient_count: int
) -> tuple[float, Lens, np.ndarray]:
    """Fit a lens and its rectifying rotation, so that `rays` [N,3] project to `pixels` [N,2]. Also return the error."""
    from scipy.optimize import least_squares

    def unpack_parameters(parameters: np.ndarray) -> tuple[Lens, np.ndarray]:
        fx, fy, cx, cy, *distortion = parameters[3:].tolist()
        return Lens((abs(fx), abs(fy)), (cx, cy), tuple(distortion), model), cv2.Rodrigues(parameters[:3])[0]

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        lens, rotation = unpack_parameters(parameters)
        return (lens.project_points(rays @ rotation) - pixels).ravel()

    x_axis, _, center = np.linalg.lstsq(rays, pixels, rcond=None)[0]
    focal_px, roll = max(1, math.hypot(*x_axis)), -math.atan2(x_axis[1], x_axis[0])
    initial = [0, 0, roll, focal_px, focal_px, *center, *[0] * coefficient_count]
    fit = least_squares(compute_residuals, initial, x_scale="jac", max_nfev=60)
    return float(np.sqrt(np.mean(fit.fun**2))), *unpack_parameters(fit.x)


def fit_camera(pixel_map: np.ndarray, rectified_lens: Lens) -> tuple[Lens, np.ndarray]:
    """Return the lens and the rectifying rotation [3,3] that reproduce `pixel_map` [H,W,2].

    Raises:
        InputError: None of OpenCV's lens models reproduces it.
    """
    height, width = pixel_map.shape[:2]
    x, y = np.meshgrid(
        *(np.linspace(0, length - 1, min(length, SAMPLES_PER_AXIS)).astype(int) for length in (width, height))
    )
    # The raw image may be larger than the map. Beyond it, coordinates may be saturated.
    is_usable = ((pixel_map[y, x] >= 0) & (pixel_map[y, x] < 4 * max(width, height))).all(-1)
    if is_usable.sum() < MIN_SAMPLE_COUNT:
        raise InputError("The rectification maps point outside the image almost everywhere. Calibrate again.")
    x, y = x[is_usable], y[is_usable]
    rays, pixels = rectified_lens.unproject_pixels(np.column_stack([x, y])), pixel_map[y, x].astype(float)
    fits = []
    for model, coefficient_count in CANDIDATE_MODELS:
        fits.append(_fit_model(rays, pixels, model, coefficient_count))
        if fits[-1][0] < EXACT_FIT_ERROR_PX:
            break
    error_px, lens, rotation = min(fits, key=lambda fit: fit[0])
    if error_px > MAX_FIT_ERROR_PX:
        raise InputError(
            f"No lens model reproduces the rectification maps: the best errs by {error_px:.2g} px. "
            "Save the camera matrices, the distortion, R and T instead."
        )
    return lens, rotation
