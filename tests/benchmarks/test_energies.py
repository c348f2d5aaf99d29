import json
import runpy
import sys
from pathlib import Path

import cv2
import pytest

SCRIPT = str(Path(__file__).parents[2] / "benchmarks/energies.py")


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch, capsys):
    """Return a function that runs the script with its plots in `tmp_path`, and returns its standard output."""

    def run_script(data_directory, options):
        monkeypatch.setattr(sys, "argv", [SCRIPT, str(data_directory), "--out", str(tmp_path), *options.split()])
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr().out

    return run_script


# The smallest problem covers every method and direction count. The larger ones add a Potts table and denoising.
@pytest.mark.parametrize(
    ("problem", "options", "energy_count"),
    [
        ("tsukuba", "", 26),
        ("teddy", "--directions 4 --methods isgmr trwp", 4),
        ("penguin", "--directions 4 --methods isgmr trwp", 2),
    ],
)
def test_solvers_reproduce_published_energies(real_data, tmp_path, run_benchmark, problem, options, energy_count):
    stdout = run_benchmark(real_data / "mrf", f"--problems {problem} {options}")
    assert f"{energy_count} of {energy_count} energies agree" in stdout, stdout
    assert cv2.imread(str(tmp_path / f"{problem}.png")).std() > 0


def test_benchmark_detects_energy_that_is_off_by_one(real_data, tmp_path, run_benchmark):
    (tmp_path / "tsukuba.npz").symlink_to(real_data / "mrf/tsukuba.npz")
    energies = {"ISGMR-4": {"1": {"published": 824694}}, "SGM-4": {"1": {"published": 873777 + 1}}}
    (tmp_path / "expected.json").write_text(json.dumps({"energies": {"tsukuba": energies}}))
    stdout = run_benchmark(tmp_path, "--problems tsukuba")
    assert "1 of 2 energies agree" in stdout
    assert "OUTSIDE" in stdout
