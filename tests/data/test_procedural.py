import cv2
import numpy as np
import pytest

from densedisp_edge.data.crops import sample_crop
from densedisp_edge.data.procedural import SceneGenerator
from densedisp_edge.data.scene import compute_visibility


@pytest.fixture(scope="module")
def generator():
    return SceneGenerator(0, bank_size=30)


def compute_photometric_error(scenes, offset, get_mask=lambda scene: scene.visible):
    """Return the mean absolute difference between the views, after warping by the ground truth plus `offset`."""
    differences = []
    for scene in scenes:
        y, x = np.indices(scene.disparity.shape, np.float32)
        warped = cv2.remap(scene.right, x - np.nan_to_num(scene.disparity) - offset, y, cv2.INTER_CUBIC)
        differences.append(cv2.absdiff(warped, scene.left)[get_mask(scene)])
    return np.concatenate(differences).mean()


@pytest.mark.parametrize("max_disparity", [16, 256])
def test_generate_gives_exact_disparity_over_range(generator, max_disparity):
    scenes = [generator.generate(np.random.default_rng(seed), (640, 200), max_disparity) for seed in range(8)]
    assert compute_photometric_error(scenes, 0) < min(
        compute_photometric_error(scenes, -0.2), compute_photometric_error(scenes, 0.2)
    )
    assert compute_photometric_error(scenes, 0, lambda scene: ~scene.visible) > 10 * compute_photometric_error(
        scenes, 0
    )
    assert min(scene.disparity.min() for scene in scenes) >= 0
    assert 0.9 * max_disparity < max(scene.disparity.max() for scene in scenes) < 1.5 * max_disparity


def test_generate_is_deterministic():
    first, second = (SceneGenerator(4, bank_size=10).generate(np.random.default_rng(1), (65, 33), 20) for _ in range(2))
    np.testing.assert_array_equal(first.right, second.right)


def test_compute_visibility_matches_renderer(scene):
    assert 0.02 < (~scene.visible).mean() < 0.5
    assert (compute_visibility(scene.disparity) == scene.visible).mean() > 0.96


def test_sample_crop_preserves_ground_truth(scene):
    crops = [sample_crop(np.random.default_rng(seed), scene, (128, 64), 48) for seed in range(30)]
    assert compute_photometric_error(crops, 0) < min(
        compute_photometric_error(crops, -0.3), compute_photometric_error(crops, 0.3)
    )
