"""A builder for ONNX nodes: `graph.Add(a, b)`, or `a + b`, appends an Add node and returns its output.

Nodes are numbered in the order of the calls, so reordering calls changes the bytes of exported files.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from densedisp_edge.graph.layers import NEAREST_RESIZE


def declare_float_tensors(names: Sequence[str], rank: int) -> list[onnx.ValueInfoProto]:
    """Return declarations of float32 tensors with `rank` dynamic axes."""
    return [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank) for name in names]


def _create_binary_method(op_type: str, *, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.add_node(op_type, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True)
class Value:
    """A named tensor of a graph under construction. Arithmetic on it appends nodes to that graph."""

    graph: "GraphBuilder"
    name: str

    __add__ = __radd__ = _create_binary_method("Add")
    __mul__ = __rmul__ = _create_binary_method("Mul")
    __sub__, __rsub__ = _create_binary_method("Sub"), _create_binary_method("Sub", reflected=True)
    __truediv__, __rtruediv__ = _create_binary_method("Div"), _create_binary_method("Div", reflected=True)


class GraphBuilder:
    """Collects the nodes of a graph or a function, with generated names that start with `prefix`.

    An input may be a `Value`, None (omitted), or a number or array, which becomes a float32 or int64 constant.
    """

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix, self._counter = prefix, count()

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return partial(self.add_node, op_type)

    def _generate_name(self, stem: str) -> str:
        return f"{self._prefix}{stem}_{next(self._counter)}"

    def get_values(self, *names: str) -> list[Value]:
        """Return references to the tensors called `names`."""
        return [Value(self, name) for name in names]

    def _resolve_input(self, value: Any) -> str:
        """Return the tensor name for the input `value`, appending a Constant node if it is a literal."""
        if value is None or isinstance(value, Value):
            return value.name if value else ""
        array = np.asarray(value)
        constant = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.Constant(value=numpy_helper.from_array(constant)).name

    def add_node(self, op_type: str, *inputs: Any, outputs: int | Sequence[str] = 1, **attributes: Any) -> Any:
        """Append a node, and return its output, or a list if it has several. `outputs` is their count or names."""
        name = self._generate_name(op_type)
        names = [f"{name}_{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
        self.nodes.append(helper.make_node(op_type, list(map(self._resolve_input, inputs)), names, name, **attributes))
        return Value(self, names[0]) if len(names) == 1 else self.get_values(*names)

    def read_attribute(self, name: str, *, is_float: bool = False) -> Value:
        """In a function body, return the calling node's attribute `name` as an int64 or a float32 scalar."""
        value = self.Constant()
        key, attribute_type = ("value_float", AttributeProto.FLOAT) if is_float else ("value_int", AttributeProto.INT)
        self.nodes[-1].attribute.add(name=key, type=attribute_type, ref_attr_name=name)
        return value

    def add_scan(
        self, build_step: Callable[..., list[Value]], states: list[Value], sequences: list[Value], **attributes: Any
    ) -> Any:
        """Append a Scan over axis 0 of `sequences`, and return its final states and its stacked output.

        `build_step(body, *states, *elements)` takes float32 matrices, and returns the next states and one output.
        """
        body = GraphBuilder(self._generate_name("Body") + "/")
        inputs = [body._generate_name("input") for _ in states + sequences]
        outputs = [body.Identity(value).name for value in build_step(body, *body.get_values(*inputs))]
        graph = helper.make_graph(
            body.nodes, body._prefix, declare_float_tensors(inputs, 2), declare_float_tensors(outputs, 2)
        )
        return self.Scan(
            *states, *sequences, outputs=len(outputs), body=graph, num_scan_inputs=len(sequences), **attributes
        )

    def slice_axis(self, value: Value, axis: int, start: int, stop: int | None = None) -> Value:
        """Return the slice `start:stop` of `value` along `axis`."""
        return self.Slice(value, [start], [np.iinfo(np.int64).max if stop is None else stop], [axis])

    def resize_nearest(self, planes: Value, scale: float) -> Value:
        """Return `planes` [N,C,H,W] resized by the factor `scale`, with nearest-neighbor interpolation."""
        return self.Resize(planes, None, [1.0, 1.0, scale, scale], **NEAREST_RESIZE)

    def get_dimension(self, value: Value, axis: int) -> Value:
        """Return the length of `value` along `axis`, as an int64 scalar."""
        return self.Gather(self.Shape(value), axis)
