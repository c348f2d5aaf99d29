"""Ablation of the MRF: python benchmarks/ablation.py DATA [--steps N] [--method M ...]

Trains the architecture of `fast` from scratch for each method, on the same procedural scenes, and scores it as
sgbm_comparison.py does. All methods run in torch, because the runtime has neither SGM nor a Match without messages.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sgbm_comparison import measure_error_ratio

from densedisp_edge.genotype import MrfGenes, compute_label_count
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.nn.match import Match
from densedisp_edge.nn.network import Network
from densedisp_edge.runtime.result import Result
from densedisp_edge.training import loop, weights
from densedisp_edge.training.config import TrainingConfig


class NoMessages(Match):
    def compute_beliefs(self, costs: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
        return costs


class Sgm(Match):
    """One iteration of ISGMR, but each direction counts the pixel's own cost."""

    def compute_beliefs(self, costs: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
        return super().compute_beliefs(costs, penalties) + (self.genes.directions - 1) * costs


METHODS = {
    "none": NoMessages(MrfGenes()),
    "sgm": Sgm(MrfGenes("isgmr")),
    "isgmr": Match(MrfGenes("isgmr")),
    "trwp": Match(MrfGenes("trwp")),
}


def train_network(match: Match, steps: int) -> Network:
    network = weights.create_network(replace(load_model("fast").genotype, mrf=match.genes), 0)
    network.match = match
    config = TrainingConfig(steps=steps, crop=(224, 96), learning_rate=0.01)
    loop.train_network(
        network, config, loop.create_dataset(network.genotype, config, []), torch.device("cpu"), lambda *_: None
    )
    return network.eval()


@torch.no_grad()
def match_in_torch(network: Network, left: np.ndarray, right: np.ndarray, *, max_disparity: int) -> Result:
    views = (torch.from_numpy(view).permute(2, 0, 1)[None].float() for view in (left, right))
    disparity, confidence, _ = network(*views, compute_label_count(max_disparity))
    return Result(disparity[0].numpy(), confidence[0].numpy(), left)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--method", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    for name in options.method:
        measure_error_ratio(
            options.data, name, partial(partial, match_in_torch, train_network(METHODS[name], options.steps))
        )
