import pytest
import torch

from densedisp_edge.genotype import EdgeGenotype, HourglassGenes, LayerGene, MrfGenes, PaperGenotype
from densedisp_edge.nn.hourglass import Conv
from densedisp_edge.nn.network import build_network, count_parameters
from densedisp_edge.search.spaces.paper import PaperSpace

MINIMAL_HOURGLASS = HourglassGenes((2,))


def test_count_parameters_matches_closed_form():
    genotype = EdgeGenotype(False, MINIMAL_HOURGLASS, 3, MINIMAL_HOURGLASS, MrfGenes(), MINIMAL_HOURGLASS, (1,))
    features = (4 + 1) * 2 + (2 + 1) * 3
    penalty_network = (2 + 1) * 2 + (2 + 1) * 6
    head = (8 + 1) * 2 + 3 * 2 + 3 * 14
    assert count_parameters(build_network(genotype)) == features + penalty_network + head


def test_paper_baseline_has_published_weight_count():
    with torch.device("meta"):
        network = build_network(PaperSpace().initial_genotype)
    assert sum(weight.numel() for weight in network.parameters() if weight.ndim == 4) == 6_226_624


def test_edge_state_dict_uses_stored_names_in_order():
    network = build_network(EdgeGenotype(features=HourglassGenes((2, 4), 1, True), head=MINIMAL_HOURGLASS, scales=2))
    expected_layers = (
        "features.entry features.down.0 features.blocks.0.0 features.blocks.0.1 features.up.0 features.merge.0 "
        "features.exit guide.entry guide.side guide.exit head.entry head.side head.exit "
        "preview.features preview.penalties"
    )
    expected_keys = [f"{layer}.{suffix}" for layer in expected_layers.split() for suffix in ("weight", "bias")]
    assert list(network.state_dict()) == expected_keys
    assert network.penalty_network.auxiliary is network.get_submodule("guide.side")


def test_paper_state_dict_uses_stored_names():
    keys = list(build_network(PaperGenotype((LayerGene("valid", 37, 32),))).state_dict())
    assert keys[:2] == ["features.layers.0.conv.weight", "features.layers.0.norm.weight"]


def test_stored_module_rejects_weights_without_stored_name():
    network = build_network(EdgeGenotype())
    network.activation = torch.nn.ReLU()
    with pytest.raises(AttributeError, match=r"'decoder' holds weights.*STORED_NAMES"):
        network.decoder = Conv(1, 1, 1)
