"""An ONNX graph as plain data, so that a variant of it is cheap to make and shares its weights.

Translations arrive as onnx_ir models, and `tagging` runs onnx_ir's passes on them. From there on
they are nets, for two reasons. A fit tries hundreds of variants, and cloning and serialising an
onnx_ir graph takes several times as long as it does for frozen ops that variants share. And each
rewrite must say which handles its new ops stand for, which library passes do not: they would
merge or fold an op and lose the line that it came from.

The bodies of an imported `If`, `Loop` or `Scan` are open: their ops have handles of their own, and
their weights are the net's. No name occurs twice in a net, at any depth. A pass sees one graph at
a time, and `bodies.py` takes it into the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper, numpy_helper

from jitviz.dialects.onnx.model import type_proto
from jitviz.ir import Value

# Shape inference and the session's rewrites read only weights that lie inside the model.
_INLINE_BYTES = 1024

# They rearrange their first input, and compute nothing.
MOVERS = frozenset(
    {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Slice", "Split"}
    | {"Identity", "Tile"}
)


_CONTROL = ("If", "Loop", "Scan")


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
    bodies: tuple[Body, ...] = ()  # once it is opened, these take the place of their attributes

    @classmethod
    def of(cls, node: onnx.NodeProto) -> Op:
        inputs, outputs, attributes = tuple(node.input), tuple(node.output), tuple(node.attribute)
        return cls(node.name, node.op_type, inputs, outputs, (), attributes, node.domain)

    @property
    def reads(self) -> list[str]:
        return [name for name in self.inputs if name] + self.captured

    @property
    def captured(self) -> list[str]:
        """What its subgraphs take from outside. That may be one of its inputs too."""
        return _captured(self.attributes) + [name for body in self.bodies for name in body.captured]

    @property
    def holds_graphs(self) -> bool:
        return bool(self.bodies) or any(item.HasField("g") for item in self.attributes)

    def opened(self) -> Op:
        """With its `bodies`, if it is control flow."""
        if self.domain or self.op_type not in _CONTROL:
            return self
        graphs = [item for item in self.attributes if item.HasField("g")]
        # As they run: `then_branch` comes before `else_branch`.
        bodies = tuple(map(Body.of, sorted(graphs, key=lambda item: item.name, reverse=True)))
        others = tuple(item for item in self.attributes if not item.HasField("g"))
        return replace(self, attributes=others, bodies=bodies)

    def holding(self, bodies: Sequence[Body]) -> Op:
        """It computes nothing itself, and so goes by the precision of what these hold."""
        held = {op.precision for body in bodies for op in body.ops} - {"fp32"}
        return replace(self, bodies=tuple(bodies), precision=min(held, default="fp32"))

    def renamed(self, names: Mapping[str, str]) -> Op:
        inputs, outputs = (
            tuple(names.get(n, n) for n in side) for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    def changed(self, change: Callable[[Op], Op]) -> Op:
        """With `change` applied to the ops in its bodies, and then to itself."""
        bodies = (replace(b, ops=[op.changed(change) for op in b.ops]) for b in self.bodies)
        return change(replace(self, bodies=tuple(bodies)) if self.bodies else self)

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
        node.attribute.extend(
            helper.make_attribute(body.name, body.proto()) for body in self.bodies
        )
        return node


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph. Only a session's optimised graph has weights in one."""

    name: str  # of its attribute
    ops: list[Op]
    inputs: list[onnx.ValueInfoProto]
    outputs: list[onnx.ValueInfoProto]
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, attribute: onnx.AttributeProto) -> Body:
        graph = attribute.g
        ops = list(map(Op.of, graph.node))
        weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        return cls(attribute.name, ops, list(graph.input), list(graph.output), weights)

    @cached_property
    def captured(self) -> list[str]:
        """What it reads from the graphs around it."""
        own = {*self.weights, *(item.name for item in self.inputs)}
        own.update(name for op in self.ops for name in op.outputs)
        read = [name for op in self.ops for name in op.reads] + [v.name for v in self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def proto(self) -> onnx.GraphProto:
        weights = [numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        nodes = [op.proto() for op in self.ops]
        return helper.make_graph(nodes, "graph", self.inputs, self.outputs, weights)


def all_ops(ops: Iterable[Op]) -> Iterator[Op]:
    """Each of them, after those in its bodies."""
    for op in ops:
        for body in op.bodies:
            yield from all_ops(body.ops)
        yield op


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
    containers: dict[str, str] = field(default_factory=dict)  # such as "sequence(float32)"
    folded: frozenset[int] = frozenset()  # the handles of ops whose results have become weights
    shares_opsets: bool = False  # with its bodies, or with the graph around it

    def inside(self, body: Body) -> Net:
        """A body as a net by itself, whose last inputs are what it reads from outside."""
        weights = {name: self.weights[name] for name in body.captured if name in self.weights}
        given = [self.described(name) for name in body.captured if name not in weights]
        names = [name for op in all_ops(body.ops) for name in (*op.reads, *op.outputs)]
        names += [v.name for op in all_ops(body.ops) for inner in op.bodies for v in inner.inputs]
        names += [item.name for item in body.inputs]
        return replace(
            self,
            ops=body.ops,
            weights=weights | body.weights,
            inputs=[*body.inputs, *given],
            outputs=[item.name for item in body.outputs],
            sources={name: self.sources[name] for name in names if name in self.sources},
        )

    def for_any_shapes(self) -> Net:
        """Only a whole model is held to its inputs' shapes. A loop's state may outgrow its own."""
        inputs = deepcopy(self.inputs)
        for item in inputs:
            if item.type.HasField("tensor_type"):
                item.type.tensor_type.ClearField("shape")
        return replace(self, inputs=inputs)

    def described(self, name: str) -> onnx.ValueInfoProto:
        if name in self.containers:
            return described(name, self.containers[name])
        return helper.make_tensor_value_info(name, self.types.get(name, 0), None)

    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs if name}

    def handles_by_name(self) -> dict[str, list[int]]:
        return {op.name: list(op.handles) for op in all_ops(self.ops)}

    def sole_readers(self) -> dict[str, Op]:
        """The reader of each value that has only one, and is no output."""
        readers: dict[str, Op | None] = dict.fromkeys(self.outputs)
        for op in self.ops:
            for name in op.reads:
                readers[name] = None if name in readers else op
        return {name: op for name, op in readers.items() if op}

    def captured(self) -> set[str]:
        """The names that subgraphs take from outside, and that therefore cannot change."""
        return {name for op in self.ops for name in op.captured}

    def pruned(self) -> Net:
        """Without the ops and weights that no output needs."""
        wanted, ops = set(self.outputs), []
        for op in reversed(self.ops):
            if wanted.intersection(op.outputs):
                ops.append(op)
                wanted.update(op.reads)
        weights = {name: array for name, array in self.weights.items() if name in wanted}
        return replace(self, ops=ops[::-1], weights=weights)

    def giving(self, outputs: list[str]) -> Net:
        return replace(self, outputs=outputs).pruned()

    def part(self, ops: list[Op], inputs: list[onnx.ValueInfoProto], outputs: list[str]) -> Net:
        names = [name for op in ops for name in op.reads if name in self.weights]
        return Net(ops, {name: self.weights[name] for name in names}, inputs, outputs, self.opsets)

    def large_weights(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self.weights.items() if _is_large(array)}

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


def _is_large(array: np.ndarray) -> bool:
    """Text has no plain memory to hand to a session."""
    return array.nbytes > _INLINE_BYTES and not array.dtype.hasobject


def _initializer(name: str, array: np.ndarray) -> TensorProto:
    if not _is_large(array):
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
    """`dtype` may also be that of any `ArrayType`, such as "string" or "sequence(int64)"."""
    if isinstance(dtype, str):
        return helper.make_value_info(name, type_proto(dtype, shape))
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def dtype_name(element: int) -> str:
    is_text = element == TensorProto.STRING
    return "string" if is_text else helper.tensor_dtype_to_np_dtype(element).name
