"""Finding where differentiable data left the trace and may have come back as a fixed number."""

import math
from collections.abc import Iterable

import numpy as np

from jitviz.ir import CONSTANT, Kind, Node, Value, leaves_in
from jitviz.transforms import FunctionalGraph

_TEXT_DTYPES = ("<U", ">U", "|S", "StringDType")
_CONSTANTS = [vars(module)[name] for module in (math, np) for name in ("pi", "e", "inf", "nan")]


def first_leak(
    functional: FunctionalGraph, active: set[Value], results: list[Value], older: Iterable[object]
) -> tuple[Node, Node] | None:
    """An escape or a read number, and a later op on the way to a result that it may have fed.

    Such data can come back only as a constant, as text or as a float. A float is clear of it only
    if that very object was there before: among `older`, or as the operand of an earlier op.
    """
    graph = functional.graph
    leaks = [node for node in graph.nodes if _leaks(node) and not active.isdisjoint(node.operands)]
    if not leaks:
        return None
    earlier = [(node.args, dict(node.kwargs)) for node in graph.nodes[: leaks[0].id]]
    known = _floats([*older, *earlier, *_CONSTANTS])
    for node_id in sorted(graph.ancestors(value.node for value in results)):
        node = graph.nodes[node_id]
        if node in leaks:
            return node, node
        if node_id > leaks[0].id and (
            _is_made_of_data(node) or _floats((node.args, dict(node.kwargs))) - known
        ):
            return [leak for leak in leaks if leak.id < node_id][-1], node
    return None


def _leaks(node: Node) -> bool:
    if node.kind is Kind.GUARD:
        return isinstance(node.expected, float | complex)
    if node.kind is Kind.ESCAPE:
        return node.op != "python.hash"
    return any(value.type.dtype.startswith(_TEXT_DTYPES) for value in node.outputs)


def _is_made_of_data(node: Node) -> bool:
    """Whether this is a constant, or an array that NumPy parses from text."""
    has_text = any(type(leaf) in (str, bytes) for leaf in leaves_in(node.args[:1]))
    return node.op == CONSTANT or (has_text and not node.operands)


def _floats(tree: object) -> set[int]:
    """The ids of the floats in `tree`."""
    inexact = float | complex | np.inexact
    return {id(leaf) for leaf in leaves_in(tree) if issubclass(type(leaf), inexact)}
