import cv2
import numpy as np
import pytest

from densedisp_edge import Stereo
from densedisp_edge.data.datasets import load_motorcycle_scene
from densedisp_edge.data.procedural import SceneGenerator
from densedisp_edge.data.scene import compute_visibility
from densedisp_edge.evaluation.sgbm import SgbmMatcher
from densedisp_edge.export.onnx_exporter import export_network
from densedisp_edge.genotype import parse_genotype
from densedisp_edge.graph.model_lookup import GRAPH_FILE, SHIPPED_MODEL_DIRECTORY, list_shipped_models, load_model
from densedisp_edge.training.weights import load_network

pytestmark = pytest.mark.parametrize("name", list_shipped_models())


def test_graph_matches_weights(name):
    shipped, rebuilt = load_model(name).proto, export_network(load_network(name))
    assert (shipped.graph, shipped.functions) == (rebuilt.graph, rebuilt.functions)
    assert (SHIPPED_MODEL_DIRECTORY / name / GRAPH_FILE).stat().st_size < 2e6


def test_model_card_names_genotype(name):
    genotype = load_model(name).genotype
    assert parse_genotype((SHIPPED_MODEL_DIRECTORY / name / "genotype.json").read_bytes()) == genotype
    assert str(genotype) in (SHIPPED_MODEL_DIRECTORY / name / "README.md").read_text()


def test_model_beats_sgbm_at_large_disparity(name):
    scene = load_motorcycle_scene()
    views = scene.left[:, :-150], scene.right[:, 150:]
    ground_truth = scene.disparity[:, :-150] + 150
    is_scored = compute_visibility(ground_truth)
    model_error, sgbm_error = (
        (np.abs(matcher(*views).disparity - ground_truth) > 2)[is_scored].mean()
        for matcher in (Stereo(name, max_disparity=256, backend="cpu"), SgbmMatcher(max_disparity=256))
    )
    assert model_error < sgbm_error


def test_depth_edge_has_no_valid_flying_pixels(name):
    wall, box = (
        SceneGenerator(1, bank_size=20).generate(np.random.default_rng(seed), (330, 200), 8).left for seed in (0, 1)
    )
    noise = cv2.GaussianBlur(
        np.random.default_rng(0).integers(0, 120, (2, *wall.shape), np.uint8).reshape(400, 330, 3), (3, 3), 0
    )
    wall, box = wall // 2 + noise[:200], (box // 2 + noise[200:])[:101, :101]
    left, right = wall[:, :-10].copy(), wall[:, 10:].copy()
    left[50:151, 141:242] = right[50:151, 101:202] = box
    result = Stereo(name, max_disparity=64, backend="cpu")(left, right)
    assert result.valid.mean() > 0.8
    assert not (result.valid & (result.disparity > 13) & (result.disparity < 37)).any()
    assert result.valid[60:140, 115:137].mean() < 0.05  # the wall that the box occludes in the right view
