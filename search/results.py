"""The files of a search beside its model: a directory for each trial, search.json, trials.csv and report.html."""

import json
import shlex
from contextlib import suppress
from pathlib import Path

from densedisp_edge.errors import InputError
from densedisp_edge.files import write_atomically, write_json
from densedisp_edge.genotype import serialize_genotype
from densedisp_edge.graph.model_lookup import GRAPH_FILE, SEARCH_FILE, read_best_trial
from densedisp_edge.report.search_report import find_pareto_front, render_csv, render_html
from densedisp_edge.runtime.remote.machine_lock import lock_machine_shared
from densedisp_edge.search.candidates import Candidate
from densedisp_edge.search.config import REPORT_FILE, SearchConfig
from densedisp_edge.search.study_store import StudyStore
from densedisp_edge.training import loop, weights

FORMAT_VERSION = 2  # of search.json
TABLE_FILE, GENOTYPE_FILE = "trials.csv", "genotype.json"


def _format_path_argument(path: Path) -> str:
    """Format `path` so that a command reads it as neither an option nor a shipped model's name."""
    return str(path) if path.is_absolute() else f"./{path}"


def _format_export_command(config: SearchConfig, model_directory: Path, file_name: str) -> str:
    workload = ["--size", "{}x{}".format(*config.image_size), "--max-disparity", str(config.max_disparity)]
    return shlex.join(["dde", "export", file_name, "--model", _format_path_argument(model_directory), *workload])


def check_results_directory(directory: Path, store: StudyStore) -> None:
    """Raise InputError if `directory` holds the results of another study, which would be mistaken for `store`'s."""
    identity = store.identity
    with suppress(OSError, AttributeError, ValueError):
        identity = json.loads((directory / SEARCH_FILE).read_bytes()).get("study")
    if identity != store.identity:
        raise InputError(f"{directory} holds another study's results. Choose another --out, or delete it.")


def _write_trial(directory: Path, store: StudyStore, candidate: Candidate) -> str:
    """Write the directory of one trial. Return the shell command that exports it, after training if necessary."""
    if not (directory / GRAPH_FILE).exists():
        write_atomically(directory / GENOTYPE_FILE, serialize_genotype(candidate.genotype).encode())
        if network := store.load_network(candidate):
            weights.write_model(network, weights.convert_to_model(network, store.config.max_disparity), directory)
    export_command = _format_export_command(store.config, directory, f"trial{candidate.number}.onnx")
    if (directory / GRAPH_FILE).exists():
        return export_command
    genotype, out = map(_format_path_argument, (directory / GENOTYPE_FILE, directory))
    return f"{shlex.join(['dde', 'train', '--genotype', genotype, '--out', out])} && {export_command}"


def write_results(directory: Path, store: StudyStore, device_name: str, best_trial: Candidate | None = None) -> None:
    """Write the results of a study. The keys of search.json must never change.

    Args:
        directory: The output directory of the search.
        store: The study.
        device_name: The device on which latency was measured.
        best_trial: The trial whose model has just been saved; the checkpoints of final trainings are then deleted.
            If it is None, search.json keeps the best trial whose model is already in `directory`, if any.
    """
    best = best_trial.to_dict() if best_trial else read_best_trial(directory)
    with lock_machine_shared():
        trials = [
            candidate.to_dict() | {"export": _write_trial(directory / f"trials/{candidate.number}", store, candidate)}
            for candidate in store.load_candidates()
        ]
        pareto_front = find_pareto_front(trials)
        summary = {
            "version": FORMAT_VERSION,
            "study": store.identity,
            "device": device_name,
            "settings": store.config.to_dict(),
            "pick": best and best | {"export": _format_export_command(store.config, directory, GRAPH_FILE)},
            "trials": [trial | {"pareto": trial["number"] in pareto_front} for trial in trials],
        }
        write_json(directory / SEARCH_FILE, summary)
        write_atomically(directory / TABLE_FILE, render_csv(summary).encode())
        write_atomically(directory / REPORT_FILE, render_html(summary, store.config.space.operation_unit).encode())
    for checkpoint_path in directory.glob(f"*-steps*-{loop.CHECKPOINT_FILE}") if best_trial else ():
        checkpoint_path.unlink(missing_ok=True)
