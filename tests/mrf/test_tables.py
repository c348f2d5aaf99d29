import numpy as np
import pytest

from densedisp_edge.mrf.tables import prepare_table

DISTANCE = abs(np.arange(96) - np.arange(96)[:, None])
PERTURBED_LINEAR = np.minimum(DISTANCE, 30) * 100_000
PERTURBED_LINEAR[90, 70] += 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("table", "form"),
    [
        (0 * DISTANCE, "potts"),
        (0.3 * (DISTANCE > 0), "potts"),
        (-np.eye(96), "potts"),
        (20 * np.minimum(DISTANCE, 2), "banded"),
        (25 * np.minimum(DISTANCE**2, 200), "banded"),
        (0.1 * np.minimum(DISTANCE, 8), "linear"),
        (np.minimum(0.037 * DISTANCE, 1), "linear"),
        (DISTANCE / 95, "linear"),
        (100 + DISTANCE / 7, "linear"),
        (abs(np.linspace(0, 1, 96) - np.linspace(0, 1, 96)[:, None]), "linear"),
        (1e7 / 3 * DISTANCE, "linear"),
        (np.triu(np.sqrt(DISTANCE)) + np.tril(1e9 * (DISTANCE > 0)), "dense"),
        (PERTURBED_LINEAR, "dense"),
        (DISTANCE**2, "dense"),
        (-DISTANCE, "dense"),
        (1.0 * (DISTANCE == 1), "dense"),
    ],
)
def test_prepare_table_classifies_form(table, form, dtype):
    assert prepare_table(table.astype(dtype), np.dtype(dtype)).form == form


@pytest.mark.parametrize(("input_dtype", "solver_dtype"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_linear_tolerance_follows_narrower_dtype(input_dtype, solver_dtype):
    assert prepare_table((0.1 * DISTANCE).astype(input_dtype), np.dtype(solver_dtype)).form == "linear"
