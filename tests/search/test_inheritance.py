from dataclasses import replace

import numpy as np
import pytest
import torch

from densedisp_edge.genotype import EdgeGenotype, HourglassGenes, LayerGene, PaperGenotype
from densedisp_edge.search.inheritance import inherit_weights
from densedisp_edge.search.spaces.edge import EdgeSpace
from densedisp_edge.search.spaces.paper import PaperSpace
from densedisp_edge.training.weights import create_network


@pytest.mark.parametrize(
    "change",
    [
        {"color": True},
        {"scales": 2},
        {"features": HourglassGenes((16,), 1, True, 5, 3)},
        {"head": HourglassGenes((8, 16, 24, 32), 1, False, 3, 3)},
    ],
    ids=str,
)
def test_larger_child_starts_with_parent_output(scene, change):
    parent, child = create_network(EdgeGenotype(), 1), create_network(replace(EdgeGenotype(), **change), 2)
    views = [torch.from_numpy(view).permute(2, 0, 1)[None].float() for view in (scene.left, scene.right)]

    @torch.no_grad()
    def compute_agreement():
        return ((child(*views, 16)[0] - parent(*views, 16)[0]).abs() < 0.01).float().mean()

    assert compute_agreement() < 0.5
    inherit_weights(EdgeSpace().pair_modules(child, parent))
    assert compute_agreement() > 0.99


def test_any_edge_network_inherits_from_any_other():
    rng = np.random.default_rng(0)
    networks = [
        create_network(EdgeSpace().decode(lambda _, count: int(rng.integers(count))), seed) for seed in range(30)
    ]
    for parent, child in zip(networks[::2], networks[1::2], strict=True):
        inherit_weights(EdgeSpace().pair_modules(child, parent))
        assert child.head.exit.weight.isfinite().all()
        assert torch.equal(child.head.side.get_filters()[:4, :4], parent.head.side.get_filters()[:4, :4])


def test_paper_layer_keeps_weights_when_moved_or_split():
    same, valid = LayerGene("same", 3, 32), LayerGene("valid", 37, 32)
    parent = create_network(PaperGenotype((LayerGene("same", 5, 32), same, valid)), 1)
    child = create_network(
        PaperGenotype((LayerGene("same", 5, 32), LayerGene("valid", 35, 32), same, LayerGene("valid", 3, 32))), 2
    )
    inherit_weights(PaperSpace().pair_modules(child, parent))
    parent_layers, child_layers = parent.features.layers, child.features.layers
    assert torch.equal(child_layers[2].conv.weight, parent_layers[1].conv.weight)
    assert torch.equal(child_layers[1].conv.weight, parent_layers[2].conv.weight[..., 1:-1, 1:-1])
