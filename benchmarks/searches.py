"""Run `dde search` with each sampler and objective, at equal CPU time. Repeat the command to run the remaining ones."""

import argparse
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from densedisp_edge.graph.model_lookup import read_best_trial

VARIANTS = {
    "annealing": ["--sampler", "annealing"],
    # This weight makes the energy difference between strides 2 and 4 equal to that of the default weights.
    "flops": ["--sampler", "annealing", "--latency-weight", "0", "--flops-weight", "0.13"],
    "random": ["--sampler", "random"],
    "tpe": ["--sampler", "tpe"],
    "nsga2": ["--sampler", "nsga2"],
}
TRIALS_PER_MINUTE = 2  # more than any search completes; it sets the cooling schedule


def run_with_time_limit(command: list[str], minutes: float) -> None:
    """Interrupt `command` after `minutes` of CPU time, including its children's. Waiting for a lock does not count."""
    process = psutil.Popen(command)
    while process.poll() is None and sum(process.cpu_times()[:4]) < 60 * minutes:
        time.sleep(1)
    if process.poll():
        sys.exit(process.returncode)
    if process.is_running():
        process.send_signal(signal.SIGINT)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=list(VARIANTS))
    parser.add_argument("--minutes", type=int, default=14, help="CPU time for the trials of each search.")
    options, search_arguments = parser.parse_known_args()
    for seed in options.seeds:
        for variant in options.variants:
            out = options.output_directory / f"{variant}-{seed}"
            if not read_best_trial(out):
                shutil.rmtree(out, ignore_errors=True)
                command = [sys.executable, "-m", "densedisp_edge", "search", "--seed", str(seed), "--out", str(out)]
                command += [*VARIANTS[variant], *search_arguments]
                run_with_time_limit(
                    [*command, "--worker", "--trials", str(TRIALS_PER_MINUTE * options.minutes)], options.minutes
                )
                subprocess.run([*command, "--trials", "1"], check=True)  # trains the best trial


if __name__ == "__main__":
    main()
