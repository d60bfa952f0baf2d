"""A traced call's Python structure, as the lite runtime can know it: arrays and plain data."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from jitviz.errors import UsageError
from jitviz.ir import Graph, Value
from jitviz.ir import tree as traced
from jitviz.lite import manifest
from jitviz.lite.manifest import ArrayAt, Constant, Items, Omitted, Port
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.ort.export.interface import final_branches

_PLAIN = (bool, int, float, str, type(None))


def check_portable(source: FrozenMethod) -> None:
    graph = source.graph
    arguments = {v for tree in graph.arguments.values() for _, v in traced.tree_values(tree)}
    if graph.updates and not _returns_its_changes(source):
        fault = "it changes a list, dict or object that it is given. Return the new content"
    elif arguments & source.weights.keys():
        fault = "one of its arguments is also an array that it reaches by name. Trace it on a copy"
    else:
        return
    raise UsageError(f"{graph.name} cannot run on the lite runtime: {fault}.")


def _returns_its_changes(source: FrozenMethod) -> bool:
    """Whether it changes only objects that it also returns whole, as a decoder does its cache.

    The lite runtime takes an object as a dict, leaves that alone, and returns a new one.
    """
    graph = source.graph
    within = partial(_within, final_branches(graph))
    objects = [
        part
        for tree in graph.arguments.values()
        for part in within(tree)
        if isinstance(part, traced.Branch) and part.kind is traced.BranchKind.OBJECT
    ]
    held = {p.index for tree in objects for p in within(tree) if type(p) is traced.Branch}
    returned = list(within(graph.result))
    indices = {part.index for part in returned if isinstance(part, traced.Branch)}
    is_whole = all(part in source.positions for part in returned if isinstance(part, Value))
    return is_whole and {branch.index for branch in graph.updates} <= held & indices


def _within(branches: Mapping[int, traced.Branch], root: traced.Tree | None) -> Iterator[object]:
    pending, seen = [root], set()
    while pending:
        tree = pending.pop()
        if not isinstance(tree, traced.Branch | traced.Same):
            yield tree
        elif tree.index not in seen and tree.index in branches:
            seen.add(tree.index)
            yield branches[tree.index]
            pending += branches[tree.index].children.values()


def inputs_of(graph: Graph, ports: list[Port]) -> list[manifest.Input]:
    positions = {node.id: position for position, node in enumerate(graph.inputs)}
    inputs = []
    for node, port in zip(graph.inputs, ports, strict=True):
        shape, layout = node.outputs[0].type.shape, graph.layouts.get(node.id)
        lengths = None if shape is None else list(shape)
        repeats = None if layout is None or layout.repeats is None else positions[layout.repeats]
        label = node.label or port.name
        inputs.append(manifest.Input(**asdict(port), label=label, shape=lengths, repeats=repeats))
    return inputs


def parameters_of(graph: Graph) -> list[manifest.Parameter]:
    trees = _Trees({node.outputs[0]: position for position, node in enumerate(graph.inputs)})
    parameters = []
    for name, parameter in graph.signature.parameters.items():
        tree = trees.convert(graph.arguments[name]) if name in graph.arguments else None
        default = None if parameter.default is parameter.empty else _leaf(parameter.default)
        parameters.append(manifest.Parameter(name, int(parameter.kind), tree, default))
    return parameters


def result_of(source: FrozenMethod) -> manifest.CallTree:
    trees = _Trees(source.positions, source.graph.updates)
    for argument in source.graph.arguments.values():
        trees.convert(argument)  # the result may hold one of their containers
    result = source.graph.result
    return Constant(None) if result is None else trees.convert(result)


def limits_of(source: FrozenMethod) -> manifest.SizeLimits | None:
    """Each condition gets its file's name and line number, but none of the line's text."""
    if (limits := source.program.limits) is None:
        return None
    conditions = []
    for item in limits.conditions:
        node = source.node_of(item.handle)
        frames = dict.fromkeys(filter(None, (node.user_site, node.site)))
        place = "\n".join(f"  {frame.source.title}, line {frame.line}" for frame in frames)
        conditions.append(replace(item, place=place))
    return replace(limits, conditions=conditions)


def _leaf(item: Any) -> Constant | Omitted:
    fits = type(item) in _PLAIN and not (type(item) is int and abs(item) >= 2**63)
    return Constant(item) if fits else Omitted()


class _Trees:
    """An object becomes a dict of its attributes. One that has items too keeps only those."""

    def __init__(
        self, positions: Mapping[Value, int], updates: Sequence[traced.Branch] = ()
    ) -> None:
        self._updates = {branch.index: branch for branch in updates}
        self._positions = positions
        self._seen: dict[int, manifest.CallTree] = {}

    def convert(self, tree: traced.Tree) -> manifest.CallTree:
        if isinstance(tree, Value):
            return ArrayAt(self._positions[tree]) if tree in self._positions else Omitted()
        if isinstance(tree, traced.Leaf):
            return _leaf(tree.value)
        if isinstance(tree, traced.Same):
            return self._seen.get(tree.index, Omitted())
        tree = self._updates.get(tree.index, tree)
        is_object = tree.kind is traced.BranchKind.OBJECT
        items: list[tuple[int | str, manifest.CallTree]] = []
        for key, child in tree.children.items():
            converted = self.convert(child)
            if type(key) is not traced.Attribute:
                items.append((key if type(key) in (int, str) else repr(key), converted))
            elif is_object:
                items.append((key.name, converted))
        kind: Any = "dict" if is_object else tree.kind.value
        self._seen[tree.index] = Items(kind, items, is_object)
        return self._seen[tree.index]
