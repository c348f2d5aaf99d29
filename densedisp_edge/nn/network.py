"""Building the torch network of a genotype from either search space."""

from densedisp_edge.genotype import EdgeGenotype, Genotype, PaperGenotype
from densedisp_edge.nn.edge import EdgeNetwork
from densedisp_edge.nn.paper import PaperNetwork

Network = EdgeNetwork | PaperNetwork
_NETWORK_BY_SPACE: dict[str, type] = {EdgeGenotype.space: EdgeNetwork, PaperGenotype.space: PaperNetwork}


def build_network(genotype: Genotype) -> Network:
    """Build the network of `genotype`, with weights from torch's global random generator.

    Calling it with `(left, right, label_count)` returns the disparity, the confidence and the beliefs of each scale.
    """
    return _NETWORK_BY_SPACE[genotype.space](genotype)


def count_parameters(network: Network) -> int:
    """Return the number of trainable scalars in `network`."""
    return sum(parameter.numel() for parameter in network.parameters())
