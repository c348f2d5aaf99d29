"""Checks of the CUDA kernels against the oracles. benchmarks/gpu.py runs them too, so they do not need pytest."""

from functools import cache, partial

import numpy as np
import torch

import oracle
import table_oracle
from convolution_checks import CONVOLUTION_CHECKS
from densedisp_edge.genotype import MrfGenes
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.nn import MessagePassing
from densedisp_edge.nn.match import Match
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.driver import CudaGraph, CudaStream, get_gpu, run_launches
from densedisp_edge.runtime.backends.gpu.operators import create_match_parameters
from densedisp_edge.trt_mrf.bindings import FLOAT_PLANES, KernelLaunch, load_library
from densedisp_edge.trt_mrf.build import get_cached_library


def create_leaf_tensors(arrays, **options):
    return [torch.tensor(array, requires_grad=True, **options) for array in arrays]


def assert_gradients_close(actual_grads, expected_grads):
    for actual, expected in zip(actual_grads, expected_grads, strict=True):
        assert (actual.cpu() - expected).abs().max() <= 1e-4 * max(expected.abs().max(), 1)


def check_training_match(genes, channel_count, rows, columns, label_count, *, device):
    """Check the values and gradients of the torch module `Match` on `device`."""
    inputs = oracle.generate_inputs(rows * columns, channel_count, rows, columns, genes.directions)
    oracle_inputs, kernel_inputs = (
        create_leaf_tensors(inputs, dtype=torch.float64),
        create_leaf_tensors(inputs, device=device),
    )
    unary, expected = oracle.compute_volumes(*oracle_inputs, label_count, genes)
    disparity, cues, beliefs = Match(genes)(*(tensor[None] for tensor in kernel_inputs), label_count)

    assert torch.equal(beliefs[0].cpu().double(), expected)
    expected_disparity, expected_cues = oracle.compute_disparity_and_cues(
        unary.detach().numpy(), expected.detach().numpy()
    )
    np.testing.assert_allclose(disparity[0, 0].detach().cpu(), expected_disparity, atol=1e-5)
    np.testing.assert_allclose(cues[0].detach().cpu(), expected_cues, atol=1e-5)

    output_grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected_grads = torch.autograd.grad(expected, oracle_inputs, output_grad.double(), materialize_grads=True)
    assert_gradients_close(
        torch.autograd.grad(beliefs[0], kernel_inputs, output_grad.to(beliefs.device)), expected_grads
    )


def run_match_kernels(inputs, label_count, genes, multiprocessor_count=None):
    """Return the disparity and cues from the C ABI, replayed as a CUDA graph on the first run's dirty workspace.

    A `multiprocessor_count` selects the kernels for a GPU of that size.
    """
    gpu = get_gpu()
    library = load_library(get_cached_library(gpu.architecture))
    parameters = create_match_parameters(inputs[0].shape, label_count, Schedule.from_genes(genes))
    with gpu.activate():
        stream = CudaStream(gpu)
        outputs = [DeviceArray.empty(shape) for shape in (inputs[0].shape[1:], (8, *inputs[0].shape[1:]))]
        arrays = [*(DeviceArray.from_host(values, stream) for values in inputs), *outputs]
        workspace = DeviceArray.empty((library.dde_get_match_workspace_size(parameters),), np.uint8)
        bind = partial(KernelLaunch, library, stream=stream.handle)
        if multiprocessor_count is None:
            launches = [bind("match", *arrays, workspace, parameters)]
        else:
            options = workspace, parameters, FLOAT_PLANES, multiprocessor_count
            launches = [bind("match_phase", *arrays, *options, phase) for phase in range(3)]
        replay = CudaGraph(stream, partial(run_launches, launches))
        replay()
        stream.synchronize()
    return [array.numpy() for array in outputs]


@cache
def create_match_case(genes, channel_count, rows, columns, label_count):
    """Return random inputs and the oracle's outputs. The emulator uses them once for each thread order."""
    inputs = oracle.generate_inputs(rows * columns, channel_count, rows, columns, genes.directions)
    return inputs, oracle.run_match(*inputs, label_count, genes)


