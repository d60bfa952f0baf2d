"""Passes and analyses that hold for the graphs of any library."""

from collections.abc import Callable, Container, Iterable, Sequence

from jitviz.ir.builder import GraphBuilder
from jitviz.ir.graph import Graph
from jitviz.ir.node import Kind, Node, Value


def used_values(graph: Graph) -> set[Value]:
    """Those that a node reads, or that outlive the run."""
    return {value for node in graph.nodes for value in node.operands} | {*graph.outputs}


def last_writers(nodes: Iterable[Node]) -> dict[Value, Node]:
    """Each buffer that these nodes write, and the last of them to write it."""
    return {value.buffer: node for node in nodes for value in node.writes}


def nodes_behind(
    graph: Graph, wanted: Iterable[Value], is_known: Callable[[Value], bool]
) -> list[Node]:
    """The nodes that compute `wanted` from values that are known, in order. It ignores writes."""
    found, pending = set(), list(wanted)
    while pending:
        value = pending.pop()
        if not is_known(value) and value.node not in found:
            found.add(value.node)
            pending += graph.nodes[value.node].operands
    return [graph.nodes[node_id] for node_id in sorted(found)]


def needed_nodes(graph: Graph, results: Iterable[Value]) -> list[Node]:
    """What the results, writes to inputs, guards and escapes need, in order. The rest is dead."""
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


def live_ids(nodes: Sequence[Node], unfolded: Container[int] = ()) -> set[int]:
    """The nodes that depend on an input, and so must run at each call. All others can be folded.

    Memory that a live op writes, or that changes after a live op has read it, is no constant:
    everything that touches it is live, from the moment that it is made. So are the `unfolded`.
    """
    changing: set[Value] = set()
    while True:
        live: set[int] = set()
        read: set[Value] = set()
        found: set[Value] = set()
        for node in nodes:
            operands = node.operands
            written = {value.buffer for value in node.writes}
            are_live = (value.node in live or value.buffer in changing for value in operands)
            if node.kind is Kind.INPUT or node.id in unfolded or any(are_live):
                live.add(node.id)
                read.update(value.buffer for value in operands)
                found |= written
            else:
                found |= written & read
        if found <= changing:
            return live
        changing |= found


def copy_subset(
    graph: Graph, given: Iterable[Value], nodes: Iterable[Node], outputs: Iterable[Value]
) -> GraphBuilder:
    """The finished builder of a graph of just `nodes`, whose first inputs stand for `given`."""
    builder = GraphBuilder(graph)
    for value in given:
        builder.as_input(value)
    for node in nodes:
        builder.copy(node)
    builder.finish(builder.values[value] for value in outputs)
    return builder
