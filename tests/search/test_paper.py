"""The paper's network, from its samples to its exported file."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from scipy.ndimage import median_filter

from densedisp_edge import Stereo
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.data.scene import Scene
from densedisp_edge.genotype import LayerGene, MrfGenes, PaperGenotype
from densedisp_edge.runtime.backends.cpu.argmax import Argmax
from densedisp_edge.runtime.backends.parity import verify_with_executor
from densedisp_edge.runtime.profiling.latency import Latency
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.result import VALID_CONFIDENCE
from densedisp_edge.runtime.system_info import read_system_info
from densedisp_edge.search.config import SearchConfig
from densedisp_edge.search.runner import run_search
from densedisp_edge.search.spaces.paper import PaperSpace
from densedisp_edge.training import loop
from densedisp_edge.training.config import TRAINING_RECIPES
from densedisp_edge.training.losses import compute_patch_loss
from densedisp_edge.training.patches import sample_patch, standardize_scene
from densedisp_edge.training.trainer import PaperTrainer
from densedisp_edge.training.weights import convert_to_verified_model, create_network

CPU = torch.device("cpu")
RECIPE = TRAINING_RECIPES["paper"]
SMALL_GENOTYPE = PaperGenotype(
    (
        LayerGene("norm"),
        LayerGene("valid", 31, 32),
        LayerGene("none"),
        LayerGene("same", 3, 32),
        LayerGene("valid", 7, 32),
    )
)


@pytest.fixture(scope="module")
def network():
    """A briefly trained network, so that its batch norms have statistics."""
    network = create_network(SMALL_GENOTYPE, 0)
    config = replace(RECIPE.defaults, steps=4, batch_size=2, crop=(44, 40), max_disparity=32)
    loop.train_network(network, config, loop.create_dataset(SMALL_GENOTYPE, config, []), CPU, lambda *_: None)
    return network


@pytest.mark.parametrize(("crop", "width"), [((37, 37), 237), ((50, 40), 50 + 35)])
def test_strip_contains_patch_at_true_position(crop, width):
    rng = np.random.default_rng(0)
    left, known = rng.integers(256, size=(60, 120, 3), dtype=np.uint8), np.zeros((60, 120), bool)
    known[:, 30:100] = True
    scene = standardize_scene(Scene(left, np.roll(left, -7, 1), np.full((60, 120), 7.2, np.float32), known))
    for _ in range(20):
        patch, strip, positions = sample_patch(rng, scene, crop, 32)
        assert strip.shape == (3, crop[1], width)
        y, x = np.argwhere(positions >= 0)[-1]
        assert positions[y, x] == (100 if width == 237 else 26)
        assert np.array_equal(patch[:, y:, x:][:, :37, :37], strip[:, y:, x + positions[y, x] :][:, :37, :37])


def test_scores_and_loss_match_definitions(network):
    left, right = torch.randn(1, 3, 38, 40), torch.randn(1, 3, 38, 49)
    scores, left_features, right_features = (
        network.eval().compute_scores(left, right),
        network.features(left),
        network.features(right),
    )
    torch.testing.assert_close(
        scores[0, 1, 2], left_features[0, :, 1, 2] @ right_features[0, :, 1, 2:12], atol=1e-3, rtol=1e-3
    )
    position = torch.full((1, 2, 4), -1)
    position[0, 1, 2] = 4
    target = torch.tensor([0, 0, 0.05, 0.2, 0.5, 0.2, 0.05, 0, 0, 0])
    torch.testing.assert_close(
        compute_patch_loss(scores, position)[0], torch.nn.functional.cross_entropy(scores[0, 1, 2], target)
    )


def test_learning_rate_follows_paper_schedule():
    trainer, rates = PaperTrainer(create_network(SMALL_GENOTYPE, 0), RECIPE.defaults, CPU), []
    for trainer.step in (0, 23_999, 24_000, 31_999, 32_000):
        rates += trainer.get_learning_rates()
    assert rates == pytest.approx([0.01, 0.01, 0.002, 0.002, 0.0004])


@pytest.mark.parametrize("label_count", [9, 300])
def test_argmax_operator_matches_reference(label_count):
    left, right = np.random.default_rng(0).integers(-9, 10, (2, 32, 17, 330)).astype(np.float32)
    shifted = (right[..., np.maximum(np.arange(330) - label, 0)] for label in range(label_count))
    best = np.argmax([(left * view).sum(0) for view in shifted], 0)
    for median, expected in ((False, best), (True, median_filter(best, 15, mode="nearest"))):
        operator = Argmax(left.shape[1:], label_count, replace(SMALL_GENOTYPE, median=median), ThreadPool(2))
        assert np.array_equal(operator(left, right)[0], expected)


@pytest.mark.parametrize("post_processing", [{}, {"median": True, "mrf": MrfGenes()}], ids=str)
def test_torch_cpu_backend_and_onnxruntime_agree(network, post_processing):
    variant = create_network(replace(SMALL_GENOTYPE, **post_processing), 0)
    variant.load_state_dict(network.state_dict())
    model = convert_to_verified_model(variant).specialize((97, 51), 60)
    onnx.checker.check_model(model.proto, full_check=True)
    assert verify_with_executor(model) >= 0.99


@pytest.mark.parametrize("post_processing", [{}, {"median": True, "mrf": MrfGenes()}], ids=str)
def test_confidence_rejects_unrelated_views(post_processing):
    left, unrelated = np.random.default_rng(0).standard_normal((2, 32, 60, 240), np.float32)
    operator = Argmax(left.shape[1:], 64, replace(SMALL_GENOTYPE, **post_processing), ThreadPool(2))
    disparity, confidence = operator(left, np.roll(left, -11, 2))
    assert (disparity[:, 30:] == 11).mean() > 0.99
    assert (confidence[:, 30:] >= VALID_CONFIDENCE).mean() > 0.99
    assert operator(left, unrelated)[1].max() < VALID_CONFIDENCE


def test_paper_search_writes_model_and_report(tmp_path, monkeypatch, isolated_user_directories):
    """The initial genotype is replaced by a small one, because the paper's takes minutes per trial."""
    genotype = PaperGenotype((LayerGene("norm"), LayerGene("valid", 37, 32)), median=True)
    monkeypatch.setattr(PaperSpace, "initial_genotype", genotype)
    monkeypatch.setitem(TRAINING_RECIPES, "paper", replace(RECIPE, defaults=replace(RECIPE.defaults, batch_size=2)))
    monkeypatch.setattr("densedisp_edge.search.validation.VALIDATION_SCENE_COUNT", 1)
    monkeypatch.setattr("densedisp_edge.search.validation.VALIDATION_PATCH_COUNT", 8)
    latency = Latency(1.0, 1.1, 40, True, "cpu", 2, read_system_info().power_mode, None, None)
    monkeypatch.setattr(Device, "measure_latency", lambda *_: latency)
    config = SearchConfig.from_options(
        "paper", has_median_filter=True, image_size=(32, 16), max_disparity=16, trial_steps=1, backend="cpu"
    )
    run_search(config, Device("local"), tmp_path, trial_count=2, final_steps=1)
    trials = json.loads((tmp_path / "search.json").read_text())["trials"]
    assert [trial["parent"] for trial in trials] == [None, 1]
    assert all(trial["genotype"]["median"] and trial["bad_percent"] % 12.5 == 0 for trial in trials)
    assert Stereo(tmp_path, backend="cpu").model.genotype.median
    report = (tmp_path / "report.html").read_text()
    assert "valid 32" in report
    assert "each trial's nodes" in report
