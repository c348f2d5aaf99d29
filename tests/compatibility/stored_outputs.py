"""Write every kind of file that `dde` stores, and extract the names in each file.

This module uses only the `dde` command, the public API and third-party readers, so any release can run it. To make the
samples of a release, run it with that release's Python: `python stored_outputs.py DIRECTORY`.
"""

import csv
import json
import os
import re
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import onnx
import safetensors
from typer.testing import CliRunner

from densedisp_edge import Calibration, DdeError, Stereo
from densedisp_edge.cli import app

RELEASED = Path(__file__).parents[1] / "released"
IMAGE_SIZE = (96, 64)
MAX_DISPARITY = 32
SEARCH = "search --trial-steps 3 --final-steps 3 --size 64x48 --max-disparity 32 --threads 2 --backend cpu"
TRAIN = "train --device cpu --batch 1 --max-disparity 32"
TRAIN_WITH_CHECKPOINT = f"{TRAIN} --crop 64x32 --genotype multiscale.json --steps 4 --out interrupted"

# Between them, the two genotypes have every operator type and every weight group.
MULTISCALE_GENOTYPE = {
    "version": 2,
    "space": "edge",
    "colour": True,
    "features": {"widths": [4, 4], "blocks": 1, "separable": True, "entry_kernel": 3},
    "channels": 8,
    "guide": {"widths": [4], "blocks": 1, "dilation": 2},
    "mrf": {"method": "trwp", "directions": 4, "iterations": 1, "rho": 1},
    "head": {"widths": [4, 4]},
    "reaches": [3, 1],
    "stride": 4,
    "scales": 2,
}
PAPER_GENOTYPE = {
    "version": 2,
    "space": "paper",
    "nodes": [{"op": "valid", "kernel": 37, "filters": 32}, {"op": "none"}, {"op": "norm"}],
    "median": True,
    "mrf": {"method": "trwp"},
}


