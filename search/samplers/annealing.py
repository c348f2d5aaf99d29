"""Simulated annealing as an Optuna sampler. Its state is replayed from the study, so all workers share one chain."""

import math
from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any

import numpy as np
from optuna import Study, distributions, samplers
from optuna.trial import FrozenTrial, TrialState

from densedisp_edge.genotype import Genotype
from densedisp_edge.search.spaces.base import SearchSpace

# In units of energy. Initially, an `edge` candidate with 5% more error is accepted with probability 1/e.
INITIAL_TEMPERATURE = 0.05
FINAL_TEMPERATURE = 0.005
MUTATION_ATTEMPTS = 100


class AnnealingSampler(samplers.BaseSampler):
    """Proposes the space's initial genotype, then mutations of the trial that the Metropolis rule last accepted.

    Args:
        space: The search space.
        trial_count: The length of the cooling schedule.
        seed: The seed of the acceptance thresholds and the mutations.
        read_genotype: Returns the genotype of a stored trial.
        tried_genotypes: Genotypes to avoid while there are others.
        predict_energy: Returns the expected energy of a child, when called with its parent and the child.
    """

    def __init__(
        self,
        space: SearchSpace,
        trial_count: int,
        seed: int,
        read_genotype: Callable[[FrozenTrial], Genotype],
        tried_genotypes: Container[Genotype],
        predict_energy: Callable[[Genotype, Genotype], float],
    ) -> None:
        self.space, self.trial_count, self.seed = space, trial_count, seed
        self.read_genotype, self.tried_genotypes, self.predict_energy = read_genotype, tried_genotypes, predict_energy
        self._proposal: dict[str, int] = {}

    def find_current_trial(self, study: Study) -> FrozenTrial | None:
        """Replay the chain over the completed trials. Return the last accepted trial, or None if there is none."""
        current, current_energy = None, math.inf
        for index, trial in enumerate(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])):
            temperature = INITIAL_TEMPERATURE * (FINAL_TEMPERATURE / INITIAL_TEMPERATURE) ** min(
                index / self.trial_count, 1
            )
            if trial.values[0] < current_energy + np.random.default_rng([self.seed, index, 0]).exponential(temperature):
                current, current_energy = trial, trial.values[0]
        return current

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        """Choose the whole genotype of `trial`, whose parameters `sample_independent` then returns."""
        current = self.find_current_trial(study)
        genotype = self.read_genotype(current) if current else self.space.initial_genotype
        if current or genotype in self.tried_genotypes:
            genotype = self._choose_child(genotype, np.random.default_rng([self.seed, trial.number, 1]))
        self._proposal = self.space.encode(genotype)

    def _choose_child(self, parent: Genotype, rng: np.random.Generator) -> Genotype:
        """Descend the predicted energy by random mutations. Return the best untried genotype that was visited."""
        predict_energy = cache(partial(self.predict_energy, parent))
        position, untried = parent, []
        for attempt in range(MUTATION_ATTEMPTS):
            child = self.space.mutate(position, rng)
            if child not in self.tried_genotypes:
                untried.append(child)
            is_neighborhood_exhausted = attempt > MUTATION_ATTEMPTS // 2 and not untried
            if is_neighborhood_exhausted or predict_energy(child) < predict_energy(position):
                position = child
        return min(untried, key=predict_energy, default=child)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, distributions.BaseDistribution]:
        """Return no parameters, because a list of layers has no fixed set of them."""
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, distributions.BaseDistribution]
    ) -> dict[str, Any]:
        """Return no parameters, as the relative search space is empty."""
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: distributions.BaseDistribution
    ) -> int:
        """Return one parameter of the genotype that `before_trial` chose."""
        return self._proposal[param_name]
