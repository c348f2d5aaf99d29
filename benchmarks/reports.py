"""Compare the p50 of `dde profile` with the sum of its stages and an external timer: python benchmarks/reports.py"""

import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
from skimage.data import stereo_motorcycle

from densedisp_edge import Stereo
from densedisp_edge.cli.terminal import print_table

CASES = (("fast", (320, 240)), ("fast", (1280, 720)), ("balanced", (640, 480)), ("accurate", (640, 480)))


def time_externally(call: Callable[[], object]) -> list[float]:
    """Return the milliseconds of each call for one second, after a second of warm-up, without the package's loop."""
    durations_ms: list[float] = []
    while sum(durations_ms) < 2000:
        durations_ms.append(1000 * timeit.timeit(call, number=1))
    return durations_ms[len(durations_ms) // 2 :]


def measure_case(model: str, size: tuple[int, int], directory: Path) -> tuple[str, ...]:
    """Return one table row. The external timer runs before and after the report, as the machine's speed drifts."""
    views = [cv2.resize(view[..., ::-1], size) for view in stereo_motorcycle()[:2]]
    match = partial(Stereo(model), *views)
    size_text = "{}x{}".format(*size)
    command = [sys.executable, "-m", "densedisp_edge", "profile", "--model", model, "--size", size_text, "--overwrite"]
    before_ms = time_externally(match)
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    external_ms = statistics.median(before_ms + time_externally(match))
    [run] = json.loads((directory / "report.json").read_bytes())["runs"]
    p50_ms = run["latency_ms"]["p50"]
    stage_sum_ms = sum(stage["ms"] for stage in run["stages"])
    return model, size_text, f"{p50_ms:.2f} ms", f"{stage_sum_ms / p50_ms - 1:+.1%}", f"{external_ms / p50_ms - 1:+.1%}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [measure_case(*case, Path(temporary_directory)) for case in CASES]
    print_table(("Model", "Size", "p50", "Sum of stages", "External timer"), rows, text_columns=2)
