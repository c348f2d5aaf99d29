"""The `edge` space: one choice for each named gene. The choices of a gene are ordered, so adjacent ones are similar."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, ClassVar

from densedisp_edge.genotype import EdgeGenotype, HourglassGenes, MrfGenes, decode_genes, encode_genes
from densedisp_edge.search.candidates import Measurement
from densedisp_edge.search.spaces.base import ChooseIndex, SearchSpace

Choice = bool | int | str
_WIDTHS = ("4", "4-8", "8", "8-16", "8-8-16", "8-8-16-32", "8-16-24-32", "16-16-24-32", "16-32-48-64")

# The names follow the genotype's stored keys. Studies store them and the index of each choice, so neither may change.
GENES: dict[str, tuple[Choice, ...]] = {
    "stride": (2, 4),
    "scales": (1, 2),
    "colour": (False, True),
    "features.widths": ("4", "8", "8-16", "16", "16-32", "24", "32"),
    "features.blocks": (0, 1, 2, 3),
    "features.separable": (False, True),
    "features.dilation": (1, 2),
    "features.entry_kernel": (3, 5),
    "features.exit_kernel": (1, 3),
    "channels": (4, 8, 16),
    "guide.widths": _WIDTHS,
    "guide.blocks": (0, 1, 2),
    "guide.separable": (False, True),
    "guide.entry_kernel": (1, 3),
    "mrf.schedule": ("isgmr", "trwp", "trwp/2"),
    "mrf.directions": (4, 8, 16),
    "mrf.iterations": (1, 2, 3),
    "head.widths": _WIDTHS,
    "head.blocks": (0, 1, 2),
    "head.separable": (False, True),
    "head.dilation": (1, 2, 4),
    "head.entry_kernel": (1, 3),
    "head.exit_kernel": (1, 3),
    "reaches": ("1", "3-1", "8-3-1", "16-6-2-1"),
}
PARAMETER_PREFIX = "edge."  # a study of format 1 has categorical parameters under the bare gene names


def _parse_integers(choice: Choice) -> tuple[int, ...]:
    return tuple(map(int, str(choice).split("-")))


def build_genotype(choices: Mapping[str, Any]) -> EdgeGenotype:
    """Return the genotype of `choices`, which maps names of `GENES` to values. A missing gene takes its default."""

    def select_group(group: str) -> dict[str, Any]:
        return {name.split(".")[1]: choice for name, choice in choices.items() if name.startswith(f"{group}.")}

    genes = {name: choices[name] for name in ("stride", "scales", "colour", "channels") if name in choices}
    for group in ("features", "guide", "head"):
        hourglass = select_group(group)
        if not hourglass["blocks"]:  # these genes then have no effect, and one network must have one genotype
            hourglass |= {"separable": False, "dilation": 1}
        genes[group] = decode_genes(HourglassGenes, hourglass | {"widths": _parse_integers(hourglass["widths"])})
    mrf = select_group("mrf")
    method, _, rho_divisor = mrf.pop("schedule").partition("/")
    genes["mrf"] = decode_genes(MrfGenes, mrf | {"method": method, "rho": 0.5 if rho_divisor else 1.0})
    return decode_genes(EdgeGenotype, genes | {"reaches": _parse_integers(choices["reaches"])})


def _get_choice(genotype: EdgeGenotype, name: str) -> Choice:
    if name == "mrf.schedule":
        return f"{genotype.mrf.method}/2" if genotype.mrf.is_reweighted else genotype.mrf.method
    value = reduce(getitem, name.split("."), encode_genes(genotype))
    return "-".join(map(str, value)) if isinstance(value, tuple) else value


class EdgeSpace(SearchSpace):
    """The networks of this project's pipeline: features, penalty network, MRF and refinement head."""

    default_trial_steps = 250
    default_final_steps = 1200
    root_step_factor = 4
    operation_unit = "FLOPs"
    initial_genotype = EdgeGenotype()
    # Fitted to 175 trials on procedural scenes.
    prior_effects: ClassVar = {
        "edge.stride": 0.28,
        "edge.features.widths": -0.005,
        "edge.features.exit_kernel": -0.02,
        "edge.channels": -0.015,
        "edge.guide.widths": -0.008,
        "edge.mrf.schedule": 0.03,
        "edge.head.widths": -0.03,
        "edge.head.entry_kernel": -0.03,
        "edge.head.exit_kernel": -0.04,
    }

    def encode(self, genotype: EdgeGenotype) -> dict[str, int]:
        """Return the choice index of each of `GENES`."""
        return {PARAMETER_PREFIX + name: choices.index(_get_choice(genotype, name)) for name, choices in GENES.items()}

    def decode(self, choose_index: ChooseIndex) -> EdgeGenotype:
        """Choose a value for each of `GENES`."""
        return build_genotype(
            {name: choices[choose_index(PARAMETER_PREFIX + name, len(choices))] for name, choices in GENES.items()}
        )

    def mutate(self, parent: EdgeGenotype, rng: Any) -> EdgeGenotype:
        """Move one or more genes to an adjacent choice."""
        indices = self.encode(parent)
        for _ in range(rng.geometric(0.5)):
            name = list(GENES)[rng.integers(len(GENES))]
            index = indices[PARAMETER_PREFIX + name]
            neighbors = [neighbor for neighbor in (index - 1, index + 1) if 0 <= neighbor < len(GENES[name])]
            indices[PARAMETER_PREFIX + name] = int(rng.choice(neighbors))
        return self.decode(lambda name, _: indices[name])

    def get_default_weights(self, has_budget: bool) -> tuple[float, float, float]:
        """Weight only the error within a budget. Without a budget, half the latency is worth 12% more error."""
        return (1.0, 0.0, 0.0) if has_budget else (1.0, 0.15, 0.015)

    def compute_energy(self, measurement: Measurement, error_weight: float, flops_weight: float) -> float:
        """Return the weighted logarithms of the error and of the GFLOP."""
        return error_weight * measurement.log_error + flops_weight * math.log(measurement.flops / 1e9)

    def compute_bad_percent(self, network: Any, validator: Any) -> float:
        """Return the percentage of bad pixels on whole scenes."""
        return validator.compute_bad_pixel_percent(network)

    def count_operations(self, genotype: EdgeGenotype, image_size: tuple[int, int], max_disparity: int) -> Counter[str]:
        """Return the FLOPs of correlation, of message passing and of each kind of convolution."""
        from densedisp_edge.graph.cost import count_flops, list_convolutions

        flops = count_flops(genotype, image_size, max_disparity)
        counts = Counter({"correlation": flops.correlation, "messages": flops.message_passing})
        for conv in list_convolutions(genotype, image_size):
            kind = "depthwise" if conv.input_channels == 1 else f"{conv.kernel_size}x{conv.kernel_size}"
            counts[kind] += 2 * conv.multiply_adds
        return counts

    def count_refinement_taps(self, genotype: EdgeGenotype) -> int:
        """Count the four upsampled pixels of a cell, and one for each mixing round."""
        return 4 + len(genotype.dilations)
