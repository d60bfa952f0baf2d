"""An ONNX graph as plain data, so that a variant of it is cheap to make and shares its weights.

Translations arrive as onnx_ir models, and `tagging` runs onnx_ir's passes on them. From there on
they are nets, for two reasons. A fit tries hundreds of variants, and cloning and serialising an
onnx_ir graph takes several times as long as it does for frozen ops that variants share. And each
rewrite must say which handles its new ops stand for, which library passes do not: they would
merge or fold an op and lose the line that it came from.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper, numpy_helper
from onnx.defs import OpSchema

from jitviz.ir import Value

# Shape inference and the session's rewrites read only weights that lie inside the model.
_INLINE_BYTES = 1024

# They rearrange their first input, and compute nothing.
MOVERS = frozenset(
    {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Slice", "Split"}
    | {"Identity", "Tile"}
)


class Role(Enum):
    WORK = "work"  # a part of a source op
    BEFORE = "before"  # rounds what the next op reads
    AFTER = "after"  # rounds what the last op made
    CONVERTS = "converts"  # quantises or dequantises


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    handles: tuple[int, ...] = ()
    attributes: tuple[onnx.AttributeProto, ...] = ()
    domain: str = ""
    precision: str = "fp32"
    role: Role = Role.WORK

    @classmethod
    def of(cls, node: onnx.NodeProto) -> Op:
        inputs, outputs, attributes = tuple(node.input), tuple(node.output), tuple(node.attribute)
        return cls(node.name, node.op_type, inputs, outputs, (), attributes, node.domain)

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from outside."""
        return [name for name in self.inputs if name] + _captured(self.attributes)

    @property
    def settings(self) -> dict[str, Any]:
        return {item.name: helper.get_attribute_value(item) for item in self.attributes}

    def attribute(self, name: str, default: Any = None) -> Any:
        found = [item for item in self.attributes if item.name == name]
        return helper.get_attribute_value(found[0]) if found else default

    def with_attribute(self, name: str, value: object) -> Op:
        others = [item for item in self.attributes if item.name != name]
        return replace(self, attributes=(*others, helper.make_attribute(name, value)))

    def proto(self) -> onnx.NodeProto:
        node = helper.make_node(self.op_type, self.inputs, self.outputs, domain=self.domain)
        node.name = self.name
        node.attribute.extend(self.attributes)
        return node


def _captured(attributes: Sequence[onnx.AttributeProto]) -> list[str]:
    pending = [item.g for item in attributes if item.type == onnx.AttributeProto.GRAPH]
    used: list[str] = []
    defined = {""}
    while pending:
        graph = pending.pop()
        defined.update(item.name for item in (*graph.input, *graph.initializer))
        used += [item.name for item in graph.output]
        for node in graph.node:
            used += node.input
            defined.update(node.output)
            pending += [item.g for item in node.attribute if item.type == onnx.AttributeProto.GRAPH]
    return [name for name in used if name not in defined]


class Encoding(NamedTuple):
    """How a quantised value stands for the float value `name`."""

    name: str
    scale: np.ndarray
    zero_point: np.ndarray


@dataclass(frozen=True, eq=False)
class Net:
    """A name means the same value in every variant that has it."""

    ops: list[Op]
    weights: dict[str, np.ndarray]
    inputs: list[onnx.ValueInfoProto]
    outputs: list[str]
    opsets: Mapping[str, int]
    types: dict[str, int] = field(default_factory=dict)  # element types, where they are known
    sources: dict[str, list[Value]] = field(default_factory=dict)  # the program's values
    encodings: dict[str, Encoding] = field(default_factory=dict)

    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs if name}

    def handles_by_name(self) -> dict[str, list[int]]:
        return {op.name: list(op.handles) for op in self.ops}

    def sole_readers(self) -> dict[str, Op]:
        """The reader of each value that has only one, and is no output."""
        readers: dict[str, Op | None] = dict.fromkeys(self.outputs)
        for op in self.ops:
            for name in op.reads:
                readers[name] = None if name in readers else op
        return {name: op for name, op in readers.items() if op}

    def captured(self) -> set[str]:
        """The names that subgraphs take from outside, and that therefore cannot change."""
        return {name for op in self.ops for name in op.reads if name not in op.inputs}

    def pruned(self) -> Net:
        """Without the ops and weights that no output needs."""
        wanted, ops = set(self.outputs), []
        for op in reversed(self.ops):
            if wanted.intersection(op.outputs):
                ops.append(op)
                wanted.update(op.reads)
        weights = {name: array for name, array in self.weights.items() if name in wanted}
        return replace(self, ops=ops[::-1], weights=weights)

    def part(self, ops: list[Op], inputs: list[onnx.ValueInfoProto], outputs: list[str]) -> Net:
        names = [name for op in ops for name in op.reads if name in self.weights]
        return Net(ops, {name: self.weights[name] for name in names}, inputs, outputs, self.opsets)

    def large_weights(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self.weights.items() if array.nbytes > _INLINE_BYTES}

    def skeleton(self) -> onnx.ModelProto:
        """The model with only references to its large weights."""
        nodes = [op.proto() for op in self.ops]
        outputs = list(map(helper.make_empty_tensor_value_info, dict.fromkeys(self.outputs)))
        weights = [_initializer(name, array) for name, array in self.weights.items()]
        graph = helper.make_graph(nodes, "graph", self.inputs, outputs, weights)
        opsets = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        # From version 4 on, a weight need not be an input.
        needed = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        return helper.make_model(graph, opset_imports=opsets, ir_version=max(needed, 7))

    def inferred_types(self, *, data_prop: bool = False) -> dict[str, onnx.TypeProto.Tensor]:
        graph = onnx.shape_inference.infer_shapes(self.skeleton(), data_prop=data_prop).graph
        items = (*graph.input, *graph.value_info, *graph.output)
        return {item.name: item.type.tensor_type for item in items}

    def model(self, outputs: list[onnx.ValueInfoProto], *, inline: bool = True) -> onnx.ModelProto:
        """The model as other tools want it: with typed outputs, and its weights inside."""
        model, large = self.skeleton(), self.large_weights() if inline else {}
        del model.graph.output[:]
        model.graph.output.extend(outputs)
        for tensor in model.graph.initializer:
            if tensor.name in large:
                tensor.CopyFrom(numpy_helper.from_array(large[tensor.name], tensor.name))
        return model


def _initializer(name: str, array: np.ndarray) -> TensorProto:
    if array.nbytes <= _INLINE_BYTES:
        return numpy_helper.from_array(array, name)
    tensor = TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights")
    return tensor


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def described(
    name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None = None
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def dtype_name(element: int) -> str:
    return helper.tensor_dtype_to_np_dtype(element).name


def formal_at(formals: Sequence[OpSchema.FormalParameter], at: int) -> OpSchema.FormalParameter:
    """The last of a schema's parameters may stand for many."""
    return formals[min(at, len(formals) - 1)]
