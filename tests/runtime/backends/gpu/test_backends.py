"""The backends that use torch, onnxruntime or TensorRT. On the emulated GPU, those libraries compute on the CPU."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from typer.testing import CliRunner

import emulation
from convolution_checks import create_unusual_model
from densedisp_edge import Calibration, DdeError, Stereo, tracing
from densedisp_edge.cli import app
from densedisp_edge.errors import SetupError
from densedisp_edge.export import tensorrt_builder
from densedisp_edge.files import get_cache_directory
from densedisp_edge.genotype import PaperGenotype
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.graph.operators import CONFIDENCE_FILTER
from densedisp_edge.runtime import diagnostics
from densedisp_edge.runtime.backends import selector
from densedisp_edge.runtime.backends.gpu import onnxruntime_runner, operators, torch_runner
from densedisp_edge.runtime.backends.gpu.backend import GpuBackend
from densedisp_edge.runtime.backends.parity import STRICT_TOLERANCE, TOLERANCES, compute_agreement, generate_check_pair
from densedisp_edge.runtime.backends.registry import BACKENDS
from densedisp_edge.runtime.profiling.job import pack_job, run_job
from densedisp_edge.runtime.profiling.latency import Workload, measure_model_latency
from densedisp_edge.runtime.system_info import read_system_info
from densedisp_edge.trt_mrf.build import find_tensorrt_headers

PAIR, MAX_DISPARITY = generate_check_pair((53, 29), 32), 32
needs_emulator = pytest.mark.skipif(
    not emulation.IS_ENABLED, reason="needs FakeTensorRt, which runs only on the emulated GPU"
)
pytestmark = pytest.mark.usefixtures("isolated_user_directories")


def match_pair(backend, model="fast"):
    stereo = Stereo(model, max_disparity=MAX_DISPARITY, backend=backend)
    return stereo, stereo(*PAIR)


def assert_agrees(backend, model, tolerance=TOLERANCES["fp16"]):
    stereo, reference = (Stereo(model, max_disparity=MAX_DISPARITY, backend=name) for name in (backend, "cpu"))
    for pair in (PAIR, [image[::-1] for image in PAIR]):
        actual, expected = stereo(*pair), reference(*pair)
        assert compute_agreement(expected, actual.disparity, actual.confidence, tolerance) >= tolerance.min_agreement


def defer_launches(monkeypatch, module, class_name):
    """Make a launch class that computes on the host run in stream order, like a kernel."""
    launch_class = getattr(module, class_name)

    def create_deferred_launch(context, *arguments):
        launch = launch_class(context, *arguments)
        return lambda: emulation.enqueue_callback(context.stream.handle, launch)

    monkeypatch.setattr(module, class_name, create_deferred_launch)


@pytest.mark.parametrize("model", ["fast", "accurate", "unusual"])
def test_torch_in_float32_agrees_on_all_pixels(model, device, monkeypatch):
    model = create_unusual_model() if model == "unusual" else model
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if emulation.IS_ENABLED:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(
            torch,
            "as_tensor",
            lambda array, device: torch.from_numpy(emulation.view_as_numpy(array.pointer, array.shape)),
        )
        monkeypatch.delattr(torch_runner.TorchRunner, "capture_graph")
        defer_launches(monkeypatch, torch_runner, "_LayerLaunch")
    tolerance = STRICT_TOLERANCE._replace(disparity_px=0.1, min_agreement=0.995)
    assert_agrees("torch", model, tolerance)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnxruntime_agrees_with_cpu(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime", exc_type=ModuleNotFoundError)
    if emulation.IS_ENABLED:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [onnxruntime_runner.PROVIDER])
        with pytest.raises(DdeError, match="could not start"):
            match_pair("cuda")
        monkeypatch.setattr(onnxruntime_runner, "PROVIDER", "CPUExecutionProvider")
        monkeypatch.setattr(onnxruntime_runner, "DEVICE_TYPE", "cpu")
        defer_launches(monkeypatch, onnxruntime_runner, "_SessionLaunch")
    elif onnxruntime_runner.PROVIDER not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    assert_agrees("cuda", "accurate")


class FakeTensorRt(tensorrt_builder.TensorRtBuilder):
    """Uses the ONNX graph as its engine, and runs it in onnxruntime, behind mocks of tensorrt-lean's classes."""

    def __init__(self):
        import tensorrt_lean as lean_api

        self.lean_api, self.build_count, self.error_px = lean_api, 0, 0
        runtime = Mock(spec_set=lean_api.Runtime, deserialize_cuda_engine=self._deserialize)
        super().__init__(
            SimpleNamespace(
                __version__="10.3.0", ILogger=lean_api.ILogger, IProfiler=lean_api.IProfiler, Runtime=lambda _: runtime
            )
        )

    def load_plugin(self, library):
        assert library.exists()

    def build_engine(self, graph, timings):
        self.build_count += 1
        graph.functions.extend(function for function in load_model("fast").proto.functions if function.name == "Match")
        for node in graph.graph.node:
            del node.attribute[len(node.attribute) - 2 * (node.op_type == "Match") :]
        return graph.SerializeToString()

    def _deserialize(self, engine):
        import onnxruntime

        session, addresses = onnxruntime.InferenceSession(engine), {}

        def compute():
            if isinstance(context.profiler, self.lean_api.IProfiler):
                for layer in ("Conv_2 + Relu_3", "Match_40", "Reformatting CopyNode"):
                    context.profiler.report_layer_time(layer, 1.0)
            feed = {
                tensor.name: emulation.view_as_numpy(addresses[tensor.name], tensor.shape, np.uint8)
                for tensor in session.get_inputs()
            }
            for tensor, values in zip(session.get_outputs(), session.run(None, feed), strict=True):
                emulation.view_as_numpy(addresses[tensor.name], values.shape)[:] = values + self.error_px * (
                    tensor.name == "disparity"
                )

        context = Mock(
            spec_set=self.lean_api.IExecutionContext,
            set_tensor_address=addresses.setdefault,
            execute_async_v3=lambda stream: emulation.enqueue_callback(stream, compute),
        )
        return Mock(spec_set=self.lean_api.ICudaEngine, create_execution_context=lambda: context)


