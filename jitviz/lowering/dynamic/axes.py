"""What `dynamic=` says of each input."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from jitviz.errors import UsageError
from jitviz.ir import Graph, Value
from jitviz.ir.tree import Attribute, Branch, Tree, distinct_path, tree_values
from jitviz.lite.formulas import names_in, rewritten

# By argument: a name for each dynamic axis, or more such tables for what the argument holds.
Dynamic = Mapping[str, Any]
Declared = dict[Value, dict[int, str]]  # by input: the formula of each dynamic axis

_EXAMPLE = 'dynamic={"ids": {0: "batch", 1: "length"}}'


def declared_axes(dynamic: Dynamic, graphs: Mapping[str, Graph]) -> dict[str, Declared]:
    """By method. A key counts for each method that has such an argument, or it names a method."""
    if not isinstance(dynamic, Mapping) or not all(isinstance(key, str) for key in dynamic):
        raise UsageError(f"dynamic takes the axes of each argument by its name, as in {_EXAMPLE}")
    found: dict[str, Declared] = {method: {} for method in graphs}
    tables = {method: _arguments(graph) for method, graph in graphs.items()}
    for key, spec in dynamic.items():
        owners = [method for method, table in tables.items() if key in table]
        for method in owners:
            for path, tree in tables[method][key]:
                _declare(tree, spec, path, found[method])
        if not owners and key in graphs and _is_by_key(spec):
            found[key] |= declared_axes(spec, {key: graphs[key]})[key]
        elif not owners:
            raise _unknown(key, tables, graphs)
    for declared in found.values():
        _check_names(declared)
    return found


def _arguments(graph: Graph) -> dict[str, list[tuple[str, Tree]]]:
    """Each array and container by its path, and failing that by its last key."""
    parts = [part for name, tree in graph.arguments.items() for part in _parts(tree, name, name)]
    parts = [part for part in parts if any(tree_values(part[2]))]
    by_key: dict[str, list[tuple[str, Tree]]] = {}
    for path, key, tree in parts:
        by_key.setdefault(key, []).append((path, tree))
    labels: dict[str, Any] = {
        str(node.label): [(str(node.label), node.outputs[0])] for node in graph.inputs
    }
    return {**by_key, **{path: [(path, tree)] for path, _, tree in parts}, **labels}


def _parts(tree: Tree, path: str, key: str) -> Iterator[tuple[str, str, Tree]]:
    yield path, key, tree
    for place, (inner, child) in enumerate(_children(tree).items()):
        inner_path = distinct_path(path, inner, place)
        name = inner.name if type(inner) is Attribute else inner
        yield from _parts(child, inner_path, name if isinstance(name, str) else inner_path)


def _children(tree: Tree) -> dict[Any, Tree]:
    if not isinstance(tree, Branch):
        return {}
    # A tokenizer's output keeps its items in `data`.
    return tree.children | _children(tree.children.get(Attribute("data"), Value))  # type: ignore[arg-type]


def _unknown(key: str, tables: Mapping[str, Any], graphs: Mapping[str, Graph]) -> UsageError:
    close = get_close_matches(key, [name for table in tables.values() for name in table], 1)
    labels = list(dict.fromkeys(str(n.label) for graph in graphs.values() for n in graph.inputs))
    listed = ", ".join(labels[:8]) + (", ..." if labels[8:] else "")
    hint = f" Did you mean {close[0]!r}?" if close else ""
    fault = f"dynamic names {key!r}, and no array was traced under that name"
    return UsageError(f"{fault}. The arrays are {listed or 'none'}.{hint}")


def _is_by_key(spec: object) -> bool:
    """Whether it describes a container's items, and not an array's axes."""
    if not isinstance(spec, Mapping | list | tuple):
        return False
    items = spec.values() if isinstance(spec, Mapping) else spec
    return any(isinstance(item, Mapping | list | tuple) for item in items)


def _declare(tree: Tree, spec: Any, path: str, declared: Declared) -> None:
    if spec is None:
        return
    if not isinstance(spec, Mapping | list | tuple):
        raise UsageError(f"dynamic gives {path} {spec!r}. It takes its axes, as in {_EXAMPLE}")
    entries: dict[Any, Any] = dict(spec if isinstance(spec, Mapping) else enumerate(spec))
    if isinstance(tree, Value) or not _is_by_key(spec):
        for inner_path, value in tree_values(tree, path):
            _name_axes(value, entries, inner_path, declared.setdefault(value, {}))
        return
    children = _children(tree)
    for key, inner in entries.items():
        child = children.get(key, children.get(Attribute(key)))
        if child is None:
            raise UsageError(f"dynamic names {key!r} in {path}, which had no such item when traced")
        _declare(child, inner, distinct_path(path, key, 0), declared)


def _name_axes(value: Value, entries: Mapping[Any, Any], path: str, axes: dict[int, str]) -> None:
    rank = len(value.type.shape or ())
    for axis, name in entries.items():
        if name is None:
            continue
        if not hasattr(axis, "__index__") or not -rank <= axis < rank:
            raise UsageError(f"dynamic names axis {axis!r} of {path}, which is {value.type}")
        place = f"axis {axis} of {path}"
        formula = _formula(name, place)
        if axes.setdefault(operator.index(axis) % rank, formula) != formula:
            raise UsageError(f"dynamic calls {place} both {axes[axis % rank]} and {formula}")


def _formula(name: object, place: str) -> str:
    try:
        if isinstance(name, str) and names_in(name):
            return rewritten(name, {})
    except ValueError:
        pass
    takes = 'It takes a name such as "batch", or a formula such as "past + length"'
    raise UsageError(f"dynamic calls {place} {name!r}. {takes}.")


def _check_names(declared: Declared) -> None:
    formulas = [formula for axes in declared.values() for formula in axes.values()]
    for formula in formulas:
        for name in (name for name in names_in(formula) if name not in formulas):
            raise UsageError(f"dynamic has the formula {formula!r}, and calls no axis {name!r}")


def shapes_with(graph: Graph, declared: Declared) -> Sequence[tuple[Any, ...]]:
    """The shape of each input, with a formula for each dynamic axis."""
    values = [node.outputs[0] for node in graph.inputs]
    return [
        tuple(declared.get(v, {}).get(axis, size) for axis, size in enumerate(v.type.shape or ()))
        for v in values
    ]
