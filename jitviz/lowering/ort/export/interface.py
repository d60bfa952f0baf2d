"""The inputs and outputs of an exported ONNX model, and what its user must be told."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from jitviz.ir import Graph, Node, Value
from jitviz.ir.tree import Attribute, Branch, Leaf, Same, Tree, child_path, tree_values
from jitviz.lite.manifest import Port
from jitviz.lite.sizes import TRACE_THE_MODEL, UNSEEN_BRANCH
from jitviz.lite.values import SMALL_TYPES
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.core.size_search import changed, meet
from jitviz.lowering.ort.graph.net import Net, Op, described, element_type
from jitviz.lowering.ort.routes import ROUTES
from jitviz.lowering.ort.running.executable import OrtExecutable


class _Result(NamedTuple):
    name: str
    item: Value | np.ndarray
    is_named: bool = False  # by the program, as opposed to after its place in the result


class Interface:
    """The deployed net under the traced names and dtypes, without what only the guards read.

    Each of `caveats` is a warning that starts after the file's name: "takes the input ...".
    """

    def __init__(self, source: FrozenMethod, executable: OrtExecutable) -> None:
        graph = source.graph
        net = executable.deployed() if executable.deployed else executable.net
        self.caveats = [*_dropped_guards(source), *_dropped_conditions(source)]
        self.caveats += _unexamined_sizes(source)
        self.outputs: list[onnx.ValueInfoProto] = []
        self.positions: dict[str, int] = {}  # of the outputs, among the executable's
        self._taken = {*net.types, *net.weights, *net.producers()}
        inputs, before, after, weights = {}, [], [], dict(net.weights)
        for node, port in zip(graph.inputs, executable.inputs, strict=True):
            name, value = self._unique(node.label or "input"), node.outputs[0]
            inputs[value] = _described(name, port, value)
            before.append(_conversion(name, port.name, port, port.model_dtype))
        unchanged = {item.name: v for v, item in inputs.items() if v not in source.written}
        results = _results(source)
        names = self._names(results, unchanged)
        for name, (_, item, _) in zip(names, results, strict=True):
            if isinstance(item, np.ndarray):
                constant = self._unique("constant")
                weights[constant] = item
                after.append(Op(f"to {name}", "Identity", (constant,), (name,)))
                self.outputs.append(described(name, item.dtype, ()))
                continue
            self.positions[name] = source.positions[item]
            port = executable.outputs[source.positions[item]]
            self.outputs.append(_described(name, port, item))
            if name not in unchanged:
                after.append(_conversion(port.name, name, port, port.dtype))
        ops, ports = _joined(before, net, after), list(inputs.values())
        self.net = replace(net, ops=ops, weights=weights, inputs=ports, outputs=names).pruned()
        read = {*names, *(name for op in self.net.ops for name in op.reads)}
        for node, entry in zip(graph.inputs, ports, strict=True):
            if entry.name not in read:
                why = (
                    "no output of the model depends on them."
                    if source.is_onnx
                    else _why_unread(graph, node)
                )
                self.caveats.append(f"takes the input {entry.name}, and ignores its values: {why}")

    def _names(self, results: list[_Result], inputs: dict[str, Value]) -> list[str]:
        """The program's own names are handed out first. An input may go out under its name."""
        names = [""] * len(results)
        for index in sorted(range(len(results)), key=lambda at: not results[at].is_named):
            wanted, item, is_named = results[index]
            is_input = is_named and inputs.get(wanted) is item
            name = names[index] = wanted if is_input else self._unique(wanted)
            if is_named and name != wanted:
                reason = "since ONNX allows each name once"
                self.caveats.append(f"calls the output {wanted} {name}, {reason}.")
        return names

    def _unique(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted


def _joined(before: list[Op], net: Net, after: list[Op]) -> list[Op]:
    """`Identity` may not take containers and small types, so those get their outer names inside."""
    fixed = {*net.containers, *(name for name, kind in net.types.items() if kind in SMALL_TYPES)}
    names = {op.outputs[0]: op.inputs[0] for op in before if op.outputs[0] in fixed}
    made = fixed & net.producers().keys()
    names |= {op.inputs[0]: op.outputs[0] for op in after if op.inputs[0] in made}
    ops = [*before, *net.ops, *after]
    if names:
        ops = [op.changed(lambda inner: inner.renamed(names)) for op in ops]
    return [op for op in ops if op.inputs != op.outputs]


def _dropped_guards(source: FrozenMethod) -> Iterator[str]:
    """One caveat for each line, which may have read many times."""
    by_line: dict[str, list[Node]] = {}
    for check in source.program.checks:
        guard = source.node_of(check.handle)
        by_line.setdefault(str(guard.stack or f"  {guard.op}"), []).append(guard)
    for line, guards in by_line.items():
        count = "a guard" if len(guards) == 1 else f"{len(guards):,} guards"
        answers = list(dict.fromkeys(str(guard.expected) for guard in guards))
        read = ", ".join(answers[:3]) + (", ..." if len(answers) > 3 else "")
        yield (
            f"leaves out {count}. Python read {read} from an array here, and the file is wrong "
            f"for any input that would give another answer.\n{line}\n"
            "Trace with an input that takes the general path, such as a padded batch, compute "
            "this with array ops, or use save(), whose file checks its guards."
        )


def _dropped_conditions(source: FrozenMethod) -> Iterator[str]:
    """One caveat for each line. Where an op would fail by itself, the file cannot be wrong."""
    by_line: dict[str, list[str]] = {}
    for item in source.program.limits.conditions if source.program.limits else ():
        if not item.is_enforced:
            line = f"{item.cause}\n{source.node_of(item.handle).stack or ''}".rstrip()
            by_line.setdefault(line, []).append(item.formula)
    for line, formulas in by_line.items():
        parts = [f"({text})" if formulas[1:] and " or " in text else text for text in formulas]
        yield (
            f"holds only where {' and '.join(parts)}, and cannot check that. {line}\n"
            "Keep other sizes from it, or use save(), whose file refuses them."
        )


def _unexamined_sizes(source: FrozenMethod) -> Iterator[str]:
    """Those that a condition rules out have a caveat already."""
    if (limits := source.program.limits) and limits.is_exported:
        formulas, sizes = [item.formula for item in limits.conditions], limits.example
        if names := [n for n in sizes if meet(changed(sizes, {n: 1}, formulas), formulas)]:
            yield (
                f"may differ from the model where {' or '.join(names)} is 1 or 0, which was never "
                f"looked at: {UNSEEN_BRANCH}. {TRACE_THE_MODEL}"
            )


def _why_unread(graph: Graph, node: Node) -> str:
    layout = graph.layouts.get(node.id)
    if layout and layout.repeats is not None:
        other = graph.nodes[layout.repeats].label
        return f"it was the same array as {other} when traced. Trace with separate arrays."
    return "no output was computed from them when traced."


def _results(source: FrozenMethod) -> list[_Result]:
    """What is returned, in order; then the changed containers and the written arguments."""
    graph, result = source.graph, source.graph.result
    branches = final_branches(graph)
    own_names = {}
    if isinstance(result, Same):
        result = branches[result.index]
    if isinstance(result, Branch):
        own_names = {child_path("", k): k for k in result.children if type(k) is str and k}
    elif isinstance(result, Value) and "outputs" in (
        imported := graph.nodes[result.node].imported or {}
    ):
        own_names = {"": [name for name in imported["outputs"] if name][result.index]}
    elif isinstance(result, Value) and source.is_onnx:  # a weight or an input
        own_names = {"": str(graph.nodes[result.node].label)}
    results = [
        _Result(own_names.get(path) or _name_of(path), item, path in own_names)
        for path, item in _leaves(result, "", branches, True)
        if isinstance(item, np.ndarray) or item in source.positions
    ]
    returned = {item for _, item, _ in results if isinstance(item, Value)}
    # Many inner containers may be alike, as the layers of a cache are, so those go by their paths.
    inner = {i: p for name, tree in graph.arguments.items() for p, i in _inner_paths(tree, name)}
    changes = [pair for t in graph.updates for pair in tree_values(t, inner.get(t.index, ""))]
    results += [_Result(_name_of(path), value) for path, value in changes if value not in returned]
    written = [_Result(f"{graph.nodes[v.node].label}_after", v) for v in source.written]
    return results + written


def final_branches(graph: Graph) -> dict[int, Branch]:
    """Each container of a call by its index, as the call leaves it."""
    trees = (*graph.arguments.values(), *graph.updates, graph.result)
    return {branch.index: branch for tree in trees for branch in _branches(tree)}


def _inner_paths(tree: Tree, path: str) -> Iterator[tuple[str, int]]:
    for key, child in tree.children.items() if isinstance(tree, Branch) else ():
        if isinstance(child, Branch):
            yield child_path(path, key), child.index
            yield from _inner_paths(child, child_path(path, key))


def _branches(tree: Tree | None) -> Iterator[Branch]:
    if isinstance(tree, Branch):
        yield tree
        for child in tree.children.values():
            yield from _branches(child)


def _leaves(
    tree: Tree | None, path: str, branches: dict[int, Branch], with_numbers: bool
) -> Iterator[tuple[str, Value | np.ndarray]]:
    """Arrays, each time that they occur, and the numbers that are not an object's settings."""
    if isinstance(tree, Same | Branch):  # the call may have changed what a branch holds
        tree = branches.get(tree.index)
    if isinstance(tree, Value):
        yield path, tree
    elif isinstance(tree, Leaf) and with_numbers and type(tree.value) in (bool, int, float):
        if (number := np.array(tree.value)).dtype != object:
            yield path, number
    elif isinstance(tree, Branch):
        inner = {index: branch for index, branch in branches.items() if index != tree.index}
        items = [child for key, child in tree.children.items() if type(key) is not Attribute]
        has_both = len(items) < len(tree.children)
        in_items = {v for c in items if has_both for _, v in _leaves(c, "", inner, False)}
        for key, child in tree.children.items():
            is_item = type(key) is not Attribute
            numbers = with_numbers and is_item
            for found, item in _leaves(child, child_path(path, key), inner, numbers):
                # A Hugging Face output has each of its items as an attribute too.
                if is_item or item not in in_items:
                    yield found, item


def _name_of(path: str) -> str:
    words = path.translate(str.maketrans("[.", "__", "]'\"")).lstrip("_")
    return words if words[:1].isalpha() else f"output_{words}".rstrip("_")


def _described(name: str, port: Port, value: Value) -> onnx.ValueInfoProto:
    shape = value.type.shape
    if value.type.dynamic and ROUTES[value.type.library].frees_lengths and shape is not None:
        shape = tuple(length if isinstance(length, str) else None for length in shape)
    return described(name, port.dtype, shape)


def _conversion(name: str, output: str, port: Port, dtype: str) -> Op:
    op = Op(f"to {output}", "Identity", (name,), (output,))
    if port.dtype == port.model_dtype:
        return op
    return replace(op, op_type="Cast").with_attribute("to", element_type(dtype))
