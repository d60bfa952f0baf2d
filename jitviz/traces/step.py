"""Making a trace of a training step's log, once someone has a question about it."""

from collections.abc import Iterable, Mapping
from copy import copy

from jitviz.analysis.nonfinite import nonfinite_path
from jitviz.analysis.statistics import measure_again
from jitviz.errors import ReplayError
from jitviz.ir import CONSTANT, Graph, Kind, Node, Value
from jitviz.ir.passes import last_writers
from jitviz.ir.tree import Branch, BranchKind
from jitviz.traces.data import RunData


def computable(
    data: RunData, values: Mapping[str, Value], end: int | None = None
) -> dict[str, Value]:
    """The last version, before the node `end`, of each value that can be computed again."""
    nodes, store = data.graph.nodes[:end], data.value_store
    lost: set[int] = set()
    for node in nodes:
        is_outside = node.kind in (Kind.INPUT, Kind.CONSTANT) and node.op != CONSTANT
        if (is_outside and not store.is_intact(node.outputs[0])) or lost.intersection(node.inputs):
            lost.add(node.id)
    writers = last_writers(nodes)
    found = {}
    for name, value in values.items():
        writer = writers.get(value.buffer)
        if value.node not in lost and not (writer and writer.id in lost):
            versions = (
                (out for out in writer.outputs if out.buffer is value.buffer) if writer else ()
            )
            found[name] = next((out for out in versions if out.type == value.type), value)
    return found


def set_results(graph: Graph, losses: Mapping[str, Value], others: Mapping[str, Value]) -> None:
    graph.result = Branch(0, BranchKind.DICT, dict, dict(losses))
    graph.side_results = dict(others)


def measure(data: RunData, results: Iterable[Value]) -> None:
    """Give statistics to just what leads to `results`, so that nothing else can get the blame."""
    try:
        data.stats, data.read_stats = measure_again(data.value_store, _makers(data.graph, results))
    except ReplayError as error:
        data.stats = {}
        data.notices.append(f"The step's values could not be computed again: {error}")


def origin_of(data: RunData, values: Mapping[str, Value], end: int) -> Node | None:
    """Where the NaN or infinity starts that these held before the node `end`."""
    whole, store = data.graph, copy(data.value_store)
    graph = store.graph = Graph(whole.name, whole.nodes[:end], whole.scopes, whole.arrays)
    set_results(graph, {}, computable(data, values, end))
    try:
        stats, read_stats = measure_again(store, _makers(graph, graph.outputs))
    except ReplayError:
        return None
    path = nonfinite_path(graph, stats, read_stats, store)
    return graph.nodes[path[0]] if path else None


def _makers(graph: Graph, values: Iterable[Value]) -> list[Node]:
    writers, makers = last_writers(graph.nodes), []
    for value in values:
        makers += [graph.nodes[value.node], *filter(None, [writers.get(value.buffer)])]
    return makers
