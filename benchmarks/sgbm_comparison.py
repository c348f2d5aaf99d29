"""Speed and error against SGBM: python benchmarks/sgbm_comparison.py DATA [--model M ...] [--plot FILE]

DATA holds kitti2015, kitti2012, eth3d and middeval3 (at quarter size). docs/benchmarks.md has the method.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from densedisp_edge import Stereo
from densedisp_edge.cli.evaluate import print_scores
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.evaluation.evaluator import MatcherFactory, ScoreAccumulator, evaluate_pairs
from densedisp_edge.evaluation.sgbm import SgbmMatcher, create_sgbm_call
from densedisp_edge.graph.model_lookup import list_shipped_models
from densedisp_edge.runtime.profiling.timing import time_calls

DATASET_DIRECTORIES = ("kitti2015", "kitti2012", "eth3d", "middeval3")
SHAPE, MAX_DISPARITY, THREADS = (375, 1242), 128, 2
ROUNDS_PER_PAIR = 5


def measure_speedup(data_directory: Path, model: str) -> float:
    stereo = Stereo(model, max_disparity=MAX_DISPARITY, backend="cpu", threads=THREADS)
    model_times, sgbm_times = [], []
    for scene in (pair.load() for pair in find_pairs(data_directory / DATASET_DIRECTORIES[0])):
        if scene.disparity.shape == SHAPE:
            views = scene.left, scene.right
            calls = {"model": partial(stereo, *views), "sgbm": create_sgbm_call(*views, MAX_DISPARITY, THREADS)}
            times = time_calls(calls, ROUNDS_PER_PAIR)
            model_times += times["model"]
            sgbm_times += times["sgbm"]
    model_ms, sgbm_ms = statistics.median(model_times), statistics.median(sgbm_times)
    print(f"Median of {len(model_times)} frames: {model} {model_ms:.1f} ms, SGBM {sgbm_ms:.1f} ms")
    print(f"Speed-up over SGBM: {sgbm_ms / model_ms:.2f}")
    return sgbm_ms / model_ms


def measure_error_ratio(data_directory: Path, name: str, create_matcher: MatcherFactory) -> float:
    scores = ScoreAccumulator()
    for outcome in evaluate_pairs(
        find_pairs(*(data_directory / directory for directory in DATASET_DIRECTORIES)),
        {"model": create_matcher, "sgbm": SgbmMatcher},
    ):
        scores.add(outcome)
    print_scores(scores, name)
    return scores.compute_error_ratio("model", "sgbm")


def plot_error_against_time(results: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure((6.4, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, (speed, error) in {**results, "OpenCV SGBM": (1, 1)}.items():
        axes.scatter(1 / speed, error, color="tab:blue" if name in results else "tab:red")
        axes.annotate(name, (1 / speed, error), (7, 4), textcoords="offset points")
    axes.set(xscale="log", xlim=(0.2, 5), ylim=(0, 1.15), xlabel="Time over SGBM's", ylabel="Error over SGBM's")
    axes.set_xticks((0.25, 0.5, 1, 2, 4), ("1/4", "1/2", "1", "2", "4"))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", nargs="+", default=list_shipped_models())
    parser.add_argument("--plot", type=Path, help="write a plot of error against time")
    options = parser.parse_args()
    results = {
        model: (
            measure_speedup(options.data, model),
            measure_error_ratio(options.data, model, partial(Stereo, model, backend="cpu")),
        )
        for model in options.model
    }
    if options.plot:
        plot_error_against_time(results, options.plot)
