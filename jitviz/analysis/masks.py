"""Telling the infinities and huge numbers of masks from those that do harm."""

import math
from collections.abc import Mapping
from numbers import Real

from jitviz.analysis.arguments import leaves
from jitviz.analysis.causes import CountedCauses, Nature
from jitviz.ir import Graph, Node, Stats, Value

_WEAKEST_MASK = -9_000.0  # models mask with -1e4, -1e9 or their dtype's least number
_CAST_INFINITIES = (-(2**31), -(2**63))  # what `-inf` becomes as an integer
_LEAST_LEAD = 100  # how much larger than every positive number beside it a mask is


def harmed_nodes(
    graph: Graph,
    stats: Mapping[Value, Stats],
    read_stats: Mapping[tuple[int, Value], Stats],
    path: list[int],
) -> list[int]:
    """Those whose NaN or infinity is no mask, given the `path` by which some reached a result."""
    if not path:
        return []
    causes = CountedCauses(graph, stats, read_stats)
    found = causes.follow([value for value, held in stats.items() if not held.finite])
    harmed = (value for value, held in found.items() if causes.nature(min(held)) is Nature.HARMFUL)
    return sorted({*path, *(value.node for value in harmed)})


def masked_nodes(graph: Graph, stats: Mapping[Value, Stats]) -> list[int]:
    """Those whose least number is a finite mask, which says nothing of the size of their data."""
    masked: set[int] = set()
    for value, held in sorted(stats.items(), key=lambda item: item[0].node):
        if held.min <= _WEAKEST_MASK and -held.min >= _LEAST_LEAD * held.max:
            node = graph.nodes[value.node]
            if not masked.isdisjoint(node.inputs) or _starts_mask(node, held):
                masked.add(node.id)
    return sorted(masked)


def _starts_mask(node: Node, stats: Stats) -> bool:
    """The number is written in the call, or comes in with an array that has nothing above 0."""
    if stats.min in _CAST_INFINITIES:
        return True
    if not node.operands and stats.max in (0, stats.min):
        return True
    numbers = (leaf for leaf in leaves((node.args, dict(node.kwargs))) if isinstance(leaf, Real))
    return any(math.isclose(float(number), stats.min, rel_tol=0.02) for number in numbers)
