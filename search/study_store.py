"""The stored study: its settings, and the genotype, measurement and weights of each trial.

The names of the Optuna user attributes below are a stored format, and must never change.

    Study: "settings"   "format", the keys of `SearchConfig.to_dict` and `DATA_FINGERPRINT_KEY`
           "identity"   a random id, which search.json repeats; format 1 has none
           "forgotten"  the Optuna numbers of discarded trials
           "revisions"  trial attributes that replace those of a finished trial, by its Optuna number
    Trial: "genotype", "worker" (host name and process id), "number", "parent", and "measurement" or "fault"
"""

import math
import os
import platform
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from uuid import uuid4

import optuna
import psutil
import safetensors.torch
from optuna.trial import FrozenTrial, Trial, TrialState

from densedisp_edge.data.datasets import DatasetPair, compute_content_fingerprint, compute_mtime_fingerprint
from densedisp_edge.errors import InputError, ModelError
from densedisp_edge.genotype import Genotype, parse_genotype, serialize_genotype
from densedisp_edge.nn.network import Network
from densedisp_edge.runtime.backends.registry import GPU_BACKENDS
from densedisp_edge.runtime.system_info import SystemInfo
from densedisp_edge.search.candidates import Candidate, Measurement
from densedisp_edge.search.config import SearchConfig
from densedisp_edge.search.spaces.edge import build_genotype
from densedisp_edge.search.storage import Database
from densedisp_edge.training.config import DATA_FINGERPRINT_KEY, check_same_settings
from densedisp_edge.training.weights import encode_tensors, restore_network

FORMAT_VERSION = 5


def read_genotype(trial: FrozenTrial) -> Genotype:
    """Return the genotype of `trial`. Format 1 stores it only as the trial's parameters."""
    return parse_genotype(stored) if (stored := trial.user_attrs.get("genotype")) else build_genotype(trial.params)


def _migrate_settings(stored: Mapping[str, Any], system: SystemInfo, pairs: Sequence[DatasetPair]) -> dict[str, Any]:
    """Convert the settings of any earlier format to the current one."""
    if stored["format"] == 1:
        # Format 1 supported only the local machine, identified by its architecture, and fingerprinted data by mtime.
        is_same_machine = (stored["machine"], platform.node()) == (system.machine, system.host)
        is_same_data = stored[DATA_FINGERPRINT_KEY] == compute_mtime_fingerprint(pairs)
        stored = {
            **stored,
            "error_weight": 1.0,
            "latency_weight": 0.0 if stored["max_latency_ms"] else 0.3,
            "flops_weight": 0.0 if stored["max_latency_ms"] else 0.03,
            "board": system.device_type if is_same_machine else f"a local {stored['machine']}",
            "space": "edge",
            "sampler": "annealing",
            "scenario": None,
            "median": False,
            DATA_FINGERPRINT_KEY: compute_content_fingerprint(pairs) if is_same_data else "another",
        }
    if stored["format"] < 5 and re.sub(r"\d+ cores", f"{system.cores} cores", stored["board"]) == system.device_type:
        stored = {**stored, "board": system.device_type}  # these formats counted cores without the cgroup's CPU quota
    defaults = {"tolerance_px": 2.0, "validation_seed": stored["seed"], "backend": "cpu", "gpu": ""}
    return {**defaults, **stored, "format": FORMAT_VERSION}


def _is_running(trial: FrozenTrial) -> bool:
    """Return whether a live worker runs `trial`. A worker on another machine is assumed to be alive."""
    host, pid = trial.user_attrs["worker"]
    return trial.state == TrialState.RUNNING and (host != platform.node() or psutil.pid_exists(pid))


