"""Exporting a model as a verified ONNX file or TensorRT engine. `dde export` calls `export_model`."""

import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from densedisp_edge.errors import InputError
from densedisp_edge.export.executor import get_executor_name
from densedisp_edge.export.quantization import convert_precision, measure_activation_ranges
from densedisp_edge.files import write_atomically, write_files_atomically
from densedisp_edge.graph import model_lookup
from densedisp_edge.graph.model_file import Model
from densedisp_edge.output_paths import check_overwrite
from densedisp_edge.runtime.backends.parity import get_executor_tolerance, verify_with_executor
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.sources.factory import open_file_source

DEFAULT_ENGINE_SIZE = (640, 480)
MAX_CALIBRATION_PAIRS = 32

logger = logging.getLogger(__name__)


def export_model(
    output_path: Path,
    model: str | Path | None = None,
    *,
    size: tuple[int, int] | None = None,
    max_disparity: int | None = None,
    precision: str | None = None,
    image_paths: Sequence[Path] = (),
    trtexec: bool = False,
    device: Device | None = None,
    overwrite: bool = False,
) -> tuple[Model, str]:
    """Specialize, convert and verify a model, and write it. Nothing is written if the verification fails.

    Args:
        output_path: The file to write, ending in `.onnx` or `.engine`. An engine's graph is written next to it.
        model: A shipped name or a path. By default, the latest search in the working directory, or else the default
            shipped model.
        size: The fixed image size (width, height). By default the model's size, which may be dynamic. TensorRT needs a
            fixed size, and falls back to that of the model's search and then to `DEFAULT_ENGINE_SIZE`.
        max_disparity: The fixed disparity range in pixels. By default, the model's.
        precision: "fp32", "fp16" or "int8". By default the model's, or "fp16" for TensorRT if the model has none.
        image_paths: The stereo pairs that calibrate int8, in any form that `open_file_source` takes.
        trtexec: Whether to write the ONNX graph that needs the TensorRT plugin.
        device: The remote device that builds and verifies the model. By default, this machine.
        overwrite: Whether to replace existing outputs. The source model is never replaced.

    Returns:
        The exported model, and a description of the verification result.

    Raises:
        InputError: The arguments conflict, or an output exists.
        ModelError: The model is missing or damaged, or fails the verification.
        SetupError: TensorRT or the GPU is unavailable.
    """
    suffixes = [".onnx"] if trtexec else [".onnx", model_lookup.ENGINE_SUFFIX]
    if (suffix := output_path.suffix.lower()) not in suffixes:
        raise InputError(f"Cannot export to '{output_path.name}'. End the name with {' or '.join(suffixes)}.")
    if image_paths and precision != "int8":
        raise InputError("--images applies only to int8 calibration. Add --precision int8, or omit --images.")
    if device:
        device.get_system_info()  # an unreachable device fails here, without the retries of a job
    model, reason = model_lookup.select_default_model() if model is None else (model, "")
    is_engine = suffix == model_lookup.ENGINE_SUFFIX
    output_paths = [output_path, model_lookup.get_engine_graph_path(output_path)] if is_engine else [output_path]
    check_overwrite(output_paths, overwrite, [model_lookup.locate_model(model)])
    source = model_lookup.load_model(model)
    logger.info(f"Exporting {model}, {reason}" if reason else f"Exporting {model}")
    if is_engine or trtexec:
        size = size or source.size or model_lookup.read_search_size(Path(model)) or DEFAULT_ENGINE_SIZE
        precision = precision or source.precision or "fp16"
    exported = source.specialize(size, source.max_disparity if max_disparity is None else max_disparity)
    if precision == "int8" and exported.precision != "int8" and not image_paths:
        raise InputError("--precision int8 requires calibration images. Pass your cameras' pairs with --images.")
    if precision:
        exported = convert_precision(
            exported, precision, _calibrate_int8(exported, image_paths) if image_paths else None
        )
    if is_engine:
        return exported, _write_engine(exported, output_path, device)
    return exported, _write_graph(exported, output_path, device, trtexec)


def _calibrate_int8(model: Model, image_paths: Sequence[Path]) -> dict[str, float]:
    """Return the activation ranges on up to `MAX_CALIBRATION_PAIRS` evenly spaced pairs."""
    with open_file_source(image_paths) as source:
        step = max((source.frame_count or 0) // MAX_CALIBRATION_PAIRS, 1)
        frames = islice(source.subsample(step), MAX_CALIBRATION_PAIRS)
        return measure_activation_ranges(model, ((frame.first, frame.second) for frame in frames))


def _write_graph(model: Model, output_path: Path, device: Device | None, trtexec: bool) -> str:
    """Verify and write an ONNX file, and return a description of the verification."""
    content, tolerance = model.proto.SerializeToString(), get_executor_tolerance(model)
    agreement, executor = device.verify_model(content) if device else (verify_with_executor(model), get_executor_name())
    subject = f"On {device.name}, {executor}" if device else executor[0].upper() + executor[1:]
    description = (
        f"{subject} agrees with our runtime within {tolerance.disparity_px} px "
        f"on {agreement:.2%} of {'pixels' if tolerance.compares_all_pixels else 'valid pixels'}."
    )
    if trtexec:
        from densedisp_edge.export.tensorrt_graph import build_tensorrt_graph

        content = build_tensorrt_graph(model).SerializeToString()
        description += "\nBuild it strongly typed, with the library from `dde plugin build`. Only TensorRT can run it."
    write_atomically(output_path, content)
    return description


def _write_engine(model: Model, output_path: Path, device: Device | None) -> str:
    """Build, verify and write an engine and its graph, and return a description of the verification."""
    from densedisp_edge.runtime.backends.gpu.backend import build_verified_engine

    graph, graph_path = model.proto.SerializeToString(), model_lookup.get_engine_graph_path(output_path)
    if device:
        logger.info(f"Building the engine on {device.name}. It may take minutes.")
    engine, agreement = device.build_engine(graph) if device else build_verified_engine(model)
    write_files_atomically({graph_path: graph, output_path: engine})
    return f"It agrees with the CPU on {agreement:.2%} of valid pixels. Keep {graph_path.name} in the same directory."
