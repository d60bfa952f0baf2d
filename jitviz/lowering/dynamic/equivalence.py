"""Whether a graph with symbolic sizes is, at some fixed sizes, the one recorded there."""

from collections.abc import Iterator
from typing import Any

from jitviz.capture.symbolic import Sizes, SymbolicCapture
from jitviz.dialects import dialect_named, op_info
from jitviz.ir import Kind, Node, Value, map_leaves
from jitviz.ir.passes import last_writers, needed_nodes
from jitviz.ir.tree import Branch, Leaf, Tree
from jitviz.runtime.exported_ops import SIZE


def is_special_case(special: SymbolicCapture, general: SymbolicCapture) -> bool:
    """Whether both run the same ops on the same operands, where `special` fixes more sizes."""
    return list(_steps(special, special.fixed)) == list(_steps(general, special.fixed))


def _steps(run: SymbolicCapture, fixed: Sizes) -> Iterator[object]:
    """Each op, with its operands by what they stand for. Then what the call gives."""
    graph, meanings, count = run.graph, dict[Value, object](), 0
    written = last_writers(graph)

    def meaning(item: Any) -> object:
        return meanings[item] if type(item) is Value else item

    def is_as_good(made: Value, operand: Value) -> bool:
        """A write tells a copy from its original, and no view from its base."""
        return made.buffer is operand.buffer or not {made.buffer, operand.buffer} & written.keys()

    def shape_of(value: Value) -> list[object]:
        return [run.given(n, fixed) if type(n) is str else n for n in value.type.shape or ()]

    for node in needed_nodes(graph, graph.returned):
        made = node.outputs
        if node.kind in (Kind.INPUT, Kind.CONSTANT):
            meanings[made[0]] = _leaf(run, node)
        elif node.op == SIZE:
            meanings[made[0]] = run.given(node.kwargs["formula"], fixed)
        elif (
            op_info(node.op).may_be_skipped
            and is_as_good(made[0], node.operands[0])
            and None not in shape_of(made[0])
            and shape_of(made[0]) == shape_of(node.operands[0])
        ):
            meanings[made[0]] = meanings[node.operands[0]]
        else:
            count += 1
            meanings |= {value: ("op", count, value.index) for value in made}
            kinds = [(value.type.dtype, len(value.type.shape or ())) for value in made]
            yield node.op, map_leaves((node.args, dict(node.kwargs)), meaning), kinds, node.expected

    def described(tree: Tree | None) -> object:
        if isinstance(tree, Branch):
            return tree.cls, {key: described(child) for key, child in tree.children.items()}
        return tree.value if isinstance(tree, Leaf) else meaning(tree)

    yield [described(tree) for tree in (graph.result, *graph.updates)]


def _leaf(run: SymbolicCapture, node: Node) -> object:
    if node.label:
        return node.op, node.label, id(run.graph.arrays.get(node.id))
    return node.op, dialect_named(node.outputs[0].type.library).digest(run.graph.arrays[node.id])
