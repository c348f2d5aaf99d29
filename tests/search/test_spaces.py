from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from densedisp_edge.search.spaces.paper import OPERATIONS, PaperSpace
from densedisp_edge.search.spaces.registry import SPACES
from densedisp_edge.training.config import TRAINING_RECIPES


@pytest.mark.parametrize("name", SPACES)
@given(st.integers(0, 2**32))
def test_decode_accepts_any_choice_and_inverts_encode(name, seed):
    space, rng = SPACES[name](), np.random.default_rng(seed)
    assert space.decode(lambda _, count: int(rng.integers(count))).space == name
    genotype = space.initial_genotype
    for _ in range(100):
        indices = space.encode(genotype)

        def choose_index(parameter, count, indices=indices):
            assert indices[parameter] < count
            return indices[parameter]

        assert space.decode(choose_index) == genotype
        genotype = space.mutate(genotype, rng)


def test_paper_mutation_probabilities():
    space, rng = PaperSpace(), np.random.default_rng(0)
    initial_nodes, counts = space.initial_genotype.nodes, Counter()
    for _ in range(3000):
        nodes = space.mutate(space.initial_genotype, rng).nodes
        counts[
            "split"
            if len(nodes) > len(initial_nodes)
            else "swap"
            if Counter(nodes) == Counter(initial_nodes)
            else "replace"
        ] += 1
    # One replacement in 16 inserts the layer that it removed, and is counted as a swap.
    assert [counts[name] / 3000 for name in ("split", "replace", "swap")] == pytest.approx([0.2, 0.42, 0.38], abs=0.02)


def test_paper_mutation_reaches_all_operations():
    space, rng, seen_layers = PaperSpace(), np.random.default_rng(0), set()
    for _ in range(30):
        genotype = space.initial_genotype
        for _ in range(60):
            genotype = space.mutate(genotype, rng)
            seen_layers |= set(genotype.nodes)
    assert len(set(OPERATIONS)) == 21
    assert seen_layers >= set(OPERATIONS)


@pytest.mark.parametrize("name", SPACES)
def test_space_has_a_recipe_and_valid_prior_effects(name):
    space = SPACES[name]()
    assert space.initial_genotype.space == name
    assert name in TRAINING_RECIPES
    assert set(space.prior_effects) <= set(space.encode(space.initial_genotype))
