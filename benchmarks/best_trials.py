"""Compare the results of searches.py: python benchmarks/best_trials.py SEARCHES DATA

DATA holds the four evaluation sets. docs/benchmarks.md describes the method.
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from pathlib import Path

from sgbm_comparison import DATASET_DIRECTORIES

from densedisp_edge import Stereo
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.evaluation.evaluator import ScoreAccumulator, evaluate_pairs
from densedisp_edge.evaluation.sgbm import SgbmMatcher
from densedisp_edge.graph.model_lookup import GRAPH_FILE, SEARCH_FILE
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.profiling.timing import time_calls
from densedisp_edge.search.candidates import Measurement
from densedisp_edge.search.config import SearchConfig

CONFIG = SearchConfig.from_options()
ROUND_COUNT = 30


def measure_interleaved(models: Iterable[Path]) -> dict[Path, float]:
    """Return the median latency of each model in milliseconds. The models alternate, so they see the same load."""
    views = generate_check_pair(CONFIG.image_size, CONFIG.max_disparity)
    calls = {
        model: partial(Stereo(model, max_disparity=CONFIG.max_disparity, backend="cpu"), *views) for model in models
    }
    return {model: statistics.median(times) for model, times in time_calls(calls, ROUND_COUNT).items()}


def print_best_trials(summaries: dict[Path, dict], data_directory: Path) -> None:
    """Print the error, latency and energy of each search's final model."""
    scores, rows = ScoreAccumulator(), []
    methods = {directory.name: partial(Stereo, directory) for directory in summaries} | {"sgbm": SgbmMatcher}
    for outcome in evaluate_pairs(find_pairs(*(data_directory / name for name in DATASET_DIRECTORIES)), methods):
        scores.add(outcome)
    for directory, median_ms in measure_interleaved(summaries).items():
        best = summaries[directory]["pick"]
        measurement = Measurement(best["bad_percent"], median_ms, median_ms, best["flops"], best["parameters"])
        rows.append(
            (
                directory.name,
                str(len(summaries[directory]["trials"])),
                f"{measurement.error_percent:.2f}%",
                f"{median_ms:.1f} ms",
                f"{measurement.flops / 1e9:.2f}",
                f"{CONFIG.compute_energy(measurement):.3f}",
                f"{scores.compute_error_ratio(directory.name, 'sgbm'):.3f}",
            )
        )
    print_table(("Search", "Trials", "Bad", "Median", "GFLOP", "Energy", "Error ratio"), rows, text_columns=1)


def list_trained_trials(summaries: dict[Path, dict], directories: Iterable[Path]) -> list[dict]:
    """Return the trained trials of those searches, each with its "model" directory and its relative "latency"."""
    return [
        trial | {"model": directory / f"trials/{trial['number']}", "latency": trial["timing"]["relative"] or math.inf}
        for directory in directories
        for trial in summaries[directory]["trials"]
        if trial.get("bad_percent") is not None
    ]


def format_speedup(baseline_trials: list[dict], baseline_key: str, latency_trials: list[dict]) -> str:
    """Return how much faster a trial chosen by latency is than one chosen by `baseline_key`, at equal error.

    At each error that both lists reach, the cheapest trial of each by its own measure is timed again.
    """

    def find_cheapest(trials: list[dict], key: str, max_bad_percent: float) -> Path:
        return min((trial for trial in trials if trial["bad_percent"] <= max_bad_percent), key=itemgetter(key))["model"]

    min_error = max(min(trial["bad_percent"] for trial in trials) for trials in (baseline_trials, latency_trials))
    errors = {max(trial["bad_percent"], min_error) for trial in baseline_trials + latency_trials}
    model_pairs = {
        (find_cheapest(baseline_trials, baseline_key, error), find_cheapest(latency_trials, "latency", error))
        for error in errors
    }
    median_ms = measure_interleaved({model for pair in model_pairs for model in pair})
    speedups = sorted(median_ms[baseline] / median_ms[by_latency] for baseline, by_latency in model_pairs)
    return f"{statistics.geometric_mean(speedups):.2f} ({speedups[0]:.2f} to {speedups[-1]:.2f})"


def print_speedups(summaries: dict[Path, dict]) -> None:
    """Print, for each seed, the speed-up of choosing by latency over choosing by FLOPs or by weight count."""
    rows = []
    for flops_directory in (directory for directory in summaries if directory.name.startswith("flops-")):
        seed = flops_directory.name.removeprefix("flops-")
        by_flops = list_trained_trials(summaries, [flops_directory])
        by_latency = list_trained_trials(summaries, [flops_directory.with_name(f"annealing-{seed}")])
        pool = list_trained_trials(summaries, (other for other in summaries if other.name.endswith(f"-{seed}")))
        comparisons = (by_flops, "flops", by_latency), (pool, "flops", pool), (pool, "filter_weights", pool)
        rows.append((seed, *(format_speedup(*comparison) for comparison in comparisons)))
    print_table(("Seed", "Search against search", "One pool, by FLOPs", "One pool, by weights"), rows, text_columns=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", type=Path)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    directories = sorted(graph_path.parent for graph_path in options.searches.glob(f"*/{GRAPH_FILE}"))
    summaries = {directory: json.loads((directory / SEARCH_FILE).read_bytes()) for directory in directories}
    print_best_trials(summaries, options.data)
    print_speedups(summaries)


if __name__ == "__main__":
    main()
