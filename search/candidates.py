"""The result of one trial, and its stored form in a study and in search.json."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from densedisp_edge.genotype import Genotype, serialize_genotype

ERROR_OFFSET_PERCENT = 0.1  # keeps the logarithm of a zero error finite


@dataclass(frozen=True)
class Measurement:
    """The validation error, latency and size of one network."""

    bad_percent: float | None  # None if the network exceeded the latency budget, and so was not trained
    median_ms: float
    p95_ms: float
    flops: int
    parameter_count: int
    # A study of format 1 stores none of the following fields.
    filter_weight_count: int | None = None  # the weights of the convolutions, without biases and batch norms
    operation_mix: dict[str, float] = field(default_factory=dict)  # fractions that sum to 1
    predicted_ms: float | None = None  # the latency model's estimate of `median_ms`, made before the measurement
    timing: dict[str, Any] = field(default_factory=dict)  # `Latency.to_dict()` without `median_ms` and `p95_ms`
    normalized_ms: float | None = None  # see `normalize_latency`

    def __str__(self) -> str:
        error = "over the budget" if self.bad_percent is None else f"{self.bad_percent:.2f}% bad"
        stability = ", unstable" if self.timing.get("is_stable") is False and self.bad_percent is not None else ""
        return (
            f"{error}, {self.median_ms:.1f} ms (p95 {self.p95_ms:.1f}{stability}), "
            f"{self.flops / 1e9:.2f} GFLOP, {self.parameter_count:,} weights"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that studies and search.json store. The keys must never change."""
        return {
            "bad_percent": self.bad_percent,
            "median_ms": self.median_ms,
            "p95_ms": self.p95_ms,
            "flops": self.flops,
            "parameters": self.parameter_count,
            "filter_weights": self.filter_weight_count,
            "operations": self.operation_mix,
            "predicted_ms": self.predicted_ms,
            "timing": self.timing,
            "steady_ms": self.normalized_ms,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Measurement":
        """Parse the result of `to_dict`, from any release."""
        return cls(
            bad_percent=stored["bad_percent"],
            median_ms=stored["median_ms"],
            p95_ms=stored["p95_ms"],
            flops=stored["flops"],
            parameter_count=stored["parameters"],
            filter_weight_count=stored.get("filter_weights"),
            operation_mix=stored.get("operations", {}),
            predicted_ms=stored.get("predicted_ms"),
            timing=stored.get("timing", {}),
            normalized_ms=stored.get("steady_ms"),
        )

    @property
    def error_percent(self) -> float:
        """The percentage of bad pixels, which is 100 for a network that was not trained."""
        return 100.0 if self.bad_percent is None else self.bad_percent

    @property
    def log_error(self) -> float:
        """The natural logarithm of `error_percent + ERROR_OFFSET_PERCENT`."""
        return math.log(self.error_percent + ERROR_OFFSET_PERCENT)

    @property
    def ranking_ms(self) -> float:
        """The latency by which candidates are compared: the normalized median if there is one, else the median."""
        return self.normalized_ms or self.median_ms

    def normalize_latency(self, earlier: Iterable["Candidate"]) -> "Measurement":
        """Return a copy whose `normalized_ms` is the median at the device speed of the study's first measurement.

        Heat and other load change a device's speed during a search, but not a network's latency relative to the
        reference model. Only measurements of the same package version share a reference model.
        """
        if not self.timing.get("relative"):
            return self
        first = next(
            other
            for other in (*(candidate.measurement for candidate in earlier), self)
            if other and other.timing.get("relative") and other.timing["version"] == self.timing["version"]
        )
        return replace(self, normalized_ms=first.median_ms * self.timing["relative"] / first.timing["relative"])

    def meets_budget(self, budget_ms: float | None) -> bool:
        """Return whether the p95 latency is at most `budget_ms`, or True if there is no budget."""
        return budget_ms is None or self.p95_ms <= budget_ms


@dataclass(frozen=True)
class Candidate:
    """A finished trial. It has either a `measurement` or an `error_message`."""

    number: int  # from 1, in the order of completion; this is the number that users see
    optuna_number: int  # also counts pruned and interrupted trials
    genotype: Genotype
    measurement: Measurement | None
    energy: float  # the objective that the search minimizes; infinite for a failed trial
    parent_number: int | None = None  # the trial whose weights it inherited
    error_message: str | None = None

    def __str__(self) -> str:
        return f"Trial {self.number}: {self.measurement or self.error_message}\n  {self.genotype}"

    @property
    def is_trained(self) -> bool:
        """Whether the trial met the latency budget and completed its training."""
        return self.measurement is not None and self.measurement.bad_percent is not None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that search.json stores. The keys must never change."""
        return {
            "number": self.number,
            **(
                {"energy": self.energy, **self.measurement.to_dict()}
                if self.measurement
                else {"fault": self.error_message}
            ),
            "parent": self.parent_number,
            "architecture": str(self.genotype),
            "genotype": json.loads(serialize_genotype(self.genotype)),
        }
