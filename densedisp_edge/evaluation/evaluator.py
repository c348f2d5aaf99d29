"""Evaluation of stereo matchers on datasets, each dataset by its own protocol."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from densedisp_edge.data.datasets import Dataset, DatasetPair
from densedisp_edge.data.scene import Scene
from densedisp_edge.evaluation.metrics import Score, compute_covering_range, compute_score


class MatchResult(Protocol):
    """What evaluation reads from a matcher's result. `Result` and `SgbmResult` implement it."""

    @property
    def disparity(self) -> np.ndarray:
        """Dense float32 [H,W] disparity in pixels."""

    @property
    def valid(self) -> np.ndarray:
        """The bool [H,W] validity mask."""


Matcher = Callable[[np.ndarray, np.ndarray], MatchResult]  # takes the left and right uint8 BGR images
MatcherFactory = Callable[..., Matcher]  # takes max_disparity by keyword


@dataclass(frozen=True)
class PairEvaluation:
    """One pair with its loaded scene, and each method's result and score by the method's name."""

    pair: DatasetPair
    scene: Scene
    results: dict[str, MatchResult]
    scores: dict[str, Score]


def evaluate_pairs(
    pairs: Iterable[DatasetPair], methods: Mapping[str, MatcherFactory], max_disparity: int | None = None
) -> Iterator[PairEvaluation]:
    """Run and score every method on each of `pairs`, loading one pair at a time.

    Args:
        pairs: The pairs from `find_pairs`.
        methods: A factory for each method's name. It is called again whenever the disparity range changes.
        max_disparity: The disparity range. None selects the dataset's, or else one that covers the ground truth.
    """
    cached_factories = {name: lru_cache(1)(factory) for name, factory in methods.items()}
    for pair in pairs:
        scene = pair.load()
        default_range = pair.dataset.max_disparity or compute_covering_range(scene.disparity)
        disparity_range = default_range if max_disparity is None else max_disparity
        results = {
            name: get_matcher(max_disparity=disparity_range)(scene.left, scene.right)
            for name, get_matcher in cached_factories.items()
        }
        scores = {
            name: compute_score(result.disparity, result.valid, scene, pair.dataset.rule)
            for name, result in results.items()
        }
        yield PairEvaluation(pair, scene, results, scores)


def compute_mean_score(scores: Iterable[Score]) -> Score:
    """Return the unweighted mean of each metric."""
    return Score(*np.mean([astuple(score) for score in scores], axis=0).tolist())


class ScoreAccumulator:
    """Collects the scores of evaluated pairs, without retaining their images.

    Attributes:
        by_dataset: The scores by dataset, then pair, then method name.
        methods: The method names.
    """

    def __init__(self) -> None:
        self.by_dataset: dict[Dataset, dict[DatasetPair, dict[str, Score]]] = defaultdict(dict)
        self.methods: list[str] = []

    def add(self, evaluation: PairEvaluation) -> None:
        """Record the scores of `evaluation`."""
        self.by_dataset[evaluation.pair.dataset][evaluation.pair] = evaluation.scores
        self.methods = list(evaluation.scores)

    def compute_mean(self, dataset: Dataset, method: str) -> Score:
        """Return the mean score of `method` over the pairs of `dataset`."""
        return compute_mean_score(scores[method] for scores in self.by_dataset[dataset].values())

    def compute_error_ratio(self, method: str, baseline: str) -> float | None:
        """Return the geometric mean over the datasets of the `bad_percent` of `method` divided by that of `baseline`.

        The result is None if `baseline` was not evaluated, or has no bad pixel on some dataset.
        """
        if baseline not in self.methods:
            return None
        errors, baseline_errors = (
            np.array([self.compute_mean(dataset, name).bad_percent for dataset in self.by_dataset])
            for name in (method, baseline)
        )
        return float(np.prod(errors / baseline_errors) ** (1 / len(errors))) if baseline_errors.all() else None
