"""Compare the solvers' energies with the paper's tables, and plot them: python benchmarks/energies.py DIRECTORY

DIRECTORY contains expected.json and, for each problem, an .npz file with the arrays `unary` and `pairwise`.
"""

import argparse
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from densedisp_edge import mrf
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.files import write_atomically

PROBLEMS = ("tsukuba", "teddy", "penguin", "house")
PROBLEMS_IN_THOUSANDS = ("penguin", "house")
METHODS = {"MF": "mean_field", "SGM": "sgm", "TRWS": "trws", "ISGMR": "isgmr", "TRWP": "trwp"}
TOLERANCES = {"MF": 2e-3, "SGM": 0.0, "TRWS": 1e-4, "ISGMR": 0.0, "TRWP": 1e-3}  # relative
HOUSE_TRWS_TOLERANCE = 3e-4  # applies to the exact sum
LINE_STYLES = {"4": "-", "8": "--", "16": ":"}  # by number of directions


def compute_float32_energy(unary: np.ndarray, pairwise: np.ndarray, labels: np.ndarray) -> float:
    """Sum as the paper did: in float32 and raster order, with each pixel's cost, right edge and lower edge.

    The result is inexact above 2^24.
    """
    terms = np.zeros((*labels.shape, 3), np.float32)
    terms[..., 0] = np.take_along_axis(unary, labels[..., None], 2)[..., 0]
    terms[:, :-1, 1] = pairwise[labels[:, :-1], labels[:, 1:]]
    terms[:-1, :, 2] = pairwise[labels[:-1], labels[1:]]
    return float(terms.cumsum(dtype=np.float32)[-1])


@dataclass(frozen=True)
class Comparison:
    """One published energy and the measured one."""

    solver: str  # such as TRWP-4
    iterations: int
    published_energy: int
    measured_energy: int  # summed and rounded as in the paper
    tolerance: float
    history: list[tuple[float, float]]

    @property
    def relative_difference(self) -> float:
        return self.measured_energy / self.published_energy - 1

    @property
    def is_within_tolerance(self) -> bool:
        return abs(self.relative_difference) <= self.tolerance

    def format_row(self) -> tuple[str, ...]:
        seconds, exact_energy = self.history[-1]
        numbers = self.iterations, self.published_energy, self.measured_energy, exact_energy
        status = "equal" if self.relative_difference == 0 else "within" if self.is_within_tolerance else "OUTSIDE"
        return (
            self.solver,
            *(f"{number:,.0f}" for number in numbers),
            f"{self.relative_difference:+.3%}",
            f"{self.tolerance:.2%}",
            status,
            f"{seconds:.2f} s",
        )


def compare_energies(directory: Path, problem: str, methods: list[str], directions: list[str]) -> Iterator[Comparison]:
    """Solve `problem` once for each published energy of the selected methods and direction counts."""
    with np.load(directory / f"{problem}.npz") as arrays:
        unary, pairwise = arrays["unary"], arrays["pairwise"]
    for solver, entries in json.loads((directory / "expected.json").read_text())["energies"][problem].items():
        name, direction_count = solver.split("-")
        if METHODS[name] not in methods or direction_count not in directions:
            continue
        uses_exact_sum = (problem, name) == ("house", "TRWS")
        tolerance = HOUSE_TRWS_TOLERANCE if uses_exact_sum else TOLERANCES[name]
        mrf.solve(unary[:2, :2], pairwise, METHODS[name], int(direction_count), 2)  # compiles the kernels
        for iterations, entry in entries.items():
            solution = mrf.solve(unary, pairwise, METHODS[name], int(direction_count), int(iterations), trace=True)
            energy = solution.energy if uses_exact_sum else compute_float32_energy(unary, pairwise, solution.labels)
            energy = round(energy / (1000 if problem in PROBLEMS_IN_THOUSANDS else 1))
            yield Comparison(solver, int(iterations), entry["published"], energy, tolerance, solution.history)


def plot_histories(problem: str, comparisons: list[Comparison]) -> bytes:
    """Return a PNG of energy against time, for the longest run of each solver."""
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for solver, history in {comparison.solver: comparison.history for comparison in comparisons}.items():
        name, direction_count = solver.split("-")
        seconds, energies = np.transpose(history)
        axes.loglog(
            seconds, energies, LINE_STYLES[direction_count], color=f"C{list(METHODS).index(name)}", label=solver
        )
    axes.set(title=problem.title(), xlabel="Seconds", ylabel="4-connected energy")
    figure.legend(loc="outside right upper")
    figure.savefig(png := io.BytesIO(), format="png", dpi=120)
    return png.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--methods", nargs="+", choices=METHODS.values(), default=list(METHODS.values()))
    parser.add_argument("--directions", nargs="+", choices=LINE_STYLES, default=list(LINE_STYLES))
    parser.add_argument("--out", type=Path, default=Path("dde-energies"), help="output directory for the plots")
    options = parser.parse_args()
    for name in ("expected.json", *(f"{problem}.npz" for problem in options.problems)):
        if not (options.directory / name).is_file():
            parser.error(f"{options.directory} has no {name}. Pass the directory of the energy problems.")
    agreements = []
    for problem in options.problems:
        comparisons = list(compare_energies(options.directory, problem, options.methods, options.directions))
        print(
            problem.title() + ("; Published and Measured are in thousands" if problem in PROBLEMS_IN_THOUSANDS else "")
        )
        header = (
            "Solver",
            "Iterations",
            "Published",
            "Measured",
            "Exact sum",
            "Difference",
            "Tolerance",
            "Status",
            "Time",
        )
        print_table(header, (comparison.format_row() for comparison in comparisons))
        write_atomically(options.out / f"{problem}.png", plot_histories(problem, comparisons))
        agreements += [comparison.is_within_tolerance for comparison in comparisons]
    print(f"{sum(agreements)} of {len(agreements)} energies agree. The plots are in {options.out}.")


if __name__ == "__main__":
    main()
