import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import table_oracle
from densedisp_edge import mrf

METHODS = ["isgmr", "trwp", "sgm", "mean_field", "trws"]
FORMS = ["potts", "banded", "linear", "dense"]


def compute_reference_costs(unary, table, weights, *options):
    weights = np.ones((8, *unary.shape[:2])) if weights is None else weights
    return table_oracle.compute_costs(*map(torch.tensor, (unary, table, weights)), *options).numpy()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", METHODS)
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 6), st.integers(1, 10), st.integers(33, 48) | st.integers(65, 80)),
    directions=st.sampled_from([4, 8, 16]),
    iterations=st.integers(1, 3),
    is_weighted=st.booleans(),
    forbidden_fraction=st.sampled_from([0, 0.8]),
)
def test_solve_equals_oracle(method, form, seed, shape, directions, iterations, is_weighted, forbidden_fraction):
    rng, directions = np.random.default_rng(seed), 4 if method == "trws" else directions
    unary, table = 3 * rng.random(shape), table_oracle.generate_table(rng, form, shape[2])
    unary[(rng.random(shape) < forbidden_fraction) & (unary < unary.max(2, keepdims=True))] = np.inf
    weights = rng.uniform(-0.3, 2, (directions // 2, *shape[:2])).clip(0) if is_weighted else None
    solution = mrf.solve(unary, table, method, directions, iterations, edge_weights=weights)

    assert solution.form == form
    np.testing.assert_allclose(
        solution.costs, compute_reference_costs(unary, table, weights, method, directions, iterations), atol=1e-9
    )
    assert np.array_equal(np.isinf(solution.costs), np.isinf(unary))
    assert np.array_equal(solution.labels, solution.costs.argmin(2))
    expected = table_oracle.compute_energy(
        unary, table, np.ones((2, *shape[:2])) if weights is None else weights, solution.labels
    )
    assert solution.energy == pytest.approx(expected)


@pytest.mark.parametrize("label_count", [1, 2, 8, 9, 21, 64, 256, 300])
@pytest.mark.parametrize("form", FORMS)
def test_solve_supports_any_label_count_in_float32(form, label_count):
    rng = np.random.default_rng(label_count)
    unary, table = rng.random((5, 4, label_count), np.float32), table_oracle.generate_table(rng, form, label_count)
    solution = mrf.solve(unary, table, directions=8, iterations=2)
    assert solution.costs.dtype == np.float32
    np.testing.assert_allclose(
        solution.costs, compute_reference_costs(unary.astype(float), table, None, "trwp", 8, 2), atol=1e-5
    )


@pytest.mark.parametrize("form", FORMS)
def test_solve_is_exact_for_negative_weights(form):
    rng = np.random.default_rng(1)
    unary, weights = rng.random((4, 5, 40)), rng.normal(size=(2, 4, 5))
    table = table_oracle.generate_table(rng, form, 40)
    solution = mrf.solve(unary, table, iterations=2, edge_weights=weights)
    np.testing.assert_allclose(solution.costs, compute_reference_costs(unary, table, weights, "trwp", 4, 2))


@pytest.mark.parametrize("method", ["isgmr", "trws"])
@pytest.mark.parametrize("shape", [(1, 6, 3), (6, 1, 3)])
def test_solve_finds_global_minimum_on_chain(method, shape):
    rng = np.random.default_rng(2)
    unary, table = rng.random(shape, np.float32), rng.random((3, 3))
    labelings = np.array(list(itertools.product(range(3), repeat=6))).reshape(-1, *shape[:2])
    assert mrf.solve(unary, table, method).energy == min(mrf.energy(unary, table, labels) for labels in labelings)


@pytest.mark.parametrize("form", ["linear", "dense"])
@pytest.mark.parametrize("method", METHODS)
def test_solve_is_independent_of_thread_count(method, form):
    rng, directions = np.random.default_rng(3), 4 if method == "trws" else 16
    unary, table = rng.random((135, 203, 40)), table_oracle.generate_table(rng, form, 40)
    weights = rng.random((directions // 2, 135, 203))
    expected, *parallel_solutions = (
        mrf.solve(unary, table, method, directions, 2, thread_count, edge_weights=weights) for thread_count in (1, 2, 7)
    )
    for solution in parallel_solutions:
        assert np.array_equal(solution.costs, expected.costs)
        assert solution.energy == expected.energy


def test_trws_preserves_raster_order_across_tiles():
    rng = np.random.default_rng(4)
    for shape in ((70, 3, 40), (10, 70, 40)):
        unary, table = rng.random(shape), rng.random((40, 40))
        solution = mrf.solve(unary, table, "trws", iterations=1)
        np.testing.assert_allclose(solution.costs, compute_reference_costs(unary, table, None, "trws", 4, 1))


def test_solve_breaks_ties_by_lowest_label():
    assert (mrf.solve(np.tile([1, 0, 1, 0], (3, 3, 10)), 1 - np.eye(40)).labels == 1).all()


@pytest.mark.parametrize("method", METHODS)
def test_trace_records_energy_of_each_iteration(method):
    rng = np.random.default_rng(5)
    unary, table = rng.random((9, 8, 40)), rng.random((40, 40))
    seconds, energies = zip(*mrf.solve(unary, table, method, iterations=3, trace=True).history, strict=True)
    assert list(energies) == [mrf.solve(unary, table, method, iterations=count).energy for count in (1, 2, 3)]
    assert 0 < seconds[0] < seconds[1] < seconds[2]


def test_solve_accepts_cropped_edge_weights():
    rng = np.random.default_rng(6)
    unary, table, weights = rng.random((4, 5, 40)), rng.random((40, 40)), rng.random((4, 4, 5))
    cropped_weights = weights[0, :, 1:], weights[1, 1:], weights[2, 1:, 1:], weights[3, 1:, :-1]
    full_solution, cropped_solution = (
        mrf.solve(unary, table, directions=8, edge_weights=maps) for maps in (weights, cropped_weights)
    )
    assert np.array_equal(full_solution.costs, cropped_solution.costs)
    assert (
        full_solution.energy
        == cropped_solution.energy
        == mrf.energy(unary, table, full_solution.labels, cropped_weights)
    )
