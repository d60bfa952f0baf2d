"""Names for what a graph gives."""

import re

from jitviz.ir import Graph, Kind, Value
from jitviz.ir.tree import tree_values
from jitviz.views.source_table import clean

_STEP = re.compile(r"\[[^]]*]|\.?[^.[]+")


def group_results(graph: Graph, most: int) -> dict[str, list[Value]]:
    """At most `most` groups. A key-value cache is one result, not fifty."""
    named = list(tree_values(graph.result)) or list(graph.side_results.items())
    paths = [
        (_STEP.findall(re.sub(r"^\['(\w+)']", r"\1", clean(name))), value)
        for name, value in named
        if graph.nodes[value.node].kind is Kind.OP
    ]
    groups: dict[str, list[Value]] = {"results": [value for _, value in paths]} if paths else {}
    for depth in range(1, max((len(steps) for steps, _ in paths), default=0) + 2):
        finer: dict[str, list[Value]] = {}
        for steps, value in paths:
            name = "".join(steps[:depth])
            finer.setdefault(name if name[:1] not in "[" else f"result{name}", []).append(value)
        if len(finer) > most:
            break
        is_finer = len(finer) > len(groups) or all(len(values) == 1 for values in finer.values())
        groups = finer if depth == 1 or is_finer else groups
    return groups
