import tracemalloc

import numpy as np
import pytest

from densedisp_edge import DdeError, mrf
from densedisp_edge.mrf import problem

METHODS = ["isgmr", "trwp", "sgm", "mean_field", "trws"]
UNARY = np.random.default_rng(0).integers(200, size=(4, 5, 6)).astype(np.float32)
TABLE = 50 * (1 - np.eye(6))


def replace_entries(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"unary": replace_entries(UNARY, (3, 4, 5), np.nan)}, "NaN at row 3, column 4"),
        ({"unary": replace_entries(UNARY, (1, 2), np.inf)}, "forbids every label at row 1, column 2"),
        ({"unary": replace_entries(UNARY, (0, 1, 0), -np.inf)}, "row 0, column 1 is -inf"),
        ({"unary": replace_entries(UNARY, (0, 1), 1e30)}, r"is 1e\+30"),
        ({"unary": np.ma.masked_greater(UNARY, 100)}, "unary has masked entries"),
        ({"unary": UNARY[0]}, r"shape \[5, 6\]. Pass \[H, W, L\]"),
        ({"unary": UNARY[:0]}, "no empty axis"),
        ({"unary": UNARY.transpose(2, 0, 1)}, "move the label axis"),
        ({"unary": UNARY * 1j}, "unary has dtype complex"),
        ({"unary": [[[1, 2], [3]]]}, "unary is not an array"),
        ({"unary": None}, "unary has dtype object"),
        ({"unary": UNARY.astype(np.int64) << 50}, "would lose precision"),
        ({"unary": np.zeros((1, 1, 4097)), "pairwise": np.broadcast_to(0, (4097, 4097))}, "at most 4096"),
        ({"unary": np.broadcast_to(np.uint8(0), (10**6, 10**6, 6))}, "GB of memory"),
        ({"pairwise": TABLE[:5]}, r"Pass a table of shape \[6, 6\]"),
        ({"pairwise": replace_entries(TABLE, (1, 2), np.nan)}, "pairwise contains nan"),
        ({"pairwise": replace_entries(TABLE, (1, 2), np.inf)}, "pairwise contains inf"),
        ({"edge_weights": 2.0}, "2 maps for directions=4"),
        ({"edge_weights": np.ones((2, 4, 5)), "directions": 8}, "4 maps for directions=8"),
        ({"edge_weights": [np.ones((3, 5)), np.ones((4, 4))]}, r"edge_weights\[0\].*pass \[4, 4\]"),
        ({"edge_weights": replace_entries(np.ones((2, 4, 5)), (1, 2, 2), np.nan)}, "edge_weights contains nan"),
        ({"edge_weights": np.full((2, 4, 5), 1e19)}, "pairwise times edge_weights"),
        ({"method": "bp"}, "method is 'bp'.* isgmr, trwp, sgm, mean_field, trws"),
        ({"directions": 6}, "directions is 6. Use 4, 8 or 16"),
        ({"method": "trws", "directions": 8}, "directions is 8.* only 4"),
        ({"iterations": 0}, r"iterations .*\b0\."),
        ({"iterations": 2.5}, r"iterations .*2\.5"),
        ({"threads": 0}, r"threads .*\b0\."),
    ],
)
def test_solve_rejects_invalid_input(overrides, message):
    with pytest.raises(DdeError, match=message):
        mrf.solve(**{"unary": UNARY, "pairwise": TABLE, **overrides})


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.full((4, 5), 6), "ranges from 6 to 6"),
        (np.full((4, 5), -1), "ranges from -1 to -1"),
        (np.zeros((4, 5)), "has dtype float64"),
        (np.zeros((1, 5), int), r"has shape \[1, 5\]"),
    ],
)
def test_energy_rejects_invalid_labels(labels, message):
    with pytest.raises(DdeError, match=rf"labels {message}\. Pass \[4, 5\] integers from 0 to 5"):
        mrf.energy(UNARY, TABLE, labels)


def test_energy_rejects_nan():
    with pytest.raises(DdeError, match="NaN"):
        mrf.energy(replace_entries(UNARY, (1, 1, 0), np.nan), TABLE, np.zeros((4, 5), int))


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.astype(np.uint8),
        lambda array: array.astype(np.int64),
        lambda array: array.astype(np.float16),
        lambda array: array.astype(">f4"),
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.broadcast_to(array, array.shape),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
    ids=["uint8", "int64", "float16", "big-endian", "negative-stride", "read-only", "fortran", "list"],
)
def test_solve_is_independent_of_dtype_and_memory_layout(convert):
    unary, table = np.pad(UNARY, ((0, 0), (0, 0), (0, 2)), "edge"), 250 * (1 - np.eye(8))
    weights = np.full((2, 4, 5), 3.0)  # in uint8, every product with the table would overflow
    expected = mrf.solve(unary, table, "isgmr", iterations=2, edge_weights=weights)
    actual = mrf.solve(convert(unary), convert(table), "isgmr", iterations=2, edge_weights=convert(weights))
    assert np.array_equal(actual.costs, expected.costs)
    assert actual.energy == expected.energy


def test_solve_is_exact_for_large_integers():
    original = mrf.solve(UNARY, TABLE, "isgmr")
    shifted = mrf.solve(UNARY.astype(np.int64) + 2**40, TABLE, "isgmr")
    assert np.array_equal(shifted.costs - 2**40, original.costs)
    assert shifted.energy == original.energy + 20 * 2**40
    assert mrf.solve(np.full((3, 5, 6), 2**51 + 1), TABLE.astype(int), "isgmr").energy == 15 * (2**51 + 1)


@pytest.mark.parametrize("method", METHODS)
def test_solve_treats_max_float_like_infinity(method):
    solutions = [mrf.solve(replace_entries(UNARY, np.s_[::2, :, :4], cost), TABLE, method) for cost in (np.inf, 3e38)]
    assert np.array_equal(solutions[0].labels, solutions[1].labels)
    assert (solutions[0].labels[::2] >= 4).all()
    assert not any(np.isnan(solution.costs).any() for solution in solutions)


@pytest.mark.parametrize(
    ("method", "shape"),
    [*((method, (200, 300, 64)) for method in METHODS), ("trwp", (1, 100_000, 2)), ("trwp", (2, 2, 1024))],
)
def test_solve_preserves_unary_and_estimates_peak_memory(method, shape, monkeypatch):
    unary = np.random.default_rng(1).random(shape, np.float32)
    table = abs(np.arange(shape[2]) - np.arange(shape[2])[:, None])
    options, original_unary = (method, 4 if method == "trws" else 8, 2), unary.copy()
    mrf.solve(unary[:2], table, *options)  # compiles the kernels
    tracemalloc.start()
    mrf.solve(unary, table, *options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(unary, original_unary)

    monkeypatch.setattr(problem, "get_available_memory", lambda: 1.5 * peak_bytes)
    mrf.solve(unary, table, *options)
    monkeypatch.setattr(problem, "get_available_memory", lambda: peak_bytes)
    with pytest.raises(DdeError, match="A grid of {}x{} with {} labels needs".format(*shape)):
        mrf.solve(unary, table, *options)
