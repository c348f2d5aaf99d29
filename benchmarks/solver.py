"""Time `mrf.solve` relative to SGBM: python benchmarks/solver.py DIRECTORY, which contains kitti2015."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from densedisp_edge import mrf
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.evaluation.sgbm import create_sgbm_call
from densedisp_edge.runtime.profiling.timing import time_calls

GRID_SHAPE = 256, 512
ROUND_COUNT = 21
CASES = [  # method, directions, label_count, iterations
    ("trwp", 4, 96, 1),
    ("isgmr", 4, 96, 1),
    *((method, directions, 96, 1) for directions in (8, 16) for method in ("trwp", "isgmr")),
    *(("trwp", 4, label_count, 1) for label_count in (16, 32, 256)),
    ("trwp", 16, 16, 1),
    *((method, 4, 96, 5) for method in ("trwp", "isgmr")),
    *((method, 4, 96, 1) for method in ("sgm", "mean_field", "trws")),
]


def create_tables(label_count: int) -> dict[str, np.ndarray]:
    distance = abs(np.arange(label_count) - np.arange(label_count)[:, None])
    generate_table = np.random.default_rng(1).random((label_count, label_count))
    return {"Random": generate_table, "Truncated linear": 0.1 * np.minimum(distance, 8), "Potts": 0.1 * (distance > 0)}


def measure_case(
    run_sgbm: Callable[[], object], method: str, directions: int, label_count: int, iterations: int
) -> list[str]:
    unary = np.random.default_rng(0).random((*GRID_SHAPE, label_count), np.float32)
    solve = partial(mrf.solve, unary, method=method, directions=directions, iterations=iterations)
    calls = {name: partial(solve, table, threads=1) for name, table in create_tables(label_count).items()}
    calls |= {"two threads": partial(calls["Random"], threads=2), "sgbm": run_sgbm}
    *serial_ms, parallel_ms, sgbm_ms = map(statistics.median, time_calls(calls, ROUND_COUNT).values())
    cells = (f"{milliseconds:.0f} ms ({milliseconds / sgbm_ms:.2f})" for milliseconds in serial_ms)
    return [
        f"{method}-{directions} x{iterations}",
        str(label_count),
        *cells,
        f"{serial_ms[0] / parallel_ms:.2f}",
        f"{sgbm_ms:.0f} ms",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    pair = find_pairs(parser.parse_args().directory / "kitti2015")[0].load()
    run_sgbm = create_sgbm_call(pair.left, pair.right, 128, threads=1)
    print("The whole call on {}x{} random float32 costs and one thread (relative to SGBM)".format(*GRID_SHAPE))
    header = "Solver", "Labels", *create_tables(2), "Two-thread speed-up, random", "SGBM"
    print_table(header, [measure_case(run_sgbm, *case) for case in CASES])
