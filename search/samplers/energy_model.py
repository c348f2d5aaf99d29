"""A surrogate model of the energy. It only decides which mutation annealing tries next."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from densedisp_edge.genotype import Genotype
from densedisp_edge.graph.cost import count_flops
from densedisp_edge.search.candidates import Candidate
from densedisp_edge.search.config import OVER_BUDGET_WEIGHT, SearchConfig
from densedisp_edge.search.latency_model import LatencyModel
from densedisp_edge.search.spaces.base import SearchSpace

PRIOR_MIN_STD, PRIOR_RELATIVE_STD = 0.015, 0.3  # of an effect; they add in quadrature
LOG_ERROR_NOISE_STD = 0.03
# Multiplies the squared L1 distance from the parent: inherited weights fit less well, and the model is only local.
DISTANCE_PENALTY = 0.004


def _encode_vector(space: SearchSpace, genotype: Genotype) -> np.ndarray:
    return np.array(list(space.encode(genotype).values()), float)


def sample_effects(space: SearchSpace, trained: Sequence[Candidate], rng: np.random.Generator) -> np.ndarray:
    """Draw each parameter's effect on the log error, in the order of `space.encode`.

    The draw is from the posterior of a Bayesian linear regression on `trained`. This is Thompson sampling: a gene is
    explored for as long as its effect is uncertain.
    """
    prior_mean = np.array([space.prior_effects.get(name, 0) for name in space.encode(space.initial_genotype)])
    precision = np.diag(np.hypot(PRIOR_MIN_STD, PRIOR_RELATIVE_STD * prior_mean) ** -2.0)
    information = precision @ prior_mean
    if trained:
        design = np.array([_encode_vector(space, candidate.genotype) for candidate in trained])
        design -= design.mean(0)
        log_errors = np.array([candidate.measurement.log_error for candidate in trained if candidate.measurement])
        precision += design.T @ design / LOG_ERROR_NOISE_STD**2
        information += design.T @ log_errors / LOG_ERROR_NOISE_STD**2
    covariance = np.linalg.inv(precision)
    return rng.multivariate_normal(covariance @ information, covariance, method="cholesky")


def fit_energy_model(
    config: SearchConfig, latency_model: LatencyModel, trained: Sequence[Candidate], rng: np.random.Generator
) -> Callable[[Genotype, Genotype], float]:
    """Return a function from a parent and its child to the child's expected energy, up to a constant.

    It combines `latency_model` with one draw of `sample_effects`. In a space without `prior_effects`, it returns only
    the penalty for exceeding the latency budget.
    """
    effects = sample_effects(config.space, trained, rng) if config.space.prior_effects else None

    def predict_energy(parent: Genotype, child: Genotype) -> float:
        energy = OVER_BUDGET_WEIGHT * math.log(max(latency_model.predict_budget_ratio(child), 1))
        if effects is not None:
            delta = _encode_vector(config.space, child) - _encode_vector(config.space, parent)
            energy += config.error_weight * float(delta @ effects + DISTANCE_PENALTY * np.abs(delta).sum() ** 2)
            energy += config.latency_weight * math.log(latency_model.predict_median_ms(child) or 1)
            energy += config.flops_weight * math.log(count_flops(child, config.image_size, config.max_disparity).total)
        return energy

    return predict_energy
