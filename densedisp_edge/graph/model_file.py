"""The ONNX model file: its metadata, its parser, and its conversion to a fixed size and range or to float32."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from densedisp_edge.errors import ModelError
from densedisp_edge.genotype import (
    Genotype,
    compute_downsampled_size,
    compute_label_count,
    parse_genotype,
    serialize_genotype,
)
from densedisp_edge.graph.layers import read_weights
from densedisp_edge.graph.operators import LABELS_ATTRIBUTE, get_pyramid_level
from densedisp_edge.limits import MAX_MODEL_BYTES, check_max_disparity, check_size

# Format 1 has no confidence filter. Only fp16 and int8 graphs are written in format 3.
FORMAT_VERSION = 3
FLOAT32_FORMAT_VERSION = 2
PRECISIONS = ("fp32", "fp16", "int8")
DOMAIN = "dde"  # the ONNX domain of the custom operators
OPSET = 18  # of the standard operators
INPUT_NAMES = ("left", "right")
OUTPUT_NAMES = ("disparity", "confidence")
DEFAULT_MAX_DISPARITY = 128

FORMAT_KEY = "dde.format"
GENOTYPE_KEY = "dde.genotype"
MAX_DISPARITY_KEY = "dde.max_disparity"
EXPORTED_KEY = "dde.exported"
PRECISION_KEY = "dde.precision"


def read_metadata(proto: onnx.ModelProto) -> dict[str, str]:
    """Return the metadata properties of `proto`."""
    return {entry.key: entry.value for entry in proto.metadata_props}


def _update_metadata(proto: onnx.ModelProto, metadata: dict[str, str]) -> None:
    """Add or replace metadata properties of `proto`, in place."""
    onnx.helper.set_model_props(proto, read_metadata(proto) | metadata)


def write_model_metadata(proto: onnx.ModelProto, genotype: Genotype, max_disparity: int, *, is_exported: bool) -> None:
    """Write the metadata that `Model.parse` requires into `proto`. An existing format version is preserved."""
    _update_metadata(
        proto,
        {
            FORMAT_KEY: read_metadata(proto).get(FORMAT_KEY, str(FLOAT32_FORMAT_VERSION)),
            GENOTYPE_KEY: serialize_genotype(genotype),
            MAX_DISPARITY_KEY: str(max_disparity),
            EXPORTED_KEY: str(int(is_exported)),
        },
    )


@dataclass(frozen=True)
class Model:
    """An ONNX model and its parsed metadata.

    Attributes:
        name: The name or path that messages show.
        proto: The ONNX model.
        genotype: The architecture of the network.
        size: The fixed image size (width, height), or None if the size is dynamic.
        max_disparity: The disparity range in pixels: fixed if `is_exported`, and otherwise a default.
        is_exported: Whether the model was specialized.
        precision: One of `PRECISIONS`, or None for a float32 graph that a TensorRT engine may run in fp16.
        is_engine: Whether an engine file was requested. `proto` is then the graph from which it was built.
    """

    name: str
    proto: onnx.ModelProto
    genotype: Genotype
    size: tuple[int, int] | None
    max_disparity: int
    is_exported: bool
    precision: str | None = None
    is_engine: bool = False

    @classmethod
    def parse(cls, content: bytes, name: str) -> "Model":
        """Parse the serialized ONNX model `content`, which messages call `name`. `GraphPlan` validates its nodes.

        Raises:
            ModelError: `content` is damaged, is not a densedisp-edge model, or has a later format.
        """
        hint = "Pass a shipped model's name, a directory from `dde train` or `dde search`, or a file from `dde export`."
        try:
            proto = onnx.load_model_from_string(content)
            metadata = read_metadata(proto)
            if (version := int(metadata[FORMAT_KEY])) > FORMAT_VERSION:
                raise ModelError(f"{name} has model format {version}. Upgrade densedisp-edge to open it.")
            _, height, width, _ = (axis.dim_value for axis in proto.graph.input[0].type.tensor_type.shape.dim)
            max_disparity, is_exported = int(metadata[MAX_DISPARITY_KEY]), metadata[EXPORTED_KEY] == "1"
            genotype, precision = parse_genotype(metadata[GENOTYPE_KEY]), metadata.get(PRECISION_KEY)
            PRECISIONS.index(precision or "fp32")  # raises ValueError for an unknown precision
        except (DecodeError, IndexError, KeyError, ValueError) as error:
            raise ModelError(f"{name} is not a densedisp-edge model, or is damaged. {hint}") from error
        if width:
            check_size((width, height), f"The image size of {name}")
        if any(tensor.external_data for tensor in proto.graph.initializer):
            raise ModelError(f"{name} stores weights as external data, which a densedisp-edge model never does. {hint}")
        return cls(name, proto, genotype, (width, height) if width else None, max_disparity, is_exported, precision)

    @classmethod
    def read(cls, path: Path, name: str) -> "Model":
        """Read and parse the ONNX file at `path`, which messages call `name`."""
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise ModelError(f"{name} is over {MAX_MODEL_BYTES >> 20} MB, too large to be a model. Check the path.")
        return cls.parse(path.read_bytes(), name)

    def specialize(self, size: tuple[int, int] | None, max_disparity: int) -> "Model":
        """Return a copy with the same weights, a fixed disparity range and optionally a fixed image size.

        Args:
            size: The image size (width, height), or None to preserve the model's fixed or dynamic size.
            max_disparity: The disparity range in pixels.
        """
        check_max_disparity(max_disparity)
        proto = copy.deepcopy(self.proto)
        if size is not None:
            check_size(size, "size")
            for tensor in (*proto.graph.input, *proto.graph.output):
                axes = tensor.type.tensor_type.shape.dim
                axes[2].dim_value, axes[1].dim_value = size
        label_count = compute_label_count(max_disparity, self.genotype.stride)
        for node in proto.graph.node:
            for attribute in node.attribute:
                if attribute.name == LABELS_ATTRIBUTE:
                    attribute.i = compute_downsampled_size(label_count, get_pyramid_level(node))
        write_model_metadata(proto, self.genotype, max_disparity, is_exported=True)
        return replace(self, proto=proto, size=size or self.size, max_disparity=max_disparity, is_exported=True)

    def replace_graph(self, nodes: list[onnx.NodeProto], weights: dict[str, np.ndarray], precision: str) -> "Model":
        """Return a copy with `nodes`, those of `weights` that the nodes read, and `precision` in its metadata."""
        proto, input_names = copy.deepcopy(self.proto), {name for node in nodes for name in node.input}
        del proto.graph.node[:], proto.graph.initializer[:]
        proto.graph.node.extend(nodes)
        proto.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in weights.items() if name in input_names
        )
        format_metadata = {} if precision == "fp32" else {FORMAT_KEY: str(FORMAT_VERSION)}
        _update_metadata(proto, {PRECISION_KEY: precision, **format_metadata})
        return replace(self, proto=proto, precision=precision)

    def convert_to_float32(self) -> "Model":
        """Return the model without casts and quantization nodes. Weights that were stored in fp16 stay rounded."""
        if self.precision in (None, "fp32"):
            return self
        nodes, source_by_output = [], dict[str, str]()
        for node in copy.deepcopy(self.proto.graph).node:
            node.input[:] = [source_by_output.get(name, name) for name in node.input]
            if node.op_type in ("Cast", "QuantizeLinear", "DequantizeLinear"):
                source_by_output[node.output[0]] = node.input[0]
            else:
                nodes.append(node)
        weights = {name: array.astype(np.float32) for name, array in read_weights(self.proto.graph).items()}
        return self.replace_graph(nodes, weights, "fp32")
