"""Reproduce DenseDisp's result: train a small `paper` network on KITTI 2015 pairs 1-24, and score it on pairs 25-30.

python benchmarks/paper.py KITTI2015 OUTPUT. Repeat the command to resume. docs/benchmarks.md has the method.
"""

import argparse
import statistics
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import timeit

import torch

from densedisp_edge import Stereo
from densedisp_edge.cli.progress import ProgressView
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.data.datasets import BadPixelRule, DatasetPair, find_pairs
from densedisp_edge.evaluation.evaluator import compute_mean_score
from densedisp_edge.evaluation.metrics import compute_score
from densedisp_edge.genotype import LayerGene, MrfGenes, PaperGenotype
from densedisp_edge.graph.cost import count_flops
from densedisp_edge.graph.model_lookup import GRAPH_FILE
from densedisp_edge.nn.network import Network, count_parameters
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.profiling.timing import time_calls
from densedisp_edge.search.spaces.paper import PaperSpace
from densedisp_edge.training import loop, weights
from densedisp_edge.training.config import TRAINING_RECIPES

GENOTYPE = PaperGenotype(tuple(LayerGene("valid", 5, filters) for filters in (64, *[32] * 7, 64)))
CONFIG = replace(TRAINING_RECIPES["paper"].defaults, steps=7000, batch_size=2, crop=(164, 68), max_disparity=96)
POST_PROCESSING: dict[str, dict] = {
    "argmax": {},
    "median": {"median": True},
    "TRWP": {"mrf": MrfGenes()},
    "TRWP and median": {"mrf": MrfGenes(), "median": True},
}
SIZE, MAX_DISPARITY = (1242, 375), 128
TRAINING_PAIRS, TEST_PAIRS = slice(24), slice(24, 30)


def load_or_train(pairs: list[DatasetPair], output_directory: Path) -> Network:
    """Return the network in `output_directory`, after training it on `pairs` if it does not exist."""
    if not (output_directory / GRAPH_FILE).exists():
        network, dataset = weights.create_network(GENOTYPE, CONFIG.seed), loop.create_dataset(GENOTYPE, CONFIG, pairs)
        output_directory.mkdir(parents=True, exist_ok=True)
        with closing(ProgressView()) as view:
            loop.train_network(
                network,
                CONFIG,
                dataset,
                torch.device("cpu"),
                view.show_training,
                output_directory / loop.CHECKPOINT_FILE,
            )
        weights.save_model(network, output_directory)
    return weights.load_network(output_directory)


def create_stereo(network: Network) -> Stereo:
    return Stereo(weights.convert_to_model(network), max_disparity=MAX_DISPARITY, backend="cpu")


def print_accuracy(networks: dict[str, Network], pairs: list[DatasetPair]) -> None:
    rows, scenes = [], [pair.load() for pair in pairs]
    for name, network in networks.items():
        stereo = create_stereo(network)
        results = ((stereo(scene.left, scene.right), scene) for scene in scenes)
        mean = compute_mean_score(
            compute_score(result.disparity, result.valid, scene, BadPixelRule(3)) for result, scene in results
        )
        percentages = 100 - mean.bad_percent, mean.valid_percent, mean.bad_percent_of_valid
        rows.append((name, *(f"{percent:.2f}%" for percent in percentages)))
    print_table(("Post-processing", "Within 3 px", "Valid", "Bad of valid"), rows, text_columns=1)


def print_cost(networks: dict[str, Network]) -> None:
    views, initial_network = (
        generate_check_pair(SIZE, MAX_DISPARITY),
        weights.create_network(PaperSpace().initial_genotype, 0),
    )
    times = time_calls({name: partial(create_stereo(network), *views) for name, network in networks.items()}, 3)
    # One frame of this network takes a minute, so a warm-up would make no difference.
    times["the initial genotype"] = [1000 * timeit(partial(create_stereo(initial_network), *views), number=1)]
    networks = networks | {"the initial genotype": initial_network}
    rows = [
        (
            name,
            f"{count_parameters(network):,}",
            f"{count_flops(network.genotype, SIZE, MAX_DISPARITY).total / 1e9:,.0f}",
            f"{statistics.median(times[name]) / 1000:.2f} s",
        )
        for name, network in networks.items()
    ]
    print_table(("Network", "Parameters", "GFLOP", "Frame"), rows, text_columns=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kitti2015", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--untimed", action="store_true", help="Stop after the accuracy.")
    options = parser.parse_args()
    pairs = find_pairs(options.kitti2015)
    state_dict = load_or_train(pairs[TRAINING_PAIRS], options.output_directory).state_dict()
    networks = {
        name: weights.restore_network(replace(GENOTYPE, **genes), state_dict, name)
        for name, genes in POST_PROCESSING.items()
    }
    print_accuracy(networks, pairs[TEST_PAIRS])
    if not options.untimed:
        print_cost(networks)


if __name__ == "__main__":
    main()
