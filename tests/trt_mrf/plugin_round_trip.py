"""Usage: python plugin_round_trip.py PLUGIN_LIBRARY SERIALIZE_PLUGIN_LIBRARY

Loads the plugin into tensorrt-lean, creates it from each exported node, and recreates it from its serialized fields.
"""

import sys
from ctypes import CDLL, POINTER, Structure, byref, c_char_p, c_int, c_void_p, string_at
from pathlib import Path

import numpy as np
import onnx
import tensorrt_lean as trt

from densedisp_edge.export.tensorrt_builder import TensorRtBuilder
from densedisp_edge.export.tensorrt_graph import build_tensorrt_graph, find_plugin_nodes
from densedisp_edge.graph.model_lookup import list_shipped_models, load_model

FIELD_TYPES = {"i4": trt.PluginFieldType.INT32, "f4": trt.PluginFieldType.FLOAT32, "i1": trt.PluginFieldType.CHAR}
DTYPES = {int(field_type): np.dtype(dtype) for dtype, field_type in FIELD_TYPES.items()}


class PluginField(Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int), ("length", c_int))


class PluginFieldCollection(Structure):
    _fields_ = (("count", c_int), ("fields", POINTER(PluginField)))


def convert_attribute(value):
    """Convert an ONNX attribute to a field's data, as TensorRT's parser does."""
    return (
        np.frombuffer(value, "i1")
        if isinstance(value, bytes)
        else np.array([value], {int: "i4", float: "f4"}[type(value)])
    )


def create_plugin(arrays, phase):
    fields = [trt.PluginField(name, array, FIELD_TYPES[array.dtype.str[1:]]) for name, array in arrays.items()]
    return creator.create_plugin("node", trt.PluginFieldCollection(fields), phase)


def serialize_plugin(arrays):
    fields = [
        PluginField(name.encode(), array.ctypes.data, int(FIELD_TYPES[array.dtype.str[1:]]), array.size)
        for name, array in arrays.items()
    ]
    creator_pointer = c_void_p(library.getCreators(byref(c_int()))[0])
    serialized = helper.serialize_plugin(
        creator_pointer, byref(PluginFieldCollection(len(fields), (PluginField * len(fields))(*fields)))
    ).contents
    return {
        field.name.decode(): np.frombuffer(
            string_at(field.data, field.length * DTYPES[field.type].itemsize), DTYPES[field.type]
        )
        for field in serialized.fields[: serialized.count]
    }


library, helper = map(CDLL, sys.argv[1:])
library.getCreators.restype, helper.serialize_plugin.restype = POINTER(c_void_p), POINTER(PluginFieldCollection)
creator = TensorRtBuilder(trt).load_plugin(Path(sys.argv[1]))
for model in list_shipped_models():
    for node in find_plugin_nodes(build_tensorrt_graph(load_model(model).specialize((64, 48), 48)).graph):
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        identity = node.op_type, attributes["plugin_version"].decode(), attributes["plugin_namespace"].decode()
        assert identity == (creator.name, creator.plugin_version, creator.plugin_namespace)
        arrays = {field.name: convert_attribute(attributes[field.name]) for field in creator.field_names}
        assert create_plugin(arrays, trt.TensorRTPhase.BUILD) is not None
        serialized = serialize_plugin(arrays)
        assert create_plugin(serialized, trt.TensorRTPhase.RUNTIME) is not None
        np.testing.assert_equal([serialized, serialize_plugin(serialized)], [arrays] * 2)
        assert create_plugin(arrays | {"directions": convert_attribute(5)}, trt.TensorRTPhase.BUILD) is None
        print("recreated", flush=True)
