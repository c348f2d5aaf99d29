"""Trainers: the optimizers, learning-rate schedule and loss of each kind of network, and their checkpoint state."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from densedisp_edge.genotype import compute_label_count
from densedisp_edge.nn.network import Network
from densedisp_edge.nn.paper import PaperNetwork
from densedisp_edge.training import augmentation, losses
from densedisp_edge.training.config import TrainingConfig

WARM_UP_STEPS = 20
BIAS_LEARNING_RATE_FACTOR = 0.3
WEIGHT_DECAY = 0.01
PAPER_MILESTONES = (0.6, 0.8)  # fractions of the run: the paper's steps 24,000 and 32,000 of 40,000

# Tensor names in a checkpoint. They must never change.
STEP_KEY = "step"
NETWORK_PREFIX = "network/"
OPTIMIZER_PREFIX = "optimiser{}/{}/"  # formatted with the optimizer's index and the parameter's index


class Trainer(ABC):
    """Moves `network` to `device` and trains it in place, one step at a time."""

    max_gradient_norm: float | None = None

    def __init__(self, network: Network, config: TrainingConfig, device: torch.device) -> None:
        self.network = network.to(device).train()
        self.config, self.device = config, device
        self.step = 0
        self._optimizers = self._create_optimizers()

    @abstractmethod
    def _create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return optimizers that each have one parameter group."""

    @abstractmethod
    def get_learning_rates(self) -> list[float]:
        """Return the learning rate of each optimizer at `self.step`."""

    @abstractmethod
    def _compute_loss(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Run the forward pass. Return the loss and the fraction of bad pixels."""

    def run_step(self, batch: Sequence[Tensor]) -> Tensor:
        """Train on `batch`. Return [loss, fraction of bad pixels] on the device, which avoids a synchronization."""
        self.network.zero_grad()
        loss, bad_fraction = self._compute_loss(*(tensor.to(self.device, non_blocking=True) for tensor in batch))
        loss.backward()
        if self.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.max_gradient_norm)
        for optimizer, learning_rate in zip(self._optimizers, self.get_learning_rates(), strict=True):
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        self.step += 1
        return torch.stack([loss.detach(), bad_fraction])

    def state_dict(self) -> dict[str, Tensor]:
        """Return the step and the state of the network and the optimizers, under their checkpoint names."""
        tensors = {NETWORK_PREFIX + name: tensor for name, tensor in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self._optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {OPTIMIZER_PREFIX.format(optimizer_index, index) + name: state[name] for name in state}
        return tensors | {STEP_KEY: torch.tensor(self.step)}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the result of `state_dict`."""

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        self.step = int(tensors[STEP_KEY])
        self.network.load_state_dict(select_tensors(NETWORK_PREFIX))
        for optimizer_index, optimizer in enumerate(self._optimizers):
            groups = optimizer.state_dict()["param_groups"]
            state = {
                index: select_tensors(OPTIMIZER_PREFIX.format(optimizer_index, index)) for index in groups[0]["params"]
            }
            optimizer.load_state_dict({"state": state, "param_groups": groups})


class EdgeTrainer(Trainer):
    """Trains an `edge` network on augmented crops, with Muon for the weights and Adam for the biases."""

    max_gradient_norm = 4.0

    def _create_optimizers(self) -> list[torch.optim.Optimizer]:
        weights, biases = ([tensor for tensor in self.network.parameters() if tensor.ndim == rank] for rank in (2, 1))
        return [
            torch.optim.Muon(weights, weight_decay=WEIGHT_DECAY, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
            torch.optim.Adam(biases, fused=True),
        ]

    def get_learning_rates(self) -> list[float]:
        """Return the rates of a linear warm-up multiplied by a linear decay to zero."""
        rate = self.config.learning_rate * min((self.step + 1) / WARM_UP_STEPS, 1) * (1 - self.step / self.config.steps)
        return [rate, rate * BIAS_LEARNING_RATE_FACTOR]

    def _compute_loss(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        views, truth, visible = batch
        stride = self.network.genotype.stride
        generator = torch.Generator(self.device).manual_seed(self.config.seed * 1_000_003 + self.step)
        views, is_unmatchable = augmentation.augment_pairs(views, generator)
        outputs = self.network(views[:, 0], views[:, 1], compute_label_count(self.config.max_disparity, stride))
        return losses.compute_stereo_loss(outputs, truth, visible, is_unmatchable, stride)


class PaperTrainer(Trainer):
    """Trains a `paper` network as the paper does: on patches, with AdaGrad and without augmentation."""

    network: PaperNetwork

    def _create_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adagrad(self.network.parameters())]

    def get_learning_rates(self) -> list[float]:
        """Return the initial rate, divided by 5 at each of `PAPER_MILESTONES`."""
        return [
            self.config.learning_rate
            / 5 ** sum(self.step >= milestone * self.config.steps for milestone in PAPER_MILESTONES)
        ]

    def _compute_loss(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        left, right, positions = batch
        return losses.compute_patch_loss(self.network.compute_scores(left, right), positions)
