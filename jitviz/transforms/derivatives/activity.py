"""Which values of a graph need a cotangent, and what its derivative rules need of the graph."""

from jitviz.ir import Graph, Node, Value
from jitviz.transforms.derivatives import RULES
from jitviz.transforms.derivatives.elementwise import FLAT
from jitviz.transforms.expansions import EXPANSIONS
from jitviz.transforms.functional import full_name

# These have a rule for their simplest calls, and an expansion for the others.
_ALSO_EXPANDED = ("sum", "mean", "max", "min", "prod", "reshape", "concatenate")
_KEPT = {*FLAT, *RULES, "numpy.searchsorted"} - set(map(full_name, _ALSO_EXPANDED))
NEEDED_EXPANSIONS = {op: expansion for op, expansion in EXPANSIONS.items() if op not in _KEPT}


def is_inexact(value: Value) -> bool:
    return value.type.dtype.startswith(("float", "complex"))


def active_values(graph: Graph, starts: list[Value]) -> set[Value]:
    """The values that vary smoothly with a leaf."""
    active = set(starts)
    for node in graph.nodes:
        if node.op not in FLAT and not active.isdisjoint(node.operands):
            active.update(filter(is_inexact, node.outputs))
    return active


def values_read(node: Node) -> list[Value]:
    """The values whose elements the node's rule needs."""
    if node.op in RULES and not RULES[node.op].linear:
        return [*node.operands, *node.outputs]
    steering = node.op in ("numpy.where", "numpy.compress", "numpy.extract")
    return [x for at, x in enumerate(node.operands) if not is_inexact(x) or (steering and at == 0)]
