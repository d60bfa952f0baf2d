"""An ONNX graph as plain data, so that a variant of it is cheap to make and shares its weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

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

    def attribute(self, name: str, default: Any = None) -> Any:
        found = [item for item in self.attributes if item.name == name]
        return helper.get_attribute_value(found[0]) if found else default

    def with_attribute(self, name: str, value: Any) -> Op:
        others = [item for item in self.attributes if item.name != name]
        return replace(self, attributes=(*others, helper.make_attribute(name, value)))

    def proto(self) -> onnx.NodeProto:
        return onnx.NodeProto(
            name=self.name,
            op_type=self.op_type,
            domain=self.domain,
            input=self.inputs,
            output=self.outputs,
            attribute=self.attributes,
        )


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

    def sole_readers(self) -> dict[str, Op]:
        """The reader of each value that has only one, and is no output."""
        readers: dict[str, Op | None] = dict.fromkeys(self.outputs)
        for op in self.ops:
            for name in op.reads:
                readers[name] = None if name in readers else op
        return {name: op for name, op in readers.items() if op}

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
        graph = helper.make_graph(
            [op.proto() for op in self.ops],
            "graph",
            self.inputs,
            [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(self.outputs)],
            list(self._initializers()),
        )
        opsets = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        # From version 4 on, a weight need not be an input.
        needed = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        return helper.make_model(graph, opset_imports=opsets, ir_version=max(needed, 7))

    def _initializers(self) -> Iterator[TensorProto]:
        for name, array in self.weights.items():
            if array.nbytes <= _INLINE_BYTES:
                yield numpy_helper.from_array(array, name)
                continue
            tensor = TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            yield tensor


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def dtype_name(element: int) -> str:
    return helper.tensor_dtype_to_np_dtype(element).name


class Additions:
    """Collects a variant's ops, and names the new ones after the op that they serve."""

    def __init__(self, net: Net) -> None:
        self.ops: list[Op] = []
        self.weights = dict(net.weights)
        self._count = max((int(op.name.rpartition("_")[2]) for op in net.ops), default=0)

    def add(
        self,
        op_type: str,
        inputs: Iterable[str],
        output: str,
        served: Op,
        role: Role,
        **attributes: Any,
    ) -> str:
        self._count += 1
        name = f"h{served.handles[0]}_{self._count}"
        made = tuple(helper.make_attribute(*pair) for pair in attributes.items())
        op = Op(name, op_type, tuple(inputs), (output,), served.handles, made)
        self.ops.append(replace(op, precision=served.precision, role=role))
        return output
