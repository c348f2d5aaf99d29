"""Proposing the next candidate with any sampler, and choosing the parent whose weights it inherits."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import optuna

from densedisp_edge.genotype import Genotype
from densedisp_edge.search.candidates import Candidate
from densedisp_edge.search.latency_model import LatencyModel
from densedisp_edge.search.samplers import annealing, energy_model
from densedisp_edge.search.spaces.base import SearchSpace
from densedisp_edge.search.study_store import StudyStore, read_genotype

POPULATION_SIZE = 8  # for NSGA-II, and the number of TPE's random trials; small because a search has tens of trials
MAX_CONSECUTIVE_PRUNED = 30  # the next proposal is then measured, whatever the latency model predicts
OPTUNA_SAMPLERS: dict[str, Callable[..., optuna.samplers.BaseSampler]] = {
    "random": optuna.samplers.RandomSampler,
    "tpe": partial(optuna.samplers.TPESampler, n_startup_trials=POPULATION_SIZE),
    "nsga2": partial(optuna.samplers.NSGAIISampler, population_size=POPULATION_SIZE),
}


@dataclass(frozen=True)
class Proposal:
    """A trial that has started."""

    trial: optuna.Trial
    genotype: Genotype
    parent: Candidate | None
    predicted_ms: float | None


def find_nearest_trained(space: SearchSpace, genotype: Genotype, candidates: list[Candidate]) -> Candidate | None:
    """Return the trained candidate with the fewest genes that differ from `genotype`, or None. Energy breaks ties."""
    genes = space.encode(genotype).items()
    return min(
        (candidate for candidate in candidates if candidate.is_trained),
        key=lambda candidate: (len(genes ^ space.encode(candidate.genotype).items()), candidate.energy),
        default=None,
    )


def propose_candidate(store: StudyStore, trial_count: int) -> Proposal:
    """Start the next trial of `store`, in a search of `trial_count` trials. The first is the initial genotype."""
    config, space, study = store.config, store.config.space, store.study

    def ask_sampler() -> tuple[optuna.Trial, Genotype]:
        trial = study.ask()
        return trial, space.decode(lambda name, choice_count: trial.suggest_int(name, 0, choice_count - 1))

    with store.database.lock(), warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        candidates, tried_genotypes = store.load_candidates(), store.load_tried_genotypes()
        trained = [candidate for candidate in candidates if candidate.is_trained]
        latency_model, parent = LatencyModel(config, candidates), None
        # The seed includes the trial count, or a resumed search and a second worker would repeat the first draws.
        rng = np.random.default_rng([config.seed, len(study.get_trials(deepcopy=False))])
        if config.sampler_name in OPTUNA_SAMPLERS:
            study.sampler = OPTUNA_SAMPLERS[config.sampler_name](seed=int(rng.integers(2**31)))
            if space.initial_genotype not in tried_genotypes:
                study.enqueue_trial(space.encode(space.initial_genotype))
            trial, genotype = ask_sampler()
            for _ in range(MAX_CONSECUTIVE_PRUNED):
                if genotype not in tried_genotypes and not latency_model.is_over_budget(genotype):
                    break
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                trial, genotype = ask_sampler()
        else:
            predict_energy = energy_model.fit_energy_model(config, latency_model, trained, rng)
            study.sampler = annealing.AnnealingSampler(
                space, trial_count, config.seed, read_genotype, tried_genotypes, predict_energy
            )
            trial, genotype = ask_sampler()
            current = study.sampler.find_current_trial(study)
            parent = next((other for other in trained if current and other.optuna_number == current.number), None)
        store.start_trial(trial, genotype)
    parent = parent or find_nearest_trained(space, genotype, trained)
    return Proposal(trial, genotype, parent, latency_model.predict_median_ms(genotype))
