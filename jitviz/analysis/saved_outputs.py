"""Which nodes only keep an output for autograd. The diff and the graph view both ask here."""

from collections.abc import Iterable

from jitviz.dialects import op_info
from jitviz.ir import Graph, Kind

# An op saves each of its few outputs right after it has run.
_MOST_NODES_AFTER = 3


class SavedOutputs:
    """`relu` needs its own output for its gradient, so autograd runs a `detach` of it.

    Such a node follows its op on the same line, and only the backward pass reads it. It counts as
    a part of that op. A graph may be given in pieces, while it grows.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.ids: dict[int, None] = {}  # in order

    def add(self, candidates: Iterable[int]) -> None:
        """Take in the forward pass's nodes whose op has the fact `saves_output`."""
        for node_id in candidates:
            node = self._graph.peek(node_id)
            for value in node.operands[:1]:
                source = self._graph.peek(value.node)
                follows = node_id - source.id <= _MOST_NODES_AFTER and node.site == source.site
                if follows and source.kind is Kind.OP and not source.is_view:
                    self.ids[node_id] = None

    def exclude(self, used: Iterable[int]) -> None:
        """Drop the nodes that the forward pass reads or returns."""
        for node_id in self.ids.keys() & used if self.ids else ():
            del self.ids[node_id]


def saved_outputs(graph: Graph) -> set[int]:
    forward, saved = [node for node in graph if not node.stage], SavedOutputs(graph)
    saved.add(node.id for node in forward if op_info(node.op).saves_output)
    saved.exclude(source for node in forward for source in node.inputs)
    saved.exclude(value.node for value in graph.outputs)
    return set(saved.ids)
