"""Finding where differentiable data left the trace and may have come back as a fixed number."""

import re
from typing import Any

from jitviz.ir import CONSTANT, Kind, Node, Value, map_leaves
from jitviz.runtime.pure import Pure

_NUMBER = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_NOT_READ_BACK = ("python.str", "python.hash")


def first_leak(pure: Pure, active: set[Value], results: list[Value]) -> tuple[Node, Node] | None:
    """An escape or a read number, and a later op on the way to a result that it may have fed.

    Such data can come back only as a constant or as a float.
    """
    graph = pure.graph
    leaks = [node for node in graph.nodes if _leaks(node) and not active.isdisjoint(node.operands)]
    if not leaks:
        return None
    known = {number for node in graph.nodes[: leaks[0].id] for number in _floats(node)}
    read = {abs(leak.expected) for leak in leaks if leak.kind is Kind.GUARD}
    # No smooth function makes a short number, such as 0.01, of one with all its digits.
    all_long = all(leak.kind is Kind.GUARD for leak in leaks) and not any(map(_is_short, read))
    for node_id in sorted(graph.ancestors(value.node for value in results)):
        node = graph.nodes[node_id]
        if node_id > leaks[0].id:
            numbers = _floats(node)
            new = [n for n in numbers - known - _spelt(node) if not (all_long and _is_short(n))]
            if node.op == CONSTANT or new or numbers & read:
                return [leak for leak in leaks if leak.id < node_id][-1], node
    return None


def _is_short(number: float) -> bool:
    return float(f"{number:.5g}") == number


def _leaks(node: Node) -> bool:
    if node.kind is Kind.GUARD:
        return isinstance(node.expected, float | complex)
    return node.kind is Kind.ESCAPE and node.op not in _NOT_READ_BACK


def _floats(node: Node) -> set[float]:
    leaves: list[Any] = []
    map_leaves((node.args, dict(node.kwargs)), leaves.append)
    return {abs(leaf) for leaf in leaves if type(leaf).__name__.startswith(("float", "complex"))}


def _spelt(node: Node) -> set[float]:
    return set(map(float, _NUMBER.findall(node.site.text))) if node.site else set()
