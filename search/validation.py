"""Validation of a trained candidate, on scenes that are excluded from its training."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from densedisp_edge.data import procedural, textures
from densedisp_edge.data.datasets import BadPixelRule, DatasetPair
from densedisp_edge.data.scene import Scene
from densedisp_edge.evaluation.metrics import compute_covering_range, compute_score
from densedisp_edge.genotype import PATCH_SIZE
from densedisp_edge.nn.network import Network
from densedisp_edge.nn.paper import PaperNetwork
from densedisp_edge.runtime.stereo import Stereo
from densedisp_edge.training import augmentation, losses, patches, weights

VALIDATION_SCENE_COUNT = 24
VALIDATION_FRACTION = 0.2
VALIDATION_PATCH_COUNT = 480  # the paper's 50 patches leave a standard error of six percentage points
PATCH_BATCH_SIZE = 8
# Separate from the training ranges and never changed, so that the old and new trials of a study are comparable.
VALIDATION_DISTORTIONS = augmentation.DistortionRanges(
    noise=(0.7, 9), vertical_error=(0.03, 0.35), exposure_mismatch=(0.02, 0.4)
)


def split_pairs(pairs: Sequence[DatasetPair]) -> tuple[list[DatasetPair], list[DatasetPair]]:
    """Return the training pairs and the validation pairs.

    The validation pairs are the last of each data set, not a random subset, because adjacent video frames are similar.
    """
    datasets, validation_pairs = dict.fromkeys(pair.dataset for pair in pairs), dict[DatasetPair, None]()
    for group in ([pair for pair in pairs if pair.dataset == dataset] for dataset in datasets):
        count = min(
            math.ceil(len(group) * VALIDATION_FRACTION), VALIDATION_SCENE_COUNT // len(datasets), len(group) - 1
        )
        validation_pairs |= dict.fromkeys(group[len(group) - count :])  # an ordered set
    return [pair for pair in pairs if pair not in validation_pairs], list(validation_pairs)


def _generate_scenes(seed: int) -> list[Scene]:
    """Generate distorted scenes. Their seed exceeds every training seed, so their textures and outlines are unseen."""
    scene_generator, rng = procedural.SceneGenerator(seed + 2**31, bank_size=60), np.random.default_rng(seed + 2**31)
    torch_generator = torch.Generator().manual_seed(seed)
    scenes: list[Scene] = []
    while len(scenes) < VALIDATION_SCENE_COUNT:
        scene = scene_generator.generate(rng, (512, 256), float(textures.sample_log_uniform(rng, 24, 120)))
        views, is_unmatchable = augmentation.augment_pairs(
            torch.from_numpy(np.array([[scene.left, scene.right]])), torch_generator, VALIDATION_DISTORTIONS
        )
        if not is_unmatchable:
            left, right = views[0].permute(0, 2, 3, 1).byte().contiguous().numpy()
            scenes.append(Scene(left, right, scene.disparity, scene.visible))
    return scenes


class Validator:
    """Holds the validation scenes and scores networks on them.

    Args:
        pairs: The validation pairs, each scored by the bad-pixel rule of its data set. If it is empty, procedural
            scenes are used.
        seed: The seed of the procedural scenes.
        tolerance_px: The error above which a pixel of a procedural scene is bad.
    """

    def __init__(self, pairs: Sequence[DatasetPair], seed: int, tolerance_px: float) -> None:
        self._scenes = (
            [(pair.load(), pair.dataset.rule) for pair in pairs]
            if pairs
            else [(scene, BadPixelRule(tolerance_px)) for scene in _generate_scenes(seed)]
        )

    def compute_bad_pixel_percent(self, network: Network) -> float:
        """Run the exported `network` on the CPU backend. Return the percentage of bad pixels, averaged over scenes."""
        max_disparity = max(compute_covering_range(scene.disparity) for scene, _ in self._scenes)
        stereo = Stereo(
            weights.convert_to_model(network),
            max_disparity=max_disparity,
            backend="cpu",
            threads=torch.get_num_threads(),
        )
        results = ((stereo(scene.left, scene.right), scene, rule) for scene, rule in self._scenes)
        scores = [compute_score(result.disparity, result.valid, scene, rule) for result, scene, rule in results]
        return float(np.mean([score.bad_percent for score in scores]))

    @torch.no_grad()
    def compute_bad_patch_percent(self, network: PaperNetwork) -> float:
        """Return the percentage of a fixed sample of patches that `network` matches more than 3 px from the truth."""
        device = next(network.eval().parameters()).device
        rng, bad_fractions = np.random.default_rng(0), []
        for scene in (patches.standardize_scene(scene) for scene, _ in self._scenes):
            for _ in range(math.ceil(VALIDATION_PATCH_COUNT / PATCH_BATCH_SIZE / len(self._scenes))):
                samples = [
                    patches.sample_patch(rng, scene, (PATCH_SIZE, PATCH_SIZE), 0) for _ in range(PATCH_BATCH_SIZE)
                ]
                left, right, positions = (
                    torch.tensor(np.array(field), device=device) for field in zip(*samples, strict=True)
                )
                bad_fractions.append(
                    float(losses.compute_patch_loss(network.compute_scores(left, right), positions)[1])
                )
        return 100 * float(np.mean(bad_fractions))
