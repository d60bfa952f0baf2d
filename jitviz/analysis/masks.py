"""Telling the infinities and huge numbers of masks from those that do harm."""

import math
from numbers import Real

from jitviz.analysis.causes import CountedCauses, Nature, ReadStats, ValueStats
from jitviz.ir import Graph, Node, Stats, leaves_in

_WEAKEST_MASK = -9_000.0  # models mask with -1e4, -1e9 or their dtype's least number
_CAST_INFINITIES = (-(2**31), -(2**63))  # what `-inf` becomes as an integer
_LEAST_LEAD = 100  # how much larger than every positive number beside it a mask is


def harmed_nodes(graph: Graph, stats: ValueStats, reads: ReadStats, path: list[int]) -> list[int]:
    """The nodes whose NaN or infinity is not a mask. `path` is from `nonfinite_path`."""
    if not path:
        return []
    causes = CountedCauses(graph, stats, reads)
    found = causes.follow([value for value, held in stats.items() if not held.finite])
    harmed = (value for value, held in found.items() if causes.nature(min(held)) is Nature.HARMFUL)
    return sorted({*path, *(value.node for value in harmed)})


def masked_nodes(graph: Graph, stats: ValueStats) -> list[int]:
    """The nodes whose minimum is a finite mask such as -1e9, and so says nothing of their data."""
    masked: set[int] = set()
    for value, held in sorted(stats.items(), key=lambda item: item[0].node):
        if held.min <= _WEAKEST_MASK and -held.min >= _LEAST_LEAD * held.max:
            node = graph.nodes[value.node]
            if not masked.isdisjoint(node.inputs) or _starts_mask(node, held):
                masked.add(node.id)
    return sorted(masked)


def _starts_mask(node: Node, stats: Stats) -> bool:
    """Whether the minimum is a literal of the call, or is in an input with nothing above 0."""
    if stats.min in _CAST_INFINITIES or (not node.operands and stats.max in (0, stats.min)):
        return True
    numbers = (leaf for leaf in leaves_in((node.args, dict(node.kwargs))) if isinstance(leaf, Real))
    return any(math.isclose(float(number), stats.min, rel_tol=0.02) for number in numbers)
