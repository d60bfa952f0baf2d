"""The table of a graph with subgraphs, in which each body is a scope that opens in place."""

from collections.abc import Mapping

from jitviz.analysis.bodies.inlined import Inlined
from jitviz.dialects import flow_of
from jitviz.dialects.flow import Branches, Loop
from jitviz.ir import Graph, Node, Scope
from jitviz.ir.nesting import Nesting, has_bodies
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data
from jitviz.views.graph_table import GraphTable, TableCursor


class BodyTable(GraphTable):
    """The view's nodes are positions in the inlined graph, and `ids` leads to the frame's ids."""

    def __init__(self, inlined: Inlined, runs: Mapping[Graph, int]) -> None:
        super().__init__(inlined.graph)
        self.inlined, self.runs = inlined, runs

    def read(
        self, cursor: TableCursor | None = None, most: int | None = None
    ) -> tuple[Data, TableCursor]:
        data, cursor = super().read(cursor, most)
        inlined = self.inlined
        scopes = {*inlined.frames, *inlined.bodies}
        flows = [(scope.id, self._flow(scope)) for scope in sorted(scopes, key=lambda s: s.id)]
        return data | {"ids": inlined.ids, "flows": flows}, cursor

    def _flow(self, scope: Scope) -> Data:
        """`role` is the node's for a scope around bodies, and `runs` is there for a body's."""
        inlined = self.inlined
        node = inlined.frames.get(scope)
        flow = flow_of(node or inlined.frames[scope.parent])  # type: ignore[index]
        role = "loop" if isinstance(flow, Loop) else "branch" if isinstance(flow, Branches) else ""
        described: Data = {"role": role, "isFrame": node is not None}
        if node is not None and node.label:
            described["label"] = clean(node.label)
        if inlined.bodies.get(scope) in self.runs:
            described["runs"] = self.runs[inlined.bodies[scope]]
        return described

    def _add_note(self, node: Node) -> None:
        super()._add_note(node)
        # A scan over layers slices each of their weights, and a pill for each would bury the ops.
        if self._slices_weight(node) and self._has_sibling(node):
            self._add_weight(node)

    def _slices_weight(self, node: Node) -> bool:
        port, _ = self.inlined.ports.get(node.id, (None, None))
        is_slice = port is not None and port.axis is not None
        return is_slice and any(value.node in self.weights for value in node.operands)

    def _has_sibling(self, node: Node) -> bool:
        others = (self.graph.nodes[at] for at in self.inlined.ports if at != node.id)
        return any(other.scope is node.scope and self._slices_weight(other) for other in others)

    def _nested(self, node: Node) -> Data:
        if node.id not in self.inlined.ports:
            return {"joins": True} if node.subgraphs else {}
        port, following = self.inlined.ports[node.id]
        return {"port": {"next": following, "axis": port.axis, "reverse": port.reverse}}


def table_of(graph: Graph) -> GraphTable:
    """For a graph with no run behind it."""
    return BodyTable(Inlined(Nesting(graph)), {}) if has_bodies(graph) else GraphTable(graph)
