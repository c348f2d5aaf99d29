"""Speed beside SGBM over sizes, ranges and threads: python benchmarks/sizes.py [--model M ...]"""

import argparse
import statistics
from functools import partial
from itertools import product

import cv2
from skimage.data import stereo_motorcycle

from densedisp_edge import Stereo
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.evaluation.sgbm import create_sgbm_call
from densedisp_edge.graph.model_lookup import list_shipped_models
from densedisp_edge.runtime.profiling.timing import time_calls

SIZES = ((320, 240), (640, 480), (1280, 720), (1920, 1080))
MAX_DISPARITIES = (64, 128, 256)
THREAD_COUNTS = (1, 2)
ROUND_COUNT = 9


def measure_speedups(models: list[str], size: tuple[int, int], max_disparity: int, threads: int) -> tuple[str, ...]:
    """SGBM skips the first `max_disparity` columns, which is most of a small image. The models do not."""
    color = [cv2.resize(view[..., ::-1], size) for view in stereo_motorcycle()[:2]]
    gray = [cv2.cvtColor(view, cv2.COLOR_BGR2GRAY) for view in color]
    matchers = [Stereo(model, max_disparity=max_disparity, backend="cpu", threads=threads) for model in models]
    calls = [create_sgbm_call(*color, max_disparity, threads)]
    calls += [partial(stereo, *views) for views in (color, gray) for stereo in matchers]
    sgbm_ms, *model_ms = map(statistics.median, time_calls(dict(enumerate(calls)), ROUND_COUNT).values())
    cells = (
        f"{sgbm_ms / color_ms:.2f} / {sgbm_ms / gray_ms:.2f}"
        for color_ms, gray_ms in zip(model_ms, model_ms[len(models) :], strict=False)
    )
    return "{}x{}".format(*size), str(max_disparity), str(threads), f"{sgbm_ms:.1f} ms", *cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=list_shipped_models())
    models = parser.parse_args().model
    print("Speed-up over SGBM, from colour / from grey")
    print_table(
        ("Size", "Range", "Threads", "SGBM", *models),
        [measure_speedups(models, *case) for case in product(SIZES, MAX_DISPARITIES, THREAD_COUNTS)],
    )
