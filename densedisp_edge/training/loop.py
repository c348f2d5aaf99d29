"""The training loop: it loads batches, reports progress, writes checkpoints and resumes from them."""

import json
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from pkgutil import resolve_name

import cv2
import torch

from densedisp_edge.cpu.thread_pool import count_available_cores
from densedisp_edge.data.datasets import DatasetPair
from densedisp_edge.errors import InputError, SetupError
from densedisp_edge.files import write_atomically
from densedisp_edge.genotype import Genotype
from densedisp_edge.nn.network import Network
from densedisp_edge.training.batches import BatchDataset
from densedisp_edge.training.config import (
    DATA_FINGERPRINT_KEY,
    TRAINING_RECIPES,
    ProgressCallback,
    TrainingConfig,
    check_same_settings,
)
from densedisp_edge.training.weights import encode_tensors, read_tensors

CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT_SETTINGS_KEY = "dde.run"  # in the safetensors metadata
CHECKPOINT_INTERVAL_SECONDS = 20
PROGRESS_INTERVAL_STEPS = 10


def select_torch_device(name: str) -> torch.device:
    """Return the device that `name` selects: "cpu", "cuda", or "auto" for CUDA where it is available."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device must be auto, cpu or cuda, got {name!r}.")
    if name == "cuda" and not torch.cuda.is_available():
        raise SetupError("torch finds no CUDA device. Install a CUDA build of torch and a driver, or use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def create_dataset(genotype: Genotype, config: TrainingConfig, pairs: Sequence[DatasetPair]) -> BatchDataset:
    """Return the batches on which `genotype` trains. Without `pairs`, they are all procedural."""
    return resolve_name(f"{__package__}.{TRAINING_RECIPES[genotype.space].dataset_class_path}")(config, pairs)


def _serialize_settings(network: Network, config: TrainingConfig, dataset: BatchDataset) -> dict[str, object]:
    """Return everything that must be unchanged for a checkpoint to resume. The keys must never change."""
    initial_weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in network.state_dict().values())
    return {
        **config.to_dict(),
        "genotype": str(network.genotype),
        "the starting weights' checksum": zlib.crc32(initial_weights),
        DATA_FINGERPRINT_KEY: dataset.fingerprint,
    }


def _initialize_loader_worker(_worker_id: int) -> None:
    cv2.setNumThreads(0)


def load_batches(dataset: BatchDataset, first_step: int, device: torch.device) -> Iterable[Sequence[torch.Tensor]]:
    """Return the batches from `first_step` on.

    Training on a GPU leaves the CPU cores idle, so worker processes then generate the batches. They are spawned,
    because forking a process that has threads can deadlock.
    """
    steps = range(first_step, len(dataset))
    if device.type == "cpu":
        return map(dataset.__getitem__, steps)
    return torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        sampler=steps,
        num_workers=min(max(count_available_cores() - 2, 1), 16),
        pin_memory=True,
        worker_init_fn=_initialize_loader_worker,
        multiprocessing_context="spawn",
    )


def train_network(
    network: Network,
    config: TrainingConfig,
    dataset: BatchDataset,
    device: torch.device,
    report_progress: ProgressCallback,
    checkpoint_path: Path | None = None,
    step_context: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Train `network` in place, by the recipe of its search space.

    Args:
        network: The network with its initial weights. It is left on `device`.
        config: The settings of the run.
        dataset: The result of `create_dataset` for the same genotype and `config`.
        device: The device to train on.
        report_progress: Called every `PROGRESS_INTERVAL_STEPS`, and after the last step.
        checkpoint_path: The checkpoint to write periodically. If it exists, the run resumes from it and gives the same
            weights as an uninterrupted run.
        step_context: Returns a context manager that encloses each step, including the generation of its batch.

    Raises:
        InputError: The checkpoint is from a run with other settings, initial weights or data.
        ModelError: The checkpoint is damaged, or the weights to be written to it are not finite.
    """
    torch.backends.cudnn.benchmark = True
    trainer_class = resolve_name(f"{__package__}.{TRAINING_RECIPES[network.genotype.space].trainer_class_path}")
    trainer, settings = trainer_class(network, config, device), _serialize_settings(network, config, dataset)
    if checkpoint_path and checkpoint_path.exists():
        tensors, metadata = read_tensors(checkpoint_path)
        hint = "Repeat those settings to resume it, delete it, or choose another --out."
        check_same_settings(json.loads(metadata.get(CHECKPOINT_SETTINGS_KEY, "{}")), settings, checkpoint_path, hint)
        trainer.load_state_dict(tensors)
    checkpoint_time, recent_metrics = time.monotonic(), []
    batches = iter(load_batches(dataset, trainer.step, device))
    while trainer.step < config.steps:
        with step_context():
            recent_metrics.append(trainer.run_step(next(batches)))
        is_last_step = trainer.step == config.steps
        if checkpoint_path and (is_last_step or time.monotonic() - checkpoint_time > CHECKPOINT_INTERVAL_SECONDS):
            content = encode_tensors(trainer.state_dict(), {CHECKPOINT_SETTINGS_KEY: json.dumps(settings)})
            write_atomically(checkpoint_path, content)
            checkpoint_time = time.monotonic()
        if is_last_step or len(recent_metrics) == PROGRESS_INTERVAL_STEPS:
            report_progress(trainer.step, config.steps, *torch.stack(recent_metrics).mean(0).tolist())
            recent_metrics.clear()
