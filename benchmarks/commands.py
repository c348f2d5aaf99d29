"""Time and peak memory of each command in a fresh process, on typical and large inputs: python benchmarks/commands.py

Kernels are cached by a first, unmeasured run. Arguments select the rows whose names contain them.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time

WRITE_INPUTS_CODE = """
import os, cv2, numpy, skimage.data
from densedisp_edge import Calibration
from densedisp_edge.calib.lens import Lens
from densedisp_edge.calib.camera_model import StereoCameraModel
*views, truth = skimage.data.stereo_motorcycle()
for side, view in zip(("left", "right"), views):
    for name, size in (("kitti", (1242, 375)), ("large", (3872, 2592)), ("small", (96, 64))):
        cv2.imwrite(f"{name}-{side}.png", cv2.resize(view[..., ::-1], size, interpolation=cv2.INTER_AREA))
numpy.save("small-disparity.npy", cv2.resize(truth, (96, 64), interpolation=cv2.INTER_NEAREST) * 96 / 741)
for kind, suffix in (("left", "png"), ("right", "png"), ("disparity", "npy")):
    os.makedirs(f"many/{kind}")
    for number in range(3334):
        os.link(f"small-{kind}.{suffix}", f"many/{kind}/{number}.{suffix}")
lens = Lens((3000.0, 3000.0), (1935.5, 1295.5), (0.001, 0, 0, 0))
camera_model = StereoCameraModel.from_pose(lens, lens, [0, 0, 0], [-0.1, 0, 0])
Calibration.from_camera_model(camera_model, (3872, 2592)).save("rig.yaml")
"""
FIRST_FRAME_CODE = (
    "import cv2, densedisp_edge as d; d.Stereo()(cv2.imread('kitti-left.png'), cv2.imread('kitti-right.png'))"
)
LARGE_ARGUMENTS = "large-left.png large-right.png --max-disparity 512"
COMMANDS = {
    "--help": "--help",
    "run, 1242x375": "run kitti-left.png kitti-right.png --out 1",
    "export": "export a.onnx",
    "profile": "profile --out 2.html",
    "doctor": "doctor",
    **{
        f"run, 10 MP, {name}": f"run {LARGE_ARGUMENTS} --model {name} --out {name}"
        for name in ("fast", "balanced", "accurate")
    },
    "run, 10 MP, rectified, to points": f"run {LARGE_ARGUMENTS} --calib rig.yaml --save picture,depth,points --out 3",
    "export, 10 MP": "export b.onnx --size 3872x2592 --max-disparity 512",
    "run, 3334 pairs of 96x64": "run many --max-disparity 32 --out 4",
    "eval, 10,002 files": "eval --data many --json 5.json",
    "train one step, 10,002 files": "train --data many --steps 1 --crop 64x32 --out 6",
}


def measure_process(arguments: list[str], directory: str) -> tuple[float, float]:
    """Return the elapsed seconds and the peak resident set size in MB."""
    start, command = time.perf_counter(), [sys.executable, *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    rows = {"from Python's start to a first frame": ["-c", FIRST_FRAME_CODE]}
    rows |= {f"dde {name}": ["-m", "densedisp_edge", *shlex.split(command)] for name, command in COMMANDS.items()}
    with tempfile.TemporaryDirectory() as directory:
        measure_process(["-c", WRITE_INPUTS_CODE], directory)
        for model, max_disparity in (("fast", "512"), ("balanced", "32"), ("balanced", "128"), ("accurate", "512")):
            options = ["--model", model, "--max-disparity", max_disparity, "--overwrite"]
            measure_process(["-m", "densedisp_edge", "run", "kitti-left.png", "kitti-right.png", *options], directory)
        for name, arguments in rows.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                print("{:42}{:6.2f} s {:5.0f} MB".format(name, *measure_process(arguments, directory)), flush=True)
