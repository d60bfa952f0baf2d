"""ONNX graphs as ours. `jitviz.dialects.onnx` says how a node looks."""

from inspect import Signature
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from jitviz.importers.builder import ImportBuilder
from jitviz.importers.onnx.describing import STACK_TRACE, array_type, as_text, element_type
from jitviz.importers.onnx.ordering import arrange, free_names
from jitviz.importers.onnx.tensors import TensorReader
from jitviz.ir import CONSTANT, INPUT, NO_KWARGS, PARAMETER, Array, ArrayType, Graph, Value
from jitviz.ir.tree import Branch, BranchKind, parameter_named
from jitviz.storage.records import check

_NUMBERS = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS, AttributeProto.FLOATS)
_CONSTANT_DTYPES = {"int": np.int64, "float": np.float32, "string": object}


class OnnxConverter(ImportBuilder):
    def __init__(
        self,
        name: str,
        proto: onnx.GraphProto,
        opsets: dict[str, int],
        tensors: TensorReader,
        outer: "OnnxConverter | None" = None,
    ) -> None:
        super().__init__(name, outer.stacks if outer else None)
        self._proto = proto
        self._opsets = opsets
        self._tensors = tensors
        self._types = {item.name: item.type for item in (*proto.value_info, *proto.output)}
        self._named: dict[str, Value] = {}
        # Weights and constants wait for their first reader, whose scope and line they take.
        self._waiting: dict[str, Any] = {item.name: item for item in proto.initializer}
        self._waiting |= {item.values.name: item for item in proto.sparse_initializer}
        shapes = (item.type.tensor_type.shape for item in proto.input)
        self._declared: set[str] = {length.dim_param for shape in shapes for length in shape.dim}
        self._declared |= outer._declared if outer else set()

    def build_main(self) -> Graph:
        graph, results = self.graph, self._build({})
        graph.arguments = {str(node.label): node.outputs[0] for node in graph.inputs}
        graph.signature = Signature([parameter_named(name) for name in graph.arguments])
        names = (as_text(item.name) for item in self._proto.output)
        several = Branch(0, BranchKind.DICT, dict, dict(zip(names, results, strict=True)))
        graph.result = results[0] if len(results) == 1 else several
        return self.finish()

    def _build(self, captured: dict[str, Value]) -> list[Value]:
        for item in self._proto.input:
            if item.name not in self._waiting:  # old models list their weights as inputs too
                self._add_leaf(INPUT, item.name, array_type(item.type, "numpy"))
        for name, value in captured.items():
            self._add_leaf(INPUT, name, value.type)
        ops = []
        for node in self._proto.node:
            if node.op_type == "Constant" and not node.domain:
                self._waiting[node.output[0]] = node.attribute[0]
            else:
                ops.append(node)
        for node, metadata, path in arrange(self._proto, ops):
            self.enter(path)
            self.stack = self.stacks.parse(metadata.get(STACK_TRACE) or as_text(node.doc_string))
            self._add_op(node)
        self.scope, self.stack = self.graph.root, None
        results = [self._read(item.name) for item in self._proto.output]
        for name in list(self._waiting):
            self._read(name)
        return results

    def _add_leaf(self, op: str, name: str, observed: ArrayType, array: Array = None) -> None:
        self._named[name] = self.leaf(op, observed, as_text(name), array)

    def _read(self, name: str) -> Value:
        if name in self._waiting:
            item = self._waiting.pop(name)
            op = CONSTANT if isinstance(item, AttributeProto) else PARAMETER
            self._add_leaf(op, name, *self._data_of(item))
        check(name in self._named, f"a node reads {name!r}, which nothing gives")
        return self._named[name]

    def _data_of(self, item: Any) -> tuple[ArrayType, np.ndarray | None]:
        if isinstance(item, AttributeProto):
            kind = item.name.removeprefix("value_").removesuffix("s")
            item = onnx.helper.get_attribute_value(item)
            if kind in _CONSTANT_DTYPES:
                item = onnx.numpy_helper.from_array(np.array(item, _CONSTANT_DTYPES[kind]))
        sparse = isinstance(item, onnx.SparseTensorProto)
        array = self._tensors.dense(item) if sparse else self._tensors.array(item)
        name, itemsize = element_type((item.values if sparse else item).data_type)
        if array is not None and name == "string":
            name, itemsize = str(array.dtype), array.itemsize
        return ArrayType("numpy", name, tuple(item.dims), itemsize), array

    def _add_op(self, proto: onnx.NodeProto) -> None:
        args = [self._read(name) if name else None for name in proto.input]
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        opset = self._opsets.get(domain) or self._opsets.get(domain or "ai.onnx", 1)
        imported: dict[str, Any] = {"opset": opset, "inputs": len(args)}
        imported["outputs"] = list(map(as_text, proto.output))
        kwargs, subgraphs = {}, []
        for attribute in proto.attribute:
            check(isinstance(attribute.name, str), "an attribute's name is not text")
            if attribute.type == AttributeProto.GRAPH:
                captured = {name: self._read(name) for name in free_names(attribute.g)}
                places = list(range(len(args), len(args) + len(captured)))
                args += captured.values()
                imported.setdefault("graphs", []).append((attribute.name, places))
                body = OnnxConverter(attribute.name, attribute.g, self._opsets, self._tensors, self)
                subgraphs.append(body.finish_as_tuple(body._build(captured)))
            elif (literal := self._literal(attribute)) is not None:
                kwargs[attribute.name] = literal
            else:
                imported.setdefault("raw", []).append(attribute.SerializeToString())
        names = [name for name in proto.output if name]
        op = ".".join(filter(None, ["onnx", domain, proto.op_type]))
        label, types = as_text(proto.name) or None, map(self._type_of, names)
        fields: dict[str, Any] = {"subgraphs": tuple(subgraphs), "imported": imported}
        node = self.add(op, tuple(args), kwargs or NO_KWARGS, types, label=label, **fields)
        self._named.update(zip(names, node.outputs, strict=True))

    def _literal(self, attribute: AttributeProto) -> object:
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
