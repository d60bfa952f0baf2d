"""What stands for a call's Python state in a trace from a file, which holds no live objects."""

from dataclasses import dataclass, replace

from jitviz.dialects import dialect_of
from jitviz.errors import RETRACE, ReplayError
from jitviz.ir import Graph, Kind, Obstacle, Value
from jitviz.ir.tree import Branch, Tree
from jitviz.runtime.interpreter import Arrays
from jitviz.runtime.state.captured import CapturedState, Holder, Slot, Visit
from jitviz.runtime.state.contents import contents_of
from jitviz.runtime.state.trees import Binding
from jitviz.storage.arrays import undisturbed

KeyPath = tuple[object, ...]  # the outermost holder, then the keys that lead down from it


@dataclass(eq=False, kw_only=True)
class FileState(CapturedState):
    """The keys are node ids. `detach` makes `carried` and `pinned` from the live objects."""

    graph: Graph
    # Each parameter that the call rebinds, and the value that it is in the next call.
    carried: dict[int, Value]
    # Each input that the call also reached by name, and the digest of its data.
    pinned: dict[int, str]

    def check_arguments(self, arrays: Arrays) -> None:
        for value, array in arrays.items():
            digest, dialect = self.pinned.get(value.node), dialect_of(array)
            if digest and dialect and dialect.digest(array) != digest:
                raise ReplayError(
                    f"argument {self.graph.nodes[value.node].label} was, when traced, also an "
                    f"array that the code reached by name, and has other data now. {RETRACE}"
                )

    def store(self, visit: Visit, binding: Binding, arrays: Arrays) -> None:
        """Parameters that the call rebinds go on in the graph's own arrays."""
        self.graph.arrays.update({node: arrays[value] for node, value in self.carried.items()})


def detach(graph: Graph, captured_state: CapturedState | None) -> FileState:
    """Cut a trace loose. The `graph` is a copy with the weights as a replay would find them now."""
    graph = replace(graph, arrays=dict(undisturbed(graph.arrays)), obstacles=list(graph.obstacles))
    if isinstance(captured_state, FileState):
        return FileState(graph=graph, carried=captured_state.carried, pinned=captured_state.pinned)
    detached = FileState(graph=graph, carried={}, pinned={})
    if captured_state is None:
        return detached
    contents: dict[Holder, dict[object, object]] = {}  # as they are now
    for holder in captured_state.holders:
        parent = holder.parent
        obj = contents[parent.holder].get(parent.key) if parent else holder.obj
        contents[holder] = contents_of(obj) or {}
    stores = {_path_of(slot): tree for slot, tree in captured_state.stores}
    graph.obstacles += map(_changes_state, captured_state.unsteady)
    for value, slot in captured_state.slots.items():
        node, array = graph.nodes[value.node], contents[slot.holder].get(slot.key)
        dialect = dialect_of(array)
        if dialect is None or dialect.name != value.type.library:
            graph.obstacles.append(Obstacle(f"{slot.label} was gone when it was saved", node.id))
        elif node.kind is Kind.INPUT:
            detached.pinned[node.id] = dialect.digest(array)
        else:
            graph.arrays[node.id] = array
        successor = _stored_at(_path_of(slot), stores, value)
        if not isinstance(successor, Value) or (node.kind is Kind.INPUT and successor is not value):
            graph.obstacles.append(_changes_state(slot))
        elif successor is not value:
            detached.carried[node.id] = successor
    return detached


def _changes_state(slot: Slot) -> Obstacle:
    what = "Python state that it also reads and a file cannot hold"
    return Obstacle(f"the call changes {slot.label}, {what}")


def _path_of(slot: Slot) -> KeyPath:
    keys = [slot.key]
    while slot.holder.parent is not None:
        slot = slot.holder.parent
        keys.append(slot.key)
    return (slot.holder, *reversed(keys))


def _stored_at(path: KeyPath, stores: dict[KeyPath, Tree], otherwise: Value) -> Tree | None:
    """What the call leaves at `path`, by rebinding it or a container around it."""
    for length in range(2, len(path) + 1):
        tree = stores.get(path[:length])
        if tree is not None:
            for key in path[length:]:
                tree = tree.children.get(key) if isinstance(tree, Branch) else None
            return tree
    return otherwise
