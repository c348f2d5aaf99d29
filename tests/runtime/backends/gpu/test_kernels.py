import numpy as np
import pytest
import torch

import kernel_checks
import oracle
from densedisp_edge import DdeError
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.genotype import MrfGenes
from densedisp_edge.mrf import batch_kernels
from densedisp_edge.mrf.matcher import Matcher
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.nn import MessagePassing, cuda


@pytest.mark.parametrize("name", kernel_checks.GPU_CHECKS)
def test_kernel_matches_oracle(name, device, thread_order):
    kernel_checks.GPU_CHECKS[name](device=device)


@pytest.mark.parametrize(
    ("genes", "label_count"), [(MrfGenes("trwp", 2, 0.5), 120), (MrfGenes("isgmr", 2), 512)], ids=str
)
def test_match_agrees_with_cpu_at_extreme_labels_and_sums(genes, label_count):
    left, right, penalties = oracle.generate_inputs(label_count, 8, 3, label_count + 40)
    inputs = left, np.roll(left, 3 - label_count, 2) + 0.1 * right, np.maximum(penalties, 0.9)
    expected = Matcher(left.shape, label_count, genes, ThreadPool(1))(*inputs)
    assert expected[0].max() > label_count - 4
    for actual, expected_values in zip(
        kernel_checks.run_match_kernels(inputs, label_count, genes), expected, strict=True
    ):
        np.testing.assert_allclose(actual, expected_values.reshape(actual.shape), atol=1e-4)


def test_training_breaks_ties_like_cpu(device, thread_order):
    generator, schedule, shape = torch.Generator().manual_seed(0), Schedule(2, 2, True, True), (2, 5, 9, 32)
    costs = torch.randint(24, shape, generator=generator).float()
    penalties, output_grad = (
        torch.randint(16, (2, 6, 5, 9), generator=generator).float(),
        torch.randn(shape, generator=generator),
    )
    planes = penalties.transpose(0, 1).reshape(2, 3, -1).numpy()
    beliefs, costs_grad, planes_grad = np.empty(shape, "f4"), np.empty(shape, "f4"), np.zeros_like(planes)
    backpointers = batch_kernels.pass_messages(costs.numpy(), planes, beliefs, schedule)
    batch_kernels.pass_messages_backward(output_grad.numpy(), costs_grad, planes_grad, backpointers, schedule)
    inputs = [tensor.to(device).requires_grad_() for tensor in (costs, penalties)]
    actual = cuda.pass_messages(inputs[0], inputs[1].split(3, 1), None, schedule)
    grads = [grad.cpu() for grad in torch.autograd.grad(actual, inputs, output_grad.to(device))]
    np.testing.assert_array_equal(actual.detach().cpu(), beliefs)
    np.testing.assert_allclose(grads[0], costs_grad, atol=1e-3)
    np.testing.assert_allclose(grads[1].transpose(0, 1).reshape(2, 3, -1), planes_grad, atol=1e-3)


def test_message_passing_rejects_non_finite_costs(device):
    unary, table = torch.rand(1, 21, 3, 4, device=device), torch.rand(21, 21, device=device)
    with pytest.raises(DdeError, match="pairwise contains inf"):
        MessagePassing()(unary, table / 0)
    unary[0, 2, 1, 3] = torch.nan
    with pytest.raises(DdeError, match="NaN at row 1, column 3"):
        MessagePassing()(unary, table)


def test_sweep_rejects_too_many_labels(device):
    costs, penalties = torch.zeros(1, 1, 1, 257, device=device), torch.zeros(1, 3, 1, 1, device=device)
    with pytest.raises(DdeError, match="invalid argument"):
        cuda.pass_messages(costs, [penalties] * 2, None, Schedule(2, 1, True, False))
