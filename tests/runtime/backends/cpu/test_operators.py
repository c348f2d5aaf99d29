"""The CPU kernels of the custom operators, against their torch modules."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from densedisp_edge import DdeError, Stereo
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.genotype import compute_grid_size
from densedisp_edge.graph import operators
from densedisp_edge.nn.confidence_filter import ConfidenceFilter
from densedisp_edge.nn.prepare import Prepare
from densedisp_edge.nn.refine import Refine
from densedisp_edge.runtime.backends.cpu import confidence_filter as cpu_filter
from densedisp_edge.runtime.backends.cpu import operators as cpu_operators
from densedisp_edge.runtime.backends.cpu import prepare as cpu_prepare
from densedisp_edge.runtime.backends.cpu import refine as cpu_refine

shapes = st.tuples(st.integers(1, 50), st.integers(1, 70), st.just(3))


@given(shapes, st.booleans(), st.integers(1, 3))
def test_prepare_matches_torch(shape, color, thread_count):
    image = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
    expected = Prepare(color)(torch.from_numpy(image).permute(2, 0, 1)[None].float())[0]
    np.testing.assert_allclose(
        cpu_prepare.Prepare(shape, len(expected), ThreadPool(thread_count))(image)[0], expected, atol=1e-5
    )


@given(shapes, st.lists(st.integers(1, 32), max_size=3).map(tuple), st.integers(1, 3))
def test_refine_matches_torch(shape, dilations, thread_count):
    rng, grid, module = np.random.default_rng(shape), tuple(map(compute_grid_size, shape[:2])), Refine(dilations)
    coarse = rng.uniform(0, 4, (1, *grid)).astype(np.float32)
    logits = rng.normal(0, 6, (module.logit_channels, *grid)).astype(np.float32)
    expected = module(torch.from_numpy(coarse)[None], torch.from_numpy(logits)[None], torch.empty(1, 3, *shape[:2]), 4)
    actual = cpu_refine.Refine(shape, dilations, 4, ThreadPool(thread_count))(coarse, logits, np.empty(shape))
    np.testing.assert_allclose(actual, torch.cat(expected), atol=2e-4)


def filter_confidence(disparity, thread_count=1, confidence=1):
    maps = np.array(disparity, np.float32, order="C"), np.full(disparity.shape, confidence, np.float32)
    return cpu_filter.ConfidenceFilter(disparity.shape, ThreadPool(thread_count))(*maps)[1]


@given(shapes, st.integers(1, 3))
def test_confidence_filter_matches_torch(shape, thread_count):
    disparity = torch.rand(1, *shape[:2], generator=torch.Generator().manual_seed(sum(shape))) * 12
    _, expected = ConfidenceFilter().eval()(disparity, torch.full_like(disparity, 0.6))
    np.testing.assert_allclose(filter_confidence(disparity[0].numpy(), thread_count, 0.6), expected[0], atol=1e-6)


@pytest.mark.parametrize("transform", [np.asarray, np.transpose, np.flip])
def test_confidence_filter_rejects_flying_pixels_but_not_foreground(transform):
    disparity = transform(np.tile([10] * 20 + [15, 25, 35] + [40] * 20, (9, 1)))
    np.testing.assert_array_equal(
        filter_confidence(disparity), transform(np.tile([1] * 14 + [0] * 9 + [1] * 20, (9, 1)))
    )


def test_confidence_filter_keeps_thin_pole():
    disparity = np.tile([10] * 20 + [40] * 2 + [10] * 20, (9, 1))
    assert filter_confidence(disparity)[disparity == 40].all()


@pytest.mark.parametrize(("slope", "first_row"), [(0.3, 0), (0.6, 0), (3, 6)])
def test_confidence_filter_keeps_slanted_plane(slope, first_row):
    assert filter_confidence(slope * np.mgrid[:60, :30][0])[first_row:].all()


def test_every_operator_has_cpu_kernel():
    assert set(cpu_operators.KERNEL_FACTORIES) == set(operators.SCHEMAS.values())


def test_operator_without_cpu_kernel_is_an_error(monkeypatch):
    monkeypatch.delitem(cpu_operators.KERNEL_FACTORIES, operators.REFINE)
    with pytest.raises(DdeError, match="does not implement the operator Refine"):
        Stereo("fast", backend="cpu").plan((64, 32))
