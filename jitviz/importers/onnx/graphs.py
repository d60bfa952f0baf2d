"""ONNX graphs as ours. `jitviz.dialects.onnx` says how a node looks."""

from __future__ import annotations

from inspect import Signature
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from jitviz.importers.onnx.describing import STACK_TRACE, array_type, as_text, element_type
from jitviz.importers.onnx.ordering import Placed, arrange, free_names
from jitviz.importers.onnx.tensors import Tensors
from jitviz.importers.provenance import Scopes, Stacks
from jitviz.ir import (
    CONSTANT,
    INPUT,
    NO_KWARGS,
    PARAMETER,
    ArrayType,
    Graph,
    Kind,
    Node,
    Scope,
    Stack,
    Value,
)
from jitviz.ir.signature import parameter_named
from jitviz.ir.tree import Branch, BranchKind
from jitviz.storage.records import check

_NUMBERS = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS, AttributeProto.FLOATS)
_CONSTANT_DTYPES = {"int": np.int64, "float": np.float32, "string": np.str_}


class GraphBuilder:
    def __init__(
        self,
        proto: onnx.GraphProto,
        opsets: dict[str, int],
        tensors: Tensors,
        outer: GraphBuilder | None = None,
    ) -> None:
        self._proto = proto
        self._opsets = opsets
        self._tensors = tensors
        self._outer = outer
        self._graph = Graph(proto.name)
        self._scopes = Scopes(self._graph)
        self._stacks: Stacks = outer._stacks if outer else Stacks()
        self._types = {item.name: item.type for item in (*proto.value_info, *proto.output)}
        self._values: dict[str, Value] = {}
        # Weights and constants wait for their first reader, whose scope and line they take.
        self._waiting: dict[str, tuple[str, Any]] = {
            **{item.name: (PARAMETER, item) for item in proto.initializer},
            **{item.values.name: (PARAMETER, item) for item in proto.sparse_initializer},
        }
        self._declared = {name for item in proto.input for name in _symbols(item.type)}
        self._declared |= outer._declared if outer else set()

    def build_main(self, name: str) -> Graph:
        graph = self._graph
        graph.name = graph.root.name = name
        results = self._build([])
        graph.arguments = {str(node.label): node.outputs[0] for node in graph.inputs}
        graph.signature = Signature([parameter_named(name) for name in graph.arguments])
        names = (as_text(item.name) for item in self._proto.output)
        by_name: Any = dict(zip(names, results, strict=True))
        graph.result = (
            results[0] if len(results) == 1 else Branch(0, BranchKind.DICT, dict, by_name)
        )
        return graph

    def _build(self, captured: list[tuple[str, Value]]) -> list[Value]:
        root = self._graph.root
        for item in self._proto.input:
            if item.name not in self._waiting:  # old models list their weights as inputs too
                self._add_source(INPUT, item.name, array_type(item.type, "numpy"), root, None)
        for name, value in captured:
            self._add_source(INPUT, name, value.type, root, None)
        ops = []
        for node in self._proto.node:
            if node.op_type == "Constant" and not node.domain:
                self._waiting[node.output[0]] = (CONSTANT, node.attribute[0])
            else:
                ops.append(node)
        for placed in arrange(self._proto, ops):
            self._add_op(placed)
        results = [self._read(item.name, root, None) for item in self._proto.output]
        for name in list(self._waiting):
            self._read(name, root, None)
        return results

    def _add_source(
        self, op: str, name: str, observed: ArrayType, scope: Scope, stack: Stack | None
    ) -> int:
        node_id, kind = len(self._graph.nodes), Kind.INPUT if op == INPUT else Kind.CONSTANT
        value = self._values[name] = Value(node_id, 0, observed)
        node = Node(node_id, kind, op, (), NO_KWARGS, (value,), scope, stack, label=as_text(name))
        self._graph.nodes.append(node)
        return node_id

    def _read(self, name: str, scope: Scope, stack: Stack | None) -> Value:
        if name in self._waiting:
            op, item = self._waiting.pop(name)
            observed, array = self._data_of(item)
            node_id = self._add_source(op, name, observed, scope, stack)
            if array is not None:
                self._graph.arrays[node_id] = array
        check(name in self._values, f"a node reads {name!r}, which nothing gives")
        return self._values[name]

    def _data_of(self, item: Any) -> tuple[ArrayType, np.ndarray | None]:
        if isinstance(item, AttributeProto):
            kind = item.name.removeprefix("value_").removesuffix("s")
            item = onnx.helper.get_attribute_value(item)
            if kind in _CONSTANT_DTYPES:
                literal = np.array(item)
                literal = np.char.decode(literal).astype(object) if kind == "string" else literal
                dtype = object if kind == "string" else _CONSTANT_DTYPES[kind]
                item = onnx.numpy_helper.from_array(np.asarray(literal, dtype))
        sparse = isinstance(item, onnx.SparseTensorProto)
        array = self._tensors.dense(item) if sparse else self._tensors.array(item)
        name, itemsize = element_type((item.values if sparse else item).data_type)
        if array is not None and name == "string":
            name, itemsize = str(array.dtype), array.itemsize
        return ArrayType("numpy", name, tuple(item.dims), itemsize), array

    def _add_op(self, placed: Placed) -> None:
        proto, metadata, path = placed
        scope = self._scopes.enter(path)
        stack = self._stacks.parse(metadata.get(STACK_TRACE) or as_text(proto.doc_string))
        args = [self._read(name, scope, stack) if name else None for name in proto.input]
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        opset = self._opsets.get(domain) or self._opsets.get(domain or "ai.onnx", 1)
        imported: dict[str, Any] = {"opset": opset, "inputs": len(args)}
        imported["outputs"] = list(map(as_text, proto.output))
        kwargs, subgraphs = {}, []
        for attribute in proto.attribute:
            check(isinstance(attribute.name, str), "an attribute's name is not text")
            if attribute.type == AttributeProto.GRAPH:
                free = free_names(attribute.g)
                captured = [(name, self._read(name, scope, stack)) for name in free]
                places = list(range(len(args), len(args) + len(captured)))
                args += [value for _, value in captured]
                imported.setdefault("graphs", []).append((attribute.name, places))
                subgraphs.append(self._subgraph(attribute, captured))
            elif (literal := self._literal(attribute)) is not None:
                kwargs[attribute.name] = literal
            else:
                imported.setdefault("raw", []).append(attribute.SerializeToString())
        node_id = len(self._graph.nodes)
        names = [name for name in proto.output if name]
        outputs = tuple(Value(node_id, at, self._type_of(name)) for at, name in enumerate(names))
        self._values.update(zip(names, outputs, strict=True))
        op = ".".join(filter(None, ["onnx", domain, proto.op_type]))
        node = Node(node_id, Kind.OP, op, tuple(args), kwargs or NO_KWARGS, outputs, scope, stack)
        node.label = as_text(proto.name) or None
        node.subgraphs, node.imported = tuple(subgraphs), imported
        self._graph.nodes.append(node)

    def _subgraph(self, attribute: AttributeProto, captured: list[tuple[str, Value]]) -> Graph:
        builder = GraphBuilder(attribute.g, self._opsets, self._tensors, outer=self)
        graph = builder._graph
        graph.name = graph.root.name = attribute.name
        graph.result = Branch(0, BranchKind.TUPLE, tuple, dict(enumerate(builder._build(captured))))
        return graph

    def _literal(self, attribute: AttributeProto) -> Any:
        """The attribute as Python would write it, or None if that would lose its type."""
        item = onnx.helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return self._tensors.array(item)
        if attribute.type in _NUMBERS:
            return None if item == [] else item
        try:
            if attribute.type == AttributeProto.STRINGS:
                return [text.decode() for text in item] or None
            return item.decode() if attribute.type == AttributeProto.STRING else None
        except UnicodeDecodeError:
            return None

    def _type_of(self, name: str) -> ArrayType:
        observed = array_type(self._types.get(name), "onnx")
        # Shape inference makes up a name for each length that it does not know.
        shape = observed.shape and tuple(
            None if str(n).startswith("unk__") and n not in self._declared else n
            for n in observed.shape
        )
        return observed._replace(shape=shape)


def _symbols(proto: onnx.TypeProto) -> list[str]:
    return [dimension.dim_param for dimension in proto.tensor_type.shape.dim]
