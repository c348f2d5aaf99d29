"""The `paper` space: DenseDisp's list of layers, with its operations, mutations and energies."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from densedisp_edge.genotype import MAX_NODES, PATCH_SIZE, LayerGene, PaperGenotype
from densedisp_edge.limits import check_count
from densedisp_edge.runtime.backends.registry import BACKENDS
from densedisp_edge.search.candidates import Measurement
from densedisp_edge.search.spaces.base import ChooseIndex, SearchSpace

FILTER_COUNTS = (32, 64)
KERNEL_SIZES = (3, 5, 7, 9, 11)
OPERATIONS = (
    *(LayerGene(op, size, count) for op in ("same", "valid") for count in FILTER_COUNTS for size in KERNEL_SIZES),
    LayerGene("norm"),
)
IDENTITY = LayerGene("none")
# The initial genotype, and layers split from it, have larger valid kernels. That size is a separate parameter.
LARGE_KERNEL_SIZES = range(KERNEL_SIZES[-1] + 2, PATCH_SIZE + 1, 2)
# Studies store indices into this tuple, so its order must never change.
LAYER_CHOICES = (*OPERATIONS, IDENTITY, *(LayerGene("valid", PATCH_SIZE, count) for count in FILTER_COUNTS))
# The initial genotype has 11 layers, and only a split adds one.
MAX_SAMPLED_LAYERS = min(11 + (PATCH_SIZE - 1) // 2 - 1, MAX_NODES)

SCENARIO_ERROR_WEIGHTS = {1: 0.5, 2: 0.56, 3: 0.44, 4: 0.44}
SCENARIO_4_BONUS = 0.1  # subtracted from the energy if the error is below 50%
INITIAL_FLOPS = 18.7e6  # of the initial genotype, in the paper's unit: three for each convolution weight


class PaperSpace(SearchSpace):
    """DenseDisp's Siamese networks."""

    default_trial_steps = 5000
    default_final_steps = 40_000
    default_patience = 10
    operation_unit = "nodes"

    def __post_init__(self) -> None:
        self.scenario = 1 if self.scenario is None else self.scenario
        check_count(self.scenario, "--scenario", 1, len(SCENARIO_ERROR_WEIGHTS))

    @property
    def initial_genotype(self) -> PaperGenotype:
        """The paper's template: seven same 5x5 convolutions, three identities and one valid 37x37 convolution."""
        conv = LayerGene("same", 5, 64)
        return self._build_genotype([*[conv, conv, IDENTITY] * 3, conv, LayerGene("valid", PATCH_SIZE, 64)])

    def _build_genotype(self, layers: list[LayerGene]) -> PaperGenotype:
        """Apply the rule that a convolution in the first position has 64 filters."""
        first = replace(layers[0], filters=64) if layers[0].is_conv else layers[0]
        return PaperGenotype((first, *layers[1:]), self.has_median_filter)

    def encode(self, genotype: PaperGenotype) -> dict[str, int]:
        """Return the number of layers minus one, and each layer's index in `LAYER_CHOICES`."""
        indices = {"length": len(genotype.nodes) - 1}
        for position, layer in enumerate(genotype.nodes):
            is_large = layer.kernel in LARGE_KERNEL_SIZES
            indices[f"node{position}"] = LAYER_CHOICES.index(replace(layer, kernel=PATCH_SIZE) if is_large else layer)
            if is_large:
                indices[f"node{position}.kernel"] = LARGE_KERNEL_SIZES.index(layer.kernel)
        return indices

    def decode(self, choose_index: ChooseIndex) -> PaperGenotype:
        """Choose the layers. Valid kernels are clipped or appended so that they reduce a patch to exactly 1x1."""
        layers, remaining_trim = [], PATCH_SIZE - 1
        for position in range(1 + choose_index("length", MAX_SAMPLED_LAYERS)):
            layer = LAYER_CHOICES[choose_index(f"node{position}", len(LAYER_CHOICES))]
            if layer.kernel in LARGE_KERNEL_SIZES:
                size_index = choose_index(f"node{position}.kernel", len(LARGE_KERNEL_SIZES))
                layer = replace(layer, kernel=LARGE_KERNEL_SIZES[size_index])
            if layer.size_reduction > remaining_trim:
                layer = replace(layer, kernel=remaining_trim + 1) if remaining_trim else IDENTITY
            layers.append(layer)
            remaining_trim -= layer.size_reduction
        while remaining_trim:
            layers.append(LayerGene("valid", min(remaining_trim + 1, KERNEL_SIZES[-1]), FILTER_COUNTS[0]))
            remaining_trim -= layers[-1].size_reduction
        return self._build_genotype(layers)

    def mutate(self, parent: PaperGenotype, rng: Any) -> PaperGenotype:
        """Split a valid convolution in two, replace a layer that preserves the size, or swap two layers."""
        layers = list(parent.nodes)
        splittable = [index for index, layer in enumerate(layers) if layer.size_reduction > 2]
        replaceable = [index for index, layer in enumerate(layers) if not layer.size_reduction]
        split, replacement, swap = (0.2, 0.448, 0.352) if splittable else (0, 0.5, 0.5)  # the paper's probabilities
        weights = split, replacement if replaceable else 0, swap if len(layers) > 1 else 0
        mutation = rng.choice(["split", "replace", "swap"], p=[weight / sum(weights) for weight in weights])
        if mutation == "split":
            index = rng.choice(splittable)
            original = layers[index]
            layers[index] = replace(original, kernel=int(rng.choice(range(3, original.kernel, 2))))
            layers.append(
                LayerGene("valid", original.kernel - layers[index].size_reduction, int(rng.choice(FILTER_COUNTS)))
            )
        elif mutation == "replace":
            del layers[rng.choice(replaceable)]
            size_preserving = [layer for layer in OPERATIONS if not layer.size_reduction]
            layers.append(size_preserving[rng.integers(len(size_preserving))])
        else:
            first, second = rng.choice(len(layers), 2, replace=False)
            layers[first], layers[second] = layers[second], layers[first]
        return self._build_genotype(layers)

    def get_default_weights(self, has_budget: bool) -> tuple[float, float, float]:
        """Return the weights of the scenario, which ignore latency."""
        error_weight = SCENARIO_ERROR_WEIGHTS[self.scenario or 1]
        return error_weight, 0.0, round(1 - error_weight, 2)

    def compute_energy(self, measurement: Measurement, error_weight: float, flops_weight: float) -> float:
        """Return the paper's energy, which is linear in the error and in the number of convolution weights."""
        bonus = SCENARIO_4_BONUS if self.scenario == 4 and measurement.error_percent < 50 else 0
        relative_flops = 3 * (measurement.filter_weight_count or 0) / INITIAL_FLOPS
        return error_weight * measurement.error_percent / 100 + flops_weight * relative_flops - bonus

    def compute_bad_percent(self, network: Any, validator: Any) -> float:
        """Return the percentage of mismatched patches."""
        return validator.compute_bad_patch_percent(network)

    def count_operations(
        self, genotype: PaperGenotype, image_size: tuple[int, int], max_disparity: int
    ) -> Counter[str]:
        """Return the number of layers of each operation and filter count."""
        return Counter(f"{layer.op} {layer.filters or ''}".strip() for layer in genotype.nodes)

    def pair_modules(self, child: Any, parent: Any) -> Iterator[tuple[Any, Any]]:
        """Pair layers by their genes, as mutations move them: first equal layers, then layers of the same operation."""
        child, parent = child.features, parent.features
        yield child.layers[-1], parent.layers[-1]  # the final batch norm
        unpaired, available = dict(enumerate(child.genes[:-1])), dict(enumerate(parent.genes[:-1]))
        for get_key in (lambda layer: layer, lambda layer: layer.op):
            for child_index, layer in list(unpaired.items()):
                parent_index = next((index for index in available if get_key(available[index]) == get_key(layer)), None)
                if parent_index is not None:
                    del unpaired[child_index], available[parent_index]
                    yield child.layers[child_index], parent.layers[parent_index]

    def supports_backend(self, name: str) -> bool:
        """Return whether the backend implements the paper's operators."""
        return BACKENDS[name].supports_paper_networks
