"""What differs between two graphs, aligned by scope and structure."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from jitviz.analysis.causes import UNINITIALISED
from jitviz.analysis.cost import flops
from jitviz.analysis.outline import Item, Outline, is_source
from jitviz.analysis.pairing import Pairing
from jitviz.ir import CONSTANT, PARAMETER, Node, Stats, Value
from jitviz.ir.printing import format_argument
from jitviz.ir.tree import tree_values

if TYPE_CHECKING:
    import pandas as pd


class Change(NamedTuple):
    """One difference. `nodes` and `other_nodes` list all that it covers, weights included."""

    change: str
    node: int | None
    other_node: int | None
    op: str
    scope: str
    file: str | None
    line: int | None
    detail: str
    nodes: tuple[int, ...]
    other_nodes: tuple[int, ...]


@dataclass
class Alignment:
    pairs: dict[int, int]
    changes: list[Change]
    first_difference: Change | None  # of values, where no change of structure explains it

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self.changes, columns=list(Change._fields))
        return frame.astype(dict.fromkeys(("node", "other_node", "line"), "Int64"))


def align(left: Outline, right: Outline) -> Alignment:
    """What is only in `right` is added."""
    return _Aligner(left, right).run()


class _Aligner:
    def __init__(self, left: Outline, right: Outline) -> None:
        self._left, self._right = left, right
        self._nodes, self._others = left.graph.nodes, right.graph.nodes
        self._pairing = Pairing(left, right)
        self._pairs, self._partners = self._pairing.pairs, self._pairing.partners

    def run(self) -> Alignment:
        pairing = self._pairing
        changes = [
            *self._unpaired("removed", pairing.removed, self._left, self._pairs),
            *self._unpaired("added", pairing.added, self._right, self._partners),
            *self._changed(),
            *(self._replaced(item, other) for item, other in pairing.replaced),
        ]
        # The backward pass follows from the forward pass.
        changes = [change for change in changes if self._is_forward(change)] or changes
        first_difference = self._first_difference(changes)
        changes += [first_difference] if first_difference else []
        return Alignment(self._pairs, self._in_running_order(changes), first_difference)

    def _is_forward(self, change: Change) -> bool:
        if change.node is not None:
            return not self._nodes[change.node].stage
        return not self._others[change.other_nodes[0]].stage

    def _unpaired(
        self, change: str, layers: list[list[Node]], outline: Outline, paired: dict[int, int]
    ) -> list[Change]:
        """A weight goes with the layer that reads it."""
        nodes = outline.graph.nodes
        layers = [layer for layer in layers if any(n.id not in outline.saved for n in layer)]
        lone = {node.id for node in nodes if is_source(node) and node.id not in paired}
        for layer in layers:
            read = {source for node in layer for source in node.inputs} & lone
            lone -= read
            layer += [nodes[source] for source in sorted(read)]
        in_layers = {node.id for layer in layers for node in layer}
        lone -= {source for node in nodes if node.id not in in_layers for source in node.inputs}
        changes = []
        for layer in [*layers, *([nodes[source]] for source in sorted(lone))]:
            main = _main(layer)
            ids = tuple(sorted(node.id for node in layer))
            work = [n for n in layer if not is_source(n) and n.id not in outline.saved]
            ops = [node.op for node in work if node.stage == main.stage]
            place = _place(main, _common_scope(work or layer))
            detail = f"{len(ops)} ops" if len(ops) > 4 else ", ".join(ops) or main.label or ""
            if change == "removed":
                changes.append(Change(change, main.id, None, *place, detail, ids, ()))
            else:
                changes.append(Change(change, None, main.id, *place, detail, (), ids))
        return changes

    def _replaced(self, item: Item, other: Item) -> Change:
        assert item.scope and other.scope
        nodes, others = item.nodes(), other.nodes()
        main, other_main = _main(nodes), _main(others)
        self._pairs[main.id], self._partners[other_main.id] = other_main.id, main.id
        detail = f"layer: {item.scope.type_name} → {other.scope.type_name}"
        ids, other_ids = (tuple(node.id for node in layer) for layer in (nodes, others))
        return Change("changed", main.id, other_main.id, *_place(main), detail, ids, other_ids)

    def _changed(self) -> list[Change]:
        details = {
            node_id: self._detail(self._nodes[node_id], self._others[other_id])
            for node_id, other_id in sorted(self._pairs.items())
        }
        results = zip(
            tree_values(self._left.graph.result),
            tree_values(self._right.graph.result),
            strict=False,
        )
        for (path, value), (other_path, other) in results:
            if path == other_path and self._is_rewired(value, other) and not details[value.node]:
                details[value.node] = f"the result{path} is now the other's node {other.node}"
        details = {at: text for at, text in details.items() if text and at not in self._left.saved}
        changes = {at: self._change(at, detail) for at, detail in details.items()}
        self._fold_weights(changes)
        return list(changes.values())

    def _fold_weights(self, changes: dict[int, Change]) -> None:
        """A weight of another shape, and its transpose, are part of the op that uses them."""
        weights: set[int] = set()
        for node in self._nodes if changes else ():
            is_view = not node.writes and all(value.base for value in node.outputs)
            if node.op == PARAMETER or (
                is_view and node.inputs and weights.issuperset(node.inputs)
            ):
                weights.add(node.id)
            for source in node.inputs:
                if source in weights and source in changes and node.id in self._pairs:
                    folded = changes.pop(source)
                    own = changes.get(node.id) or self._change(node.id, folded.detail)
                    changes[node.id] = own._replace(
                        detail=folded.detail if node.id in weights else own.detail,
                        nodes=folded.nodes + own.nodes,
                        other_nodes=folded.other_nodes + own.other_nodes,
                    )

    def _change(self, node_id: int, detail: str) -> Change:
        other_id = self._pairs[node_id]
        place = _place(self._nodes[node_id])
        return Change("changed", node_id, other_id, *place, detail, (node_id,), (other_id,))

    def _is_rewired(self, value: Value, other: Value) -> bool:
        """Reading from something added or removed is part of that change."""
        if value.node not in self._pairs or other.node not in self._partners:
            return False
        return (self._pairs[value.node], value.index) != (other.node, other.index)

    def _detail(self, node: Node, other: Node) -> str:
        if node.op != other.op:
            return f"op: {node.op} → {other.op}"
        types, other_types = _types(node), _types(other)
        if types != other_types:
            name = f" of {node.label}" if node.label else ""
            return f"type{name}: {_listed(types)} → {_listed(other_types)}"
        if is_source(node):
            return "contents" if node.op == CONSTANT and self._data_differ(node, other) else ""
        if self._left.literals[node.id] != self._right.literals[other.id]:
            return f"arguments: {_arguments(node)} → {_arguments(other)}"
        if any(map(self._is_rewired, node.operands, other.operands)):
            return "reads other values"
        # A number that Python read is data, but a branch is structure.
        if type(node.expected) is bool and node.expected != other.expected:
            return f"condition: {node.expected} → {other.expected}"
        return f"error: {node.error} → {other.error}" if node.error != other.error else ""

    def _data_differ(self, node: Node, other: Node) -> bool:
        digests = {self._left.digest(node), self._right.digest(other)}
        return None not in digests and len(digests) > 1

    def _first_difference(self, changes: list[Change]) -> Change | None:
        stats, other_stats = self._left.stats, self._right.stats
        if stats is None or other_stats is None:
            return None
        explained = _downstream(self._nodes, {at for change in changes for at in change.nodes})
        other_explained = _downstream(
            self._others, {at for change in changes for at in change.other_nodes}
        )
        for node_id, other_id in sorted(self._pairs.items()):
            if node_id in explained or other_id in other_explained:
                continue
            node, other = self._nodes[node_id], self._others[other_id]
            name = f" of {node.label}" if node.label else ""
            for value, other_value in zip(node.outputs, other.outputs, strict=True):
                if self._nodes[value.buffer.node].op.startswith(UNINITIALISED):
                    continue
                was, now = stats.get(value), other_stats.get(other_value)
                if was and now and repr(was) != repr(now) and was != now:
                    return self._change(node_id, f"values{name}: {_range(was)} → {_range(now)}")
            if is_source(node) and self._data_differ(node, other):
                return self._change(node_id, f"values{name}, within the same range")
        return None

    def _in_running_order(self, changes: list[Change]) -> list[Change]:
        latest, follows = -1, []
        for other in self._others:
            latest = self._partners.get(other.id, latest)
            follows.append(latest)

        def position(change: Change) -> tuple[int, int]:
            if change.node is not None:
                return change.node, -1
            assert change.other_node is not None
            return follows[change.other_node], change.other_node

        return sorted(changes, key=position)


def _downstream(nodes: list[Node], reached: set[int]) -> set[int]:
    if reached:
        for node in nodes[min(reached) :]:
            if not reached.isdisjoint(node.inputs):
                reached.add(node.id)
    return reached


def _main(layer: list[Node]) -> Node:
    return max(layer, key=lambda node: (not is_source(node), -node.stage, flops(node)))


def _common_scope(nodes: list[Node]) -> str:
    scopes = {node.scope for node in nodes}
    shared = set.intersection(*(set(scope.lineage()) for scope in scopes))
    return max(shared, key=lambda scope: scope.id).path


def _place(node: Node, scope: str | None = None) -> tuple[str, str, str | None, int | None]:
    site = node.site
    path = node.scope.path if scope is None else scope
    return node.op, path, site.file if site else None, site.line if site else None


def _types(node: Node) -> list[Any]:
    return [
        value.type._replace(dynamic=False) if value.type.dynamic else value.type
        for value in node.outputs
    ]


def _listed(types: list[Any]) -> str:
    return ", ".join(map(str, types))


def _arguments(node: Node) -> str:
    keywords = [f"{name}={format_argument(item)}" for name, item in node.kwargs.items()]
    return f"({', '.join([*map(format_argument, node.args), *keywords])})"


def _range(stats: Stats) -> str:
    counts = [
        f"{count} {name}" for name, count in (("NaN", stats.nan), ("inf", stats.inf)) if count
    ]
    return ", ".join([f"{stats.min:.9g} to {stats.max:.9g}", *counts])
