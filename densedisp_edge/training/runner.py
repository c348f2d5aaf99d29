"""A complete training run, from its options to a model directory. This is what `dde train` calls."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.errors import InputError
from densedisp_edge.genotype import EdgeGenotype, Genotype
from densedisp_edge.graph import model_file, model_lookup
from densedisp_edge.output_paths import check_overwrite
from densedisp_edge.training.config import TRAINING_RECIPES, ProgressCallback, TrainingConfig

FINE_TUNING_RATE_DIVISOR = 5

logger = logging.getLogger(__name__)


def run_training(
    output_directory: Path,
    *,
    model: str | Path | None = None,
    genotype: Genotype | None = None,
    data_paths: Sequence[Path] = (),
    texture_paths: Sequence[Path] = (),
    device_name: str = "auto",
    overwrite: bool = False,
    report_progress: ProgressCallback = lambda *_: None,
    **settings: Any,
) -> None:
    """Train or fine-tune a network and save it as a model. Resume if `output_directory` holds a checkpoint.

    Args:
        output_directory: The directory for the model and its checkpoint.
        model: A shipped name or a model directory to fine-tune.
        genotype: The architecture to train from random weights. The default is `EdgeGenotype()`.
        data_paths: Directories of pairs with ground truth. Without any, all scenes are procedural.
        texture_paths: Photographs, or directories of them, that texture the procedural scenes.
        device_name: "auto", "cpu" or "cuda".
        overwrite: Whether a model in `output_directory` may be replaced.
        report_progress: Called periodically during the run.
        **settings: Other fields of `TrainingConfig`. One that is None or missing takes its recipe's default.

    Raises:
        InputError: An argument is invalid, or `output_directory` holds a search, a model or another run's checkpoint.
        ModelError: `model` has no trainable weights, or training diverged.
    """
    if model and genotype:
        raise InputError("--model and --genotype are mutually exclusive, because a model has its own architecture.")
    settings = {name: value for name, value in settings.items() if value is not None}
    settings |= {
        "data_paths": tuple(str(path.resolve()) for path in data_paths),
        "texture_paths": tuple(str(path.resolve()) for path in texture_paths),
    }
    config = TrainingConfig(**settings)
    if any((output_directory / name).exists() for name in (model_lookup.STUDY_FILE, model_lookup.SEARCH_FILE)):
        raise InputError(f"{output_directory} holds a search. Choose another --out.")
    check_overwrite([output_directory / model_lookup.GRAPH_FILE], overwrite)
    pairs = find_pairs(*data_paths)

    # Importing torch takes seconds, so the arguments are checked first.
    from densedisp_edge.nn.network import count_parameters
    from densedisp_edge.training import loop, weights

    device = loop.select_torch_device(device_name)
    network = weights.load_network(model) if model else weights.create_network(genotype or EdgeGenotype(), config.seed)
    defaults = TRAINING_RECIPES[network.genotype.space].defaults
    settings.setdefault("learning_rate", defaults.learning_rate / (FINE_TUNING_RATE_DIVISOR if model else 1))
    config = replace(defaults, **settings)
    dataset = loop.create_dataset(network.genotype, config, pairs)
    checkpoint_path = output_directory / loop.CHECKPOINT_FILE
    output_directory.mkdir(parents=True, exist_ok=True)
    data_sources = {f"{len(pairs)} pairs": pairs, "procedural scenes": config.procedural_fraction or not pairs}
    logger.info(
        f"{'Resuming' if checkpoint_path.exists() else 'Training'} {count_parameters(network):,} weights on {device}, "
        f"with {' and '.join(name for name, is_used in data_sources.items() if is_used)}"
    )
    step_context: Callable[[], AbstractContextManager[object]] = nullcontext
    if os.name == "posix":  # a search may be measuring latency on this machine
        from densedisp_edge.runtime.remote.machine_lock import lock_machine_shared as step_context
    loop.train_network(network, config, dataset, device, report_progress, checkpoint_path, step_context)
    weights.save_model(network, output_directory, max(config.max_disparity, model_file.DEFAULT_MAX_DISPARITY))
    checkpoint_path.unlink()
