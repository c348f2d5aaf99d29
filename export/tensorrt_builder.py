"""Building TensorRT engines. Networks are strongly typed, so one code path serves TensorRT 10.3 to 11."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from densedisp_edge.errors import SetupError
from densedisp_edge.export.tensorrt_graph import PLUGIN_SCHEMA, find_plugin_nodes
from densedisp_edge.files import write_atomically
from densedisp_edge.graph.model_file import DOMAIN

MIN_VERSION = (10, 3)
MAX_LOG_EXCERPT_LENGTH = 500  # characters of TensorRT's log in an error message


class TensorRtBuilder:
    """Builds engines, and converts TensorRT's logged errors to exceptions.

    Attributes:
        api: The module of TensorRT's Python bindings.
        version: The version of TensorRT.
        logger: The ILogger to pass to TensorRT, which retains its first logger until the process exits.
    """

    def __init__(self, api: Any) -> None:
        self.api, self.version = api, str(api.__version__)
        errors = self._errors = list[str]()

        class ErrorLogger(api.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.ERROR):
                    errors.append(message)

        self.logger = ErrorLogger()

    def create_error(self, action: str, hint: str = "Run `dde doctor`.") -> SetupError:
        """Return an error which states that `action` failed, with the logged errors, and clear those."""
        cause = " ".join(" ".join(self._errors).split())[:MAX_LOG_EXCERPT_LENGTH] or "no error was logged"
        self._errors.clear()
        return SetupError(f"TensorRT {self.version} could not {action} ({cause}). {hint}")

    def load_plugin(self, library_path: Path) -> Any:
        """Register the plugin in the shared library at `library_path`, unless it is registered, and return its creator.

        Raises:
            SetupError: The library does not contain the plugin.
        """
        registry, plugin_id = (
            self.api.get_plugin_registry(),
            (PLUGIN_SCHEMA.op_type, str(PLUGIN_SCHEMA.version), DOMAIN),
        )
        if registry.get_creator(*plugin_id) is None:
            self._errors.clear()
            registry.load_library(str(library_path))
        if (creator := registry.get_creator(*plugin_id)) is None:
            raise self.create_error(
                f"find the plugin in {library_path}", "Build it with TensorRT's headers: `dde plugin build`."
            )
        return creator

    def _parse_graph(self, network: Any, parser: Any, proto: onnx.ModelProto) -> None:
        """Parse `proto` into `network`, and check that each plugin node became a plugin layer."""
        if not parser.parse(proto.SerializeToString()):
            self._errors.extend(parser.get_error(index).desc() for index in range(parser.num_errors))
            raise self.create_error("read the graph")
        layer_types = [network.get_layer(index).type for index in range(network.num_layers)]
        layer_count, node_count = layer_types.count(self.api.LayerType.PLUGIN_V3), len(find_plugin_nodes(proto.graph))
        if layer_count != node_count:
            raise self.create_error(
                f"create a plugin layer for each {PLUGIN_SCHEMA.op_type} node: it has {layer_count} of {node_count}"
            )

    def build_engine(self, proto: onnx.ModelProto, timing_cache_path: Path) -> bytes:
        """Build and serialize an engine.

        Args:
            proto: A graph from `build_tensorrt_graph`.
            timing_cache_path: The file of TensorRT's timing cache, which shortens later builds. It is created if it
                is missing, and replaced if it is damaged.

        Raises:
            SetupError: TensorRT cannot start, parse the graph or build the engine.
        """
        self._errors.clear()
        try:
            builder = self.api.Builder(self.logger)
        except TypeError as error:  # the bindings raise this when the C++ factory returns null
            raise self.create_error("start") from error
        network = builder.create_network(1 << int(self.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = self.api.OnnxParser(network, self.logger)  # it owns the weights, so it must outlive the build
        self._parse_graph(network, parser, proto)
        config = builder.create_builder_config()
        config.clear_flag(self.api.BuilderFlag.TF32)
        timing_cache = config.create_timing_cache(timing_cache_path.read_bytes() if timing_cache_path.exists() else b"")
        if timing_cache is None or not config.set_timing_cache(timing_cache, False):
            self._errors.clear()
            config.set_timing_cache(timing_cache := config.create_timing_cache(b""), False)
        if (engine := builder.build_serialized_network(network, config)) is None:
            raise self.create_error(
                "build the engine", "If memory ran out, close other programs or use a smaller size."
            )
        with suppress(OSError):
            write_atomically(timing_cache_path, bytes(timing_cache.serialize()))
        return bytes(engine)


@cache
def load_tensorrt() -> TensorRtBuilder:
    """Import TensorRT, and return the process-wide builder.

    Raises:
        SetupError: TensorRT is missing or older than `MIN_VERSION`.
    """
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise SetupError(
            f"TensorRT cannot be imported ({error}). On a Jetson, install nvidia-jetpack and create the environment "
            "with --system-site-packages; elsewhere, pip install tensorrt."
        ) from error
    if tuple(map(int, tensorrt.__version__.split(".")[:2])) < MIN_VERSION:
        raise SetupError(f"TensorRT {tensorrt.__version__} is too old. Use 10.3 or later, as in JetPack 6.1.")
    return TensorRtBuilder(tensorrt)
