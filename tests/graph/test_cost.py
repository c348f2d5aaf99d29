"""The convolutions that graph/cost.py lists must be those of the torch network and of the exported graph."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from densedisp_edge.genotype import EdgeGenotype, HourglassGenes, LayerGene, MrfGenes, PaperGenotype
from densedisp_edge.graph.cost import count_flops, list_convolutions, list_cost_volumes
from densedisp_edge.graph.model_lookup import list_shipped_models, load_model
from densedisp_edge.graph.shape_inference import ConvolutionSegment, GraphPlan
from densedisp_edge.nn.network import build_network

DEEP_GENOTYPE = EdgeGenotype(features=HourglassGenes((6, 10), 2, True, 5, 3), head=HourglassGenes((4, 8, 12, 16), 2))
PAPER_GENOTYPE = PaperGenotype(
    (
        LayerGene("norm"),
        LayerGene("valid", 31, 64),
        LayerGene("none"),
        LayerGene("same", 3, 32),
        LayerGene("valid", 7, 32),
    )
)


@pytest.mark.parametrize("genotype", [EdgeGenotype(), DEEP_GENOTYPE, EdgeGenotype(stride=4, scales=2)], ids=str)
def test_count_flops_matches_torch_for_edge_convolutions(genotype):
    network = build_network(genotype)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(*torch.rand(2, 1, 3, 37, 70) * 255, 32)
    assert count_flops(genotype, (70, 37), 64).convolution == counter.get_total_flops()


def test_count_flops_matches_torch_for_paper_convolutions():
    with torch.device("meta"):
        network = build_network(PAPER_GENOTYPE).eval()
        with FlopCounterMode(display=False) as counter:
            network.features(network.standardize(torch.zeros(2, 3, 20, 30)))
    flops = count_flops(PAPER_GENOTYPE, (30, 20), 64)
    assert flops == (counter.get_total_flops(), 2 * 32 * 30 * 20 * 64, 0)


@pytest.mark.parametrize("name", list_shipped_models())
def test_list_convolutions_matches_exported_graph(name):
    model = load_model(name)
    segments = [part for part in GraphPlan(model, (37, 70, 3), 16).parts if isinstance(part, ConvolutionSegment)]
    expected = [
        (layer.filters.shape[1], layer.shape[0], layer.filters.shape[2], math.prod(layer.shape[1:]))
        for segment in segments
        for layer in segment.layers
        if layer.filters.size
    ]
    assert sorted(list_convolutions(model.genotype, (70, 37))) == sorted(expected)


def test_count_flops_matches_closed_form_for_matching():
    """A 16x16 image with 10 disparities has an 8x8 grid with 5 labels."""
    flops = count_flops(EdgeGenotype(channels=3, mrf=MrfGenes("isgmr", 2)), (16, 16), 10)
    assert flops.correlation == 2 * 64 * 5 * 3
    assert flops.message_passing == 2 * 4 * (8 * 7) * 5 * 8
    assert flops.total == flops.convolution + flops.correlation + flops.message_passing
    diagonal_flops = count_flops(EdgeGenotype(mrf=MrfGenes(directions=8)), (16, 16), 10)
    assert diagonal_flops.message_passing == 4 * (8 * 7 + 7 * 7) * 5 * 8


def test_count_flops_includes_each_scale():
    genotype = EdgeGenotype(scales=2)
    assert list_cost_volumes(genotype, (30, 16), 10) == [(16, 8, 5), (8, 4, 3)]
    assert count_flops(genotype, (30, 16), 10).correlation == 2 * 8 * (16 * 8 * 5 + 8 * 4 * 3)
