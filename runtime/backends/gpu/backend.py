"""The `Backend` for every GPU runner: one stream, pre- and postprocessing, and a parity check before first use."""

from functools import cache

from densedisp_edge import tracing
from densedisp_edge.calib.health.state import Health
from densedisp_edge.cpu.thread_pool import get_default_thread_count
from densedisp_edge.errors import DdeError, SetupError
from densedisp_edge.genotype import PaperGenotype
from densedisp_edge.graph.model_file import Model
from densedisp_edge.runtime.backends.base import HealthCheck, InputPair
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.context import ExecutionContext, Runner
from densedisp_edge.runtime.backends.gpu.driver import CudaStream, get_gpu
from densedisp_edge.runtime.backends.gpu.engine_cache import EngineCache
from densedisp_edge.runtime.backends.gpu.frame_io import FrameIO
from densedisp_edge.runtime.backends.parity import (
    TOLERANCES,
    compute_agreement,
    compute_reference_result,
    generate_check_pair,
)
from densedisp_edge.runtime.backends.registry import BACKENDS
from densedisp_edge.runtime.result import Result
from densedisp_edge.trt_mrf.bindings import load_library


class _Pipeline:
    """Preprocessing, the network and postprocessing at one image size."""

    def __init__(self, context: ExecutionContext, runner: Runner, cached_engine: bytes | None) -> None:
        self.context = context
        self.agreement: float | None = None  # with the CPU, once this process has measured it
        self._frame_io: FrameIO | None = None
        self._launch, create_timed_launch, self.engine = runner.compile_network(context, cached_engine)
        self._get_timed_launch = cache(create_timed_launch)

    def __call__(self, frames: InputPair, check_health: HealthCheck | None) -> Result:
        frame_io, is_on_device = self._frame_io, isinstance(frames.first, DeviceArray)
        if not frame_io or (frame_io.rectifier, frame_io.returns_device_arrays) != (frames.rectifier, is_on_device):
            frame_io = self._frame_io = FrameIO(self.context, frames.rectifier, is_on_device)
        is_timed = self.context.stream.is_timed = tracing.get_current_timer() is not None
        launch_network = self._get_timed_launch() if is_timed else self._launch
        frame_io.preprocess(frames)
        rectified = frame_io.download_views() if check_health else None
        launch_network()
        # The CPU checks the rig while the GPU runs the network.
        return frame_io.postprocess(check_health(rectified) if check_health and rectified else Health())


class GpuBackend:
    """Runs a model on the GPU with one of the registry's runners.

    Args:
        name: A key of `BACKENDS` whose row uses the GPU.
        max_disparity: The disparity range in pixels.
        threads: The CPU thread count of the parity check.
        verifies: Whether a newly compiled network is compared with the CPU and then cached. Timing untrained networks
            disables it.

    Raises:
        SetupError: If the runner is unavailable, or does not support `model`.
    """

    def __init__(self, name: str, model: Model, max_disparity: int, threads: int, *, verifies: bool = True) -> None:
        self.name, self._gpu, self._verifies = name, get_gpu(), verifies
        self._model, self._max_disparity, self._thread_count = model, max_disparity, threads
        if isinstance(model.genotype, PaperGenotype) and not BACKENDS[name].supports_paper_networks:
            raise SetupError(
                f"{model.name} is one of the paper's networks, which the {name} backend does not support. Use the "
                f"{' or '.join(other for other, spec in BACKENDS.items() if spec.supports_paper_networks)} backend."
            )
        with self._gpu.activate():
            self.runner: Runner = BACKENDS[name].load_class()(self._gpu, model)
            self._library, self._stream = load_library(self.runner.library_path), CudaStream(self._gpu)
        self.precision, self.gpu_bytes = self.runner.precision, 0
        self._pipeline: _Pipeline | None = None

    def compile_network(self, size: tuple[int, int]) -> None:
        """Compile the network for `size` (width, height), unless that is the current size."""
        self._get_pipeline(size)

    def _get_pipeline(self, size: tuple[int, int]) -> _Pipeline:
        if self._pipeline and self._pipeline.context.model.size == size:
            return self._pipeline
        self._pipeline = None  # frees its device memory before the next is allocated
        model = self._model.specialize(size, self._max_disparity)
        engine_cache = EngineCache(model, self.name, self.precision, self.runner.version, self._gpu)
        cached_engine, self._stream.is_timed = engine_cache.read(), False
        with self._gpu.activate():
            try:
                free_bytes = self._gpu.call("cuMemGetInfo")
                pipeline = _Pipeline(ExecutionContext(model, self._stream, self._library), self.runner, cached_engine)
                self.gpu_bytes = max(free_bytes - self._gpu.call("cuMemGetInfo"), 0)
            except (DdeError, MemoryError):
                raise
            except Exception as error:  # torch, onnxruntime and TensorRT each raise their own types
                cause = " ".join(str(error).split())
                raise SetupError(f"The {self.name} backend could not start ({cause}). Run `dde doctor`.") from error
        if self._verifies and pipeline.engine != cached_engine:
            pipeline.agreement = self._check_parity(pipeline, size)
            engine_cache.write(pipeline.engine)
        self._pipeline = pipeline
        return pipeline

    def _check_parity(self, pipeline: _Pipeline, size: tuple[int, int]) -> float:
        """Return the agreement with the CPU on a generated pair, or raise SetupError if it is too low."""
        frames, tolerance = InputPair(*generate_check_pair(size, self._max_disparity)), TOLERANCES[self.precision]
        expected = compute_reference_result(pipeline.context.model, frames, self._thread_count)
        with self._gpu.activate():
            actual = pipeline(frames, None)
        if (
            agreement := compute_agreement(expected, actual.disparity, actual.confidence, tolerance)
        ) < tolerance.min_agreement:
            raise SetupError(
                f"The {self.name} backend agrees with the CPU on {agreement:.1%} of valid pixels, and "
                f"{self.precision} needs {tolerance.min_agreement:.0%}, so it was not used. Export the model with a "
                "higher --precision, or run `dde doctor`."
            )
        return agreement

    def verify(self, size: tuple[int, int]) -> tuple[bytes, float]:
        """Compile the network for `size` (width, height) and compare it with the CPU, even if it was cached.

        Returns:
            The serialized engine, or b"" if the runner has none, and the fraction of valid pixels that agree.

        Raises:
            SetupError: If that fraction is below the tolerance of the runner's precision.
        """
        pipeline = self._get_pipeline(size)
        return pipeline.engine, pipeline.agreement or self._check_parity(pipeline, size)

    def __call__(self, frames: InputPair, check_health: HealthCheck | None = None) -> Result:
        """Match one pair; see `Backend`."""
        pipeline = self._get_pipeline(frames.size)
        with self._gpu.activate():
            return pipeline(frames, check_health)


def build_verified_engine(model: Model) -> tuple[bytes, float]:
    """Return the TensorRT engine of a fixed-size `model`, cached or newly built, and its agreement with the CPU."""
    assert model.size
    return GpuBackend("tensorrt", model, model.max_disparity, get_default_thread_count()).verify(model.size)