def check_inference_match(genes, channel_count, rows, columns, label_count, *, device):
    """Check the disparity and cues of `dde_match`."""
    inputs, expected = create_match_case(genes, channel_count, rows, columns, label_count)
    # Up to 64 labels, a small GPU runs several scanlines in each warp, and a large GPU runs one.
    for multiprocessor_count in (0, 1000) if label_count <= 64 else (None,):
        for actual, values in zip(
            run_match_kernels(inputs, label_count, genes, multiprocessor_count), expected, strict=True
        ):
            np.testing.assert_allclose(actual, values, atol=1e-4)


def check_general_solver(method, directions, iterations, shape, has_weights=True, *, device):
    """Check `MessagePassing`. Costs are multiples of 1/8, which keeps every sum exact and makes ties rare."""
    rng = np.random.default_rng(shape)
    unary, table = rng.integers(1 << 14, size=shape) / 8, rng.integers(1 << 12, size=(shape[1],) * 2) / 8
    unary[:, 1 : shape[1] // 2, ::2] = np.inf
    weights = 2.0 ** rng.integers(-has_weights, has_weights + 1, (shape[0], directions // 2, *shape[2:]))
    oracle_inputs, kernel_inputs = (
        create_leaf_tensors((unary, table, weights)),
        create_leaf_tensors((unary, table, weights), dtype=torch.float32, device=device),
    )
    samples = zip(oracle_inputs[0].permute(0, 2, 3, 1), oracle_inputs[2], strict=True)
    expected = [
        table_oracle.compute_costs(sample_unary, oracle_inputs[1], edges, method, directions, iterations)
        for sample_unary, edges in samples
    ]
    expected, input_count = torch.stack(expected).permute(0, 3, 1, 2), 2 + has_weights
    layer, output_grad = MessagePassing(method, directions, iterations), torch.from_numpy(rng.normal(size=shape))
    costs = layer(*kernel_inputs[:input_count])
    assert "PassWithTable" not in costs.grad_fn.name()
    torch.testing.assert_close(costs.cpu().double(), expected, rtol=1e-6, atol=1e-2)
    with torch.no_grad():
        assert torch.equal(layer(*kernel_inputs[:input_count]), costs)
    expected_grads = torch.autograd.grad(expected, oracle_inputs[:input_count], output_grad, materialize_grads=True)
    assert_gradients_close(
        torch.autograd.grad(costs, kernel_inputs[:input_count], output_grad.to(costs)), expected_grads
    )


# (genes, channel count, rows, columns, label count): every schedule, one-pixel scanlines and every lane tiling.
MATCH_CASES = [
    (MrfGenes(), 3, 1, 1, 5),
    (MrfGenes(), 8, 5, 19, 1),
    (MrfGenes("trwp", 2), 9, 7, 1, 33),
    (MrfGenes("trwp", 3, 0.5), 4, 3, 11, 64),
    (MrfGenes("trwp", 1, 0.5, 8), 64, 1, 9, 70),
    (MrfGenes("trwp", 2, 0.5, 16), 5, 4, 5, 7),
    (MrfGenes("isgmr", 1, directions=16), 1, 5, 7, 24),
    (MrfGenes("isgmr", 1), 4, 3, 9, 40),
    (MrfGenes("trwp", 1, directions=8), 4, 6, 5, 17),
    (MrfGenes("isgmr", 3), 8, 4, 3, 130),
    (MrfGenes("isgmr", 2, directions=8), 11, 2, 5, 256),
]
# Scanlines that span several prefetch batches of the inference kernels. Their gradients would take the oracle long.
LARGE_MATCH_CASES = [(MrfGenes(), 4, 11, 70, 64), (MrfGenes("isgmr", 1, directions=8), 8, 18, 21, 100)]
# (method, directions, iterations, shape [N,L,H,W], whether there are edge weights)
SOLVER_CASES = [
    ("trwp", 4, 2, (2, 21, 4, 5)),
    ("isgmr", 8, 2, (1, 33, 5, 3)),
    ("trwp", 16, 1, (1, 96, 3, 4)),
    ("isgmr", 16, 2, (1, 2, 4, 5), False),
    ("trwp", 8, 2, (1, 128, 1, 6), False),
    ("isgmr", 4, 1, (1, 256, 3, 2)),
]
# Each check takes a torch `device`.
GPU_CHECKS = {
    f"{check.__name__} {' '.join(map(str, case))}": partial(check, *case)
    for check, cases in (
        (check_inference_match, MATCH_CASES + LARGE_MATCH_CASES),
        (check_training_match, MATCH_CASES),
        (check_general_solver, SOLVER_CASES),
    )
    for case in cases
} | CONVOLUTION_CHECKS
