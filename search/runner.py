"""A complete search, from its options to a model directory with a report. This is what `dde search` calls."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from densedisp_edge.cpu.thread_pool import get_default_thread_count
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.errors import DdeError, InputError
from densedisp_edge.graph.model_lookup import GRAPH_FILE, SEARCH_FILE, STUDY_FILE, read_best_trial
from densedisp_edge.limits import MAX_TRIALS, check_count
from densedisp_edge.output_paths import check_overwrite
from densedisp_edge.runtime.backends.registry import AUTO, BACKENDS, GPU_BACKENDS
from densedisp_edge.runtime.profiling.latency import Workload
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.remote.latency_cache import LatencyCache
from densedisp_edge.runtime.system_info import SystemInfo
from densedisp_edge.search.candidates import Candidate
from densedisp_edge.search.config import DEFAULT_STUDY_NAME, REPORT_FILE, SearchConfig
from densedisp_edge.search.storage import Database, parse_postgres_url
from densedisp_edge.training.config import MAX_STEPS, ProgressCallback

logger = logging.getLogger(__name__)


def configure_for_device(config: SearchConfig, device: Device, system: SystemInfo) -> SearchConfig:
    """Return `config` with the kind, thread count, backend and GPU name of `device`, whose state is `system`.

    Raises:
        InputError: The requested backend does not run the networks of the space. "auto" selects the CPU instead.
    """
    is_cpu = config.backend == "cpu" or (config.backend == AUTO and not system.gpu)
    backend = "cpu" if is_cpu else device.resolve_backend(config.backend)
    if not config.space.supports_backend(backend):
        if config.backend != AUTO:
            raise InputError(
                f"The networks of --space {config.space_name} do not run on the {backend} backend. "
                f"Use --backend {' or '.join(filter(config.space.supports_backend, BACKENDS))}."
            )
        backend = "cpu"
    return replace(
        config,
        device_kind=system.device_type,
        thread_count=config.thread_count or get_default_thread_count(system.cores),
        backend=backend,
        gpu_name=system.gpu if backend in GPU_BACKENDS else "",
    )


def _log_workload(config: SearchConfig, device_name: str, system: SystemInfo) -> None:
    threads = f"{config.thread_count} thread{'' if config.thread_count == 1 else 's'}"
    logger.info(
        f"Timing on {device_name} ({config.device_kind}): {config.image_size[0]}x{config.image_size[1]}, "
        f"{config.max_disparity} disparities, "
        f"{f'{config.backend} on {config.gpu_name}' if config.gpu_name else threads}"
    )
    if system.gpu and not config.gpu_name and "backend" in config.inherited_fields:
        logger.info(f"Its GPU is idle: this study times the CPU. `dde doctor --device {device_name}` checks the GPU.")


def run_search(
    config: SearchConfig,
    device: Device,
    output_directory: Path,
    *,
    trial_count: int,
    patience: int | None = None,
    final_steps: int | None = None,
    data_paths: Sequence[Path] = (),
    storage_url: str | None = None,
    study_name: str = DEFAULT_STUDY_NAME,
    is_worker: bool = False,
    overwrite: bool = False,
    report_progress: ProgressCallback = lambda *_: None,
    report_candidates: Callable[[list[Candidate]], None] = lambda _: None,
) -> Candidate | None:
    """Start or resume a search, train its best trial, and write the model and the report.

    Args:
        config: The settings, from `SearchConfig.from_options`.
        device: The device on which latency is measured.
        output_directory: The directory for the results and, without `storage_url`, for the study in SQLite.
        trial_count: The total number of trials, including those of earlier runs and other workers.
        patience: Stop early after this many trials without a lower energy, or never if 0. None is the space's default.
        final_steps: The training steps of the best trial after the search. None is the space's default.
        data_paths: Directories of pairs with ground truth. Without any, all scenes are procedural.
        storage_url: The URL of a PostgreSQL database for the study.
        study_name: The name of the study in that database.
        is_worker: Whether to add trials only, and leave the final training and the results to another run.
        overwrite: Whether the model of a finished search may be replaced.
        report_progress: Called periodically during each training run.
        report_candidates: Called with all finished trials, at the start and after each trial.

    Returns:
        The best trial with the measurement of its saved model, or None if `is_worker`.

    Raises:
        InputError: An argument is invalid or conflicts with the stored study, or no candidate meets the budget.
        CandidateError: Candidates keep failing.
        SetupError: The device or the database cannot be used.
    """
    patience = config.space.default_patience if patience is None else patience
    final_steps = config.space.default_final_steps if final_steps is None else final_steps
    check_count(trial_count, "--trials", 1, MAX_TRIALS)
    check_count(patience, "--patience", 0, MAX_TRIALS)
    check_count(final_steps, "--final-steps", 1, MAX_STEPS)
    if not storage_url and study_name != DEFAULT_STUDY_NAME:
        raise InputError(f"--study {study_name} requires --storage. Without that, each --out is one study.")
    location = parse_postgres_url(storage_url) if storage_url else output_directory / STUDY_FILE
    if storage_url and (output_directory / STUDY_FILE).exists():
        raise InputError(f"{output_directory} holds a study in SQLite. Omit --storage, or choose another --out.")
    is_started = any((output_directory / name).exists() for name in (STUDY_FILE, SEARCH_FILE))
    if not is_worker and (not is_started or read_best_trial(output_directory)):
        check_overwrite([output_directory / GRAPH_FILE], overwrite)
    pairs, system = find_pairs(*data_paths), device.get_system_info()
    config = configure_for_device(config, device, system)

    # Importing torch takes seconds, so the arguments are checked first.
    from densedisp_edge.search import evaluator, results, study_store, trials

    store = study_store.StudyStore(Database(location), study_name, config, system, pairs)
    config = store.config
    latency_cache = LatencyCache(
        device, system, Workload(config.image_size, config.max_disparity, config.thread_count, config.backend)
    )
    runner = trials.TrialRunner(store, evaluator.CandidateEvaluator(config, pairs, latency_cache, report_progress))
    if not is_worker:
        results.check_results_directory(output_directory, store)
    _log_workload(config, device.name, system)
    if candidates := store.load_candidates():
        logger.info(f"Resuming after {len(candidates)} trials")
    try:
        report_candidates(candidates)
        for candidate in runner.run_trials(trial_count, patience):
            logger.info(candidate)
            report_candidates(store.load_candidates())
        if (finished_count := len(store.load_candidates())) < trial_count:
            logger.info(f"Stopping after {finished_count} trials: the last {patience} brought no improvement.")
        if is_worker:
            return None
        runner.retry_over_budget()
        results.write_results(output_directory, store, device.name)
        best_trial = runner.train_best_trial(output_directory, final_steps)
    except (DdeError, KeyboardInterrupt):
        with suppress(DdeError):
            if not is_worker and store.load_candidates():
                results.write_results(output_directory, store, device.name)
                logger.info(f"Report so far: {output_directory / REPORT_FILE}")
        raise
    results.write_results(output_directory, store, device.name, best_trial)
    return best_trial
