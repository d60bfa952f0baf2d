"""Finding where the NaN or infinity that reached a result was born."""

import cmath
from collections import namedtuple
from contextlib import suppress

from jitviz.analysis import frames
from jitviz.analysis.causes import Causes, CountedCauses, Nature, ReadStats, ValueStats
from jitviz.analysis.element_causes import ElementCauses
from jitviz.dialects import op_info
from jitviz.errors import JitvizError
from jitviz.ir import Form, Graph, Kind, Node, Value
from jitviz.runtime.value_store import ValueStore


class Nonfinite(namedtuple("Nonfinite", [*frames.COLUMNS, *frames.STATS_COLUMNS])):  # type: ignore[misc]
    __slots__ = ()
    # What a graph with subgraphs tells besides.
    parent, body, runs, round, rounds, within = None, None, 1, None, (), ""


def record_of(node: Node, stats: ValueStats) -> Nonfinite:
    """The node's row of the frame, with the columns as attributes."""
    return Nonfinite._make(frames.node_row(node) + frames.node_stats(node, stats))


def nonfinite_path(
    graph: Graph,
    stats: ValueStats,
    read_stats: ReadStats,
    value_store: ValueStore | None,
    *,
    is_block: bool = False,
) -> list[int]:
    """The ids of the nodes from the earliest harmful birth to a result, or none.

    With `value_store`, the part of the graph in question is run again, to follow single elements.
    """
    counted = CountedCauses(graph, stats, read_stats)
    results = _results(graph, counted)
    if is_block:
        discarded = _discarded(counted)
        results = [value for value in results if value not in discarded]
    causes: Causes = counted
    found = counted.follow(results)
    tainted = {value.buffer for value, held in list(stats.items()) if not held.finite}
    suspects = [value for value in results if value.buffer in tainted]
    is_regular = all(value.type.form is not Form.IRREGULAR for value in (*suspects, *tainted))
    if suspects and value_store and is_regular:
        exact = ElementCauses(graph, stats, read_stats)
        # Where a weight has changed since, or the file lacks it, the counts must do.
        with suppress(JitvizError):
            found, causes = exact.follow(suspects, value_store), exact
    first = min(map(min, found.values()), default=None)
    if first is None or causes.nature(first) is not Nature.HARMFUL:
        return []
    reached = [value for value, held in found.items() if first in held]
    # A path to the loss says more than one to a gradient that the loss has spoilt.
    forward = [value for value in reached if not graph.nodes[value.node].writes]
    last = min(forward or reached, key=lambda value: (graph.nodes[value.node].stage, -value.node))
    return causes.path(first, last)


def _results(graph: Graph, causes: Causes) -> list[Value]:
    """The outputs, the written weights, and the values that Python or other code read."""
    nodes = causes.nodes
    results = [value for value in graph.outputs if value.node < len(nodes)]
    # A side result is the part of a weight that was written last, and any part counts.
    for value in graph.side_results.values():
        if nodes[value.node].writes and nodes[value.buffer.node].kind is not Kind.OP:
            results.append(value.buffer)
    returns_arrays = bool(results)
    # The code caught any earlier error.
    failure = next((node for node in reversed(nodes) if node.error), None)
    for node in nodes:
        number = node.kind is Kind.GUARD and isinstance(node.expected, float | complex)
        if (
            (number and not cmath.isfinite(node.expected))
            or (node.kind is Kind.ESCAPE and not returns_arrays)
            or (node is failure and graph.result is None)
        ):
            results += node.operands
    if graph.result is None:
        results += _loose_ends(causes)
    return list(dict.fromkeys(results))


def _loose_ends(causes: Causes) -> list[Value]:
    """For a run that did not return: the non-finite values that no arithmetic has read yet."""
    ends: dict[Value, None] = {}
    for node in causes.nodes:
        if any(value.type.dtype != "bool" for value in node.outputs):
            tainted = list(filter(causes.tainted, node.outputs))
            # PyTorch's `isfinite` compares a magnitude with infinity, and that is no arithmetic.
            if not (tainted and op_info(node.op).stem == "abs"):
                for value in node.operands:
                    ends.pop(value, None)
            ends.update(dict.fromkeys(tainted))
    return list(ends)


def _discarded(causes: Causes) -> set[Value]:
    """The values that an op cleaned. In `y = np.where(x > 0, np.log(x), 0)`, that is the `log`."""
    discarded = set()
    for node in causes.nodes:
        cleans = op_info(node.op).discards and not any(map(causes.tainted, node.outputs))
        if cleans and not any(value.base for value in node.outputs):
            discarded.update(node.operands)
    return discarded
