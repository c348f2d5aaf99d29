"""The three phases of a search: run the trials, retry those over the budget, and train the best one."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from densedisp_edge.errors import CandidateError, InputError, ModelError
from densedisp_edge.nn.network import Network
from densedisp_edge.runtime.remote.machine_lock import lock_machine_shared
from densedisp_edge.search.candidates import Candidate, Measurement
from densedisp_edge.search.evaluator import CONFIRMATION_RUN_COUNT, CandidateEvaluator
from densedisp_edge.search.inheritance import inherit_weights
from densedisp_edge.search.samplers.proposals import find_nearest_trained, propose_candidate
from densedisp_edge.search.study_store import StudyStore
from densedisp_edge.training import loop, weights

MAX_CONSECUTIVE_FAILURES = 5  # so many indicate a problem with the device or the workstation, not with the candidates
FINAL_GENERATION = 0  # selects the scenes of the final training; the generations of trials start at 1
MEDIAN_RUN_INDEX, SLOWEST_RUN_INDEX = CONFIRMATION_RUN_COUNT // 2, -1

logger = logging.getLogger(__name__)


class TrialRunner:
    """Runs one worker's part of the study in `store`."""

    def __init__(self, store: StudyStore, evaluator: CandidateEvaluator) -> None:
        self.store, self.config, self.evaluator = store, store.config, evaluator

    def _should_stop(self, trial_count: int, patience: int) -> bool:
        candidates = self.store.load_candidates()
        best_index = min(range(len(candidates)), key=lambda index: candidates[index].energy, default=0)
        return len(candidates) >= trial_count or 0 < patience < len(candidates) - best_index

    def run_trials(self, trial_count: int, patience: int = 0) -> Iterator[Candidate]:
        """Run trials, and yield each one when it has been stored.

        Args:
            trial_count: Stop when the study has this many trials, including those of earlier runs and other workers.
            patience: Stop early after this many trials without a lower energy. 0 disables early stopping.

        Raises:
            CandidateError: All trials, or `MAX_CONSECUTIVE_FAILURES` in a row, failed. They are discarded.
        """
        failures: list[Candidate] = []
        while not self._should_stop(trial_count, patience):
            with lock_machine_shared():
                proposal = propose_candidate(self.store, trial_count)
            try:
                network = weights.create_network(proposal.genotype, self.config.seed)
                measurement = replace(self.evaluator.measure_latency(network), predicted_ms=proposal.predicted_ms)
                candidate = self.store.finish_trial(
                    proposal.trial, *self._train_within_budget(network, measurement, proposal.parent)
                )
            except CandidateError as error:
                candidate = self.store.finish_trial(proposal.trial, str(error))
            except BaseException:
                self.store.abort_trial(proposal.trial)
                raise
            yield candidate
            failures = [*failures, candidate] if candidate.error_message else []
            if len(failures) == MAX_CONSECUTIVE_FAILURES:
                self._abort_search(failures)
        if all(candidate.error_message for candidate in self.store.load_candidates()):
            self._abort_search(self.store.load_candidates())

    def _abort_search(self, failures: list[Candidate]) -> None:
        self.store.discard_candidates(failures)
        raise CandidateError(
            f"Candidates keep failing ({len(failures)} in a row). The last: {failures[-1].error_message}. "
            "Fix that cause, then repeat the command; they do not count as trials."
        )

    def _compute_generation(self, parent: Candidate | None) -> int:
        """Return the generation of a child of `parent`: one more than its number of ancestors."""
        parent_numbers = {candidate.number: candidate.parent_number for candidate in self.store.load_candidates()}
        generation, number = 1, parent.number if parent else None
        while number:
            generation, number = generation + 1, parent_numbers[number]
        return generation

    def _train_within_budget(
        self, network: Network, measurement: Measurement, parent: Candidate | None
    ) -> tuple[Measurement, Candidate | None, Network | None]:
        """Train `network` if it meets the budget. Return its measurement, the parent used and the trained network."""
        if not measurement.meets_budget(self.config.max_latency_ms):
            return measurement, None, None
        steps = self.config.trial_steps
        if parent and (parent_network := self.store.load_network(parent)):
            inherit_weights(self.config.space.pair_modules(network, parent_network))
        else:
            parent, steps = None, self.config.space.root_step_factor * steps
        bad_percent = self.evaluator.train_and_validate(network, steps, self._compute_generation(parent))
        return replace(measurement, bad_percent=bad_percent), parent, network

    def retry_over_budget(self) -> None:
        """Measure each over-budget trial again, as other load may have disturbed it, and train those that now pass."""
        for candidate in self.store.load_candidates():
            if candidate.measurement and not candidate.is_trained:
                try:
                    self._retry_candidate(candidate, candidate.measurement)
                except CandidateError as error:
                    logger.info(f"Trial {candidate.number} failed when it was retried. {error}")

    def _retry_candidate(self, candidate: Candidate, previous: Measurement) -> None:
        network = weights.create_network(candidate.genotype, self.config.seed)
        measurement = replace(self.evaluator.measure_latency(network), predicted_ms=previous.predicted_ms)
        if measurement.p95_ms < previous.p95_ms:
            parent = find_nearest_trained(self.config.space, candidate.genotype, self.store.load_candidates())
            revised = self.store.revise_candidate(candidate, *self._train_within_budget(network, measurement, parent))
            if revised.is_trained:
                logger.info(f"Trial {revised.number} is within the budget when measured again: {revised.measurement}")

    def train_best_trial(self, output_directory: Path, steps: int) -> Candidate:
        """Train the candidate of lowest energy that still meets the budget when measured again, and save its model.

        Args:
            output_directory: The directory for the model and its checkpoint.
            steps: The number of training steps after those of the trial.

        Returns:
            That candidate, with the measurement and energy of the saved model.

        Raises:
            CandidateError: No model was saved, and at least one candidate failed.
            InputError: No candidate meets the budget.
        """
        budget_ms = self.config.max_latency_ms
        candidates = {candidate.number: candidate for candidate in self.store.load_candidates()}
        latest = {number: candidate.measurement for number, candidate in candidates.items() if candidate.measurement}
        eligible = [
            other for other in candidates.values() if other.is_trained and latest[other.number].meets_budget(budget_ms)
        ]
        failure_count = 0
        for best in sorted(eligible, key=lambda candidate: candidate.energy):
            try:
                measurement = latest[best.number] = self._train_and_save(best, output_directory, steps)
            except (CandidateError, ModelError) as error:
                logger.info(f"Trial {best.number} failed in its final training or measurement. {error}")
                failure_count += 1
                if failure_count == MAX_CONSECUTIVE_FAILURES:
                    break
                continue
            if measurement.meets_budget(budget_ms):
                return replace(best, measurement=measurement, energy=self.config.compute_energy(measurement))
            logger.info(f"Trial {best.number} is over the budget when measured again, at {measurement.p95_ms:.1f} ms.")
        if failure_count:
            raise CandidateError("No trial completed its final training. Fix the cause above, then repeat the command.")
        nearest = min(latest, key=lambda number: latest[number].p95_ms)
        raise InputError(
            f"No candidate meets {budget_ms:g} ms; the nearest is trial {nearest}, at {latest[nearest].p95_ms:.1f} ms "
            f"({candidates[nearest].genotype}). Raise --trials to continue, or start a new search with a larger "
            "--max-latency, or a smaller --size or --max-disparity."
        )

    def _train_and_save(self, candidate: Candidate, output_directory: Path, steps: int) -> Measurement:
        """Return the latest measurement of `candidate`. The model is saved only if that meets the budget."""
        budget_ms = self.config.max_latency_ms
        network = self.store.load_network(candidate) or weights.create_network(candidate.genotype, self.config.seed)
        # Even the slowest run must meet the budget here, which leaves a margin for the device's variation.
        if budget_ms and not (slowest := self._confirm_latency(network, SLOWEST_RUN_INDEX)).meets_budget(budget_ms):
            return slowest
        logger.info(f"Final training of trial {candidate.number}")
        # A resumed search finds the checkpoint by this name, so it must never change.
        checkpoint_path = output_directory / f"pick{candidate.number}-steps{steps}-{loop.CHECKPOINT_FILE}"
        bad_percent = self.evaluator.train_and_validate(network, steps, FINAL_GENERATION, checkpoint_path)
        measurement = replace(self._confirm_latency(network, MEDIAN_RUN_INDEX), bad_percent=bad_percent)
        if measurement.meets_budget(budget_ms):
            with lock_machine_shared():
                weights.save_model(network, output_directory, self.config.max_disparity)
        return measurement

    def _confirm_latency(self, network: Network, run_index: int) -> Measurement:
        """Return the measurement at `run_index`, by ascending p95. Repeat the set once if it is over the budget."""
        first = self.evaluator.remeasure_latency(network)[run_index]
        if first.meets_budget(self.config.max_latency_ms):
            return first
        return min(first, self.evaluator.remeasure_latency(network)[run_index], key=lambda run: run.p95_ms)
