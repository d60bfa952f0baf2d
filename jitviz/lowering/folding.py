"""Which nodes a result needs, and which of those depend on an input."""

from collections.abc import Iterable, Sequence

from jitviz.ir import Graph, Kind, Node, Value


def needed_nodes(graph: Graph, results: Iterable[Value]) -> list[Node]:
    """What the results, the writes to inputs, the guards and the escapes need, in order."""
    wanted = {*results, *(node.outputs[0] for node in graph.inputs)}
    makers = {value.node for value in wanted}
    read = {value.buffer for value in wanted}
    needed = []
    for node in reversed(graph.nodes):
        decides = node.kind in (Kind.GUARD, Kind.ESCAPE) or node.error is not None
        if decides or node.id in makers or any(value.buffer in read for value in node.writes):
            needed.append(node)
            makers.update(value.node for value in node.operands)
            read.update(value.buffer for value in node.operands)
    return needed[::-1]


def live_ids(nodes: Sequence[Node]) -> set[int]:
    """The nodes that must run at each call. All others can be folded.

    Memory that a live op writes, or that changes after a live op has read it, is no constant:
    everything that touches it is live, from the moment that it is made.
    """
    changing: set[Value] = set()
    while True:
        live: set[int] = set()
        read: set[Value] = set()
        found: set[Value] = set()
        for node in nodes:
            operands = node.operands
            written = {value.buffer for value in node.writes}
            if node.kind is Kind.INPUT or any(
                value.node in live or value.buffer in changing for value in operands
            ):
                live.add(node.id)
                read.update(value.buffer for value in operands)
                found |= written
            else:
                found |= written & read
        if found <= changing:
            return live
        changing |= found