def run_dde(arguments):
    """Run a `dde` command in this process, and return its output. A DdeError propagates."""
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def generate_pair():
    """Return a seeded BGR pair: a rectangle at 12 px of disparity in front of a plane at 4 px."""
    width, height = IMAGE_SIZE
    noise = np.random.RandomState(0).randint(0, 256, (2, height // 2, width // 2, 3)).astype(np.uint8)
    left, foreground = noise.repeat(2, axis=1).repeat(2, axis=2)
    right = np.roll(left, -4, axis=1)
    left[16:48, 40:80] = right[16:48, 28:68] = foreground[16:48, 40:80]
    return left, right


def summarize_model(model):
    """Return the means of the model's disparity and confidence on `generate_pair`, in a 2x3 grid of blocks."""
    result = Stereo(model, max_disparity=MAX_DISPARITY, backend="cpu")(*generate_pair())
    maps = {"disparity": result.disparity, "confidence": result.confidence}
    return {name: values.reshape(2, 32, 3, 32).mean((1, 3)).ravel().tolist() for name, values in maps.items()}


def summarize_weights(model_directory):
    """Return `summarize_model` of a graph that is built from the stored weights, by a negligible training step."""
    with tempfile.TemporaryDirectory() as output:
        run_dde(f"{TRAIN} --model '{model_directory}' --crop 64x32 --steps 1 --learning-rate 1e-7 --out '{output}'")
        return summarize_model(output)


def write_inputs():
    """Write the genotypes, a one-pair data set and a rig into the working directory."""
    Path("multiscale.json").write_text(json.dumps(MULTISCALE_GENOTYPE))
    Path("paper.json").write_text(json.dumps(PAPER_GENOTYPE))
    left, right = generate_pair()
    disparity_png = np.full(left.shape[:2], 4 * 256, np.uint16)
    disparity_png[16:48, 40:80] = 12 * 256
    for name, image in {"left": left, "right": right, "disparity": disparity_png}.items():
        Path("pairs", name).mkdir(parents=True)
        cv2.imwrite(f"pairs/{name}/0.png", image)
    Calibration(size=IMAGE_SIZE, focal_px=80, centre_px=(47.5, 31.5), baseline=0.1).save("rectified.yaml")


def render_chessboards(pair_count):
    """Yield 320x240 pairs of a 9x6 chessboard with 30 mm squares, from an ideal rig with an 80 mm baseline."""
    squares = np.pad(np.indices((7, 10)).sum(0) % 2 * 210 + 20, 1, constant_values=230)
    texture = np.kron(squares, np.ones((24, 24))).astype(np.uint8)
    texture_to_meters = np.array([[0.03 / 24, 0, -0.18], [0, 0.03 / 24, -0.135], [0, 0, 1]])
    camera_matrix = np.array([[520, 0, 319.5], [0, 520, 239.5], [0, 0, 1]])
    random = np.random.RandomState(1)
    for _ in range(pair_count):
        rotation = cv2.Rodrigues(random.uniform(-1, 1, 3) * (0.5, 0.5, 0.2))[0]
        x, y = random.uniform(-0.07, 0.07, 2)
        views = []
        for offset in (0.04, -0.04):
            homography = camera_matrix @ np.column_stack([rotation[:, :2], (x + offset, y, 0.52)]) @ texture_to_meters
            view = cv2.warpPerspective(texture, homography, (640, 480), borderValue=170)
            views.append(cv2.resize(view, (320, 240), interpolation=cv2.INTER_AREA))
        yield views


def write_models(steps=1):
    run_dde(f"{TRAIN} --crop 64x32 --genotype multiscale.json --steps {steps} --out multiscale")
    run_dde(f"{TRAIN} --crop 37x37 --genotype paper.json --steps {steps} --out paper")


def write_exports():
    for precision in ("fp32", "fp16", "int8 --images pairs"):
        run_dde(f"export {precision[:4]}.onnx --model multiscale --max-disparity 32 --precision {precision}")
    run_dde("export trtexec.onnx --model multiscale --max-disparity 32 --size 96x64 --trtexec")


def interrupt_training(arguments):
    """Run `dde train` until its third step. Each step advances the clock past the checkpoint interval."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    optimizers = []
    read_clock = time.monotonic

    def count_step(optimizer, *_):
        if optimizers.count(optimizer) == 2:
            raise KeyboardInterrupt
        optimizers.append(optimizer)

    with (
        register_optimizer_step_pre_hook(count_step),
        mock.patch("time.monotonic", lambda: read_clock() + 60 * len(optimizers)),
    ):
        assert CliRunner().invoke(app, arguments).exit_code == 130


def write_checkpoints():
    interrupt_training(TRAIN_WITH_CHECKPOINT)
    interrupt_training(f"{TRAIN} --crop 37x37 --genotype paper.json --steps 4 --out paper-interrupted")


def write_searches():
    run_dde(f"{SEARCH} --trials 1 --out search")
    # No candidate meets this budget, so the large initial network of the paper space is recorded but not trained.
    try:
        run_dde(f"{SEARCH} --space paper --sampler random --trials 1 --max-latency 0.01ms --out random-paper")
    except DdeError as error:
        if "0.01" not in str(error):
            raise


def write_rigs():
    Path("chessboards").mkdir()
    for index, views in enumerate(render_chessboards(10)):
        cv2.imwrite(f"chessboards/{index}.png", np.hstack(views))
    run_dde("calibrate chessboards --board 9x6 --square 30mm --lens pinhole --out rigs/dde.yaml")
    rig = Calibration.load("rigs/dde.yaml")
    for path, file_format in (("opencv.yaml", "opencv"), ("opencv.xml", "opencv"), ("ros", "ros")):
        rig.save(f"rigs/{path}", file_format)


def write_config():
    """Store a camera and a device. A script that replaces ssh runs the device's commands on this machine."""
    run_dde("camera add front rtsp://127.0.0.1:8554/front")
    ssh = Path("bin/ssh").absolute()
    ssh.parent.mkdir()
    ssh.write_text('#!/bin/sh\nfor command; do :; done\nexec sh -c "$command"\n')
    ssh.chmod(0o755)
    search_path = os.pathsep.join([str(ssh.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    with mock.patch.dict(os.environ, PATH=search_path):
        run_dde("device add jetson user@jetson.invalid --port 2222 --python python")


def write_results():
    matching = "--model fast --max-disparity 32 --backend cpu"
    run_dde(f"run pairs {matching} --calib rectified.yaml --save raw,disparity,confidence,depth,points --out run")
    run_dde(f"eval --data pairs {matching} --baseline sgbm --json evaluation.json")
    run_dde(f"profile pairs {matching} --size 96x64 --seconds 0.1 --out profile.html")


# Each writer needs `write_inputs`, and `write_exports` needs `write_models`. A pattern matches the files to compare.
OUTPUT_PATTERNS = {
    write_models: ["multiscale/*", "paper/*"],
    write_exports: ["*.onnx"],
    write_checkpoints: ["*interrupted/*"],
    write_searches: ["search/**/*.*", "random-paper/*.*"],
    write_rigs: ["rigs/**/*.*"],
    write_config: ["config/**/*.json"],
    write_results: ["run/**/*.*", "evaluation.json", "profile.json"],
}


def list_json_keys(value, prefix=""):
    """Return the dotted path of each key in `value`, also inside strings that hold a JSON object."""
    if isinstance(value, str) and value.startswith("{"):
        value = json.loads(value)
    if isinstance(value, list):
        return {key for item in value for key in list_json_keys(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith("versions."):  # those keys depend on the installed libraries
        return set()
    return {key for name, item in value.items() for key in (prefix + name, *list_json_keys(item, f"{prefix}{name}."))}


def list_onnx_names(path):
    model = onnx.load(path)
    names = {f"metadata {key}" for key in list_json_keys({entry.key: entry.value for entry in model.metadata_props})}
    names |= {f"opset {opset.domain} {opset.version}" for opset in model.opset_import}
    names |= {f"input {tensor.name}" for tensor in model.graph.input}
    names |= {f"output {tensor.name}" for tensor in model.graph.output}
    names |= {f"initializer {tensor.name}" for tensor in model.graph.initializer}
    for function in model.functions:
        names.add(f"function {function.domain}.{function.name}({', '.join(sorted(function.attribute))})")
    for node in model.graph.node:
        attributes = sorted(attribute.name for attribute in node.attribute)
        names.add(f"operator {node.domain}.{node.op_type}({', '.join(attributes)})")
    return names


def list_tensor_names(path):
    with safetensors.safe_open(path, "numpy") as file:
        names = {f"tensor {name} {file.get_slice(name).get_shape()}" for name in file.keys()}  # noqa: SIM118
        return names | {f"metadata {key}" for key in list_json_keys(file.metadata())}


def list_study_names(path):
    with closing(sqlite3.connect(path)) as database:
        names = {f"study {name}" for (name,) in database.execute("SELECT study_name FROM studies")}
        names |= {f"dde_weights.{column[1]}" for column in database.execute("PRAGMA table_info(dde_weights)")}
        for name, distribution in database.execute("SELECT param_name, distribution_json FROM trial_params"):
            attributes = json.loads(distribution)["attributes"]
            names.add(f"parameter {name} {attributes.get('choices') or [attributes['low'], attributes['high']]}")
        for table in ("study_user_attributes", "trial_user_attributes"):
            for key, value in database.execute(f"SELECT key, value_json FROM {table}"):
                names |= list_json_keys({key: json.loads(value)}, f"{table}.")
        return names


def list_stored_names(path):
    """Return the keys, columns, tensor names, operator types and other identifiers in the file, sorted."""
    match path.suffix:
        case ".json":
            names = list_json_keys(json.loads(path.read_bytes()))
        case ".onnx":
            names = list_onnx_names(path)
        case ".safetensors":
            names = list_tensor_names(path)
        case ".db":
            names = list_study_names(path)
        case ".csv":
            names = [",".join(next(csv.reader(path.read_text().splitlines())))]
        case ".yaml":
            names = re.findall(r"\b([A-Za-z]\w*):(?=\s)", path.read_text())
        case ".xml":
            names = re.findall(r"<(\w+)", path.read_text())
        case ".ply":
            names = re.findall(r"(?:format|property) .*", path.read_bytes().partition(b"end_header")[0].decode())
        case _:
            names = []
    return sorted(set(names))


def describe_outputs(writer):
    """Return `list_stored_names` for each non-hidden file that `writer` left in the working directory."""
    paths = sorted(path for pattern in OUTPUT_PATTERNS[writer] for path in Path().glob(pattern))
    return {path.as_posix(): list_stored_names(path) for path in paths if not path.name.startswith(".")}


def write_samples(directory):
    """Write all outputs into `directory`, with their names in names.json and the models' values in values.json."""
    directory.mkdir()
    os.chdir(directory)
    os.environ.update(XDG_CONFIG_HOME=str(directory / "config"), XDG_CACHE_HOME=str(directory / "cache"))
    write_inputs()
    write_models(steps=60)
    for writer in list(OUTPUT_PATTERNS)[1:]:
        writer()
    names = {writer.__name__: describe_outputs(writer) for writer in OUTPUT_PATTERNS}
    Path("names.json").write_text(json.dumps(names, indent=0) + "\n")

    directories = [*sorted(RELEASED.glob("search-*")), *map(directory.joinpath, ("search", "multiscale"))]
    graphs = [directory / name for name in ("paper", "fp32.onnx", "fp16.onnx", "int8.onnx")]
    values = {
        "graphs": {path.name: summarize_model(path) for path in directories + graphs},
        "weights": {path.name: summarize_weights(path) for path in directories},
    }
    Path("values.json").write_text(json.dumps(values, indent=0) + "\n")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]).absolute())
