"""Profiling every combination of models, backends, precisions and image sizes on a device."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.data.datasets import load_motorcycle_scene
from densedisp_edge.errors import CandidateError, DeviceConnectionError, InputError
from densedisp_edge.export.quantization import convert_precision, measure_activation_ranges
from densedisp_edge.graph.model_file import PRECISIONS, Model
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.limits import MAX_THREADS, check_count, check_max_disparity
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.backends.registry import AUTO, check_backend_name
from densedisp_edge.runtime.profiling.job import pack_job
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.sources.factory import open_file_source
from densedisp_edge.runtime.system_info import SystemInfo

logger = logging.getLogger(__name__)

MAX_SECONDS, MAX_RUN_COUNT = 1800, 200
ENGINE_BACKEND = "tensorrt"

ImagePair = tuple[np.ndarray, np.ndarray]
Size = tuple[int, int]  # (width, height)


def load_image_pair(sources: list[Path] | None, generated_size: Size) -> tuple[ImagePair, str, list[Path]]:
    """Return the first pair of `sources`, its description for the report, and the paths of the input files.

    Without `sources`, it is scikit-image's Motorcycle if that package is installed, else a scene of `generated_size`.
    """
    if sources:
        source = open_file_source(sources)
        if (frame := next(iter(source), None)) is None:
            raise InputError(f"{sources[0]} holds no frame. Check the file.")
        return (frame.first, frame.second), source.paths[0].name, source.paths
    if not find_spec("skimage"):
        return generate_check_pair(generated_size), "a generated scene", []
    scene = load_motorcycle_scene()
    return (scene.left, scene.right), "Middlebury's Motorcycle", []


class Profiler:
    """Times every combination of its arguments. The constructor validates them and loads the models.

    Args:
        models: Names or paths, as for `Stereo`.
        backends: By default "auto", or "tensorrt" if `precisions` has fp16 or int8.
        precisions: The precisions of the TensorRT engines; by default the model's. Other backends ignore them.
        sizes: By default the size for which a model was exported, or else the `default_size` of `run`.
        seconds: How long each run is timed.
        max_disparity, threads: As for `Stereo`.
    """

    def __init__(
        self,
        models: Sequence[str | Path],
        backends: Sequence[str] = (),
        precisions: Sequence[str] = (),
        sizes: Sequence[Size] = (),
        *,
        seconds: float = 3,
        max_disparity: int | None = None,
        threads: int | None = None,
    ) -> None:
        if not 0 < seconds <= MAX_SECONDS:
            raise InputError(f"--seconds is {seconds:g}. Use a number above 0 and up to {MAX_SECONDS}.")
        check_count(1 if threads is None else threads, "--threads", 1, MAX_THREADS)
        check_max_disparity(128 if max_disparity is None else max_disparity)
        for backend in backends:
            check_backend_name(backend)
        if unknown_precisions := set(precisions) - set(PRECISIONS):
            raise InputError(f"--precision must be one of {', '.join(PRECISIONS)}, got {min(unknown_precisions)!r}.")
        if set(precisions) - {"fp32"} and ENGINE_BACKEND not in (backends := backends or [ENGINE_BACKEND]):
            raise InputError(
                f"--precision selects the precision of a TensorRT engine, but --backend is {','.join(backends)}. "
                f"Add --backend {ENGINE_BACKEND}, or leave out --precision."
            )
        self._models = [load_model(model) for model in dict.fromkeys(models)]
        self._backends, self._precisions, self._sizes = backends, precisions, sizes
        self._seconds = seconds
        self._stereo_options = {"max_disparity": max_disparity, "threads": threads}

    def _convert_precisions(self, model: Model, backend: str, pair: ImagePair) -> list[Model]:
        """Return `model` at each requested precision. int8 is calibrated on `pair`, which is enough for timing."""
        if backend != ENGINE_BACKEND or not self._precisions:
            return [model]
        needs_ranges = "int8" in self._precisions and model.precision != "int8"
        ranges = measure_activation_ranges(model, [pair]) if needs_ranges else None
        return [
            convert_precision(model, precision, ranges if precision == "int8" else None)
            for precision in self._precisions
        ]

    def run(
        self, device: Device, pair: ImagePair, default_size: Size, calibration: Calibration | None = None
    ) -> tuple[SystemInfo, list[dict[str, Any]], list[str]]:
        """Time each combination of model, backend and size on `device`, with `pair` resized to that size.

        A failed run does not stop the others. After the first finished run, Ctrl-C or a lost connection ends the
        loop without raising, so that the finished runs can be reported.

        Returns:
            The device's system information, the finished runs and the error messages, for `ReportFile.write`.
        """
        cases = [
            # Only the graph of an engine is sent, so "auto" on the device could select another backend.
            (variant, ENGINE_BACKEND if backend == AUTO and model.is_engine else backend, size)
            for model, backend in product(self._models, self._backends or [AUTO])
            for variant in self._convert_precisions(model, backend, pair)
            for size in self._sizes or [model.size or default_size]
        ]
        check_count(len(cases), "The number of runs", 1, MAX_RUN_COUNT)
        calibration_by_size = {size: calibration and calibration.at_size(size) for _, _, size in cases}
        system_info = device.get_system_info()
        runs, errors = [], []
        for index, (model, backend, size) in enumerate(cases):
            title = f"{model.name} ({', '.join(filter(None, (backend, model.precision)))}, {size[0]}x{size[1]})"
            logger.info(f"Timing {title} on {device.name}: {index + 1} of {len(cases)}")
            first, second = (cv2.resize(view, size, interpolation=cv2.INTER_AREA) for view in pair)
            stereo_options = {**self._stereo_options, "backend": backend}
            try:
                job = pack_job(model, first, second, calibration_by_size[size])
                runs.append(device.profile_model(job, model.name, stereo_options, self._seconds, title))
            except CandidateError as error:
                errors.append(str(error))
            except (KeyboardInterrupt, DeviceConnectionError) as error:
                if not runs:
                    raise
                errors.append(f"It stopped after {index} of {len(cases)} runs. {error}".strip())
                break
        if system_info.gpu and not self._backends and any(run["backend"] == "cpu" for run in runs):
            command = f"dde doctor --device {device.name}" if device.destination else "dde doctor"
            logger.warning(f"The GPU was idle. `{command}` shows why.")
        return system_info, runs, errors
