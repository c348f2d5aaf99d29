"""The settings of a search, and the energy that they define.

This module imports neither numpy nor torch, because `dde --help` reads its defaults.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_THREADS, check_count, check_max_disparity
from densedisp_edge.runtime.backends.registry import AUTO, check_backend_name
from densedisp_edge.search.candidates import Measurement
from densedisp_edge.search.spaces.base import SearchSpace
from densedisp_edge.search.spaces.registry import DEFAULT_SPACE, SPACES
from densedisp_edge.training.config import MAX_SEED, MAX_STEPS

SAMPLERS = ("annealing", "random", "tpe", "nsga2")  # the first is the default
DEFAULT_STUDY_NAME = "search"
REPORT_FILE = "report.html"
OVER_BUDGET_WEIGHT = 5.0
WEIGHT_FIELDS = ("error_weight", "latency_weight", "flops_weight")

# The key of each field in a study's settings and in search.json. A key never changes, whatever its field is called.
STORED_KEYS = {
    "error_weight": "error_weight",
    "latency_weight": "latency_weight",
    "flops_weight": "flops_weight",
    "trial_steps": "trial_steps",
    "image_size": "size",
    "max_disparity": "max_disparity",
    "max_latency_ms": "max_latency_ms",
    "seed": "seed",
    "space_name": "space",
    "sampler_name": "sampler",
    "scenario": "scenario",
    "has_median_filter": "median",
    "device_kind": "board",
    "thread_count": "threads",
    "backend": "backend",
    "gpu_name": "gpu",
    "tolerance_px": "tolerance_px",
    "validation_seed": "validation_seed",
}


@dataclass(frozen=True)
class SearchConfig:
    """The settings that must not change if a study's trials are to be comparable. Create it with `from_options`."""

    error_weight: float
    latency_weight: float
    flops_weight: float
    trial_steps: int
    image_size: tuple[int, int] = (640, 480)  # the width and height at which latency is measured
    max_disparity: int = 128
    max_latency_ms: float | None = None  # the budget for the p95 latency
    seed: int = 0
    space_name: str = DEFAULT_SPACE
    sampler_name: str = SAMPLERS[0]
    scenario: int | None = None
    has_median_filter: bool = False
    device_kind: str = ""  # `SystemInfo.device_type` of the device
    thread_count: int | None = None
    backend: str = AUTO
    gpu_name: str = ""  # empty unless the backend uses a GPU
    # The bad-pixel threshold on procedural scenes. At 2 px, stride 4 would score almost as well as stride 2.
    tolerance_px: float = 1.0
    validation_seed: int = 0  # independent of `seed`: some seeds give scenes so hard that all networks score alike
    inherited_fields: tuple[str, ...] = ()  # not stored: the fields that take a resumed study's values

    def __post_init__(self) -> None:
        if self.thread_count is not None:
            check_count(self.thread_count, "--threads", 1, MAX_THREADS)
        check_max_disparity(self.max_disparity)
        check_count(self.trial_steps, "--trial-steps", 1, MAX_STEPS)
        check_count(self.seed, "--seed", 0, MAX_SEED)
        check_backend_name(self.backend)
        if self.sampler_name not in SAMPLERS:
            raise InputError(f"--sampler must be one of {', '.join(SAMPLERS)}, got {self.sampler_name!r}.")
        for name in WEIGHT_FIELDS:
            if not 0 <= getattr(self, name) <= 1000:
                raise InputError(f"--{name.replace('_', '-')} must be from 0 to 1000, got {getattr(self, name)}.")
        if not any(getattr(self, name) for name in WEIGHT_FIELDS):
            raise InputError("--error-weight, --latency-weight and --flops-weight are all 0. Set one above 0.")

    @classmethod
    def from_options(cls, space_name: str = DEFAULT_SPACE, **options: Any) -> "SearchConfig":
        """Create the settings of a search.

        Args:
            space_name: A key of `SPACES`.
            **options: Other fields. One that is None or missing takes its default in that space. Unspecified energy
                weights, `thread_count` and `backend` take the study's values when a study is resumed.

        Raises:
            InputError: A value is invalid, or the space does not support it.
        """
        if space_name not in SPACES:
            raise InputError(f"--space must be one of {', '.join(SPACES)}, got {space_name!r}.")
        options = {name: value for name, value in options.items() if value is not None}
        space = SPACES[space_name](options.get("scenario"), options.get("has_median_filter", False))
        weights = space.get_default_weights(has_budget=bool(options.get("max_latency_ms")))
        defaults: dict[str, Any] = {
            **dict(zip(WEIGHT_FIELDS, weights, strict=True)),
            "trial_steps": space.default_trial_steps,
            "scenario": space.scenario,
            "inherited_fields": tuple(
                name for name in (*WEIGHT_FIELDS, "thread_count", "backend") if options.get(name, AUTO) == AUTO
            ),
        }
        return cls(space_name=space_name, **defaults | options)

    @property
    def space(self) -> SearchSpace:
        """The search space, with this search's options."""
        return SPACES[self.space_name](self.scenario, self.has_median_filter)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that studies and search.json store."""
        return {key: getattr(self, name) for name, key in STORED_KEYS.items()}

    def inherit_settings(self, stored: dict[str, Any]) -> "SearchConfig":
        """Return a copy with the validation settings and the `inherited_fields` of a study's `to_dict` result."""
        names = ("tolerance_px", "validation_seed", *self.inherited_fields)
        return replace(self, **{name: stored[STORED_KEYS[name]] for name in names})

    def compute_energy(self, measurement: Measurement) -> float:
        """Return the objective that the search minimizes. docs/search.md has the formulas."""
        energy = self.space.compute_energy(measurement, self.error_weight, self.flops_weight)
        log_excess = max(math.log(measurement.p95_ms / self.max_latency_ms), 0) if self.max_latency_ms else 0
        return energy + self.latency_weight * math.log(measurement.ranking_ms) + OVER_BUDGET_WEIGHT * log_excess
