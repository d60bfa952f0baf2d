"""Copying chosen nodes of a graph into a new one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from jitviz.ir import CONSTANT, INPUT, NO_KWARGS, Form, Graph, Kind, Node, Value, map_values


class Copier:
    """Builds `graph`. `values` leads from old values to new, and `origins` from new ids to old."""

    def __init__(self, source: Graph) -> None:
        self.source = source
        self.graph = Graph(source.name, scopes=source.scopes)
        self.values: dict[Value, Value] = {}
        self.origins: list[int] = []
        self._ids: dict[int, int] = {}

    def input(self, value: Value) -> None:
        node = self._leaf(value, Kind.INPUT, INPUT)
        if layout := self.source.layouts.get(value.node):
            self.graph.layouts[node.id] = layout._replace(repeats=None, overlaps=None)

    def constant(self, value: Value, array: Any) -> None:
        self.graph.arrays[self._leaf(value, Kind.CONSTANT, CONSTANT).id] = array

    def op(self, node: Node) -> None:
        self._ids[node.id] = new_id = len(self.graph)
        for value in node.outputs:
            self.values[value] = Value(new_id, value.index, value.type, self._base(value, node))
        args, kwargs = map_values((node.args, dict(node.kwargs)), self.values.__getitem__)
        self._add(
            node,
            args=args,
            kwargs=kwargs,
            outputs=tuple(self.values[value] for value in node.outputs),
            writes=tuple(self.values[value] for value in node.writes),
            after=tuple(self._ids[writer] for writer in node.after if writer in self._ids),
        )

    def snapshot(self, value: Value, reader: Node) -> Value:
        """A copy of `value` as `reader` saw it, made by an op that stands in for `reader`."""
        made = Value(len(self.graph), 0, value.type._replace(form=Form.ARRAY))
        self._add(
            reader,
            kind=Kind.OP,
            op="aten.clone.default" if value.type.library == "torch" else "numpy.copy",
            args=(self.values[value],),
            kwargs=NO_KWARGS,
            outputs=(made,),
            after=tuple(self._ids[writer] for writer in reader.after if writer in self._ids),
            expected=None,
        )
        return made

    def finish(self, outputs: Iterable[Value]) -> Graph:
        """`outputs` are new values."""
        self.graph.side_results = {str(index): value for index, value in enumerate(outputs)}
        return self.graph

    def _base(self, value: Value, node: Node) -> Value | None:
        if value.base is None:
            return None
        # The owner of a constant's memory may have been folded away.
        for relative in (value.base, *node.operands):
            if relative.buffer is value.base and relative in self.values:
                return self.values[relative].buffer
        return None

    def _leaf(self, value: Value, kind: Kind, op: str) -> Node:
        old = self.source.nodes[value.node]
        self.values[value] = made = Value(len(self.graph), 0, value.type)
        node = Node(made.node, kind, op, (), NO_KWARGS, (made,), old.scope, old.stack)
        node.label = old.label
        self.graph.nodes.append(node)
        self.origins.append(old.id)
        return node

    def _add(self, old: Node, **changes: Any) -> None:
        self.graph.nodes.append(replace(old, id=len(self.graph), forward=None, **changes))
        self.origins.append(old.id)
