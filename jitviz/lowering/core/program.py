"""A traced graph made ready for a back end: frozen, folded, and with its guards set apart."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jitviz.dialects import dialect_named, draws, flow_of, library_of_op, plain
from jitviz.ir import Array, Form, Graph, Kind, Node, Value
from jitviz.ir.builder import variant_of
from jitviz.ir.nesting import all_nodes
from jitviz.lite.manifest import Check, SizeLimits
from jitviz.lite.values import is_container
from jitviz.runtime.interpreter import Arrays

_PORTABLE_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)")
_NUMBERS = {"int": "int64", "float": "float64"}  # Python's own, which formulas of sizes give


@dataclass(eq=False)
class Program:
    """What a back end compiles.

    `graph` holds only inputs, constants and the ops that depend on an input. It keeps their
    writes. Its outputs, read when the run ends, are the results, the written inputs, and what
    the guards read.
    """

    graph: Graph
    handles: list[int]  # by node id, and then for the nodes in subgraphs, as `all_nodes` lists them
    checks: list[Check]
    # With dynamic axes. A back end adds the conditions under which its translation holds.
    limits: SizeLimits | None = None

    def handle_of(self, node: Node | Value) -> int:
        if self.inner:
            value = next(iter(node.outputs), None) if isinstance(node, Node) else node
            if value in self.inner:
                return self.inner[value]
        return self.handles[node.id if isinstance(node, Node) else node.node]

    @cached_property
    def inner(self) -> dict[Value, int]:
        """The handles of the values inside subgraphs."""
        pairs = list(zip(all_nodes(self.graph), self.handles, strict=False))[len(self.graph) :]
        return {value: handle for node, handle in pairs for value in node.outputs}

    def is_result(self, value: Value) -> bool:
        return value.buffer in self._result_buffers

    @cached_property
    def _result_buffers(self) -> set[Value]:
        return {value.buffer for value in self.graph.outputs}

    @cached_property
    def random_handles(self) -> frozenset[int]:
        graphs = [self.graph, *(body for node in all_nodes(self.graph) for body in node.subgraphs)]
        ops = [(graph, node) for graph in graphs for node in graph if not node.subgraphs]
        return frozenset(self.handle_of(node) for graph, node in ops if draws(graph, node))

    def seeded(self, graph: Graph | None = None) -> Graph:
        """The graph with each random op's handle for its seed. Its values are still the same."""
        nodes = []
        for node in (graph := graph or self.graph):
            if node.subgraphs:
                node = variant_of(node, subgraphs=tuple(map(self.seeded, node.subgraphs)))
            elif node.kind is Kind.OP and (handle := self.handle_of(node)) in self.random_handles:
                node = dialect_named(library_of_op(node.op)).seeded(node, handle)
            nodes.append(node)
        return replace(graph, nodes=nodes)

    @cached_property
    def widened(self) -> "Program":
        """What errors are measured against. Its values are the same, and may hold wider arrays.

        A file in fp16 was lowered by somebody already, and would agree with its own overflow.
        """
        values = (value for node in all_nodes(self.graph) for value in node.outputs)
        has_halves = any(value.type.dtype == "float16" and is_native(value) for value in values)
        return replace(self, graph=_widened(self.graph)) if has_halves else self

    def enter(self, inputs: Sequence[np.ndarray]) -> Arrays:
        """Copies of `inputs` for the interpreter, laid out as they were when traced."""
        arrays = {}
        for node, data in zip(self.graph.inputs, inputs, strict=True):
            value, layout = node.outputs[0], self.graph.layouts.get(node.id)
            array = in_library(value, copied(data))
            if layout:
                array = dialect_named(value.type.library).with_strides(array, layout.strides)
            arrays[value] = array
        return arrays


def _widened(graph: Graph) -> Graph:
    nodes = []
    for node in graph.nodes:
        if node.subgraphs and flow_of(node).is_interpreted:
            node = variant_of(node, subgraphs=tuple(map(_widened, node.subgraphs)))
        elif node.kind is Kind.OP and not node.subgraphs:
            node = dialect_named(library_of_op(node.op)).widened(node)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def is_portable(value: Value) -> bool:
    """Whether it is an array of real numbers, which any back end can take and give."""
    regular = value.type.form in (Form.ARRAY, Form.SCALAR)
    return regular and _PORTABLE_DTYPE.fullmatch(numpy_dtype(value)) is not None


def is_native(value: Value) -> bool:
    """Whether it crosses into and out of a back end as it is: maybe as text, a list or a dict."""
    return dialect_named(value.type.library).is_native


def copied(data: Any) -> Any:
    """Of an input or output of a back end."""
    return (
        np.array(data, order="C") if isinstance(data, np.ndarray | np.generic) else deepcopy(data)
    )


def numpy_dtype(value: Value) -> str:
    """The dtype under which a value crosses into and out of a back end."""
    dtype = value.type.dtype
    return "float32" if dtype == "bfloat16" and not is_native(value) else _NUMBERS.get(dtype, dtype)


def as_numpy(value: Value, array: Array) -> np.ndarray:
    if is_container(value.type.dtype) and is_native(value):
        return plain(array)
    return dialect_named(value.type.library).to_numpy(array)


def in_library(value: Value, data: np.ndarray) -> Array:
    """`data` as the kind of array that `value` was. It may share memory."""
    if value.type.dtype in _NUMBERS:
        return data.item()
    return dialect_named(value.type.library).from_numpy(data, value.type)
