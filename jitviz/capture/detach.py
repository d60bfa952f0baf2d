"""Cutting a trace loose from the live objects around it, which a file does not hold."""

from dataclasses import dataclass, field
from typing import Any

from jitviz.dialects import dialect_of
from jitviz.ir import Graph, Kind, Obstacle, Value
from jitviz.ir.tree import Branch, Tree
from jitviz.runtime.contents import contents_of
from jitviz.runtime.surroundings import Holder, Slot, Surroundings

Place = tuple[Any, ...]  # the outermost holder, then the keys that lead down from it


@dataclass(eq=False)
class Detached:
    """What does the work of the surroundings without them. Keys are node ids."""

    weights: dict[int, Any] = field(default_factory=dict)  # as a replay would find them now
    carried: dict[int, Value] = field(default_factory=dict)
    pinned: dict[int, str] = field(default_factory=dict)
    obstacles: list[Obstacle] = field(default_factory=list)

    def obstruct(self, name: str) -> None:
        reason = f"the call changes {name}, Python state that it also reads and a file cannot hold"
        self.obstacles.append(Obstacle(reason))


def detach(graph: Graph, surroundings: Surroundings) -> Detached:
    detached = Detached()
    contents = _contents_now(surroundings)
    stores = {_place_of(slot): tree for slot, tree in surroundings.stores}
    for slot in surroundings.unsteady:
        detached.obstruct(slot.label)
    for value, slot in surroundings.slots.items():
        node, array = graph.nodes[value.node], contents[slot.holder].get(slot.key)
        dialect = dialect_of(array)
        if dialect is None or dialect.name != value.type.library:
            detached.obstacles.append(Obstacle(f"{slot.label} was gone when it was saved", node.id))
        elif node.kind is Kind.INPUT:
            detached.pinned[node.id] = dialect.digest(array)
        else:
            detached.weights[node.id] = array
        successor = _stored_at(_place_of(slot), stores, value)
        if not isinstance(successor, Value) or (node.kind is Kind.INPUT and successor is not value):
            detached.obstruct(slot.label)
        elif successor is not value:
            detached.carried[node.id] = successor
    return detached


def _contents_now(surroundings: Surroundings) -> dict[Holder, dict[Any, Any]]:
    contents: dict[Holder, dict[Any, Any]] = {}
    for holder in surroundings.holders:
        parent = holder.parent
        obj = contents[parent.holder].get(parent.key) if parent else holder.obj
        contents[holder] = contents_of(obj) or {}
    return contents


def _place_of(slot: Slot) -> Place:
    keys = [slot.key]
    while slot.holder.parent is not None:
        slot = slot.holder.parent
        keys.append(slot.key)
    return (slot.holder, *reversed(keys))


def _stored_at(place: Place, stores: dict[Place, Tree], otherwise: Value) -> Tree | None:
    """What the call leaves at `place`, by rebinding it or a container around it."""
    for length in range(2, len(place) + 1):
        tree = stores.get(place[:length])
        if tree is not None:
            for key in place[length:]:
                tree = tree.children.get(key) if isinstance(tree, Branch) else None
            return tree
    return otherwise
