"""The one way to make a graph, other than by recording a run or reading a saved one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jitviz.ir.graph import Graph
from jitviz.ir.node import (
    CONSTANT,
    INPUT,
    NO_KWARGS,
    Array,
    ArrayType,
    Kind,
    Node,
    Value,
    map_values,
)
from jitviz.ir.source import Stack


class GraphBuilder:
    """Appends nodes to `graph`, each in the `scope` and with the `stack` that are set just then.

    A pass gives the graph that it rewrites as `source`, whose scopes the new graph shares.
    `origins` then leads from each new node's id to an old one, and `values` from old values to
    their copies. A pass or an importer ends with `finish`, where the tests verify the graph.

        builder = GraphBuilder("double")
        x = builder.leaf(INPUT, ArrayType("numpy", "float64", (3,), 8), "x")
        graph = builder.finish(builder.add("numpy.add", (x, x), types=[x.type]).outputs)
    """

    def __init__(self, source: Graph | str) -> None:
        """`source` is the graph to rewrite, or the name of a graph that starts from nothing."""
        self.source = Graph(source) if isinstance(source, str) else source
        self.graph = Graph(self.source.name, scopes=self.source.scopes)
        self.scope = self.graph.root
        self.stack: Stack | None = None
        self.origin = -1
        self.origins: list[int] = []
        self.values: dict[Value, Value] = {}
        self._copied: dict[int, int] = {}  # node ids, old to new
        self._last_writer: dict[Value, int] = {}  # by buffer

    def move_to(self, node: Node, origin: int | None = None) -> None:
        """The next nodes stand for `node`, and take its scope and line."""
        self.scope, self.stack = node.scope, node.stack
        self.origin = node.id if origin is None else origin

    def add(
        self,
        op: str,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] = NO_KWARGS,
        types: Iterable[ArrayType] = (),
        *,
        kind: Kind = Kind.OP,
        views: Sequence[Value | None] = (),
        **fields: Any,
    ) -> Node:
        """A new node with an output of each of `types`, and with these further `fields`.

        `views` has, for the first outputs, the value whose memory each shares. The write edges
        are worked out here.
        """
        node_id = len(self.origins)
        outputs = tuple(Value(node_id, index, item) for index, item in enumerate(types))
        for value, viewed in zip(outputs, views, strict=False):
            value.base = viewed and viewed.buffer
        node = Node(node_id, kind, op, args, kwargs, outputs, self.scope, self.stack, **fields)
        if self._last_writer:
            writers = ((self._last_writer.get(value.buffer, -1), value) for value in node.operands)
            node.after = tuple(dict.fromkeys(at for at, value in writers if at > value.node))
        return self._append(node)

    def leaf(
        self, op: str, array_type: ArrayType, label: str | None = None, array: Array = None
    ) -> Value:
        """A new `INPUT`, `PARAMETER` or `CONSTANT`."""
        kind = Kind.INPUT if op == INPUT else Kind.CONSTANT
        node = self.add(op, types=[array_type], kind=kind, label=label)
        if array is not None:
            self.graph.arrays[node.id] = array
        return node.outputs[0]

    def copy(self, node: Node, op: str | None = None) -> Node:
        """Add a node of `source` whose operands are in `values`, perhaps under another `op`."""
        self.move_to(node)
        new_id = self._copied[node.id] = len(self.origins)
        for value in node.outputs:
            self.values[value] = Value(new_id, value.index, value.type, self._base(value, node))
        args, kwargs = map_values((node.args, dict(node.kwargs)), self.values.__getitem__)
        if node.id in self.source.arrays:
            self.graph.arrays[new_id] = self.source.arrays[node.id]
        self._copy_layout(node.id, new_id)
        new = replace(node, id=new_id, op=op or node.op, args=args, kwargs=kwargs, forward=None)
        new.outputs = tuple(self.values[value] for value in node.outputs)
        new.writes = tuple(self.values[value] for value in node.writes)
        new.after = tuple(self._copied[writer] for writer in node.after if writer in self._copied)
        return self._append(new)

    def as_input(self, value: Value) -> None:
        """Let a new input stand for a value of `source`."""
        self._copy_layout(value.node, self._stand_for(value, INPUT).node)

    def as_constant(self, value: Value, array: Array) -> None:
        """Let a new constant stand for a value of `source`."""
        self.graph.arrays[self._stand_for(value, CONSTANT).node] = array

    def finish(self, outputs: Iterable[Value] = ()) -> Graph:
        """`outputs` are new values, which become the graph's side results."""
        self.graph.side_results |= {str(index): value for index, value in enumerate(outputs)}
        return self.graph

    def _append(self, node: Node) -> Node:
        self._last_writer.update((value.buffer, node.id) for value in node.writes)
        self.graph.nodes.append(node)
        self.origins.append(self.origin)
        return node

    def _stand_for(self, value: Value, op: str) -> Value:
        old = self.source.nodes[value.node]
        self.move_to(old)
        made = self.values[value] = self.leaf(op, value.type, old.label)
        return made

    def _copy_layout(self, old_id: int, new_id: int) -> None:
        if layout := self.source.layouts.get(old_id):
            self.graph.layouts[new_id] = layout._replace(repeats=None, overlaps=None)

    def _base(self, value: Value, node: Node) -> Value | None:
        if value.base is None:
            return None
        # The owner of a constant's memory may have been folded away.
        for relative in (value.base, *node.operands):
            if relative.buffer is value.base and relative in self.values:
                return self.values[relative].buffer
        return None


def variant_of(node: Node, **fields: Any) -> Node:
    """The node with other settings or subgraphs, to run in its place. It has the same values."""
    return replace(node, **fields)
