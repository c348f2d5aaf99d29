"""Check whether a trial's short training ranks candidates as longer training does.

    python benchmarks/trial_ranking.py SEARCH [--steps N] [--models N]

SEARCH is the output directory of a search without --data. Repeat the command to resume.
"""

import argparse
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from densedisp_edge.cli.progress import ProgressView
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.graph.model_lookup import SEARCH_FILE
from densedisp_edge.search.spaces.registry import SPACES
from densedisp_edge.search.validation import Validator
from densedisp_edge.training import loop, weights
from densedisp_edge.training.config import TRAINING_RECIPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("search", type=Path)
    parser.add_argument("--models", type=int, default=10, help="The number of trials, evenly spaced over the search.")
    parser.add_argument("--steps", type=int, default=1500, help="Training steps after those of the trial.")
    options = parser.parse_args()
    summary = json.loads((options.search / SEARCH_FILE).read_bytes())
    settings = summary["settings"]
    trained = [trial for trial in summary["trials"] if trial.get("bad_percent") is not None]
    indices = np.unique(np.linspace(0, len(trained) - 1, options.models).round().astype(int))
    space, validator = SPACES[settings["space"]](), Validator([], settings["validation_seed"], settings["tolerance_px"])
    config = replace(TRAINING_RECIPES[settings["space"]].defaults, steps=options.steps)
    bad_percents = {}
    for trial in (trained[index] for index in indices):
        directory = options.search / "trials" / str(trial["number"])
        network = weights.load_network(directory)
        dataset = loop.create_dataset(network.genotype, config, [])
        checkpoint_path = directory / f"longer{config.steps}-{loop.CHECKPOINT_FILE}"
        with closing(ProgressView()) as view:
            loop.train_network(
                network, config, dataset, loop.select_torch_device("auto"), view.show_training, checkpoint_path
            )
        bad_percents[trial["number"]] = trial["bad_percent"], space.compute_bad_percent(network, validator)
    rows = [(str(number), f"{before:.2f}%", f"{after:.2f}%") for number, (before, after) in bad_percents.items()]
    print_table(("Trial", "After the trial", "After longer training"), rows, text_columns=1)
    correlation, p_value = spearmanr(*zip(*bad_percents.values(), strict=True))
    print(f"Spearman's rank correlation: {correlation:.2f} (p = {p_value:.2g})")


if __name__ == "__main__":
    main()
