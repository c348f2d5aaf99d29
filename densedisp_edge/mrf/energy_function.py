"""The energy of a labeling on the 4-connected grid."""

from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.errors import InputError
from densedisp_edge.mrf.arguments import EdgeWeights, check_shapes, parse_edge_weights, to_real_array
from densedisp_edge.mrf.grid import get_edge_slices


def compute_energy(
    unary: np.ndarray,
    pairwise: np.ndarray,
    labels: np.ndarray,
    weight_maps: list[np.ndarray] | None,
    thread_pool: ThreadPool,
) -> float:
    """Return `energy` for validated arguments. `weight_maps` is as `parse_edge_weights` returns it."""
    is_integer = all(array.dtype.kind != "f" for array in (unary, pairwise, *(weight_maps or ())[:2]))
    terms: list[float] = [0] * 3  # the sums over the pixels, the horizontal edges and the vertical edges

    def compute_term(worker: int, index: int) -> None:
        weights: ArrayLike = weight_maps[index - 1] if weight_maps and index else 1
        if index:
            first_pixels, second_pixels = get_edge_slices(index - 1, *labels.shape)
            costs = pairwise.take(labels[first_pixels] * len(pairwise) + labels[second_pixels])
        else:
            costs = np.take_along_axis(unary, labels[..., None], 2)
        products = np.multiply(costs, weights, dtype=np.float64)
        if is_integer and abs(products).sum() >= 2**53:
            terms[index] = np.multiply(costs, weights, dtype=object).sum()
        else:
            terms[index] = int(products.sum()) if is_integer else float(products.sum())

    thread_pool.run_tasks(len(terms), compute_term)
    return sum(terms) if is_integer and abs(sum(terms)) >= 2**53 else float(sum(terms))


def energy(unary: ArrayLike, pairwise: ArrayLike, labels: ArrayLike, edge_weights: EdgeWeights | None = None) -> float:
    """Return the energy of a labeling on the 4-connected grid, as `solve` reports it.

    Args:
        unary: Costs [H, W, L].
        pairwise: Table [L, L], indexed by the labels of an edge's first and second pixel.
        labels: Integers [H, W] from 0 to L - 1.
        edge_weights: As for `solve`. Only the first two maps, the horizontal and the vertical one, are used.

    Returns:
        The sum in float64, or an exact `int` if all inputs are integers and its magnitude reaches 2^53.

    Raises:
        InputError: The shapes disagree, a label is out of range, or the sum is NaN.
    """
    unary, pairwise, labels = (
        to_real_array(unary, "unary"),
        to_real_array(pairwise, "pairwise"),
        to_real_array(labels, "labels"),
    )
    check_shapes(unary.shape, pairwise.shape, "HWL")
    rows, columns, label_count = unary.shape
    hint = f"Pass {[rows, columns]} integers from 0 to {label_count - 1}."
    if labels.shape != (rows, columns):
        raise InputError(f"labels has shape {list(labels.shape)}. {hint}")
    if labels.dtype.kind == "f":
        raise InputError(f"labels has dtype {labels.dtype}. {hint}")
    if not 0 <= labels.min() <= labels.max() < label_count:
        raise InputError(f"labels ranges from {labels.min()} to {labels.max()}. {hint}")
    edge_weights = list(islice(edge_weights, 2)) if np.iterable(edge_weights) else edge_weights
    weight_maps = None if edge_weights is None else parse_edge_weights(edge_weights, 2, rows, columns)
    result = compute_energy(unary, pairwise, labels.astype(np.intp), weight_maps, ThreadPool(1))
    if np.isnan(float(result)):
        raise InputError("labels selects a NaN in unary, pairwise or edge_weights. Replace it with a number.")
    return result
