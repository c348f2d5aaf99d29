"""A linear latency model, fitted to a study's measurements. It only screens candidates; reports use measurements."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.optimize import nnls

from densedisp_edge.genotype import Genotype
from densedisp_edge.graph.cost import count_flops, list_convolutions, list_cost_volumes
from densedisp_edge.search.candidates import Candidate
from densedisp_edge.search.config import SearchConfig

CHANNEL_ALIGNMENT = 16  # vector units process this many channels at once, used or not
PRIOR_STRENGTH = 0.3  # relative to one measurement; the prior is that every feature takes an equal part of the latency
FEATURE_NAMES = (
    "dense",
    "padded",
    "depthwise",
    "activations",
    "layers",
    "correlation",
    "messages",
    "costs",
    "refinement",
    "pixels",
)


@lru_cache(4096)
def _compute_features(genotype: Genotype, config: SearchConfig) -> np.ndarray:
    """Return the amount of each kind of work in one frame, in the order of `FEATURE_NAMES`."""
    size, max_disparity = config.image_size, config.max_disparity
    flops, volumes = count_flops(genotype, size, max_disparity), list_cost_volumes(genotype, size, max_disparity)
    features = Counter(
        correlation=flops.correlation,
        messages=flops.message_passing,
        pixels=size[0] * size[1],
        costs=sum(width * height * label_count for width, height, label_count in volumes),
        refinement=volumes[0][0] * volumes[0][1] * config.space.count_refinement_taps(genotype),
    )
    for conv in list_convolutions(genotype, size):
        inputs, outputs = (count + -count % CHANNEL_ALIGNMENT for count in (conv.input_channels, conv.output_channels))
        features.update(layers=1, activations=outputs * conv.pixel_count)
        if conv.input_channels == 1:
            features["depthwise"] += conv._replace(output_channels=outputs).multiply_adds
        else:
            features["dense"] += conv.multiply_adds
            features["padded"] += conv._replace(input_channels=inputs, output_channels=outputs).multiply_adds
    return np.array([features[name] for name in FEATURE_NAMES], float)


class LatencyModel:
    """A weighted sum of work features, fitted to `candidates` by non-negative least squares on the relative error."""

    def __init__(self, config: SearchConfig, candidates: Sequence[Candidate]) -> None:
        self._config, self._coefficients = config, None
        samples = [(candidate.genotype, candidate.measurement) for candidate in candidates if candidate.measurement]
        if samples:
            design = np.array([_compute_features(genotype, config) / result.ranking_ms for genotype, result in samples])
            is_observed = design.mean(0) > 0
            scales = np.where(is_observed, design.mean(0), 1)
            matrix = np.vstack([design / scales, PRIOR_STRENGTH * np.eye(len(FEATURE_NAMES))])
            targets = np.concatenate([np.ones(len(samples)), PRIOR_STRENGTH * is_observed / is_observed.sum()])
            self._coefficients = nnls(matrix, targets)[0] / scales
            self._uncertainty_factor = 1 + float(np.std(design @ self._coefficients)) + 0.5 / len(samples)
            self._p95_factor = float(np.median([result.p95_ms / result.ranking_ms for _, result in samples]))

    def predict_median_ms(self, genotype: Genotype) -> float | None:
        """Return the predicted median latency, or None if there is no measurement yet."""
        if self._coefficients is None:
            return None
        return float(_compute_features(genotype, self._config) @ self._coefficients)

    def predict_budget_ratio(self, genotype: Genotype) -> float:
        """Return the predicted p95 latency divided by the budget, or 0 without a budget or a measurement."""
        budget_ms, median_ms = self._config.max_latency_ms, self.predict_median_ms(genotype)
        return median_ms * self._p95_factor / budget_ms if budget_ms and median_ms else 0

    def is_over_budget(self, genotype: Genotype) -> bool:
        """Return whether the prediction exceeds the budget by more than the model's uncertainty."""
        return (ratio := self.predict_budget_ratio(genotype)) > 1 and ratio > self._uncertainty_factor
