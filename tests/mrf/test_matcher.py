import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import oracle
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.genotype import MrfGenes
from densedisp_edge.mrf.matcher import Matcher

METHODS_AND_RHOS = [("isgmr", 1.0), ("trwp", 1.0), ("trwp", 0.5)]
GENES_STRATEGY = st.builds(
    lambda variant, iterations, directions: MrfGenes(variant[0], iterations, variant[1], directions),
    st.sampled_from(METHODS_AND_RHOS),
    st.integers(1, 3),
    st.sampled_from([4, 8, 16]),
)


def assert_matches_oracle(inputs, label_count, genes, thread_count=1):
    matcher = Matcher(inputs[0].shape, label_count, genes, ThreadPool(thread_count))
    matcher(*oracle.generate_inputs(99, *inputs[0].shape, genes.directions))  # fills the buffers with stale values
    disparity, cues = matcher(*inputs)
    expected_disparity, expected_cues = oracle.run_match(*inputs, label_count, genes)
    np.testing.assert_allclose(disparity[0], expected_disparity, atol=1e-5)
    np.testing.assert_allclose(cues, expected_cues, atol=1e-5)


@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 17), st.integers(1, 7), st.integers(1, 21)),
    label_count=st.integers(1, 32),
    genes=GENES_STRATEGY,
    thread_count=st.integers(1, 3),
)
@example(seed=0, shape=(1, 1, 1), label_count=1, genes=MrfGenes(), thread_count=3)
@example(seed=1, shape=(64, 3, 71), label_count=61, genes=MrfGenes("trwp", 2, 0.5), thread_count=2)
@example(seed=2, shape=(8, 5, 37), label_count=32, genes=MrfGenes("isgmr", 3), thread_count=2)
@example(seed=4, shape=(8, 3, 50), label_count=45, genes=MrfGenes(), thread_count=1)
@example(seed=3, shape=(8, 19, 23), label_count=64, genes=MrfGenes(directions=8), thread_count=2)
def test_matcher_equals_oracle(seed, shape, label_count, genes, thread_count):
    assert_matches_oracle(oracle.generate_inputs(seed, *shape, genes.directions), label_count, genes, thread_count)


@pytest.mark.parametrize("directions", [4, 16])
@pytest.mark.parametrize(("method", "rho"), METHODS_AND_RHOS)
def test_matcher_does_not_overflow_at_max_costs_and_penalties(method, rho, directions):
    left = np.ones((64, 5, 9), np.float32)
    right = left * np.where(np.arange(9) == 2, 1, -1).astype(np.float32)
    inputs = left, right, np.ones((3 * directions // 2, 5, 9), np.float32)
    assert_matches_oracle(inputs, 7, MrfGenes(method, 8, rho, directions))
