import re
import runpy
import sys
from pathlib import Path

import cv2
import pytest


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that runs an example, checks its image, and returns the numbers that `pattern` captures."""

    def run_script(name, pattern, *arguments):
        script = str(Path(__file__).parents[1] / f"examples/{name}.py")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(script, run_name="__main__")
        assert cv2.imread(f"dde-examples/{name}.png").std() > 0
        return list(map(float, re.findall(pattern, capsys.readouterr().out)))

    return run_script


def test_stereo_example_ranks_methods_by_error(run_example):
    winner_takes_all, sgm, isgmr, trwp = run_example("stereo", r"([\d.]+)% off")
    assert winner_takes_all / 3 > sgm > isgmr > trwp


def test_denoising_example_raises_psnr(run_example):
    noisy, masked, denoised, inpainted = run_example("denoising", r"([\d.]+) dB")
    assert denoised > noisy + 5
    assert inpainted > masked + 10


def test_segmentation_example_gains_from_end_to_end_training(run_example):
    scores = run_example("segmentation", r"mIoU ([\d.]+)%", "--steps", "60", "--test-scenes", "40")
    baseline, longer_training, untrained_layer, end_to_end = scores
    assert end_to_end > untrained_layer > baseline
    assert end_to_end > longer_training + 3
