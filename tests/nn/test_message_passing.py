"""Each combination of dtype, vector width and table form compiles a kernel, so the tests share two configurations."""

import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch

import table_oracle
from densedisp_edge import DdeError, mrf
from densedisp_edge.nn import MessagePassing

FLOAT64_LABELS = 37  # padded to three blocks of 16 lanes
FLOAT32_LABELS = 5  # padded to a single vector of 8 lanes
SCHEDULES = list(product(("isgmr", "trwp"), (4, 8, 16)))


def create_inputs(shape, directions, form="dense", dtype=torch.float64):
    """Return unary costs of `shape` [N, L, H, W], a table and edge weights, all of which require gradients."""
    rng = np.random.default_rng(shape)
    weights = rng.uniform(0.2, 2, (shape[0], directions // 2, *shape[2:]))
    arrays = rng.random(shape), table_oracle.generate_table(rng, form, shape[1]), weights
    return [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]


def sample_like(tensor, seed=0):
    return torch.randn(tensor.shape, dtype=tensor.dtype, generator=torch.Generator().manual_seed(seed))


def compute_gradients(output, inputs):
    return torch.autograd.grad(output, inputs, sample_like(output))


@pytest.mark.parametrize(("method", "directions"), SCHEDULES)
@pytest.mark.parametrize("iterations", [1, 3])
def test_gradients_equal_finite_differences(method, directions, iterations):
    """Compare the derivative along random directions, which an error in any element of a gradient would change."""
    layer, step_size = MessagePassing(method, directions, iterations), 1e-9
    inputs = create_inputs((2, FLOAT64_LABELS, 4, 5), directions)
    output = layer(*inputs)
    gradients = compute_gradients(output, inputs)
    for index, seed in product(range(3), (1, 2, 3)):
        perturbation = sample_like(inputs[index], seed)
        upper, lower = (
            layer(*inputs[:index], inputs[index] + sign * step_size * perturbation, *inputs[index + 1 :])
            for sign in (1, -1)
        )
        expected = ((upper - lower) * sample_like(output)).sum() / (2 * step_size)
        torch.testing.assert_close((gradients[index] * perturbation).sum(), expected, rtol=1e-5, atol=1e-3)


def assert_matches_oracle(layer, unary, table, weights, tolerance):
    options = layer.method, layer.directions, layer.iterations
    samples = zip(unary.permute(0, 2, 3, 1), weights, strict=True)
    expected = torch.stack([table_oracle.compute_costs(costs, table, maps, *options) for costs, maps in samples])
    results = [
        (output, *compute_gradients(output, (unary, table, weights)))
        for output in (layer(unary, table, weights), expected.permute(0, 3, 1, 2))
    ]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("method", "directions", "form"),
    [
        *((method, directions, "dense") for method, directions in SCHEDULES),
        *((method, 4, form) for method in ("isgmr", "trwp") for form in ("banded", "linear")),
    ],
)
def test_output_and_gradients_equal_oracle(method, directions, form):
    unary, table, weights = create_inputs((2, FLOAT64_LABELS, 4, 5), directions, form)
    with torch.no_grad():
        unary[:, 3:30, ::2] = torch.inf
    assert_matches_oracle(MessagePassing(method, directions, 3), unary, table, weights, 1e-9)


@pytest.mark.parametrize("form", ["potts", "dense"])
def test_float32_equals_oracle(form):
    inputs = create_inputs((1, FLOAT32_LABELS, 3, 4), 4, form, torch.float32)
    assert_matches_oracle(MessagePassing(iterations=2), *inputs, 1e-4)


@pytest.mark.parametrize("label_count", [256, 300], ids=["uint8", "uint16"])
def test_backpointer_dtypes_cover_all_labels(label_count):
    assert_matches_oracle(MessagePassing(iterations=2), *create_inputs((1, label_count, 3, 4), 4), 1e-9)


@pytest.mark.parametrize(("method", "directions"), SCHEDULES)
def test_results_are_independent_of_thread_count(method, directions):
    inputs, results = create_inputs((2, FLOAT32_LABELS, 110, 123), directions, dtype=torch.float32), []
    for thread_count in (1, 3):
        output = MessagePassing(method, directions, 2, thread_count)(*inputs)
        results.append((output, *compute_gradients(output, inputs)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_each_sample_equals_solve():
    unary, table, _ = create_inputs((3, FLOAT32_LABELS, 9, 11), 8, dtype=torch.float32)
    outputs = MessagePassing("trwp", 8, 2)(unary, table)
    for costs, output in zip(unary.detach(), outputs.detach(), strict=True):
        solution = mrf.solve(costs.permute(1, 2, 0), table.detach(), "trwp", 8, 2)
        assert np.array_equal(output.permute(1, 2, 0), solution.costs)


def test_edge_weights_default_to_ones():
    unary, table, weights = create_inputs((3, FLOAT32_LABELS, 9, 11), 8, dtype=torch.float32)
    layer = MessagePassing("trwp", 8, 2)
    outputs = layer(unary, table), layer(unary, table, torch.ones_like(weights))
    torch.testing.assert_close(*((output, *compute_gradients(output, (unary, table))) for output in outputs))


def test_layer_saves_only_backpointers_and_only_with_grad_enabled():
    unary, table, _ = create_inputs((2, FLOAT32_LABELS, 6, 7), 4, dtype=torch.float32)
    layer, saved_tensors = MessagePassing("trwp", 4, 3), []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        with torch.no_grad():
            layer(unary, table)
        assert not saved_tensors
        layer(unary, table)
    step_count = layer.iterations * layer.directions * 2 * 6 * 7
    assert [tensor.nbytes for tensor in saved_tensors] == [table.nbytes, step_count * 8, step_count]


def test_half_precision_is_computed_in_float32():
    unary, table, weights = create_inputs((1, FLOAT32_LABELS, 4, 4), 4, dtype=torch.bfloat16)
    output = MessagePassing()(unary, table, weights)
    assert torch.equal(output, MessagePassing()(unary.float(), table.float(), weights.float()))
    output.sum().backward()
    assert unary.grad.dtype == table.grad.dtype == weights.grad.dtype == torch.bfloat16


def test_output_supports_in_place_operations():
    unary, table, _ = create_inputs((1, FLOAT32_LABELS, 4, 4), 4, dtype=torch.float32)
    outputs = MessagePassing()(unary, table).neg_(), -MessagePassing()(unary, table)
    torch.testing.assert_close(*(compute_gradients(output, unary) for output in outputs))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda u, v, w: (u[0], v, w), r"Pass \[N, L, H, W\]"),
        (lambda u, v, w: (u.permute(0, 2, 3, 1), v, w), "move the label axis"),
        (lambda u, v, w: (u, v, w[:, :1]), r"edge_weights has shape \[2, 1, 3, 4\]. Pass \[2, 2, 3, 4\]"),
        (lambda u, v, w: (u, v.tolist(), w), "pairwise has type list"),
        (lambda u, v, w: (u, v, w.detach().numpy()), "edge_weights has type ndarray"),
        (lambda u, v, w: (u, v.to_sparse(), w), "pairwise has .* layout torch.sparse_coo"),
        (lambda u, v, w: (u.index_fill(0, torch.tensor(1), torch.nan), v, w), "NaN at row 0, column 0 of sample 1"),
        (lambda u, v, w: (u[:, :, :1, :1].expand(2, 5, 10**5, 10**6), v), "GB of memory"),
    ],
)
def test_forward_rejects_invalid_input(corrupt, message):
    with pytest.raises(DdeError, match=message):
        MessagePassing()(*corrupt(*create_inputs((2, FLOAT32_LABELS, 3, 4), 4, dtype=torch.float32)))


def test_constructor_rejects_baseline_methods():
    with pytest.raises(DdeError, match=r"isgmr, trwp\.$"):
        MessagePassing("sgm")


def test_first_call_works_under_torch_compile():
    script = f"""
import torch
from densedisp_edge.nn import MessagePassing
inputs = torch.rand(1, {FLOAT32_LABELS}, 4, 4), 1 - torch.eye({FLOAT32_LABELS})
assert torch.equal(torch.compile(MessagePassing(), backend="eager")(*inputs), MessagePassing()(*inputs))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
