"""Names for what a graph gives."""

import re
from itertools import count

from jitviz.ir import Graph, Kind, Value
from jitviz.ir.tree import tree_values
from jitviz.views.source_table import clean

_STEP = r"(?:\[[^]]*]|\.?[^.[]+)"
_LEADING_KEY = re.compile(r"^\['([^']+)']")


def group_results(graph: Graph, most: int) -> dict[str, list[Value]]:
    """At most `most` groups. A key-value cache is one result, not fifty."""
    nodes, op = graph.nodes, Kind.OP
    everything = list(tree_values(graph.result, _sole_name(graph))) or graph.side_results.items()
    named = [(name, value) for name, value in everything if nodes[value.node].kind is op]
    groups = {"results": [value for _, value in named]} if named else {}
    previous = None
    for depth in count(1):
        finer = _by_prefix(named, depth, most)
        if finer is None or finer.keys() == previous:
            break
        previous = finer.keys()
        is_finer = len(finer) > len(groups) or len(finer) == len(named)
        groups = finer if depth == 1 or is_finer else groups
    return {_title(prefix): values for prefix, values in groups.items()}


def _sole_name(graph: Graph) -> str:
    """What an ONNX model calls its one output, as a key."""
    value = graph.result
    if not isinstance(value, Value) or not graph.nodes[value.node].op.startswith("onnx."):
        return ""
    outputs = (graph.nodes[value.node].imported or {}).get("outputs", ())
    names = [name for name in outputs if name]
    return f"[{names[value.index]!r}]" if value.index < len(names) else ""


def _by_prefix(
    named: list[tuple[str, Value]], depth: int, most: int
) -> dict[str, list[Value]] | None:
    """The values by the first `depth` steps of their names, or None if that makes too many."""
    steps = re.compile(f"{_STEP}{{1,{depth}}}")
    groups: dict[str, list[Value]] = {}
    for name, value in named:
        prefix = steps.match(name)
        groups.setdefault(prefix[0] if prefix else "", []).append(value)
        if len(groups) > most:
            return None
    return groups


def _title(prefix: str) -> str:
    name = _LEADING_KEY.sub(r"\1", clean(prefix))
    return name if name[:1] not in "[" else f"result{name}"
