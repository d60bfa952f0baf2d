"""What patches reach in a graph: the nodes that they move, and those that they make untrue."""

from collections.abc import Collection, Iterable, Sequence

from jitviz.analysis.targets import Target, is_leaf
from jitviz.dialects import op_info
from jitviz.ir import PARAMETER, Graph, Kind, Value
from jitviz.runtime.patches import Patch


def moved_by(graph: Graph, patches: Iterable[Patch]) -> set[int]:
    """The nodes that read a patched value, and all that follow from them."""
    readers: set[int] = set()
    for patch in patches:
        buffers = {value.buffer for value in patch.in_place}
        for node in graph.nodes[patch.at + 1 :]:
            if any(value in patch.values or value.buffer in buffers for value in node.operands):
                readers.add(node.id)
    return descendants(graph, readers)


def descendants(graph: Graph, node_ids: Collection[int]) -> set[int]:
    """These nodes and all that they feed."""
    found = set(node_ids)
    for node in graph.nodes[min(found, default=len(graph)) :]:
        if not found.isdisjoint(node.inputs):
            found.add(node.id)
    return found


def untrue_after(graph: Graph, patch: Patch) -> set[int]:
    """The backward ops that no longer hold, and all that follow from them.

    They would carry the gradient through the patch as if it were not there. That is right only
    where it has nowhere further to go: at an input, a weight or a constant.
    """
    source = graph.nodes[patch.values[0].node]
    backward = [node for node in graph.nodes[patch.at + 1 :] if node.stage]
    if not backward or source.stage or source.kind is not Kind.OP:
        return set()
    reached = descendants(graph, {source.id})
    if not any(node.forward is None or node.forward in reached for node in backward):
        return set()
    return descendants(graph, {node.id for node in backward})


def written_in_place(graph: Graph, target: Target) -> frozenset[Value]:
    """The outputs of a node that must stay in their memory, so that no write is lost.

    In `h[0] += 1`, a patch of the view `h[0]` or of the sum has to reach `h`. A scope's value is
    never among them, since a forward hook would give it new memory.
    """
    if target.scope or is_leaf(target.at):
        return frozenset()
    return frozenset(value for value in target.values if _shares_writes(graph, value))


def _shares_writes(graph: Graph, value: Value) -> bool:
    """Whether a write passes between the value, or what is made of it, and its other aliases."""
    maker, owner = graph.nodes[value.node], graph.nodes[value.buffer.node]
    is_written = any(item.buffer is value.buffer for item in maker.writes)
    if value.base is None or (owner.op == PARAMETER and not is_written):
        return False
    family = {value}
    written_by = {True} if is_written else set()  # True for the family, False for the others

    def meets_a_write(reads: Sequence[Value]) -> bool:
        sides = {item in family for item in reads if item.buffer is value.buffer}
        return any((not side) in written_by for side in sides)

    for node in graph.nodes[value.node + 1 :]:
        operands = node.operands
        if meets_a_write(operands):
            return True
        if not family.isdisjoint(operands):
            family.update(item for item in node.outputs if item.buffer is value.buffer)
        written_by.update(item in family for item in node.writes if item.buffer is value.buffer)
    return meets_a_write([*graph.outputs, *(owner.outputs if is_leaf(owner) else ())])


def reads_around(graph: Graph, patch: Patch) -> bool:
    """Whether a later op names a place in the storage that a patched view has left."""
    left = {value.buffer for value in patch.values if value.base and value not in patch.in_place}
    return any(
        op_info(node.op).gives_offset(node) and node.operands[0].buffer in left
        for node in (graph.nodes[patch.at + 1 :] if left else ())
    )
