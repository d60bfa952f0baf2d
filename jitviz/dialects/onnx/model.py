"""Graphs of `onnx.*` nodes as ONNX models again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir
from onnx import AttributeProto, TensorProto, TypeProto, helper

from jitviz.dialects.base import plain
from jitviz.errors import ReplayError
from jitviz.ir import Graph, Kind, Node, Value
from jitviz.ir.tree import tree_values

# Before it, every initializer had to be an input too.
_OLDEST_IR_VERSION = 7
_CONTAINERS = {"sequence": onnx_ir.SequenceType, "optional": onnx_ir.OptionalType}


def to_model(graph: Graph) -> tuple[onnx_ir.Model, dict[Value, onnx_ir.Value]]:
    """The model with the graph's inputs, outputs and names, and where each value is in it."""
    builder = ModelBuilder()
    body = builder.graph(graph, captured=None, outputs=graph.outputs)
    return builder.model(body), builder.values


def type_from(dtype: str) -> Any:
    """ONNX's type for the `dtype` of an `ArrayType`, or None if it is unknown or a map."""
    container, _, inner = dtype.partition("(")
    if inner:
        element = container in _CONTAINERS and type_from(inner[:-1])
        return _CONTAINERS[container](element) if element else None
    if dtype == "?":
        return None
    if dtype == "string":
        return onnx_ir.TensorType(onnx_ir.DataType.STRING)
    return onnx_ir.TensorType(onnx_ir.DataType.from_numpy(np.dtype(dtype)))


def element_from(dtype: str) -> int:
    return (
        TensorProto.STRING
        if dtype == "string"
        else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    )


def type_proto(dtype: str, shape: Sequence[int | str | None] | None = None) -> TypeProto:
    """As `type_from`, for a known type. It has maps, which onnx_ir lacks."""
    container, _, inner = dtype.removesuffix(")").partition("(")
    if container == "map":
        key, _, item = inner.partition(", ")
        return helper.make_map_type_proto(element_from(key), type_proto(item, ()))
    if inner:
        wrap = {"sequence": helper.make_sequence_type_proto}.get(container)
        return (wrap or helper.make_optional_type_proto)(type_proto(inner))
    return helper.make_tensor_type_proto(element_from(dtype), shape)


def tensor_of(array: np.ndarray, name: str | None = None) -> Any:
    if array.dtype.kind in "OU":
        return onnx_ir.StringTensor(np.char.encode(array.astype(str)), name=name)
    return onnx_ir.tensor(array, name=name)


class ModelBuilder:
    def __init__(self) -> None:
        self.values: dict[Value, onnx_ir.Value] = {}
        self._opsets: dict[str, int] = {}
        self._names: set[str] = set()

    def model(self, body: onnx_ir.Graph) -> onnx_ir.Model:
        opsets = {"": 17} | self._opsets
        body.opset_imports.update(opsets)
        ids = [helper.make_opsetid(*item) for item in opsets.items()]
        version = max(helper.find_min_ir_version_for(ids, ignore_unknown=True), _OLDEST_IR_VERSION)
        return onnx_ir.Model(body, ir_version=version, producer_name="jitviz")

    def fresh_name(self, wanted: str) -> str:
        """Subgraphs may reuse a name, which only their nesting kept apart."""
        name = wanted
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return name

    def _value(self, value: Value, name: str | None) -> onnx_ir.Value:
        kind, lengths = type_from(value.type.dtype), value.type.shape
        # A dynamic shape is only what a sample gave.
        shape = None if lengths is None or value.type.dynamic else onnx_ir.Shape(lengths)
        name = self.fresh_name(name or f"value_{value.node}")
        self.values[value] = onnx_ir.Value(name=name, type=kind, shape=shape if kind else None)
        return self.values[value]

    def graph(
        self, graph: Graph, captured: list[Any] | None, outputs: list[Value]
    ) -> onnx_ir.Graph:
        """`captured` is what a subgraph reads from outside, and None for the main graph."""
        is_inner, captured = captured is not None, captured or []
        entries = [node.outputs[0] for node in graph.inputs]
        own = entries[: len(entries) - len(captured)]
        self.values.update(zip(entries[len(own) :], captured, strict=True))
        inputs = [self._value(value, graph.nodes[value.node].label) for value in own]
        # The outputs' names are taken first, since they are what callers know.
        for value in dict.fromkeys(outputs):
            if imported := graph.nodes[value.node].imported:
                self._value(value, [name for name in imported["outputs"] if name][value.index])
        nodes, initializers = [], []
        for node in graph.nodes:
            if node.kind is Kind.CONSTANT:
                initializers.append(self._initializer(node, graph))
            elif node.kind is not Kind.INPUT:
                nodes.append(self.node(node, [item and self.values[item] for item in node.args]))
        results = []
        for value in outputs:
            result = self.values[value]
            # A subgraph may only give what its own nodes make, and each just once.
            if is_inner and (graph.nodes[value.node].kind is not Kind.OP or result in results):
                nodes.append(onnx_ir.Node("", "Identity", [result]))
                nodes[-1].outputs[0].type = result.type
                result = nodes[-1].outputs[0]
                result.name = self.fresh_name("identity")
            results.append(result)
        return onnx_ir.Graph(
            inputs, results, nodes=nodes, initializers=initializers, name=graph.name or "graph"
        )

    def _initializer(self, node: Node, graph: Graph) -> onnx_ir.Value:
        if node.id not in graph.arrays:
            raise ReplayError(f"the weight {node.label or node.id} is not at hand")
        value = self._value(node.outputs[0], node.label)
        value.const_value = tensor_of(np.asarray(plain(graph.arrays[node.id])), value.name)
        return value

    def node(self, node: Node, arguments: Sequence[Any]) -> onnx_ir.Node:
        imported = node.imported
        if not node.op.startswith("onnx.") or not isinstance(imported, dict):
            raise ReplayError(f"{node.op} is not an op from an ONNX model")
        domain, _, op_type = node.op.removeprefix("onnx.").rpartition(".")
        self._opsets[domain] = max(imported["opset"], self._opsets.get(domain, 0))
        attributes = [_attribute(name, item) for name, item in node.kwargs.items()]
        attributes += map(_raw_attribute, imported.get("raw", ()))
        for (name, places), inner in zip(imported.get("graphs", ()), node.subgraphs, strict=True):
            results = [value for _, value in tree_values(inner.result)]
            body = self.graph(inner, [arguments[place] for place in places], results)
            attributes.append(onnx_ir.AttrGraph(name, body))
        values = iter(node.outputs)
        outputs = [
            self._output(next(values), name) if name else onnx_ir.Value(name="")
            for name in imported["outputs"]
        ]
        inputs = arguments[: imported["inputs"]]
        name = node.label and self.fresh_name(node.label)
        return onnx_ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=name)

    def _output(self, value: Value, name: str) -> onnx_ir.Value:
        return self.values[value] if value in self.values else self._value(value, name)


def _attribute(name: str, item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return onnx_ir.AttrTensor(name, tensor_of(item))
    return onnx_ir.convenience.convert_attribute(name, item)


def _raw_attribute(data: bytes) -> Any:
    proto = AttributeProto.FromString(data)
    tensors = [proto.t, *proto.tensors]
    if proto.HasField("g") or proto.graphs or any(tensor.external_data for tensor in tensors):
        raise ReplayError(f"the attribute {proto.name} may not refer to a file or hold a graph")
    return onnx_ir.serde.deserialize_attribute(proto)
