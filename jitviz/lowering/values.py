"""The value of any handle in one call, in the lowered module and in the source."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jitviz.dialects import dialect_named
from jitviz.errors import UsageError
from jitviz.ir import Kind, Node, Value
from jitviz.lowering.backend import Inputs
from jitviz.lowering.comparison import Values, source_run
from jitviz.lowering.program import VIEWS, in_library
from jitviz.lowering.source import Source
from jitviz.runtime.interpreter import Arrays, Interpreter


class CallValues:
    """`lowered` and `source` are keyed by the program's values."""

    def __init__(self, source: Source, inputs: Inputs) -> None:
        self._source = source
        self._inputs = inputs
        self.lowered: dict[Value, np.ndarray] = {}

    @cached_property
    def source(self) -> Values:
        values, outputs = source_run(self._source.program, self._inputs)
        self._source.check_guards(outputs)
        return values

    def made(self, handle: int) -> list[bool]:
        """For each output, whether a kernel has given it. Any other has to be worked out."""
        return [self._source.values.get(v) in self.lowered for v in self._node(handle).outputs]

    def of(self, handle: int, *, lowered: bool) -> Any:
        node = self._node(handle)
        if node.kind is Kind.GUARD:
            return node.expected
        if not node.outputs:
            raise UsageError(f"handle {handle} ({node.op}) has no value")
        arrays = self._arrays(node, self.lowered if lowered else self.source)
        found = [dialect_named(v.type.library).copy(arrays[v]) for v in node.outputs]
        return found[0] if len(found) == 1 else tuple(found)

    def _node(self, handle: int) -> Node:
        if handle - self._source.first >= len(self._source.graph):
            raise UsageError(f"handle {handle} lies in a subgraph, which runs as one kernel")
        return self._source.node_of(handle)

    def _arrays(self, target: Node, made: Values) -> Arrays:
        """A value that was fused, folded or removed is worked out from those around it."""
        graph = self._source.graph
        known = self._given()
        seen = {old: made[new] for old, new in self._source.values.items() if new in made}
        exact = {v: in_library(v, seen[v].copy()) for v in target.outputs if v in seen}
        # Memory that is written is followed from its making, so that its views are views again.
        writers: dict[Value, list[Node]] = {}
        for node in graph.nodes[: target.id + 1]:
            for value in node.writes:
                writers.setdefault(value.buffer, []).append(node)
        written = set(writers)
        arrays: Arrays = {}
        nodes: dict[int, Node] = {}
        pending = [value for value in target.outputs if value not in exact]
        while pending:
            value = pending.pop()
            node = graph.nodes[value.node]
            for writer in writers.pop(value.buffer, ()):
                nodes[writer.id] = writer
                pending += writer.operands
            if value in seen and not (value.base and value.buffer in written):
                arrays[value] = in_library(value, seen[value].copy())
            elif value in known:
                arrays[value] = dialect_named(value.type.library).copy(known[value])
            elif value in self._source.values and self._is_ahead(node, target, made):
                raise UsageError(f"handle {self._source.first + target.id} has not run yet")
            elif node.id not in nodes:
                nodes[node.id] = node
                pending += node.operands
        steps = [_with_any_strides(nodes[node_id], written) for node_id in sorted(nodes)]
        return Interpreter(graph, target.outputs, steps).run(arrays) | exact

    def _given(self) -> Mapping[Value, Any]:
        source, program = self._source, self._source.program
        entered = program.enter(self._inputs)
        known = dict(source.weights)
        for old, new in source.values.items():
            if new in entered or new.node in program.graph.arrays:
                known[old] = entered[new] if new in entered else program.graph.arrays[new.node]
        return known

    def _is_ahead(self, node: Node, target: Node, made: Values) -> bool:
        """Whether the call has yet to get as far as an op that `target` needs."""
        program = self._source.program
        reached = max((program.handle_of(value) for value in made), default=-1)
        return node is not target and self._source.first + node.id > reached


def _with_any_strides(node: Node, written: set[Value]) -> Node:
    """A back end's values do not have the traced strides."""
    may_copy = node.op in VIEWS and node.outputs[0].buffer not in written
    return replace(node, op="aten.reshape.default") if may_copy else node
