"""The `SearchSpace` interface: everything in a search that depends on the kind of network.

`dde --help` reads the defaults of every space, so a space's module imports numpy and torch only inside its methods.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from densedisp_edge.errors import InputError
from densedisp_edge.genotype import Genotype
from densedisp_edge.search.candidates import Measurement

if TYPE_CHECKING:
    from numpy.random import Generator

    from densedisp_edge.search.validation import Validator

ChooseIndex = Callable[[str, int], int]  # maps a parameter's name and its number of choices to the index of one choice


@dataclass
class SearchSpace(ABC):
    """A family of architectures, and the rules for sampling, scoring and initializing them.

    The methods receive only genotypes and networks of their own space. A genotype selects its torch module in
    `nn.network.build_network`, and its training data and trainer in `training.config.TRAINING_RECIPES`.
    """

    scenario: int | None = None  # `--scenario`
    has_median_filter: bool = False  # `--median`

    default_trial_steps: ClassVar[int]
    default_final_steps: ClassVar[int]
    default_patience: ClassVar[int] = 0  # early stopping, in trials; 0 disables it
    # Multiplies the trial steps of a candidate without a parent. Otherwise any child would beat it by training longer.
    root_step_factor: ClassVar[int] = 1
    operation_unit: ClassVar[str]  # what `count_operations` counts, for the report
    # The prior of the energy model: the change in `Measurement.log_error` when the index of a parameter of `encode`
    # rises by one. A parameter that is not listed has a prior of zero. If it is empty, annealing mutates at random.
    prior_effects: ClassVar[Mapping[str, float]] = {}

    def __post_init__(self) -> None:
        """Raise InputError for the options that the space does not support. By default it supports neither."""
        if self.scenario is not None:
            raise InputError(f"--scenario {self.scenario} requires --space paper. Add that, or set the energy weights.")
        if self.has_median_filter:
            raise InputError("--median requires --space paper. Add that, or omit --median.")

    @property
    @abstractmethod
    def initial_genotype(self) -> Genotype:
        """The genotype that every sampler tries first."""

    @abstractmethod
    def encode(self, genotype: Any) -> dict[str, int]:
        """Return `genotype` as choice indices by Optuna parameter name. Studies store both, so neither may change."""

    @abstractmethod
    def decode(self, choose_index: ChooseIndex) -> Genotype:
        """Invert `encode`. Any indices that `choose_index` returns must give a valid genotype."""

    @abstractmethod
    def mutate(self, parent: Any, rng: "Generator") -> Genotype:
        """Return a random neighbor of the genotype `parent`."""

    @abstractmethod
    def get_default_weights(self, has_budget: bool) -> tuple[float, float, float]:
        """Return the default weights of error, latency and FLOPs in the energy."""

    @abstractmethod
    def compute_energy(self, measurement: Measurement, error_weight: float, flops_weight: float) -> float:
        """Return the error and FLOPs terms of the energy. `SearchConfig.compute_energy` adds the latency terms."""

    @abstractmethod
    def compute_bad_percent(self, network: Any, validator: "Validator") -> float:
        """Return the validation error of the trained `network`, in percent."""

    @abstractmethod
    def count_operations(self, genotype: Any, image_size: tuple[int, int], max_disparity: int) -> Counter[str]:
        """Return the amount of each kind of operation, in `operation_unit`."""

    def count_refinement_taps(self, genotype: Any) -> int:
        """Return the latency model's measure of the refinement work for each cell of the matching grid."""
        return 0

    def pair_modules(self, child: Any, parent: Any) -> Iterable[tuple[Any, Any]]:
        """Return pairs of a torch module of `child` and the module of `parent` whose weights it inherits by name."""
        return [(child, parent)]

    def supports_backend(self, name: str) -> bool:
        """Return whether the networks run on the backend `name`, a key of `BACKENDS`."""
        return True
