"""The runtime on aarch64, under qemu-user. `make test-arm` creates the interpreter and runs this file."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from densedisp_edge.data.images import write_image
from kernel_assembly import run_and_get_assembly

AARCH64_PYTHON = Path(__file__).parents[2] / ".venv-arm/bin/python"


@pytest.fixture
def image_paths(tmp_path, scene):
    """The first KITTI pair if DDE_DATA is set, else a procedural one."""
    if data_directory := os.environ.get("DDE_DATA"):
        training_directory = Path(data_directory).absolute() / "kitti2015/training"
        return [min((training_directory / camera).glob("*.png")) for camera in ("image_2", "image_3")]
    write_image(tmp_path / "left.png", scene.left)
    write_image(tmp_path / "right.png", scene.right)
    return [tmp_path / "left.png", tmp_path / "right.png"]


def test_neon_disparities_equal_host_disparities(dde, tmp_path, image_paths):
    machine = subprocess.check_output([AARCH64_PYTHON, "-c", "import platform; print(platform.machine())"], text=True)
    assert machine == "aarch64\n"
    options = "--model fast --backend cpu --save disparity --format npy"
    arguments = ["run", *image_paths, *options.split(), "--out", tmp_path / "aarch64"]
    _, assembly = run_and_get_assembly(AARCH64_PYTHON, arguments, tmp_path / "numba")
    assert re.search(r"smin\s+v\d+\.8h", assembly["sweep"])
    assert re.search(r"fmla\s+v\d+\.4s", assembly["run_bands"])

    dde("run '{}' '{}' {} --out host".format(*image_paths, options))
    [actual], [expected] = (map(np.load, (tmp_path / name).glob("*.npy")) for name in ("aarch64", "host"))
    assert np.isfinite(expected).mean() > 0.5
    np.testing.assert_array_equal(actual, expected)
