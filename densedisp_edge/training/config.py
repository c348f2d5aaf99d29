"""The settings of a training run, and the table of training recipes.

This module imports neither numpy nor torch, because `dde --help` reads its defaults.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from densedisp_edge.errors import InputError
from densedisp_edge.genotype import PATCH_SIZE
from densedisp_edge.limits import MAX_TRAINING_DISPARITY, check_count, check_max_disparity

MAX_STEPS = 10**8
MAX_SEED = 2**31 - 1
DATA_FINGERPRINT_KEY = "the data's fingerprint"  # stored in checkpoints and studies

# Called with the completed steps, the total steps, the recent mean loss and the recent mean fraction of bad pixels.
ProgressCallback = Callable[[int, int, float, float], None]


@dataclass(frozen=True)
class TrainingConfig:
    """The settings that determine the result of a training run. Invalid values raise InputError."""

    steps: int = 2000
    batch_size: int = 4
    crop: tuple[int, int] = (256, 96)  # width and height in pixels
    max_disparity: int = 64
    learning_rate: float = 0.015
    seed: int = 0
    data_paths: tuple[str, ...] = ()  # directories of pairs with ground truth
    texture_paths: tuple[str, ...] = ()  # photographs, or directories of them, that texture the procedural scenes
    procedural_fraction: float = 0.5  # fraction of the crops that are procedural when there are real pairs

    def __post_init__(self) -> None:
        check_count(self.steps, "--steps", 1, MAX_STEPS)
        check_count(self.batch_size, "--batch", 1, 1024)
        check_count(self.seed, "--seed", 0, MAX_SEED)
        check_count(self.crop[0], "The width of --crop", 32, 2048)
        check_count(self.crop[1], "The height of --crop", 32, 2048)
        check_max_disparity(self.max_disparity, MAX_TRAINING_DISPARITY)
        if not 0 < self.learning_rate <= 1:
            raise InputError(f"--learning-rate must be above 0 and at most 1, got {self.learning_rate}.")
        if not 0 <= self.procedural_fraction <= 1:
            raise InputError(f"--procedural-share must be from 0 to 1, got {self.procedural_fraction}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that checkpoints store. The keys must never change."""
        return {
            "steps": self.steps,
            "batch": self.batch_size,
            "crop": self.crop,
            "max_disparity": self.max_disparity,
            "learning_rate": self.learning_rate,
            "seed": self.seed,
            "data": self.data_paths,
            "textures": self.texture_paths,
            "procedural_share": self.procedural_fraction,
        }


@dataclass(frozen=True)
class TrainingRecipe:
    """How the networks of one search space are trained. Classes are named as "module:Class" in this package."""

    defaults: TrainingConfig
    dataset_class_path: str  # a subclass of `BatchDataset`, or that class itself
    trainer_class_path: str  # a subclass of `Trainer`


# Keyed by `genotype.space`.
TRAINING_RECIPES = {
    "edge": TrainingRecipe(TrainingConfig(), "batches:BatchDataset", "trainer:EdgeTrainer"),
    "paper": TrainingRecipe(
        TrainingConfig(
            steps=40_000,
            batch_size=128,
            crop=(PATCH_SIZE, PATCH_SIZE),
            max_disparity=128,
            learning_rate=0.01,
            procedural_fraction=0.0,
        ),
        "patches:PatchDataset",
        "trainer:PaperTrainer",
    ),
}


def check_same_settings(stored: Mapping[str, object], current: Mapping[str, object], source: object, hint: str) -> None:
    """Check that a run may resume from a checkpoint or a study.

    Args:
        stored: The settings of the earlier run, as parsed from JSON.
        current: The settings of this run, under the same keys.
        source: The file or database that holds `stored`, for the error message.
        hint: The last sentence of the error message.

    Raises:
        InputError: A value of `current` differs from the stored value.
    """
    current = json.loads(json.dumps(current))  # converts tuples to lists, as in `stored`
    if differences := [f"{key} was {stored.get(key)}" for key in current if stored.get(key) != current[key]]:
        raise InputError(f"{source} is from a run with other settings ({'; '.join(differences)}). {hint}")