@pytest.fixture
def tensorrt(monkeypatch):
    if emulation.IS_ENABLED:
        fake = FakeTensorRt()
        monkeypatch.setattr(tensorrt_builder, "load_tensorrt", lambda: fake)
        return fake


def test_tensorrt_agrees_with_cpu(tensorrt):
    if not emulation.IS_ENABLED and not find_spec("tensorrt"):
        pytest.skip("needs tensorrt")
    if not emulation.IS_ENABLED and not find_tensorrt_headers():
        pytest.skip("needs TensorRT's headers; set TENSORRT_INCLUDE_DIR")
    assert_agrees("tensorrt", "fast")


@needs_emulator
def test_engine_is_cached_until_stale_or_damaged(tensorrt, caplog):
    for _ in range(2):
        assert match_pair("tensorrt")[0].backend.name == "tensorrt"
    assert tensorrt.build_count == 1
    [cached] = (get_cache_directory() / "tensorrt").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1])
    match_pair("tensorrt")
    assert (tensorrt.build_count, "damaged" in caplog.text, "stale" in caplog.text) == (2, True, False)
    tensorrt.version = "10.4.0"
    match_pair("tensorrt")
    assert (tensorrt.build_count, "stale" in caplog.text) == (3, True)


@needs_emulator
def test_inaccurate_engine_is_not_used_or_cached(tensorrt, caplog, tmp_path, monkeypatch):
    tensorrt.error_px = 1
    monkeypatch.setattr(selector, "BACKENDS", {name: BACKENDS[name] for name in ("tensorrt", "native")})
    stereo = Stereo("fast", max_disparity=MAX_DISPARITY, backend="tensorrt")
    for _ in range(2):
        with pytest.raises(DdeError, match=r"agrees with the CPU on 0\.0%"):
            stereo(*PAIR)
    assert match_pair("auto")[0].backend.name == "native"
    assert "Using the native backend, as tensorrt failed" in caplog.text
    invocation = CliRunner().invoke(app, f"export {tmp_path}/a.engine --model fast --size 53x29 --max-disparity 32")
    assert isinstance(invocation.exception, SetupError)
    assert not [*tmp_path.iterdir(), *get_cache_directory().glob("tensorrt/*")]


