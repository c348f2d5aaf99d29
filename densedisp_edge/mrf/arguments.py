"""Validation of the types, shapes and options that `solve`, `energy` and the torch layer accept."""

from collections.abc import Sequence
from itertools import islice
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from densedisp_edge.cpu.thread_pool import ThreadPool, count_available_cores
from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_ITERATIONS, MAX_LABELS, MAX_THREADS, check_count
from densedisp_edge.mrf.grid import AXES, get_edge_slices

EdgeWeights = Sequence[ArrayLike] | np.ndarray

MIN_COSTS_PER_THREAD = 1 << 16  # with fewer, waking a thread takes longer than its work


def check_options(
    method: str, supported_methods: Sequence[str], directions: int, iterations: int, threads: int | None
) -> None:
    """Raise `InputError` if an option of `solve` or `MessagePassing` has the wrong type or is out of range."""
    if not isinstance(method, str) or method not in supported_methods:
        raise InputError(f"method is {method!r}. Use one of {', '.join(supported_methods)}.")
    if not isinstance(directions, Integral) or directions not in (4, 8, 16):
        raise InputError(f"directions is {directions!r}. Use 4, 8 or 16.")
    if method == "trws" and directions != 4:
        raise InputError(f"directions is {directions}, but method 'trws' supports only 4. Use method 'trwp'.")
    check_count(iterations, "iterations", 1, MAX_ITERATIONS)
    if threads is not None:
        check_count(threads, "threads", 1, MAX_THREADS)


def create_thread_pool(cost_count: int, threads: int | None = None) -> ThreadPool:
    """Return a pool of at most `threads` threads, by default one per core, for a volume of `cost_count` elements."""
    return ThreadPool(min(int(threads or count_available_cores()), -(-cost_count // MIN_COSTS_PER_THREAD)))


def to_real_array(value: ArrayLike, name: str) -> np.ndarray:
    """Convert the argument `name` to a boolean, integer or float array, or raise `InputError`."""
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries. Fill them; an infinite unary cost forbids its label.")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array ({error}). Pass a NumPy array of real numbers.") from error
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise InputError(f"{name} has dtype {array.dtype}. Pass integers or floats of at most 64 bits.")
    return array


def check_shapes(unary_shape: Sequence[int], pairwise_shape: Sequence[int], layout: str) -> None:
    """Raise `InputError` unless `unary_shape` fits `layout`, such as "HWL", and `pairwise_shape` is [L, L]."""
    if len(unary_shape) != len(layout) or 0 in unary_shape:
        raise InputError(f"unary has shape {list(unary_shape)}. Pass [{', '.join(layout)}], with no empty axis.")
    label_count = unary_shape[layout.index("L")]
    if tuple(pairwise_shape) != (label_count, label_count):
        raise InputError(
            f"pairwise has shape {list(pairwise_shape)}, but unary, read as [{', '.join(layout)}], has {label_count} "
            f"labels. Pass a table of shape [{label_count}, {label_count}], or move the label axis."
        )
    if label_count > MAX_LABELS:
        raise InputError(f"unary has {label_count} labels. Use at most {MAX_LABELS}.")


def parse_edge_weights(edge_weights: EdgeWeights, axis_count: int, rows: int, columns: int) -> list[np.ndarray]:
    """Return one weight map for each axis, cropped to the existing edges: [rows - dy, columns - |dx|].

    Raises:
        InputError: There are not `axis_count` maps, or one has neither that shape nor [rows, columns].
    """
    if not np.iterable(edge_weights) or len(input_maps := list(islice(edge_weights, axis_count + 1))) != axis_count:
        raise InputError(
            f"edge_weights must be a sequence of {axis_count} maps for directions={2 * axis_count}, "
            f"one for each of mrf.AXES[:{axis_count}]."
        )
    weight_maps = []
    for axis, input_map in enumerate(input_maps):
        weights, region = to_real_array(input_map, f"edge_weights[{axis}]"), get_edge_slices(axis, rows, columns)[1]
        edge_shape = tuple(extent.stop - extent.start for extent in region)
        if weights.shape not in (edge_shape, (rows, columns)):
            raise InputError(
                f"edge_weights[{axis}] has shape {list(weights.shape)}. For the edges along {AXES[axis]}, pass "
                f"{list(edge_shape)}, or {[rows, columns]} with each weight at its edge's second pixel."
            )
        weight_maps.append(weights if weights.shape == edge_shape else weights[region])
    return weight_maps
