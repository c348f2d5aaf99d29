"""Robustness of disparity and `valid`: python benchmarks/robustness.py DATA [--model M ...]

DATA holds kitti2015, middeval3 and sequences/euroc. docs/benchmarks.md has the method.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from densedisp_edge import Calibration, Stereo
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.data.images import list_files, read_pair
from densedisp_edge.data.scene import Scene
from densedisp_edge.evaluation.evaluator import MatcherFactory, compute_mean_score
from densedisp_edge.evaluation.metrics import Score, compute_score
from densedisp_edge.evaluation.sgbm import SgbmMatcher
from densedisp_edge.graph.model_lookup import list_shipped_models

Views = Sequence[np.ndarray]
Row = tuple[str, str]

GAMMA = 2.2
SHORT_MAX_DISPARITY = 32
BOX_DISPARITY, WALL_DISPARITY = 40, 10  # the disparities of a box and the wall behind it
FLICKER_PX = 1.0


def shift_down(view: np.ndarray, rows: float) -> np.ndarray:
    shift = np.array([[1, 0, 0], [0, 1, rows]], float)
    return cv2.warpAffine(view, shift, view.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def to_gray(view: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(view, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


def simulate_covered_lens(view: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).normal(8, 2, view.shape).clip(0).astype(np.uint8)


PERTURBATIONS: dict[str, Callable[[np.ndarray, np.ndarray], Views]] = {
    "grey": lambda left, right: (to_gray(left), to_gray(right)),
    "right one stop brighter": lambda left, right: (left, cv2.convertScaleAbs(right, alpha=2 ** (1 / GAMMA))),
    "right's values doubled": lambda left, right: (left, cv2.convertScaleAbs(right, alpha=2)),
    "right's values halved": lambda left, right: (left, cv2.convertScaleAbs(right, alpha=0.5)),
    "right half a row lower": lambda left, right: (left, shift_down(right, 0.5)),
}
MISMATCHES: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], Views]] = {
    "left covered": lambda left, right, _: (simulate_covered_lens(left), right),
    "right covered": lambda left, right, _: (left, simulate_covered_lens(right)),
    "right from another street": lambda left, _, other: (left, cv2.resize(other, left.shape[1::-1])),
    "views swapped": lambda left, right, _: (right, left),
    "right 2 rows lower": lambda left, right, _: (left, shift_down(right, 2)),
    "right 4 rows lower": lambda left, right, _: (left, shift_down(right, 4)),
}


def measure_kitti(create_matcher: MatcherFactory, data_directory: Path, pair_step: int) -> Iterator[Row]:
    pairs = find_pairs(data_directory / "kitti2015")[::pair_step]
    scenes, rule, match = [pair.load() for pair in pairs], pairs[0].dataset.rule, create_matcher(max_disparity=128)

    def compute_mean_error(perturb: Callable[[np.ndarray, np.ndarray], Views]) -> Score:
        results = (match(*perturb(scene.left, scene.right)) for scene in scenes)
        return compute_mean_score(
            compute_score(result.disparity, result.valid, scene, rule)
            for result, scene in zip(results, scenes, strict=True)
        )

    baseline = compute_mean_error(lambda *views: views)
    yield "Valid, and bad of valid", f"{baseline.valid_percent:.1f}%, {baseline.bad_percent_of_valid:.2f}%"
    for name, perturb in PERTURBATIONS.items():
        yield f"Error: {name}", f"{compute_mean_error(perturb).bad_percent / baseline.bad_percent - 1:+.0%}"
    for bits in (10, 12) if isinstance(match, Stereo) else ():
        high_bit_depth = compute_mean_error(
            lambda *views, shift=bits - 8: [view.astype(np.uint16) << shift for view in views]
        )
        yield f"Error: {bits} bits in 16", f"{high_bit_depth.bad_percent / baseline.bad_percent - 1:+.0%}"
    other_scenes = scenes[len(scenes) // 2 :] + scenes[: len(scenes) // 2]
    for name, corrupt in MISMATCHES.items():
        valid_fractions = [
            match(*corrupt(scene.left, scene.right, other_scene.right)).valid.mean()
            for scene, other_scene in zip(scenes, other_scenes, strict=True)
        ]
        yield f"Valid: {name}", f"{np.mean(valid_fractions):.1%}"
    short_range_match = create_matcher(max_disparity=SHORT_MAX_DISPARITY)
    too_near = [
        short_range_match(scene.left, scene.right).valid[scene.disparity > SHORT_MAX_DISPARITY + 3] for scene in scenes
    ]
    yield f"Valid: nearer than a range of {SHORT_MAX_DISPARITY}", f"{np.concatenate(too_near).mean():.1%}"


def measure_occlusions(create_matcher: MatcherFactory, scenes: Sequence[Scene]) -> Row:
    match, is_valid_and_bad = create_matcher(max_disparity=128), []
    for scene in scenes:
        result, is_occluded = match(scene.left, scene.right), np.isfinite(scene.disparity) & ~scene.visible
        is_valid_and_bad.append((result.valid & (np.abs(result.disparity - scene.disparity) > 2))[is_occluded])
    return "Valid and bad: occluded", f"{np.concatenate(is_valid_and_bad).mean():.1%}"


def count_flying_pixels(create_matcher: MatcherFactory, scenes: Sequence[Scene]) -> Row:
    """Count valid pixels between a fronto-parallel box and the wall behind it, both textured with photographs."""
    match, count, edge_length = create_matcher(max_disparity=64), 0, 0
    for index, scene in enumerate(scenes):
        wall, box = cv2.resize(scene.left, (640 + WALL_DISPARITY, 480)), scenes[index - 1].left[100:301, 200:401]
        left, right, box_column = wall[:, :-WALL_DISPARITY].copy(), wall[:, WALL_DISPARITY:].copy(), 220 + index
        left[140:341, box_column : box_column + 201] = right[
            140:341, box_column - BOX_DISPARITY : box_column - BOX_DISPARITY + 201
        ] = box
        edge_region = match(left, right).trusted_disparity[100:380, 150:500]
        count, edge_length = (
            count + ((edge_region > WALL_DISPARITY + 3) & (edge_region < BOX_DISPARITY - 3)).sum(),
            edge_length + 4 * 201,
        )
    return f"Valid flying pixels, for {edge_length} px of edge", str(count)


def measure_flicker(create_matcher: MatcherFactory, data_directory: Path) -> Iterator[Row]:
    cameras = [data_directory / "sequences/euroc/mav0" / name for name in ("cam0", "cam1")]
    frames = [read_pair(*paths) for paths in zip(*(list_files(camera / "data") for camera in cameras), strict=True)]
    rectify = Rectifier(Calibration.load(*(camera / "sensor.yaml" for camera in cameras)), frames[0][0].shape[1::-1])
    match = create_matcher(max_disparity=64)
    maps = np.array([match(pair.left, pair.right).trusted_disparity for pair in (rectify(*frame) for frame in frames)])
    changes = np.abs(np.diff(maps, axis=0))
    changes = changes[np.isfinite(changes)]
    yield "EuRoC: valid", f"{np.isfinite(maps).mean():.1%}"
    yield "EuRoC: mean change between frames", f"{changes.mean():.3f} px"
    yield f"EuRoC: changes over {FLICKER_PX:g} px", f"{(changes > FLICKER_PX).mean():.2%}"
    yield "EuRoC: changes of validity", f"{np.diff(np.isfinite(maps), axis=0).mean():.1%}"


def measure_all(create_matcher: MatcherFactory, data_directory: Path, pair_step: int) -> dict[str, str]:
    indoor_scenes = [pair.load() for pair in find_pairs(data_directory / "middeval3")]
    return dict(
        [
            *measure_kitti(create_matcher, data_directory, pair_step),
            measure_occlusions(create_matcher, indoor_scenes),
            count_flying_pixels(create_matcher, indoor_scenes),
            *measure_flicker(create_matcher, data_directory),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", nargs="+", default=[*list_shipped_models(), "sgbm"])
    parser.add_argument("--every", type=int, default=1, help="take only every Nth KITTI pair")
    options = parser.parse_args()
    factories = [SgbmMatcher if model == "sgbm" else partial(Stereo, model, backend="cpu") for model in options.model]
    columns = [measure_all(create_matcher, options.data, options.every) for create_matcher in factories]
    print_table(("", *options.model), [(name, *(column.get(name, "") for column in columns)) for name in columns[0]])
