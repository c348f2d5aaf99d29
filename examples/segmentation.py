"""Refine a segmentation network's logits with an MRF layer, trained end to end: python examples/segmentation.py

The data is synthetic: noisy colored polygons with exact labels. Writes dde-examples/segmentation.png.
"""

import argparse
import copy
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from densedisp_edge.nn import MessagePassing

CLASS_COUNT = 5
IMAGE_SIZE = 64
BATCH_SIZE = 8
CLASS_COLORS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]], np.float32)


def generate_scenes(rng: np.random.Generator, count: int) -> tuple[Tensor, Tensor]:
    """Return images [count, 3, H, W] and their labels [count, H, W]."""
    labels = np.zeros((count, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for label_map in labels:
        for label in rng.integers(1, CLASS_COUNT, 5):
            vertices = rng.integers(IMAGE_SIZE, size=2) + rng.integers(-22, 22, (6, 2))
            cv2.fillConvexPoly(label_map, cv2.convexHull(vertices.astype(np.int32)), int(label))
    images = CLASS_COLORS[labels] + 1.5 * rng.standard_normal((count, IMAGE_SIZE, IMAGE_SIZE, 3), np.float32)
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels).long()


class MrfSegmenter(nn.Module):
    """A network followed by TRWP, with a learned table (initially Potts) and edge weights predicted from the logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.edge_head = nn.Conv2d(CLASS_COUNT, 2, 3, padding=1)
        self.pairwise = nn.Parameter(1 - torch.eye(CLASS_COUNT))
        self.message_passing = MessagePassing("trwp", directions=4, iterations=5)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.network(images)
        edge_weights = 4 * self.edge_head(logits.softmax(1)).sigmoid()
        return -self.message_passing(-logits, self.pairwise, edge_weights)  # costs are negated logits


def train_model(model: nn.Module, step_count: int, seed: int) -> nn.Module:
    rng, optimizer = np.random.default_rng(seed), torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        images, labels = generate_scenes(rng, BATCH_SIZE)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        scheduler.step()
    return model


def compute_mean_iou(prediction: Tensor, ground_truth: Tensor) -> float:
    masks = [(prediction == label, ground_truth == label) for label in range(CLASS_COUNT)]
    return float(np.mean([(actual & expected).sum() / (actual | expected).sum() for actual, expected in masks]))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200, help="optimizer steps in each training run")
parser.add_argument("--test-scenes", type=int, default=200, help="number of held-out scenes")
options = parser.parse_args()
if min(options.steps, options.test_scenes) < 1:
    parser.error(f"--steps and --test-scenes must be at least 1, got {options.steps} and {options.test_scenes}.")

torch.manual_seed(0)
layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
network = train_model(nn.Sequential(*layers, nn.Conv2d(16, CLASS_COUNT, 3, padding=1)), options.steps, seed=1)
models = {
    "network": network,
    "network, trained twice as long": train_model(copy.deepcopy(network), options.steps, seed=2),
    "network + untrained MRF": MrfSegmenter(network),
    "network + MRF, trained end to end": train_model(MrfSegmenter(copy.deepcopy(network)), options.steps, seed=2),
}

images, ground_truth = generate_scenes(np.random.default_rng(3), options.test_scenes)
with torch.no_grad():
    predictions = [model(images).argmax(1) for model in models.values()]
print(f"On {options.test_scenes} held-out synthetic scenes:")
for name, prediction in zip(models, predictions, strict=True):
    print(f"{name:35} mIoU {compute_mean_iou(prediction, ground_truth):.1%}")

Path("dde-examples").mkdir(exist_ok=True)
columns = [
    images.permute(0, 2, 3, 1).clamp(0, 1).numpy(),
    *(CLASS_COLORS[labels.numpy()] for labels in (*predictions, ground_truth)),
]
montage = np.hstack([np.vstack(column[:4]) for column in columns])
cv2.imwrite("dde-examples/segmentation.png", (255 * montage).astype(np.uint8))