@needs_emulator
def test_exported_engine_runs_from_cache_without_opening_file(tensorrt, tmp_path):
    path = tmp_path / "a.engine"
    invocation = CliRunner().invoke(app, f"export {path} --model fast --size 53x29 --max-disparity 32")
    assert "fp16) for 53x29 images" in invocation.output, invocation.exception
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in onnx.load(path, "protobuf").graph.initializer)
    path.write_bytes(b"an untrusted engine")
    stereo, result = match_pair("auto", path)
    assert (stereo.backend.name, tensorrt.build_count, result.valid.any()) == ("tensorrt", 1, True)


def test_cpu_fallback_logs_each_cause(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setenv("DDE_PLUGIN", "missing.so")
    tensorrt_builder.load_tensorrt.cache_clear()
    assert match_pair("auto")[0].backend.name == "cpu"
    assert all(text in caplog.text for text in ("The GPU is idle", "pip install tensorrt", "dde plugin build"))
    with pytest.raises(DdeError, match=r"missing\.so"):
        match_pair("native")


@needs_emulator
def test_doctor_checks_every_gpu_backend(tensorrt, monkeypatch):
    monkeypatch.setattr(diagnostics, "CHECK_SIZE", (53, 29))
    monkeypatch.setattr(diagnostics, "CHECK_MAX_DISPARITY", MAX_DISPARITY)
    subjects = ("GPU", "Kernels", "Plugin", "Engine", "torch backend", "cuda backend")
    assert [diagnostics.run_check(subject).state for subject in subjects] == ["ok"] * 4 + ["absent"] * 2
    tensorrt.error_px = 1
    assert diagnostics.run_check("Engine").state == "FAILED"


def test_latency_measurement_uses_named_backend_without_caching():
    latency = measure_model_latency(
        load_model("fast").proto.SerializeToString(), Workload((53, 29), MAX_DISPARITY, 1, "native"), 1, 1e-6
    )
    assert (latency.backend, bool(read_system_info().gpu)) == ("native", True)
    assert not (get_cache_directory() / "native").exists()


@pytest.mark.parametrize("backend", ["native", pytest.param("tensorrt", marks=needs_emulator)])
def test_profile_reports_gpu_stages(backend, tensorrt):
    rig = Calibration(size=(53, 29), focal_px=60, centre_px=(26, 14), baseline=0.1)
    run = run_job(
        pack_job(load_model("fast"), *PAIR, rig), "fast", {"backend": backend, "max_disparity": MAX_DISPARITY}, 0, 0
    )
    stages = {(stage["group"], stage["name"]) for stage in run["stages"] if stage["ms"] > 0}
    assert {("Transfers", "to the GPU"), ("Features", "features.entry"), ("Message passing", "Match")} <= stages
    assert backend == "tensorrt" or {group for group, _ in stages} == set(tracing.STAGE_GROUPS)
    assert run["precision"] == "fp16"


def test_operator_without_gpu_implementation_is_named(monkeypatch):
    monkeypatch.delitem(operators.OPERATORS, CONFIDENCE_FILTER)
    with pytest.raises(SetupError, match="operator Sift has no GPU implementation"):
        match_pair("native")


def test_native_backend_rejects_paper_network():
    model = SimpleNamespace(name="paper.onnx", genotype=Mock(spec=PaperGenotype))
    with pytest.raises(SetupError, match=r"paper\.onnx .* Use the tensorrt or cpu backend"):
        GpuBackend("native", model, MAX_DISPARITY, 1)
