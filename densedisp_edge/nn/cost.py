"""The cost functions of `graph/cost.py` for callers that still pass a network."""

from typing import NamedTuple

from densedisp_edge.graph import cost
from densedisp_edge.graph.operators import Flops
from densedisp_edge.nn.network import Network
from densedisp_edge.nn.network import count_parameters as count_parameters


class Convolution(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    pixels: int

    @property
    def multiply_adds(self) -> int:
        return cost.Convolution(*self).multiply_adds


def convolutions(network: Network, size: tuple[int, int]) -> list[Convolution]:
    return [Convolution(*convolution) for convolution in cost.list_convolutions(network.genotype, size)]


def volumes(network: Network, size: tuple[int, int], max_disparity: int) -> list[tuple[int, int, int]]:
    return cost.list_cost_volumes(network.genotype, size, max_disparity)


def count_flops(network: Network, size: tuple[int, int], max_disparity: int) -> Flops:
    return cost.count_flops(network.genotype, size, max_disparity)