class StudyStore:
    """Creates or resumes a study. `self.config` is `config` with the settings that it inherits from a resumed study.

    Args:
        database: The database that holds the study.
        name: The name of the study in `database`.
        config: The settings of this run. They replace the stored settings until the first trial starts.
        system: The state of the device on which latency is measured.
        pairs: The training and validation data.

    Raises:
        InputError: The study has trials with other settings, or is from a later version or another program.
    """

    def __init__(
        self, database: Database, name: str, config: SearchConfig, system: SystemInfo, pairs: Sequence[DatasetPair]
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.database, self.config = database, config
        self._data_fingerprint = compute_content_fingerprint(pairs)
        directions = [optuna.study.StudyDirection.MINIMIZE] * (3 if config.sampler_name == "nsga2" else 1)
        with database.lock():
            self.study = optuna.create_study(
                storage=database.optuna_storage, study_name=name, directions=directions, load_if_exists=True
            )
            self._study_id = database.optuna_storage.get_study_id_from_name(name)
            stored = self.study.user_attrs.get("settings")
            if stored is None and self.study.trials:
                raise InputError(f"{database.name} holds another program's study '{name}'. Choose another --study.")
            if stored and stored["format"] > FORMAT_VERSION:
                raise InputError(f"{database.name} is from a later version. Upgrade densedisp-edge.")
            has_trials = self.load_candidates() or any(map(_is_running, self._load_started_trials()))
            if stored and (has_trials or len(directions) != len(self.study.directions)):
                stored = _migrate_settings(stored, system, pairs)
                config = config.inherit_settings(stored)
                self.config = replace(config, gpu_name=system.gpu if config.backend in GPU_BACKENDS else "")
                self._check_settings(stored)
            if stored is None:
                self.study.set_user_attr("identity", uuid4().hex)
            self.study.set_user_attr("settings", self._serialize_settings())
            self.identity: str | None = self.study.user_attrs.get("identity")

    def _serialize_settings(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **self.config.to_dict(), DATA_FINGERPRINT_KEY: self._data_fingerprint}

    def _check_settings(self, stored: Mapping[str, Any]) -> None:
        hint = f"Repeat those settings to resume it, or choose another {self.database.study_option}."
        check_same_settings(stored, self._serialize_settings(), self.database.name, hint)

    def _load_trials(self) -> list[FrozenTrial]:
        with self.database.guard_access():
            discarded = self.study.user_attrs.get("forgotten", ())
            return [trial for trial in self.study.get_trials(deepcopy=False) if trial.number not in discarded]

    def _load_started_trials(self) -> list[FrozenTrial]:
        return [trial for trial in self._load_trials() if "worker" in trial.user_attrs]

    def discard_candidates(self, candidates: Sequence[Candidate]) -> None:
        """Stop counting `candidates` as trials, so that their genotypes may be tried again."""
        with self.database.lock():
            discarded = [*self.study.user_attrs.get("forgotten", ()), *(other.optuna_number for other in candidates)]
            self.study.set_user_attr("forgotten", discarded)

    def load_candidates(self) -> list[Candidate]:
        """Return the finished trials, including failed ones, in the order of their numbers."""
        candidates: list[Candidate] = []
        with self.database.guard_access():
            revisions = self.study.user_attrs.get("revisions", {})
        for trial in self._load_trials():
            attributes = trial.user_attrs | revisions.get(str(trial.number), {})
            if trial.state == TrialState.COMPLETE or (trial.state == TrialState.FAIL and "fault" in attributes):
                measurement = Measurement.from_dict(attributes["measurement"]) if "measurement" in attributes else None
                candidates.append(
                    Candidate(
                        number=attributes.get("number", len(candidates) + 1),
                        optuna_number=trial.number,
                        genotype=read_genotype(trial),
                        measurement=measurement,
                        energy=self.config.compute_energy(measurement) if measurement else math.inf,
                        parent_number=attributes.get("parent"),
                        error_message=attributes.get("fault"),
                    )
                )
        return sorted(candidates, key=lambda candidate: candidate.number)

    def load_tried_genotypes(self) -> set[Genotype]:
        """Return the genotypes not to propose again: finished, running, or interrupted twice.

        An interrupted genotype is retried only once, because it may be what crashed its worker.
        """
        started_trials = self._load_started_trials()
        return {
            *(candidate.genotype for candidate in self.load_candidates()),
            *(read_genotype(trial) for trial in started_trials if _is_running(trial)),
            *(genotype for genotype, count in Counter(map(read_genotype, started_trials)).items() if count > 1),
        }

    def start_trial(self, trial: Trial, genotype: Genotype) -> None:
        """Record that this process runs `trial`. The caller holds the database lock."""
        self._check_settings(self.study.user_attrs["settings"])  # another run may replace them before the first trial
        trial.set_user_attr("genotype", serialize_genotype(genotype))
        trial.set_user_attr("worker", [platform.node(), os.getpid()])

    def abort_trial(self, trial: Trial) -> None:
        """Mark `trial` as interrupted, unless it has finished. It does not count as a trial."""
        with self.database.guard_access():
            self.study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)

    def _write_weights(self, optuna_number: int, network: Network | None) -> None:
        if network:
            self.database.write_weights(self._study_id, optuna_number, encode_tensors(network.state_dict(), {}))

    def finish_trial(
        self, trial: Trial, outcome: Measurement | str, parent: Candidate | None = None, network: Network | None = None
    ) -> Candidate:
        """Store the result of `trial`, and return it. The trial counts only after all of it is stored.

        Args:
            trial: A started trial.
            outcome: Its measurement, or an error message if it failed.
            parent: The candidate whose weights it inherited.
            network: Its network, if it was trained.
        """
        self._write_weights(trial.number, network)
        with self.database.lock():
            earlier = self.load_candidates()
            trial.set_user_attr("number", earlier[-1].number + 1 if earlier else 1)
            trial.set_user_attr("parent", parent.number if parent else None)
            if isinstance(outcome, str):
                trial.set_user_attr("fault", outcome)
                self.study.tell(trial, state=TrialState.FAIL)
            else:
                outcome = outcome.normalize_latency(earlier)
                trial.set_user_attr("measurement", outcome.to_dict())
                objectives = [outcome.error_percent, outcome.ranking_ms, outcome.flops]
                self.study.tell(
                    trial, objectives if len(self.study.directions) > 1 else self.config.compute_energy(outcome)
                )
            return self.load_candidates()[-1]

    def revise_candidate(
        self, candidate: Candidate, measurement: Measurement, parent: Candidate | None, network: Network | None
    ) -> Candidate:
        """Replace the result of `candidate`. A finished Optuna trial is immutable, so the study stores the revision."""
        self._write_weights(candidate.optuna_number, network)
        with self.database.lock():
            revision = {
                "measurement": measurement.normalize_latency(self.load_candidates()).to_dict(),
                "parent": parent.number if parent else None,
            }
            revisions = self.study.user_attrs.get("revisions", {}) | {str(candidate.optuna_number): revision}
            self.study.set_user_attr("revisions", revisions)
            return next(revised for revised in self.load_candidates() if revised.number == candidate.number)

    def load_network(self, candidate: Candidate) -> Network | None:
        """Return the network of `candidate` after its trial, or None if it is untrained or from a study of format 1."""
        if not (
            candidate.is_trained and (content := self.database.read_weights(self._study_id, candidate.optuna_number))
        ):
            return None
        try:
            return restore_network(candidate.genotype, safetensors.torch.load(content), self.database.name)
        except safetensors.SafetensorError as error:
            raise ModelError(f"{self.database.name} has damaged weights ({error}). Restore it.") from error
