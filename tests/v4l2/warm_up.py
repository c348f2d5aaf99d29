"""Runs on the host, to fill the Numba cache and the bytecode that the guest would take minutes to compile."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
from guest_commands import RIG, RUN_OPTIONS, render_views

with TemporaryDirectory() as directory:
    RIG.save(Path(directory) / "rig.yaml")
    for name, image in zip(("left.png", "right.png"), render_views(), strict=True):
        cv2.imwrite(str(Path(directory) / name), image)
    command = [sys.executable, "-m", "densedisp_edge", "run", "left.png", "right.png", *RUN_OPTIONS]
    subprocess.run(command, cwd=directory, check=True)
