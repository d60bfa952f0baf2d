"""Names for what a graph gives."""

import re
from itertools import count

from jitviz.ir import Graph, Kind, Value
from jitviz.ir.tree import Branch, tree_values
from jitviz.views.base.source_table import clean
from jitviz.views.base.statements import returned_names

MOST_LISTED = 3

_STEP = r"(?:\[[^]]*]|\.?[^.[]+)"
_LEADING_KEY = re.compile(r"^\['([^']+)']")


def group_results(graph: Graph, most: int) -> dict[str, list[Value]]:
    """At most `most` groups. A key-value cache is one result, not fifty."""
    nodes, op = graph.nodes, Kind.OP
    everything = list(tree_values(graph.result, _sole_name(graph))) or graph.side_results.items()
    named = [(name, value) for name, value in everything if nodes[value.node].kind is op]
    groups = finer = _by_prefix(named, 1)
    for depth in count(2):
        previous, finer = finer, _by_prefix(named, depth)
        if len(finer) > most or finer.keys() == previous.keys():
            break
        if len(finer) > len(groups) or len(finer) == len(named):
            groups = finer
    variables = _variables(graph, [value for _, value in named])
    titled = {_title(prefix, variables): values for prefix, values in groups.items()}
    return titled if len(titled) <= most else _merged(titled, most)


def _merged(groups: dict[str, list[Value]], most: int) -> dict[str, list[Value]]:
    """The variables that were assigned last keep their own names, and the others share one."""
    names = sorted(groups, key=lambda name: max(value.node for value in groups[name]))
    others, kept = names[: 1 - most], names[1 - most :]
    if all(name.startswith("result[") for name in names):
        return {"results": [value for values in groups.values() for value in values]}
    title = ", ".join(others[:MOST_LISTED]) + ", …" * (len(others) > MOST_LISTED)
    shared = [value for name in others for value in groups[name]]
    return {title: shared} | {name: groups[name] for name in kept}


def _variables(graph: Graph, values: list[Value]) -> dict[str, str]:
    """The variables in the traced function's `return`, by the path of each in its result."""
    function = "forward" if graph.root.type_name else graph.name.rpartition(".")[2]
    frames = list(graph.nodes[values[0].node].stack or ()) if values else []
    calls = [frame for frame in frames if frame.function.rpartition(".")[2] == function]
    names = returned_names(calls[-1]) if calls else ""
    if isinstance(names, str):
        # The `x` that a model returns is not the `x` that it took.
        is_named = isinstance(graph.result, Value) and names not in graph.arguments
        return {"": names} if is_named else {}
    if not isinstance(graph.result, Branch) or len(graph.result.children) != len(names):
        return {}
    return {f"[{at}]": name for at, name in enumerate(names) if names.count(name) == 1}


def _sole_name(graph: Graph) -> str:
    """What an imported model calls its one output, as a key, or else nothing."""
    value = graph.result
    if not isinstance(value, Value):
        return ""
    outputs = (graph.nodes[value.node].imported or {}).get("outputs", ())
    names = [name for name in outputs if name]
    return f"[{names[value.index]!r}]" if value.index < len(names) else ""


def _by_prefix(named: list[tuple[str, Value]], depth: int) -> dict[str, list[Value]]:
    """The values by the first `depth` steps of their names."""
    steps = re.compile(f"{_STEP}{{1,{depth}}}")
    groups: dict[str, list[Value]] = {}
    for name, value in named:
        prefix = steps.match(name)
        groups.setdefault(prefix[0] if prefix else "", []).append(value)
    return groups


def _title(prefix: str, variables: dict[str, str]) -> str:
    first = prefix[: prefix.find("]") + 1]
    if variable := variables.get(first):
        return variable + clean(prefix[len(first) :])
    name = _LEADING_KEY.sub(r"\1", clean(prefix))
    return name if name[:1] not in "[" else f"result{name}"
